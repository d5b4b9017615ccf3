"""A sharded model on the meta device is filled from a file, one part of one tensor at a time."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.fsdp import fully_shard

import subclasskit as sk
from subclasskit import formats
from tests.distributed import test_fields
from tests.distributed.models import (
    Net,
    assert_equal,
    assert_trained_alike,
    build,
    layers,
    load,
    loss_of,
    mesh,
    on_mesh,
    roles,
    shard,
    train_on_mesh,
    values,
)
from tests.distributed.ranks import DEVICE, on_four_ranks, on_two_ranks


def saved(model, folder, ordinary=False):
    path = folder / "model.safetensors"
    if dist.get_rank() == 0:
        save_file(model.state_dict(), path) if ordinary else sk.save(model, path)
    dist.barrier()
    return path


@pytest.mark.parametrize("shape", [(4, 1), (2, 2)], ids=str)
@pytest.mark.parametrize(
    "kind", ["transparent", "Int8", "trained Int4", "read-only", "adapted", "block diagonal"]
)
@on_four_ranks
def test_an_encoded_file_loads_exactly_and_trains(kind, shape, tmp_path):
    source, model = build(kind, seed=1), on_mesh(build(kind, device="meta"), *shape)
    before, start = list(model.parameters()), values(source)
    sk.load(model, saved(source, tmp_path), device=DEVICE)
    assert all(now is old for now, old in zip(model.parameters(), before, strict=True))
    assert_equal(values(model), start)
    train_on_mesh(model, source, *shape)
    assert_trained_alike(model, source, start)


@pytest.mark.parametrize("ordinary", [True, False])
@pytest.mark.parametrize("device", ["meta", DEVICE])
@pytest.mark.parametrize("kind", ["plain", "nested"])
@on_four_ranks
def test_a_dense_file_is_encoded_into_uneven_shards(kind, device, ordinary, tmp_path):
    sizes = {"hidden": 7, "out": 3}
    model, wanted = shard(build(kind, device=device, **sizes)), build(kind, seed=1, **sizes)
    if device != "meta":
        # This leaves the gathered parameters in the root.
        loss_of(model, 0, 0)
    sk.load(model, saved(build(seed=1, **sizes), tmp_path, ordinary), device=DEVICE)
    assert_equal(values(model), values(wanted))
    assert (layers(model), roles(model)) == (layers(wanted), roles(wanted))
    assert_equal(loss_of(model, 0, 0), loss_of(wanted, 0, 0))


@pytest.mark.parametrize("encoded", [False, True])
@pytest.mark.parametrize("through", ["sk.load", "dcp.load"])
@on_four_ranks
def test_no_rank_makes_more_than_its_part_of_a_dense_weight(through, encoded, tmp_path):
    sizes, largest = {"width": 256, "hidden": 256, "out": 256}, [0]

    @sk.observer
    def watch(op, args, kwargs, out):
        given = {t.untyped_storage() for t in sk.tensors_in(args) if type(t) is torch.Tensor}
        for t in sk.tensors_in(out):
            if type(t) is torch.Tensor and not t.is_meta and t.untyped_storage() not in given:
                largest.append(t.untyped_storage().nbytes())

    source = build("Int4", seed=1, **sizes) if encoded else build(seed=1, **sizes)
    model = shard(build("Int4", device="meta", **sizes))
    if through == "sk.load":
        path = saved(source, tmp_path, not encoded)
        with watch():
            sk.load(model, path, device=DEVICE)
    else:
        dcp.save(shard(source).state_dict(), checkpoint_id=tmp_path)
        with watch():
            load(model.to_empty(device=DEVICE), tmp_path)
    assert 0 < max(largest) <= 4 * 256 * 256 // 4
    assert_equal(values(model), values(build("Int4", seed=1, **sizes)))


@pytest.mark.parametrize("ordinary", [True, False])
@on_two_ranks
def test_fields_that_follow_are_sharded_as_they_load(ordinary, tmp_path):
    model, source = shard(test_fields.build(device="meta")), test_fields.build(1)
    sk.load(model, saved(source, tmp_path, ordinary), device=DEVICE)
    assert model.up.weight.ema.placements == model.up.weight.placements
    assert_equal(test_fields.fields(model), test_fields.fields(source))


def quantized(group_size=None, tied=False):
    model = Net(64, 64, 64).to(DEVICE)
    model.down.weight = model.up.weight if tied else model.down.weight
    if group_size is None:
        return model
    return sk.wrap(model, lambda w: formats.Int4.encode(w, group_size), "*.weight")


@pytest.mark.parametrize(
    ("in_file", "in_model", "why"),
    [
        ({"group_size": 32}, {}, "a shard cannot change its class"),
        ({"group_size": 16}, {"group_size": 32}, "would round it again"),
        ({"tied": True}, {}, "not tied as it is in the file"),
        ({}, {"tied": True}, "not tied as it is in the file"),
        ({"group_size": 32, "exposed": True}, {"group_size": 32}, "is exposed in the file"),
    ],
)
@on_two_ranks
def test_a_file_that_the_shards_cannot_take_changes_nothing(in_file, in_model, why, tmp_path):
    exposed = in_file.pop("exposed", False)
    source, model = quantized(**in_file), fully_shard(quantized(**in_model), mesh=mesh())
    before = values(model)
    with pytest.raises(sk.SubclassError, match=why):
        sk.load(model, saved(sk.expose(source) if exposed else source, tmp_path))
    assert_equal(values(model), before)
