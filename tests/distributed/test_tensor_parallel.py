import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import subclasskit as sk
from subclasskit import formats
from tests.distributed.models import (
    FORMATS,
    Grouped,
    Net,
    Role,
    assert_equal,
    assert_trained_alike,
    build,
    compile_forward,
    layers,
    linear,
    local,
    low_rank,
    mesh,
    on_mesh,
    parallelize,
    shard,
    train,
    train_on_mesh,
    values,
)
from tests.distributed.ranks import DEVICE, on_four_ranks, on_two_ranks
from tests.samples import Flipped, Int8, LowRank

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
    assert model.seen[-1] == ([Int8], {Role: {"role": "up.weight"}})


EXACT = ["frozen", "lossless", "per tensor", "fixed", "masked", "read-only", "exposed", "adapted"]


@pytest.mark.parametrize("shape", [(1, 4), (2, 2)], ids=str)
@pytest.mark.parametrize("kind", [*FORMATS, "trained Int4", *EXACT, "tagged fields"])
@on_four_ranks
def test_weights_stay_encoded_and_train_as_one_process(kind, shape):
    # Tensor parallelism takes the values of its first rank.
    model = build(kind, seed=mesh(*shape)["tp"].get_local_rank())
    reference = build(kind)
    start = values(reference)
    assert_equal(values(on_mesh(model, *shape)), start)
    train_on_mesh(model, reference, *shape)
    assert_trained_alike(model, reference, start)
    if kind not in ("lossless", "per tensor", "read-only") or shape[0] == 1:
        assert model.seen[-1] == reference.seen[-1]


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("style", [ColwiseParallel, RowwiseParallel])
@on_two_ranks
def test_a_shard_is_slices_of_the_fields_and_the_weight_is_never_decoded(name, style):
    decoded = []

    @sk.tensor
    class Counting(getattr(formats, name)):
        def materialize(self):
            dense = super().materialize()
            decoded.append(0 if dense.is_meta else len(dense))
            return dense

    layer = linear(Counting.encode, 200, 64)
    whole = sk.fields_of(layer.weight)
    parallelize_module(layer, mesh(), style())
    assert max(decoded) < 50
    for key, got in sk.fields_of(local(layer.weight)).items():
        if torch.is_tensor(got):
            is_cut = (name, key, style) != ("Int8", "scale", RowwiseParallel)
            wanted = whole[key].chunk(2, int(style is RowwiseParallel))
            assert_equal(got, wanted[dist.get_rank()] if is_cut else whole[key])
            assert got.untyped_storage().nbytes() == got.nbytes


@sk.tensor
class Fast(formats.Int8):
    pass


@Fast.implements(F.linear)
def _(input, weight, bias=None):
    out = F.linear(input, weight.codes.to(input.dtype)) * weight.scale.squeeze(-1)
    return out if bias is None else out + bias


@pytest.mark.parametrize("shape", [(1, 4), (2, 2)], ids=str)
@on_four_ranks
def test_a_rule_runs_on_each_shard(shape):
    model, x = sk.wrap(build(), Fast.encode, "*.weight"), torch.randn(3, 4, device=DEVICE)
    wanted = model(x)
    on_mesh(model, *shape)
    with torch.no_grad(), sk.strict():
        torch.testing.assert_close(model(x), wanted)


def assert_kernels_run_on_each_shard(name, shape):
    def make():
        torch.manual_seed(0)
        # Every shard is 256 x 256, so that one kernel serves both layers.
        net = Net(256 * shape[1], 256, 256).to(DEVICE).requires_grad_(False)
        return sk.wrap(net, getattr(formats, name).encode, "*.weight")

    x, dense = torch.randn(1, 256, device=DEVICE, requires_grad=True), sk.unwrap(make())
    model = on_mesh(make(), *shape)
    with sk.strict():
        got = model(x)
        (grad,) = torch.autograd.grad(got.sum(), x)
    torch.testing.assert_close(got, dense(x))
    torch.testing.assert_close(grad, torch.autograd.grad(dense(x).sum(), x)[0])


@pytest.mark.parametrize("shape", [(1, 4), (2, 2)], ids=str)
@on_four_ranks
def test_generated_kernels_run_on_each_shard(shape):
    assert_kernels_run_on_each_shard("Int4", shape)


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "Int4"])
@on_two_ranks
def test_the_kernels_of_the_other_formats_run_on_each_shard(name):
    assert_kernels_run_on_each_shard(name, (1, 2))


@on_two_ranks
def test_a_write_encodes_each_part_of_a_row_with_a_scale_of_its_own():
    layer = parallelize_module(linear(formats.Int8.encode, 4, 8), mesh(), RowwiseParallel())
    value = torch.randn(4, 8, device=DEVICE)
    layer.weight.copy_(distribute_tensor(value, mesh(), [Shard(1)]))
    wanted = torch.cat([sk.materialize(formats.Int8.encode(t)) for t in value.chunk(2, 1)], 1)
    assert_equal(values(layer), [wanted])
    torch.testing.assert_close(layer(torch.eye(8).chunk(2, 1)[dist.get_rank()]), wanted.t())


def rank_one(dense):
    return LowRank(dense[:, :1].clone(), dense[:1].clone())


@pytest.mark.parametrize("rows", [7, 1])
@pytest.mark.parametrize("fn", [formats.Int4.encode, Int8.encode, rank_one])
@on_two_ranks
def test_uneven_shards(fn, rows):
    layer, x = linear(fn, rows, 32), torch.randn(3, 32)
    wanted, before = layer(x.to(DEVICE)), layers(layer)
    parallelize_module(layer, mesh(), ColwiseParallel(output_layouts=Replicate()))
    assert layers(layer) == before
    torch.testing.assert_close(layer(x), wanted)


@pytest.mark.parametrize("exposed", [False, True])
@pytest.mark.parametrize("style", [ColwiseParallel, RowwiseParallel])
@on_two_ranks
def test_an_embedding(style, exposed):
    def make():
        torch.manual_seed(0)
        layer = sk.wrap(nn.Embedding(10, 64, device=DEVICE), formats.Int4.encode)
        return sk.expose(layer) if exposed else layer

    layer, reference, index = make(), make(), torch.tensor([[0, 9, 4, 5]], device=DEVICE)
    options = {"input_layouts": Replicate(), "output_layouts": Replicate()}
    parallelize_module(layer, mesh(), style(**options))
    assert sk.layers(local(layer.weight)) == [formats.Int4]
    assert_equal(layer(index), reference(index))
    for each in (layer, reference):
        each(index).square().sum().backward()
    (ours,), (theirs,) = layer.parameters(), reference.parameters()
    torch.testing.assert_close(ours.grad.full_tensor(), theirs.grad)


@pytest.mark.parametrize("kind", ["read-only", "exposed"])
@on_two_ranks
def test_replicating_a_module_copies_the_fields(kind):
    model = distribute_module(build(kind, seed=dist.get_rank()), mesh())
    assert_equal(values(model), values(build(kind)))
    assert layers(model) == layers(build(kind))


@pytest.mark.parametrize("kind", ["Int4", "exposed", "block diagonal"])
@on_two_ranks
def test_compiled_shards(kind):
    model, reference = compile_forward(parallelize(build(kind))), build(kind)
    start = values(reference)
    assert_trained_alike(train(model, [0]), train(reference, [0]), start)


@sk.tensor
class Doubled(LowRank):
    """Its rule has a gradient that `materialize` does not give."""


@Doubled.implements(F.linear, differentiable=True)
def _(input, weight, bias=None):
    out = input @ (2 * weight.right - weight.right.detach()).T @ weight.left.T
    return out if bias is None else out + bias


@on_two_ranks
def test_a_differentiable_rule_of_an_exposed_weight_is_followed():
    def make():
        return sk.expose(
            sk.wrap(build(), lambda t: Doubled(**sk.fields_of(low_rank(t))), "*.weight")
        )

    model, reference = parallelize(make()), make()
    start = values(reference)
    assert_trained_alike(train(model, [0]), train(reference, [0]), start)


@on_two_ranks
def test_an_exposed_field_that_layers_share_stays_one_parameter():
    right = torch.randn(2, 4, device=DEVICE)

    def make():
        model = nn.Sequential(*(nn.Linear(4, 4, device=DEVICE) for _ in range(2)))
        return sk.expose(sk.wrap(model, lambda t: LowRank(t[:, :2].clone(), right), "*.weight"))

    model = parallelize_module(make(), mesh(), {"*": ColwiseParallel()})
    first, second = (layer.parametrizations.weight[0].right for layer in model)
    assert first is second
    with pytest.raises(sk.SubclassError, match="splits it in another way"):
        parallelize_module(make(), mesh(), {"0": ColwiseParallel(), "1": RowwiseParallel()})


@on_four_ranks
def test_an_exposed_weight_is_not_built_from_the_shards_of_fsdp():
    with pytest.raises(sk.SubclassError, match="after unshard"):
        _ = on_mesh(build("exposed"), 2, 2).up.weight


@pytest.mark.parametrize("spread", [parallelize, shard])
@on_two_ranks
def test_sharded_fields_are_not_put_back_into_one_parameter(spread):
    model = spread(build("exposed"))
    for undo in (sk.unexpose, sk.unwrap):
        with pytest.raises(sk.SubclassError, match=r"are sharded|before it is sharded"):
            undo(model)
    assert_equal(values(model), values(build("exposed")))


@on_two_ranks
def test_distribute_tensor_alone_says_that_its_shards_are_dense():
    w = Int8.encode(torch.randn(4, 4, device=DEVICE))
    with pytest.warns(sk.SubclassWarning, match="dense shards of a Int8"):
        shards = distribute_tensor(w, mesh(), [Shard(0)])
    assert_equal(shards.full_tensor(), sk.materialize(w))


@pytest.mark.parametrize("source", [1, None])
@pytest.mark.parametrize("style", [ColwiseParallel, RowwiseParallel])
@on_two_ranks
def test_the_values_are_those_of_the_source_rank(style, source):
    def make(seed):
        torch.manual_seed(seed)
        return sk.wrap(nn.Linear(8, 5, bias=False, device=DEVICE), Int8.encode)

    layer = parallelize_module(make(dist.get_rank()), mesh(), style(), src_data_rank=source)
    whole = sk.materialize(make(dist.get_rank() if source is None else source).weight)
    wanted = whole.chunk(2, int(style is RowwiseParallel))[dist.get_rank()]
    assert_equal(sk.materialize(local(layer.weight)), wanted)
    assert layers(layer) == [[Int8]]


@pytest.mark.parametrize(
    "placements", [(Replicate(), Shard(0)), (Shard(0), Replicate()), (Shard(0), Shard(1))], ids=str
)
@on_four_ranks
def test_a_partition_function_on_a_mesh_of_two_dimensions(placements):
    def partition(name, module, over):
        module.weight = nn.Parameter(distribute_tensor(module.weight, over, placements))

    def make(seed):
        torch.manual_seed(seed)
        return sk.wrap(nn.Linear(8, 5, bias=False, device=DEVICE), Int8.encode)

    layer = distribute_module(make(dist.get_rank()), mesh(2, 2), partition)
    assert_equal(values(layer), values(make(0)))
    assert layers(layer) == [[Int8]]


@on_two_ranks
def test_a_shard_that_is_not_registered_has_no_values():
    def partition(name, module, over):
        distribute_tensor(module.weight, over, [Shard(0)]).sum()

    with pytest.raises(sk.SubclassError, match="register_parameter"):
        distribute_module(linear(Int8.encode, 4, 4), mesh(), partition)


def three_blocks(dense):
    return sk.BlockDiagonal.from_dense(dense, 3)


@pytest.mark.parametrize("device", [DEVICE, "meta"])
@pytest.mark.parametrize(
    ("fn", "columns", "why"),
    [
        (formats.Int4.encode, 96, "multiple of 32, as it is over 3 ranks"),
        (formats.NF4.encode, 96, "multiple of 32, as it is over 3 ranks"),
        (formats.MXFP8.encode, 160, "multiple of 32, as it is over 5 ranks"),
        (three_blocks, 12, "multiple of 4, as it is over 3 ranks"),
        (Grouped.encode, 6, "round it again. No size"),
    ],
    ids=["Int4", "NF4", "MXFP8", "blocks", "straddling"],
)
@on_two_ranks
def test_fields_that_do_not_split_say_which_sizes_would(fn, columns, why, device):
    layer = linear(fn, 12, columns, trained=True, device=device)
    weight = layer.weight
    with pytest.raises(sk.SubclassError, match=f"(?s)Linear.weight.*{why}.*must be built again"):
        parallelize_module(layer, mesh(), RowwiseParallel())
    assert layer.weight is weight


@on_two_ranks
def test_a_refused_exposed_layer_is_still_exposed():
    layer, x = sk.expose(linear(Flipped.encode, 4, 4)), torch.randn(4, device=DEVICE)
    wanted = layer(x)
    with pytest.raises(sk.SubclassError, match="they are exposed"):
        parallelize_module(layer, mesh(), ColwiseParallel())
    assert_equal(layer(x), wanted)
