"""A `BlockDiagonal` weight is sharded, reduced and stepped by its blocks."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.nn.parallel import DistributedDataParallel as DDP

import subclasskit as sk
from tests.distributed.models import (
    alone,
    assert_trained_alike,
    build,
    local,
    loss_of,
    mesh,
    on_mesh,
    sgd,
    shard,
    traffic,
    train,
    train_on_mesh,
    values,
)
from tests.distributed.ranks import on_four_ranks, on_two_ranks

# Each weight has 64 blocks of two elements.
SIZES = {"width": 64, "hidden": 128, "out": 64}
BLOCKS, DENSE = 4 * 128, 4 * 128 * 64


def blocks():
    return build("block diagonal", **SIZES)


def adam(params, **options):
    def clip(*_):
        nn.utils.clip_grad_norm_(params, 0.1)

    optimizer = torch.optim.AdamW(params, lr=0.05, **options)
    optimizer.register_step_pre_hook(clip)
    return optimizer


@pytest.mark.parametrize(
    "options", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str
)
@pytest.mark.parametrize("shape", [(4, 1), (1, 4), (2, 2)], ids=str)
@on_four_ranks
def test_gradients_and_optimizer_state_are_blocks(shape, options):
    model, reference, made = on_mesh(blocks(), *shape), blocks(), []
    start = values(reference)

    def optimizer(params):
        made.append(adam(params, **options))
        return made[-1]

    train_on_mesh(model, reference, *shape, optimizer)
    assert_trained_alike(model, reference, start)
    loss_of(model, 0, 0).backward()
    for weight in (model.up.weight, model.down.weight):
        state = made[0].state[weight]
        held = [weight, weight.grad, state["exp_avg"], state["exp_avg_sq"]]
        sizes = torch.tensor([local(t).blocks.nbytes for t in held], device=weight.device)
        dist.all_reduce(sizes)
        assert sizes.tolist() == [BLOCKS] * 4


@pytest.mark.parametrize("shape", [(4, 1), (1, 4), (2, 2), "HSDP"], ids=str)
@on_four_ranks
def test_a_step_sends_blocks_and_forms_no_dense_matrix(shape):
    model = shard(blocks(), mesh(2, 2)) if shape == "HSDP" else on_mesh(blocks(), *shape)
    optimizer = sgd(model.parameters())
    train(model, [0], optimizer, [0])
    with sk.fallbacks() as decoded:
        sent = traffic(lambda: train(model, [0], optimizer, [1]))
    assert not decoded
    # The largest of the rest are the activations of tensor parallelism.
    assert sent and max(size for _, size in sent) < DENSE / 16


@pytest.mark.parametrize("sync", [False, True])
@on_two_ranks
def test_accumulating_gradients_under_fsdp(sync):
    model, reference = shard(blocks()), blocks()
    start = values(reference)
    model.set_requires_gradient_sync(sync)
    loss_of(model, 0, dist.get_rank()).backward()
    model.set_requires_gradient_sync(True)
    (loss_of(reference, 0, 0) + loss_of(reference, 0, 1)).div(2).backward()
    assert_trained_alike(train(model, steps=[1]), alone(reference, steps=[1]), start)


@on_two_ranks
def test_a_hook_of_the_user_sees_the_dense_gradient_and_training_still_matches():
    model, reference, seen = shard(blocks()), blocks(), []
    start = values(reference)
    model.up.set_all_reduce_hook(lambda reduced: seen.append(reduced.nbytes))
    assert_trained_alike(train(model), alone(reference), start)
    assert min(seen) >= DENSE // 2


@on_two_ranks
def test_mixed_precision_reduces_in_the_dtype_that_it_is_given():
    model = shard(blocks(), mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    reference = blocks()
    for net in (model, reference):
        loss_of(net, 0, 0).backward()
    grad = model.up.weight.grad
    assert local(grad).blocks.dtype == torch.float32
    wanted = sk.materialize(reference.up.weight.grad)
    torch.testing.assert_close(sk.materialize(grad.full_tensor()), wanted, rtol=0.05, atol=1e-3)


@pytest.mark.parametrize("shape", [(4, 1), (1, 4), (2, 2)], ids=str)
@on_four_ranks
def test_a_penalty_on_the_weight_adds_to_its_blocks(shape):
    model, reference = on_mesh(blocks(), *shape), blocks()
    for net in (model, reference):
        penalty = net.up.weight.square().sum()
        penalty = penalty.full_tensor() if net is model else penalty
        (penalty + loss_of(net, 0, 0)).backward()
        sgd(net.parameters()).step()
    assert_trained_alike(model, reference, values(blocks()))


@pytest.mark.parametrize("as_view", [False, True])
@on_two_ranks
def test_the_hook_for_ddp_sends_only_the_blocks(as_view):
    model, reference = blocks(), blocks()
    start, ddp = values(reference), DDP(model, gradient_as_bucket_view=as_view)
    ddp.register_comm_hook(None, sk.block_diagonal_hook)
    sent = traffic(lambda: train(ddp))
    assert_trained_alike(model, alone(reference), start)
    biases = 4 * (128 + 64)
    assert [size for op, size in sent if "allreduce" in op] == [2 * BLOCKS + biases] * 3
