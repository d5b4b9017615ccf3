"""Features that are tested alone elsewhere, used together and compared with plain torch."""

import copy
import dataclasses
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor

import subclasskit as sk
from tests.samples import Flipped, Int8, LowRank, Ruled, Tagged, Traced

aten = torch.ops.aten


@sk.parameter
class Sharded(nn.Parameter):
    shard_dim: int = 0


@sk.parameter
class NoDecay(nn.Parameter):
    pass


@sk.tensor
class Scaled:
    unit: Tensor
    scale: Tensor = torch.tensor(1.0)

    def materialize(self):
        return self.unit * self.scale

    @classmethod
    def encode(cls, dense):
        scale = 2 ** dense.abs().max().add(1).log2().ceil()
        return cls(dense / scale, scale)


@Scaled.implements(aten.neg.default)
def _(w):
    return Scaled(w.unit, -w.scale)


@Scaled.implements(aten.abs.default, differentiable=True)
def _(w):
    return Scaled(w.unit.abs(), w.scale)


@Scaled.implements(F.relu)
def _(w):
    return Scaled(w.unit.relu(), w.scale)


@Scaled.implements(F.linear, differentiable=True)
def _(input, weight, bias=None):
    if not isinstance(weight, Scaled):
        return NotImplemented
    out = F.linear(input, weight.unit) * weight.scale
    return out if bias is None else out + bias


@sk.tensor
class Projected(Flipped):
    def encode_grad(self, dense):
        return Projected.encode(dense)


STYLES = {
    "covered-rule": lambda t: Tagged(Ruled.encode(t), "x"),
    "differentiable-rule": Scaled.encode,
    "encoded-gradient": lambda t: Traced(Projected.encode(t)),
}


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(6, 4), nn.LayerNorm(4), nn.Linear(4, 6)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.norm(self.embed(ids)))


def reloaded(model, path):
    sk.save(model, path / "model.safetensors")
    with torch.device("meta"):
        fresh = Tied()
    sk.load(fresh, path / "model.safetensors", device=torch.get_default_device())
    return fresh


STEPS = {
    "pickle": lambda model, _: pickle.loads(pickle.dumps(model)),
    "casts": lambda model, _: model.double().float(),
    "reload": reloaded,
    "clone": lambda model, _: sk.module_clone(model, by="deepcopy"),
    "flatten": lambda model, _: sk.FlattenParamsWrapper(model),
}


@sk.observer
def log(op, args, kwargs, out, *, sink):
    sink.append(op)


def sgd(params):
    return torch.optim.SGD(params, lr=0.1, momentum=0.9)


@pytest.mark.parametrize("make", STYLES.values(), ids=STYLES)
@pytest.mark.parametrize("first", STEPS)
def test_an_annotated_wrapped_model_trains_after_any_two_steps(make, first, tmp_path):
    start, ids = Tied(), torch.tensor([[0, 3, 5], [1, 3, 2]])
    plain = copy.deepcopy(start)
    optimizer = sgd(plain.parameters())
    for _ in range(2):
        optimizer.zero_grad()
        plain(ids).square().mean().backward()
        optimizer.step()

    for second in STEPS.keys() - {first}:
        model = sk.wrap(sk.annotate(copy.deepcopy(start), Sharded, shard_dim=1), make)
        layers = sk.layers(model.head.weight)
        model = STEPS[second](STEPS[first](model, tmp_path), tmp_path)
        early = sk.ModuleOptimizer(model, sgd)
        with log(sink=[]):
            for _ in range(2):
                early.backward(model(ids).square().mean())
        for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            assert ours.shard_dim == 1 and sk.layers(ours) == layers
            assert_close(sk.materialize(ours), theirs)


def test_block_diagonal_over_int8_is_one_parameter(tmp_path):
    blocks = Int8.encode(torch.randn(2, 3, 4))
    dense = torch.block_diag(*sk.materialize(blocks)).requires_grad_()
    layer, loaded = nn.Linear(8, 6, bias=False), nn.Linear(8, 6, bias=False)
    layer.weight = Sharded(NoDecay(sk.BlockDiagonal(blocks)), shard_dim=1)
    sk.save(layer, tmp_path / "layer.safetensors")
    sk.load(loaded, tmp_path / "layer.safetensors")

    w, x = loaded.weight, torch.randn(5, 8)
    assert all(isinstance(w, c) for c in (Sharded, NoDecay, sk.BlockDiagonal, nn.Parameter))
    loaded(x).square().sum().backward()
    F.linear(x, dense).square().sum().backward()
    assert_close(sk.materialize(w.grad), dense.grad * torch.block_diag(*torch.ones(2, 3, 4)))
    sgd([w]).step()
    assert sk.layers(w) == [sk.BlockDiagonal, Int8] and w.shard_dim == 1


LAYERED = {
    "transparent": Tagged,
    "two-transparent": lambda t: Tagged(Traced(t)),
    "covered-rule": STYLES["covered-rule"],
}
WEIGHT_USES = {
    "linear": lambda m, x: m(x),
    "materialize": lambda m, x: x @ sk.materialize(m.weight),
}


@pytest.mark.parametrize("kind", LAYERED)
@pytest.mark.parametrize("trainable", [True, False])
@pytest.mark.parametrize("use", WEIGHT_USES)
def test_backward_never_uses_a_weight_that_was_written_since_forward(kind, trainable, use):
    plain, x = nn.Linear(3, 3), torch.randn(2, 3, requires_grad=True)
    model = sk.wrap(copy.deepcopy(plain), LAYERED[kind]).requires_grad_(trainable)
    out = WEIGHT_USES[use](model, x).sum()
    model.weight.detach().mul_(2)
    # The dense value of a trainable or an encoded wrapper is a copy, which the write misses.
    if use == "materialize" and (trainable or kind == "covered-rule"):
        (grad,) = torch.autograd.grad(out, x)
        (expected,) = torch.autograd.grad(WEIGHT_USES[use](plain, x).sum(), x)
        assert_close(sk.materialize(grad), expected)
    else:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            torch.autograd.grad(out, x)


@pytest.mark.parametrize("op", [torch.neg, torch.abs, F.relu])
@pytest.mark.parametrize("cover", [lambda t: t, Tagged])
def test_the_result_of_a_rule_shares_no_memory_with_its_operand(op, cover):
    plain = torch.tensor([1.0, -2.0])
    w = cover(Scaled.encode(plain))
    op(w).mul_(100).add_(1)
    assert_close(sk.materialize(w), plain)
    result = op(w)
    w.fill_(50)
    assert_close(sk.materialize(result), op(plain))


def test_nor_does_one_that_autograd_follows():
    unit = torch.tensor([1.0, -2.0], requires_grad=True)
    w = Scaled(unit, torch.tensor(3.0))
    result = w.abs().mul_(100)
    result.sum().backward()
    assert (w.tolist(), result.tolist(), unit.grad.tolist()) == ([3, -6], [300, 600], [300, -300])


def test_a_default_tensor_is_not_shared():
    first, second = Scaled(torch.ones(2)), Scaled(torch.ones(2))
    first.mul_(5)
    assert second.tolist() == Scaled(torch.ones(2)).tolist() == [1, 1]


def test_reencode_may_move_one_field_to_another():
    @sk.tensor
    class History:
        now: Tensor
        before: Tensor

        def materialize(self):
            return self.now

        def reencode(self, dense):
            return History(dense, self.now)

    w = History(torch.ones(2), torch.zeros(2)).add_(1)
    assert (w.now.tolist(), w.before.tolist()) == ([2, 2], [1, 1])

    both = torch.ones(2)
    with pytest.raises(sk.SubclassError, match="before are one tensor"):
        History(both, both).add_(1)
    assert both.tolist() == [1, 1]


def test_the_inferred_dtype_follows_the_default_one():
    @sk.tensor
    class Tenths:
        codes: Tensor

        def materialize(self):
            return self.codes * 0.1

    codes = torch.ones(2, dtype=torch.int8)
    assert Tenths(codes).dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert_close(sk.materialize(Tenths(codes)), codes * 0.1)
    finally:
        torch.set_default_dtype(torch.float32)


def test_post_init_may_set_only_fields():
    @sk.tensor
    class Stepped:
        codes: Tensor
        step = 1

        def __post_init__(self):
            self.step = 3

        def materialize(self):
            return self.codes * self.step

    with pytest.raises(sk.SubclassError, match="set `step`, which is not a field"):
        Stepped(torch.ones(2))


def test_expose_refuses_a_post_init_that_would_change_the_value():
    @sk.tensor
    class Normalized:
        unit: Tensor
        length: Tensor = dataclasses.field(init=False)

        def __post_init__(self):
            self.length = self.unit.norm()
            self.unit = self.unit / self.length

        def materialize(self):
            return self.unit * self.length

    model = sk.wrap(nn.Linear(3, 3, bias=False), lambda t: Normalized(t * 9))
    with pytest.raises(sk.SubclassError, match="__post_init__ then changes `length`"):
        sk.expose(model)
    assert [name for name, _ in model.named_parameters()] == ["weight"]


def test_a_field_that_wrappers_share_is_exposed_as_a_tie(tmp_path):
    def build():
        return nn.Sequential(nn.Linear(3, 3, bias=False), nn.Linear(3, 3, bias=False))

    left, x = torch.randn(3, 2), torch.randn(4, 3)
    model = sk.expose(sk.wrap(build(), lambda _: LowRank(left, torch.randn(2, 3))))
    sk.save(model, tmp_path / "model.safetensors")
    with torch.device("meta"):
        loaded = build()
    sk.load(loaded, tmp_path / "model.safetensors", device=torch.get_default_device())

    shared, a, b = plain = [nn.Parameter(p.detach().clone()) for p in model.parameters()]
    (x @ (shared @ a).t() @ (shared @ b).t()).square().sum().backward()
    for each in (model, loaded):
        each(x).square().sum().backward()
        assert_close([p.grad for p in each.parameters()], [p.grad for p in plain])


def test_no_other_fields_are_tied():
    plain = nn.Sequential(*(nn.Linear(2, 2) for _ in range(20)))
    model = sk.expose(sk.wrap(copy.deepcopy(plain), Tagged))
    assert_close(list(model.parameters()), list(plain.parameters()))


@pytest.mark.parametrize("cover", [lambda t: t, Tagged])
def test_a_write_that_would_resize_an_exposed_field_raises(cover):
    def of_rank(rank):
        return cover(LowRank(torch.randn(3, rank), torch.randn(rank, 3)))

    model = sk.expose(sk.wrap(nn.Linear(3, 3, bias=False), lambda _: of_rank(1)))
    model.weight = fitting = of_rank(1)
    with pytest.raises(sk.SubclassError, match="it is exposed as"):
        model.weight = of_rank(2)
    assert_close(sk.materialize(model.weight), sk.materialize(fitting))


@pytest.mark.parametrize(
    "make",
    [lambda t: Tagged(Flipped.encode(t)), lambda t: Tagged(Traced(t)), lambda t: Scaled(Scaled(t))],
)
def test_a_write_reaches_the_fields_of_nested_exposed_wrappers(make):
    model = sk.expose(sk.wrap(nn.Linear(3, 2, bias=False), make))
    nn.init.ones_(model.weight)
    model.weight.data.mul_(2)
    assert model(torch.ones(3)).tolist() == [6, 6]


def test_eight_bit_codes_are_not_exposed_as_parameters():
    @sk.tensor
    class Float8:
        codes: Tensor
        scale: Tensor

        def materialize(self):
            return self.codes.to(self.scale.dtype) * self.scale

    model = nn.Linear(3, 2, bias=False)
    sk.expose(sk.wrap(model, lambda t: Float8(t.to(torch.float8_e4m3fn), torch.ones(()))))
    assert [name for name, _ in model.named_parameters()] == ["parametrizations.weight.0.scale"]


def test_optimizer_state_has_the_class_of_a_value_from_another_library():
    plain, x = nn.Linear(3, 3), torch.randn(2, 3)
    model = sk.wrap(copy.deepcopy(plain), lambda t: Flipped.encode(TwoTensor(t, t.clone())))
    for each in (model, plain):
        each(x).sum().backward()
        torch.optim.Adam(each.parameters(), lr=0.1).step()
    assert_close(sk.materialize(model.weight.detach()).b, plain.weight)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_write_may_change_how_many_elements_a_sparse_field_stores(layout):
    @sk.tensor
    class Sparse:
        stored: Tensor

        def materialize(self):
            return self.stored.to_dense()

        @classmethod
        def encode(cls, dense):
            return cls(dense.to_sparse(layout=layout))

    w = Sparse.encode(torch.eye(3))
    row = w[0]
    assert w.add_(1).tolist() == (torch.eye(3) + 1).tolist()
    assert w.sub_(1).tolist() == torch.eye(3).tolist() and row.tolist() == [1, 0, 0]


def test_a_sparse_gradient_cannot_be_encoded():
    model = sk.wrap(nn.Embedding(4, 3, sparse=True), Projected.encode)
    with pytest.raises(sk.SubclassError, match="sparse=False"):
        model(torch.tensor([0, 2, 2])).sum().backward()


@pytest.mark.parametrize("make", [Tagged, *STYLES.values()])
def test_make_fx_does_not_take_the_fields_of_an_input_for_constants(make):
    def f(x, weight, bias):
        return sk.materialize(F.linear(x, weight, bias)) + sk.materialize(weight).sum()

    x, weight, bias = torch.randn(2, 3), torch.randn(3, 3), torch.randn(3)
    graph = make_fx(f)(x, make(torch.randn(3, 3)), make(torch.randn(3)))
    assert_close(sk.materialize(graph(x, make(weight), make(bias))), f(x, weight, bias))


def test_function_rules_run_after_a_graph_break():
    # The compiler leaves recurrent layers to eager mode.
    plain, x = nn.LSTM(3, 3), torch.randn(2, 3)
    model = sk.wrap(copy.deepcopy(plain), STYLES["covered-rule"])
    torch.compiler.reset()
    out, _ = torch.compile(model, backend="aot_eager")(x)
    # Dynamo now skips the frame through which it enters every layer of torch.nn.
    torch.compiler.reset()
    assert_close(sk.materialize(out), plain(x)[0])
