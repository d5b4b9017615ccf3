"""ModuleOptimizer steps on reduced gradients, or refuses and leaves the weights alone."""

import contextlib
import gc
import pickle
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import fully_shard
from torch.nn.modules.module import _global_forward_pre_hooks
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


@pytest.mark.parametrize("around", ["the model", "a parent", "its children", "compiled code"])
@pytest.mark.parametrize("ddp_first", [False, True])
@on_two_ranks
def test_ddp_is_found_without_a_search_of_the_heap(around, ddp_first):
    model = build()
    optimizer = None if ddp_first else optimizer_for(model)
    if around == "its children":
        ddps = [DDP(child) for child in model.children()]
        called = torch.nn.Sequential(*ddps)
    elif around == "compiled code":
        torch.compiler.reset()
        ddps = [called := DDP(torch.compile(model, backend="aot_eager", fullgraph=True))]
    else:
        ddps = [called := DDP(model if around == "the model" else torch.nn.Sequential(model))]
    optimizer = optimizer or optimizer_for(model)
    with contextlib.ExitStack() as stack:
        for ddp in ddps:
            stack.enter_context(ddp.no_sync())
        loss = loss_of(called, 0, dist.get_rank())
    with mock.patch.object(gc, "get_objects", None):
        assert_refuses(model, optimizer, loss, "did not reduce")
    assert not _global_forward_pre_hooks


@pytest.mark.parametrize("ddp_first", [False, True])
@on_two_ranks
def test_a_ddp_that_is_never_called_stops_the_step(ddp_first):
    model = build()
    optimizer = None if ddp_first else optimizer_for(model)
    ddp = DDP(model)
    optimizer = optimizer or optimizer_for(model)
    assert_refuses(model, optimizer, loss_of(ddp.module, 0, dist.get_rank()), "did not reduce")


@on_two_ranks
def test_built_between_forward_and_backward():
    ddp, plain = DDP(build()), build()
    loss = loss_of(ddp, 0, dist.get_rank())
    sk.ModuleOptimizer(ddp.module, sgd).backward(loss)
    (sum(loss_of(plain, 0, rank) for rank in range(WORLD)) / WORLD).backward()
    sgd(plain.parameters()).step()
    torch.testing.assert_close(values(ddp), values(plain))


@on_two_ranks
def test_in_a_process_group_without_ddp_it_still_updates_during_backward():
    model, freed = build(), []
    optimizer = optimizer_for(model)
    start = model.c.weight.detach().clone()
    model.a.weight.register_hook(lambda _: freed.append(not torch.equal(model.c.weight, start)))
    optimizer.backward(loss_of(model, 0, 0))
    assert freed == [True]


@on_two_ranks
def test_it_leaves_nothing_on_the_model():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2)).to(DEVICE)
    optimizer = sk.ModuleOptimizer(model, sgd)
    assert not _global_forward_pre_hooks
    ddp = DDP(model)
    del optimizer
    optimizer = sk.ModuleOptimizer(ddp.module, sgd)
    assert b"subclasskit" not in pickle.dumps(model)
    assert not any(module._forward_pre_hooks for module in model.modules())
    gone = weakref.ref(optimizer)
    del optimizer
    assert gone() is None and not _global_forward_pre_hooks


@on_two_ranks
def test_with_a_scaler():
    ddp = DDP(build())
    scaler = torch.amp.GradScaler(torch.device(DEVICE).type)
    optimizer = sk.ModuleOptimizer(ddp.module, sgd, {"*c": adam}, scaler=scaler)
    assert_trains_as_one_process(ddp, optimizer)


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
