import subprocess
import sys

import pytest
import torch
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import subclasskit as sk
from tests.distributed.models import mesh
from tests.distributed.ranks import DEVICE, ROOT, SECONDS, on_two_ranks

WHOLE = Replicate()


def compare(shapes, placements, over=None, product=sk.block_diag_addmm):
    """Checks values and gradients against dense torch. Returns the DTensors and the collectives."""
    plain = [s and torch.randn(s, device=DEVICE, requires_grad=True) for s in shapes]
    bias, X, W = plain
    wanted = X @ torch.block_diag(*W) + (0 if bias is None else bias)
    seed = torch.randn_like(wanted)
    wanted.backward(seed)

    over = over or mesh()
    split = [
        None if t is None else distribute_tensor(t.detach(), over, [p] * over.ndim).requires_grad_()
        for t, p in zip(plain, placements, strict=True)
    ]
    with CommDebugMode() as forward:
        out = product(*split)
    seed = distribute_tensor(seed, over, out.placements)
    with CommDebugMode() as backward:
        out.backward(seed)
    torch.testing.assert_close(out.full_tensor(), wanted)
    for ours, theirs in zip(split, plain, strict=True):
        if ours is not None:
            torch.testing.assert_close(ours.grad.full_tensor(), theirs.grad)
    return out, split, forward.get_total_counts() + backward.get_total_counts()


@pytest.mark.parametrize("rows", [(), (5,), (2, 5)])
@pytest.mark.parametrize("bias", [None, (8,)])
@on_two_ranks
def test_splitting_by_blocks_needs_no_communication(bias, rows):
    features = Shard(len(rows))
    out, (_, X, W), collectives = compare(
        [bias, (*rows, 12), (4, 3, 2)], [Shard(0), features, Shard(0)]
    )
    assert collectives == 0
    assert (out.placements, X.grad.placements) == ((features,), (features,))
    assert W.grad.placements == (Shard(0),)


@on_two_ranks
def test_splitting_by_rows_leaves_a_weight_gradient_to_be_summed():
    out, (_, _, W), collectives = compare([(8,), (5, 12), (4, 3, 2)], [WHOLE, Shard(0), WHOLE])
    assert (collectives, out.placements, W.grad.placements) == (0, (Shard(0),), (Partial(),))


@pytest.mark.parametrize(
    ("bias", "blocks"), [((2,), 1), ((1,), 3), ((6, 6), 3), ((6, 1), 4), ((8,), 4), ((6, 8), 4)]
)
@on_two_ranks
def test_every_placement_gives_the_dense_result(bias, blocks):
    for of_X in (WHOLE, Shard(0), Shard(1)):
        for of_W in (WHOLE, Shard(0), Shard(2)):
            compare([bias, (6, 2 * blocks), (blocks, 2, 2)], [Shard(0), of_X, of_W])


@pytest.mark.parametrize("blocks", [2, 3])
@on_two_ranks
def test_a_mesh_of_two_dimensions(blocks):
    shapes = [None, (5, 2 * blocks), (blocks, 2, 2)]
    _, _, collectives = compare(shapes, [None, Shard(1), Shard(0)], mesh(1, 2))
    assert (collectives == 0) == (blocks == 2)


@on_two_ranks
def test_compiled():
    product = torch.compile(sk.block_diag_addmm, backend="aot_eager", fullgraph=True)
    X = distribute_tensor(torch.randn(5, 12, device=DEVICE), mesh(), [Shard(1)])
    W = distribute_tensor(torch.randn(4, 3, 2, device=DEVICE), mesh(), [Shard(0)])
    out = product(None, X, W)
    assert out.placements == (Shard(1),)
    wanted = X.full_tensor() @ torch.block_diag(*W.full_tensor())
    torch.testing.assert_close(out.full_tensor(), wanted)


HAS_RULE = """
import sys, torch, subclasskit
assert "torch.distributed.tensor" not in sys.modules
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from torch.distributed import HashStore, init_process_group
init_process_group("gloo", store=HashStore(), rank=0, world_size=1)
mesh, X, W = init_device_mesh("cpu", (1,)), torch.randn(3, 4), torch.randn(2, 2, 2)
shards = distribute_tensor(X, mesh, [Shard(1)]), distribute_tensor(W, mesh, [Shard(0)])
with torch.inference_mode():
    out = torch.ops.subclasskit.block_diag_addmm(None, *shards)
torch.testing.assert_close(out.full_tensor(), X @ torch.block_diag(*W))
"""


def test_the_rule_is_there_if_dtensor_is_imported_last():
    # The ranks import it first.
    subprocess.run([sys.executable, "-c", HAS_RULE], check=True, timeout=SECONDS, cwd=ROOT)
