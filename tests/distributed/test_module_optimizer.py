"""ModuleOptimizer steps on reduced gradients, or refuses and leaves the weights alone."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

import subclasskit as sk
from tests.distributed.models import (
    STEPS,
    assert_equal,
    assert_same_on_all_ranks,
    loss_of,
    mesh,
    values,
)
from tests.distributed.ranks import DEVICE, WORLD, on_two_ranks
from tests.training.models import Net, adam, chain, sgd, unused_branch


def build(wiring=chain):
    torch.manual_seed(0)
    return Net(wiring).to(DEVICE)


def optimizer_for(model):
    return sk.ModuleOptimizer(model, sgd, {"*c": adam})


def sharded(model):
    for part in (model.a, model.c, model):
        fully_shard(part, mesh=mesh())
    return model


def assert_trains_as_one_process(model, optimizer, wiring=chain, accumulating=None):
    """With `accumulating`, each step first takes one more batch inside that context."""
    plain = build(wiring)
    optimizers = [sgd([p for name, p in plain.named_parameters() if name[0] != "c"])]
    optimizers.append(adam(plain.c.parameters()))
    for step in range(STEPS):
        if accumulating:
            with accumulating():
                loss_of(model, STEPS + step, dist.get_rank()).backward()
        optimizer.backward(loss_of(model, step, dist.get_rank()))

        for batch in [STEPS + step, step] if accumulating else [step]:
            (sum(loss_of(plain, batch, rank) for rank in range(WORLD)) / WORLD).backward()
        for ordinary in optimizers:
            ordinary.step()
            ordinary.zero_grad()
    torch.testing.assert_close(values(model), values(plain))
    assert_same_on_all_ranks(values(model))


def assert_refuses(model, optimizer, loss, why):
    before = values(model)
    with pytest.raises(sk.SubclassError, match=why):
        optimizer.backward(loss)
    assert_equal(values(model), before)


@pytest.mark.parametrize(
    ("wiring", "options"),
    [
        (chain, {}),
        (chain, {"gradient_as_bucket_view": True}),
        (chain, {"static_graph": True}),
        (unused_branch, {"find_unused_parameters": True}),
    ],
)
@on_two_ranks
def test_on_the_ddp_module(wiring, options):
    ddp = DDP(build(wiring), **options)
    assert_trains_as_one_process(ddp, optimizer_for(ddp), wiring)


@on_two_ranks
def test_on_the_inner_module():
    ddp = DDP(build())
    assert_trains_as_one_process(ddp, optimizer_for(ddp.module))


@on_two_ranks
def test_built_before_ddp():
    model = build()
    optimizer = optimizer_for(model)
    assert_trains_as_one_process(DDP(model), optimizer)


@on_two_ranks
def test_with_a_communication_hook():
    ddp = DDP(build(), gradient_as_bucket_view=True)
    ddp.register_comm_hook(None, allreduce_hook)
    assert_trains_as_one_process(ddp, optimizer_for(ddp))


@pytest.mark.parametrize("bucket_view", [False, True])
@on_two_ranks
def test_accumulating_under_no_sync(bucket_view):
    ddp = DDP(build(), gradient_as_bucket_view=bucket_view)
    assert_trains_as_one_process(ddp, optimizer_for(ddp.module), accumulating=ddp.no_sync)


@on_two_ranks
def test_accumulating_in_the_buckets():
    ddp = DDP(build(), gradient_as_bucket_view=True)
    assert_trains_as_one_process(ddp, optimizer_for(ddp), accumulating=contextlib.nullcontext)


@on_two_ranks
def test_under_fsdp2():
    model = sharded(build())
    assert_trains_as_one_process(model, optimizer_for(model))


@on_two_ranks
def test_stepping_under_no_sync_is_refused():
    ddp = DDP(build())
    optimizer = optimizer_for(ddp.module)
    with ddp.no_sync():
        loss = loss_of(ddp, 0, dist.get_rank())
    assert_refuses(ddp, optimizer, loss, "did not reduce")


@on_two_ranks
def test_calling_the_inner_module_is_refused():
    ddp = DDP(build())
    optimizer = optimizer_for(ddp.module)
    optimizer.backward(loss_of(ddp, 0, dist.get_rank()))
    assert_refuses(ddp, optimizer, loss_of(ddp.module, 1, dist.get_rank()), "did not reduce")


@on_two_ranks
def test_unused_parameters_that_were_not_declared_are_refused():
    ddp = DDP(build(unused_branch))
    optimizer = optimizer_for(ddp)
    assert_refuses(ddp, optimizer, loss_of(ddp, 0, dist.get_rank()), "find_unused_parameters")


@on_two_ranks
def test_built_before_fsdp2_is_refused():
    model = build()
    optimizer = optimizer_for(model)
    assert_refuses(model, optimizer, loss_of(sharded(model), 0, dist.get_rank()), "was replaced")
