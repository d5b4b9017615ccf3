import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard

import subclasskit as sk
from tests.distributed.models import (
    Role,
    assert_equal,
    assert_trained_alike,
    build,
    compile_forward,
    layers,
    mesh,
    parallelize,
    shard,
    train,
    values,
)
from tests.distributed.ranks import on_two_ranks
from tests.samples import Int8

# The sizes of the data-parallel and tensor-parallel dimensions; () is without FSDP2.
MESHES = [(), (1, 2), (2, 1)]


@pytest.mark.parametrize(
    ("kind", "shape", "compiled"),
    [(kind, shape, False) for kind in ("plain", "transparent") for shape in MESHES]
    + [("plain", shape, True) for shape in MESHES]
    + [("transparent", (1, 2), True)],
    ids=str,
)
@on_two_ranks
def test_annotations_survive_and_training_matches(kind, shape, compiled):
    model, reference, batch = build(kind), build(kind), 0
    start = values(reference)
    if shape:
        fully_shard(parallelize(model, mesh(*shape)["tp"]), mesh=mesh(*shape)["dp"])
        batch = mesh(*shape)["dp"].get_local_rank()
    else:
        parallelize(model)
    if compiled:
        compile_forward(model)
    train(model, [batch]), train(reference, range(shape[0] if shape else 1))
    assert_trained_alike(model, reference, start)
    assert isinstance(model.up.weight, DTensor) and isinstance(model.up.weight, Role)
    assert model.down.weight.placements[-1] == Shard(1)
    if not compiled:
        assert model.seen[-1] == reference.seen[-1]


@on_two_ranks
def test_compiled_code_reads_the_fields_of_an_annotated_dtensor():
    @torch.compile(backend="aot_eager", fullgraph=True)
    def scaled(weight):
        return weight * len(weight.role)

    weight = parallelize(build()).up.weight
    for weight.role in ("ab", "abc"):
        assert_equal(scaled(weight).full_tensor(), weight.full_tensor() * len(weight.role))


@on_two_ranks
def test_an_annotated_dtensor_keeps_the_dispatch_of_dtensor():
    cls = type(parallelize(build()).up.weight)
    assert cls.__torch_dispatch__.__func__ is DTensor.__torch_dispatch__.__func__
    assert cls.__torch_function__ is DTensor.__torch_function__


@pytest.mark.parametrize("kind", ["frozen", "nested", "block diagonal"])
@on_two_ranks
def test_an_encoded_weight_is_not_made_dense_without_a_word(kind):
    model = build(kind)
    before = layers(model)
    with pytest.raises(sk.SubclassError, match="dense shards"):
        parallelize(model)
    assert layers(model) == before


@pytest.mark.parametrize("with_fsdp", [False, True])
@on_two_ranks
def test_encoding_each_shard_after_parallelizing(with_fsdp):
    def encode_shard(d):
        encoded = Int8.encode(d.to_local())
        return DTensor.from_local(
            encoded, d.device_mesh, d.placements, shape=d.shape, stride=d.stride()
        )

    model = sk.wrap(parallelize(build(), mesh(1, 2)["tp"]), encode_shard, "up.weight")
    reference = sk.wrap(build(), Int8.encode, "up.weight")
    start = values(reference)
    if with_fsdp:
        shard(model, mesh(1, 2)["dp"])
    assert_trained_alike(train(model, [0]), train(reference, [0]), start)
    assert model.seen[-1] == ([] if with_fsdp else [Int8], {Role: {"role": "up.weight"}})
