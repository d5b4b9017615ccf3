"""The fields of an annotation on a sharded parameter."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.tensor import DTensor

import subclasskit as sk
from tests.distributed.models import Net, assert_equal, load, local, loss_of, on_mesh, shard
from tests.distributed.ranks import DEVICE, on_four_ranks, on_two_ranks
from tests.samples import Int8

MESHES = [(4, 1), (1, 4), (2, 2)]


@sk.parameter
class Averaged(nn.Parameter):
    gain: float = 1.0
    ema: torch.Tensor | None = sk.field(default=None, follows=True)
    counts: torch.Tensor | None = sk.field(default=None, follows=True)


def build(seed=0, device=DEVICE):
    torch.manual_seed(seed)
    with torch.device(device):
        model = Net()
        for name in ("up.weight", "down.weight"):
            ema = torch.randn_like(model.get_parameter(name))
            sk.annotate(model, Averaged, name, ema=ema, counts=torch.randn(3))
    return model


def whole(t):
    return t.full_tensor() if isinstance(t, DTensor) else t


def fields(model):
    weights = model.up.weight, model.down.weight
    return [whole(t) for weight in weights for t in (weight.ema, weight.counts)]


def seen_by_forward(model, name):
    seen = []
    hook = model.up.register_forward_pre_hook(lambda m, _: seen.append(getattr(m.weight, name)))
    loss_of(model, 0, 0).backward()
    hook.remove()
    return whole(seen[0])


@pytest.mark.parametrize("shape", MESHES, ids=str)
@on_four_ranks
def test_a_field_of_the_same_shape_is_sharded_alike(shape):
    model = on_mesh(build(), *shape)
    for _ in range(2):
        assert_equal(fields(model), fields(build()))
        for weight in (model.up.weight, model.down.weight):
            assert weight.ema.placements == weight.placements
            assert local(weight.ema).untyped_storage().nbytes() == weight.nbytes // 4
            assert not isinstance(weight.counts, DTensor)
        assert_equal(seen_by_forward(model, "ema"), build().up.weight.ema)


@pytest.mark.parametrize("shape", MESHES, ids=str)
@on_four_ranks
def test_fields_are_checkpointed_and_resharded(shape, tmp_path):
    dcp.save(on_mesh(build(1), *shape).state_dict(), checkpoint_id=tmp_path)
    assert_equal(fields(load(build(), tmp_path, no_dist=True)), fields(build(1)))
    other = on_mesh(build(device="meta"), 2, 2).to_empty(device=DEVICE)
    assert_equal(fields(load(other, tmp_path)), fields(build(1)))
    assert other.down.weight.ema.placements == other.down.weight.placements


@pytest.mark.parametrize("shape", MESHES, ids=str)
@on_four_ranks
def test_forward_sees_a_field_that_is_set_later(shape):
    model = on_mesh(build(), *shape)
    assert seen_by_forward(model, "gain") == 1
    model.up.weight.gain = 0.5
    assert seen_by_forward(model, "gain") == 0.5
    sk.annotate(model, Averaged, "up.weight", gain=0.25)
    assert seen_by_forward(model, "gain") == model.up.weight.gain == 0.25

    model.up.weight.ema = ones = torch.ones(8, 4, device=DEVICE)
    assert model.up.weight.ema.placements == model.up.weight.placements
    assert_equal(seen_by_forward(model, "ema"), ones)
    model.up.weight.ema.mul_(3)
    assert_equal(seen_by_forward(model, "ema"), 3 * torch.ones_like(ones))


@on_two_ranks
def test_what_forward_changes_reaches_the_shards():
    def change(module, args):
        module.weight.gain += 1
        module.weight.ema.add_(1)
        module.weight.counts = module.weight.counts * 2

    model, reference = shard(build()), build()
    for net in (model, reference):
        net.up.register_forward_pre_hook(change)
        for step in range(2):
            loss_of(net, step, 0).backward()
    assert model.up.weight.gain == 3
    assert_equal(fields(model), fields(reference))
    assert isinstance(model.up.weight.ema, DTensor)


@on_two_ranks
def test_an_annotation_that_is_added_later_reaches_forward():
    model = shard(sk.preserve(Net().to(DEVICE)))
    loss_of(model, 0, 0).backward()
    sk.annotate(model, Averaged, "up.weight", gain=2.0)
    assert seen_by_forward(model, "gain") == 2


@on_two_ranks
def test_a_field_that_holds_a_wrapper_is_refused():
    model = build()
    model.up.weight.ema = Int8.encode(model.up.weight.ema)
    with pytest.raises(sk.SubclassError, match=r"(?s)would lose its Int8.*built again"):
        shard(model)
