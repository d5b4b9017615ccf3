"""DDP around flat buffers, against one process that has no buffers."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

import subclasskit as sk
from tests.distributed.models import (
    STEPS,
    alone,
    assert_equal,
    assert_trained_alike,
    build,
    flatten,
    loss_of,
    mesh,
    sgd,
    shard,
    train,
    values,
)
from tests.distributed.ranks import DEVICE, WORLD, on_two_ranks

either_optimizer = pytest.mark.parametrize("over", ["parameters", "flat_parameters"])
either_gradient_memory = pytest.mark.parametrize("bucket_view", [False, True])


def adam(params):
    return torch.optim.AdamW(params, lr=0.05)


def assert_still_flat(model):
    """Only `parameters()` is asked, since asking for a buffer would link the members again."""
    assert len({p.untyped_storage().data_ptr() for p in model.parameters()}) == 1


@either_optimizer
@either_gradient_memory
@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("kind", ["plain", "transparent"])
@on_two_ranks
def test_accumulating_under_no_sync_and_clipping(kind, set_to_none, bucket_view, over):
    model, reference = flatten(build(kind, seed=dist.get_rank())), build(kind)
    start = values(reference)
    ddp = DDP(model, gradient_as_bucket_view=bucket_view)
    assert_equal(values(model), start)
    ours, theirs = list(getattr(model, over)()), list(reference.parameters())
    optimizers = adam(ours), adam(theirs)
    for step in range(0, 2 * STEPS, 2):
        with ddp.no_sync():
            loss_of(ddp, step, dist.get_rank()).backward()
        # Reading a buffer's gradient gathers it, which must not hide the reduction that follows.
        assert ours[0].grad.any()
        loss_of(ddp, step + 1, dist.get_rank()).backward()
        losses = [loss_of(reference, step + i, rank) for i in (0, 1) for rank in range(WORLD)]
        (sum(losses) / WORLD).backward()
        for params, optimizer in zip((ours, theirs), optimizers, strict=True):
            nn.utils.clip_grad_norm_(params, 0.5)
            optimizer.step()
            optimizer.zero_grad(set_to_none)
    assert_trained_alike(model, reference, start)
    assert_still_flat(model)


class Branching(nn.Module):
    """Only batches with `extra` set use `sometimes`, and none uses `never`."""

    def __init__(self, never):
        super().__init__()
        torch.manual_seed(0)
        self.always, self.sometimes = nn.Linear(4, 4), nn.Linear(4, 4)
        self.never = nn.Linear(4, 4) if never else None
        self.extra = False

    def forward(self, x):
        return self.always(self.sometimes(x) if self.extra else x)


@either_optimizer
@either_gradient_memory
@pytest.mark.parametrize("never", [False, True])
@on_two_ranks
def test_finding_parameters_that_a_rank_did_not_use(never, bucket_view, over):
    inner, reference = Branching(never).to(DEVICE), Branching(never).to(DEVICE)
    model = flatten(inner, unused="zero" if never else "raise")
    ddp = DDP(model, find_unused_parameters=True, gradient_as_bucket_view=bucket_view)
    optimizers = sgd(getattr(model, over)()), sgd(reference.parameters())
    for step in range(STEPS):
        inner.extra = dist.get_rank() == step % WORLD
        loss_of(ddp, step, dist.get_rank()).backward()
        for rank in range(WORLD):
            reference.extra = rank == step % WORLD
            (loss_of(reference, step, rank) / WORLD).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(values(model), values(reference))
    assert_still_flat(model)


@on_two_ranks
def test_a_member_that_no_rank_used_stops_the_step_on_every_rank():
    model = flatten(Branching(never=False).to(DEVICE))
    ddp, start = DDP(model, find_unused_parameters=True), values(model)
    with pytest.raises(sk.SubclassError, match=r"sometimes\.weight.* got no gradient"):
        train(ddp, optimizer=sgd(model.flat_parameters()))
    assert_equal(values(model), start)


@either_optimizer
@pytest.mark.parametrize("option", ["static_graph", "gradient_as_bucket_view"])
@on_two_ranks
def test_flattening_after_ddp_was_built(option, over):
    ddp, reference = DDP(build(), **{option: True}), build()
    start, model = values(reference), flatten(ddp)
    train(model, optimizer=adam(getattr(model, over)()))
    assert_trained_alike(model, alone(reference, optimizer=adam(reference.parameters())), start)


@pytest.mark.parametrize(
    "order", ["flat inside", "deep inside", "flat outside", "side by side", "compiled beside"]
)
@on_two_ranks
def test_a_flat_leaf_never_trains_on_gradients_that_were_not_reduced(order):
    model = build()
    start = values(model)
    with pytest.raises(sk.SubclassError, match='leaf="members"'):
        if order == "flat inside":
            called = DDP(flat := flatten(model, leaf="flat"))
        elif order == "deep inside":
            called = DDP(nn.Sequential(flat := flatten(model, leaf="flat")))
        elif order == "flat outside":
            called = flat = flatten(DDP(model), leaf="flat")
        elif order == "compiled beside":
            torch.compiler.reset()
            called = DDP(torch.compile(model, backend="aot_eager", fullgraph=True))
            flat = flatten(model, leaf="flat")
        else:
            called, flat = DDP(model), flatten(model, leaf="flat")
        train(called, optimizer=sgd(flat.flat_parameters()))
    assert_equal(values(model), start)


@on_two_ranks
def test_fully_shard_refuses_the_wrapper_and_takes_the_module_it_gives_back():
    model, reference = flatten(build()), build()
    with pytest.raises(sk.SubclassError, match="unflatten"):
        fully_shard(model, mesh=mesh())
    start = values(reference)
    assert_trained_alike(train(shard(flatten(build()).unflatten())), alone(reference), start)


@on_two_ranks
def test_buffers_that_fully_shard_left_behind_are_not_stepped():
    model = flatten(build())
    optimizer = sgd(model.flat_parameters())
    with pytest.raises(sk.SubclassError, match="DTensor"):
        train(shard(model.module), optimizer=optimizer)
