import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import subclasskit as sk
from subclasskit import formats
from tests.distributed.models import (
    Fixed,
    Grouped,
    Listed,
    PerTensor,
    Role,
    Scaled,
    alone,
    assert_equal,
    assert_trained_alike,
    build,
    bytes_gathered,
    compile_forward,
    fixed,
    layers,
    linear,
    local,
    loss_of,
    low_rank,
    mesh,
    roles,
    shard,
    train,
    values,
)
from tests.distributed.ranks import DEVICE, on_two_ranks
from tests.samples import Flipped, Int8, Tagged

# Rows of the two weights. With one row, the second rank's shard is empty.
# test_combinations.py has the usual kinds with even shards.
SIZES = {"even": {}, "uneven": {"hidden": 7, "out": 3}, "empty": {"hidden": 8, "out": 1}}
SHARDABLE = ["plain", "transparent", "encoded", "frozen", "lossless", "nested", "per tensor"]


@sk.tensor
class Lower(torch.Tensor):
    """A write depends on where a row is, which a shard does not know."""

    entries: torch.Tensor

    def materialize(self):
        return self.entries.clone()

    @classmethod
    def encode(cls, dense):
        return cls(dense.tril())


@sk.tensor
class KeptLower(torch.Tensor):
    """As `Lower`, through a `reencode`."""

    entries: torch.Tensor

    def materialize(self):
        return self.entries.clone()

    def reencode(self, dense):
        return KeptLower(dense.tril())


@sk.tensor
class Reversed(torch.Tensor):
    """As `Flipped`, with no `encode` to try it with."""

    backwards: torch.Tensor

    def materialize(self):
        return self.backwards.flip(0)


@sk.tensor
class Fast(Int8):
    pass


@Fast.implements(F.linear)
def _(input, weight, bias=None):
    return F.linear(input, weight.codes.to(input.dtype)) * weight.scale.squeeze(-1) + bias


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [(kind, sizes) for kind in SHARDABLE for sizes in ("uneven", "empty")]
    + [(kind, "even") for kind in ("frozen", "grouped", "exposed blocks")]
    + [("fixed", "uneven"), ("masked", "uneven"), ("tagged fields", "uneven")]
    + [("listed", "uneven")],
)
@on_two_ranks
def test_shards_keep_their_values_and_train_as_one_process(kind, sizes):
    model, reference = shard(build(kind, **SIZES[sizes])), build(kind, **SIZES[sizes])
    start = values(reference)
    assert_equal(values(model), start)
    assert all(isinstance(param, DTensor) for param in model.parameters())
    assert_trained_alike(train(model), alone(reference), start)
    assert [seen for _, seen in model.seen] == [seen for _, seen in reference.seen[::2]]


@pytest.mark.parametrize("sizes", ["uneven", "empty"])
@pytest.mark.parametrize("kind", ["plain", "transparent", "lossless", "nested"])
@on_two_ranks
def test_building_on_meta_then_sharding_then_to_empty(kind, sizes):
    model, reference = (
        shard(build(kind, device="meta", **SIZES[sizes])),
        build(kind, **SIZES[sizes]),
    )
    model.to_empty(device=DEVICE)
    assert (roles(model), layers(model)) == (roles(reference), layers(reference))
    start = values(build(**SIZES[sizes]))
    with torch.no_grad():
        for param, value in zip(model.parameters(), start, strict=True):
            param.copy_(distribute_tensor(value, mesh(), param.placements))
    start = values(reference)
    assert_trained_alike(train(model), alone(reference), start)
    assert model.seen[-1][1] == {Role: {"role": "up.weight"}}
    assert model.seen[-1][0] == ([] if kind == "lossless" else reference.seen[-1][0])


@pytest.mark.parametrize(
    ("fn", "wanted"),
    [
        (Int8.encode, 64 * (256 + 4)),
        (fixed, 64 * (256 + 4)),
        (Grouped.encode, 64 * (256 + 64 * 4)),
        # Its field has the right shape, but not the right order, to be split by rows.
        (Flipped.encode, 64 * 256 * 4),
    ],
)
@on_two_ranks
def test_bytes_that_a_frozen_weight_with_uneven_shards_gathers(fn, wanted):
    assert bytes_gathered(linear(fn, 63, 256)) == wanted


@pytest.mark.parametrize(
    ("fn", "dim", "is_dense"),
    [
        (PerTensor.encode, 0, True),
        (Int8.encode, 1, True),
        (Int8.encode, 0, False),
        (Tagged, 0, False),
    ],
)
@on_two_ranks
def test_gathering_dense_values_warns(fn, dim, is_dense):
    layer = fully_shard(linear(fn, 4, 4), mesh=mesh(), shard_placement_fn=lambda _: Shard(dim))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        layer(torch.ones(2, 4, device=DEVICE))
    assert sum("gathers the dense values" in str(w.message) for w in caught) == is_dense


@on_two_ranks
def test_a_row_wise_class_is_sharded_without_decoding_the_weight():
    rows = []

    @sk.tensor
    class Counting(formats.Int4):
        def materialize(self):
            rows.append(0 if self.scale.is_meta else len(self.scale))
            return super().materialize()

    layer = linear(Counting.encode, 200, 64, trained=True)
    packed = layer.weight.packed.chunk(2)[dist.get_rank()]
    assert_equal(local(fully_shard(layer, mesh=mesh()).weight).packed, packed)
    assert max(rows) < 50


@on_two_ranks
def test_a_shard_holds_only_its_own_rows():
    layer = fully_shard(linear(Int8.encode, 7, 16), mesh=mesh())
    rows = (4, 3)[dist.get_rank()]
    fields = sk.fields_of(local(layer.weight)).values()
    assert [field.untyped_storage().nbytes() for field in fields] == [rows * 16, rows * 4]


@on_two_ranks
def test_rules_fire_on_the_gathered_weight_whose_memory_is_then_freed():
    layer, x = sk.wrap(nn.Linear(4, 7, device=DEVICE), Fast.encode, "weight"), torch.ones(2, 4)
    expected, codes = layer(x.to(DEVICE)), []
    fully_shard(layer, mesh=mesh(), reshard_after_forward=True)
    layer.register_forward_pre_hook(lambda module, args: codes.append(module.weight.codes))
    for _ in range(2):
        with sk.strict():
            assert_equal(layer(x), expected)
        assert codes[-1].untyped_storage().nbytes() == 0


@on_two_ranks
def test_zeros_do_not_pass_for_fields_that_split():
    layer = fully_shard(linear(lambda t: Flipped.encode(0 * t), 4, 4), mesh=mesh())
    value = torch.randn(4, 4, device=DEVICE)
    layer.load_state_dict({"weight": distribute_tensor(value, mesh(), [Shard(0)])})
    assert_equal(layer(torch.eye(4)), value.t())


@pytest.mark.parametrize("device", [DEVICE, "meta"])
@on_two_ranks
def test_placeholders_with_no_encode_are_gathered_as_fields_only_if_those_split(device):
    def gathered(fn):
        layer, seen = fully_shard(linear(fn, 5, 4, device=device), mesh=mesh()), []
        if device == "meta":
            layer.to_empty(device=DEVICE)
        layer.register_forward_pre_hook(lambda module, args: seen.extend(sk.layers(module.weight)))
        layer(torch.ones(4))
        return seen

    assert gathered(lambda t: fixed(0 * t)) == [Fixed]
    assert gathered(lambda t: Reversed(0 * t)) == []


@on_two_ranks
def test_compiled_code_takes_the_gathered_wrapper():
    model, reference = build("nested", hidden=7), build("nested", hidden=7)
    start = values(reference)
    fully_shard(compile_forward(model), mesh=mesh(), reshard_after_forward=True)
    assert_trained_alike(train(model), alone(reference), start)


@pytest.mark.parametrize("kind", ["plain", "encoded"])
@on_two_ranks
def test_tied_weights_stay_tied(kind):
    model, reference = build(kind, hidden=4), build(kind, hidden=4)
    for net in (model, reference):
        net.down.weight = net.up.weight
    start = values(reference)
    assert_trained_alike(train(fully_shard(model, mesh=mesh())), alone(reference), start)
    assert model.down.weight is model.up.weight


@pytest.mark.parametrize("apart", [False, True])
@on_two_ranks
def test_fields_are_gathered_only_if_the_ranks_agree_on_the_static_ones(apart):
    scale, seen = 1.0 + apart * dist.get_rank(), []
    layer = fully_shard(linear(lambda t: Scaled(torch.ones_like(t), scale), 2, 1), mesh=mesh())
    layer.register_forward_pre_hook(lambda module, args: seen.extend(sk.layers(module.weight)))
    assert layer(torch.ones(1)).tolist() == [1, 1 + apart]
    assert seen == ([] if apart else [Scaled])


@on_two_ranks
def test_a_static_field_that_changes_after_sharding_is_not_overlooked():
    layer, other = (
        fully_shard(linear(lambda t, scale=scale: Scaled(t, scale), 2, 1), mesh=mesh())
        for scale in (1.0, 2.0)
    )
    layer.load_state_dict(other.state_dict(), assign=True)
    with pytest.raises(sk.SubclassError, match="static fields of a sharded Scaled"):
        layer(torch.ones(1))


@pytest.mark.parametrize("kind", ["transparent", "frozen", "lossless"])
@on_two_ranks
def test_mixed_precision_computes_as_a_cast_model_does(kind):
    model = shard(build(kind, hidden=7), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    x = torch.randn(3, 4, device=DEVICE)
    out = model(x)
    assert_equal(
        sk.materialize(out), sk.materialize(build(kind, hidden=7).bfloat16()(x.bfloat16()))
    )
    out.sum().backward()
    assert model.up.bias.grad.dtype == torch.float32


@on_two_ranks
def test_mixed_precision_and_state_dicts_follow_the_options_of_fields():
    layer, seen = linear(Listed.encode, 7, 4), []
    layer.weight.owner = "the model"
    fully_shard(layer, mesh=mesh(), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    layer.register_forward_pre_hook(
        lambda m, _: seen.extend(t.dtype for t in (m.weight, m.weight.units[0], m.weight.scale))
    )
    layer(torch.randn(3, 4, device=DEVICE))
    assert seen == [torch.bfloat16, torch.bfloat16, torch.float32]
    state = layer.state_dict()
    assert local(state["weight"]).owner is None
    layer.load_state_dict(state)
    assert local(layer.weight).owner == "the model"


@pytest.mark.parametrize("kind", ["transparent", "encoded"])
@on_two_ranks
def test_a_cast_after_sharding_keeps_a_short_shard_encoded(kind):
    model, reference = shard(build(kind, hidden=7)).double(), build(kind, hidden=7).double()
    x = torch.randn(3, 4, dtype=torch.float64, device=DEVICE)
    assert_equal(sk.materialize(model(x)), sk.materialize(reference(x)))
    model.reshard()
    assert layers(model) == layers(reference)


@pytest.mark.parametrize("kind", ["transparent", "frozen", "lossless"])
@on_two_ranks
def test_sharding_by_columns(kind):
    model = shard(build(kind), shard_placement_fn=lambda param: Shard(param.dim() - 1))
    reference = build(kind)
    start = values(reference)
    assert_trained_alike(train(model), alone(reference), start)


@on_two_ranks
def test_offloading_to_the_cpu():
    policy = CPUOffloadPolicy(pin_memory=DEVICE == "cuda")
    model, reference = (
        shard(build("encoded", hidden=7), offload_policy=policy),
        build("encoded", hidden=7),
    )
    train(model), alone(reference)
    torch.testing.assert_close(loss_of(model, 9, 0), loss_of(reference, 9, 0))


@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}, {"fused": True}])
@pytest.mark.parametrize("kind", ["nested", "lossless"])
@on_two_ranks
def test_adam_with_clipping(kind, options):
    def adam(model):
        def clip(*_):
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)

        optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, **options)
        optimizer.register_step_pre_hook(clip)
        return optimizer

    model, reference = shard(build(kind, hidden=7)), build(kind, hidden=7)
    start = values(reference)
    train(model, optimizer=adam(model)), alone(reference, optimizer=adam(reference))
    assert_trained_alike(model, reference, start)


@on_two_ranks
def test_gradients_with_unequal_static_fields_are_reduced_together():
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.a = nn.Parameter(Tagged(torch.ones(3, device=DEVICE), "a"))
            self.b = nn.Parameter(Tagged(torch.ones(3, device=DEVICE), "b"))

        def forward(self, x):
            return sk.materialize(self.a * x) + sk.materialize(self.b * 2 * x)

    model = fully_shard(Pair(), mesh=mesh())
    model(torch.tensor(1.0 + dist.get_rank())).sum().backward()
    assert [p.grad.full_tensor().tolist() for p in (model.a, model.b)] == [[1.5] * 3, [3.0] * 3]


@on_two_ranks
def test_a_trained_weight_whose_groups_straddle_shards_is_encoded_again():
    layer = linear(Grouped.encode, 6, 3, trained=True)
    (before,) = values(layer)
    fully_shard(layer, mesh=mesh())
    assert layers(layer) == [[Grouped]]
    torch.testing.assert_close(values(layer)[0], before, rtol=0, atol=before.abs().max() / 254)
    assert_equal(layer(torch.eye(3)).detach().t(), values(layer)[0].detach())


@sk.tensor
class OwnGradient(Int8):
    def encode_grad(self, grad):
        return self.encode(grad)


def three_blocks(dense):
    return sk.BlockDiagonal.from_dense(dense, 3)


def lower_zeros(dense):
    return Lower.encode(0 * dense)


def kept_lower(dense):
    return KeptLower(dense.tril())


def first_half(dense):
    return Int8.encode(torch.cat([dense, dense]))[: len(dense)]


@pytest.mark.parametrize(
    ("fn", "trained", "device", "why"),
    [
        (low_rank, True, DEVICE, "requires grad, and LowRank has no encode"),
        (low_rank, True, "meta", "requires grad, and LowRank has no encode"),
        (three_blocks, True, DEVICE, "would cut a block.*multiple of 2, as it is over 3 ranks"),
        (OwnGradient.encode, True, DEVICE, "keeps its gradient encoded"),
        (Grouped.encode, False, DEVICE, "would round it again"),
        (lower_zeros, True, DEVICE, "encode changes a shard"),
        (Lower.encode, True, "meta", "encode changes a shard"),
        (kept_lower, True, DEVICE, "reencode changes a shard"),
        (first_half, False, DEVICE, "is a view of a Int8"),
    ],
)
@on_two_ranks
def test_a_class_that_cannot_be_sharded_says_why(fn, trained, device, why):
    layer = linear(fn, 6, 6, trained=trained, device=device)
    weight = layer.weight
    with pytest.raises(sk.SubclassError, match=f"(?s)Linear.weight.*{why}.*must be built again"):
        fully_shard(layer, mesh=mesh())
    assert layer.weight is weight
    layer = linear(fn, 6, 6, trained=trained, device=device)
    weight = layer.weight
    fully_shard(layer, mesh=mesh(), ignored_params={weight})
    assert layer.weight is weight
