import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import subclasskit as sk
from tests.samples import Flipped, Int8, LowRank, Tagged, Traced
from tests.wrappers.kinds import KINDS, assert_same, every_kind, leaves, main_kinds


@sk.tensor
class Ruled(Flipped):
    pass


@Ruled.implements(F.linear)
def _(input, weight, bias=None):
    if not isinstance(weight, Ruled):
        return NotImplemented
    # Off by one, which shows that the rule ran.
    return F.linear(input, weight.backwards.flip(0, 1), bias) + 1


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(fn, backend="aot_eager", **options):
    return torch.compile(fn, backend=backend, fullgraph=True, **options)


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 8), nn.Linear(8, 2))


def step(model, run, x):
    out = run(x)
    return out, *torch.autograd.grad(out.square().sum(), list(model.parameters()))


def test_inductor_with_dynamic_shapes_on_nested_weights():
    plain = mlp()
    ours = copy.deepcopy(plain)
    for where, kind in [("0.*", "transparent-over-encoded"), ("2.*", "two-transparent")]:
        sk.wrap(ours, KINDS[kind], where)
    sk.wrap(ours, KINDS["encoded-over-transparent"], "3.*")
    counter = CompileCounterWithBackend("inductor")
    run = compiled(ours, counter, dynamic=True)
    for rows in (3, 5):
        x = torch.randn(rows, 4)
        assert_same(step(ours, run, x), step(plain, plain, x))
    assert counter.frame_count == 1


@every_kind
def test_a_wrapper_input_with_dynamic_shapes(make):
    def fn(t):
        return (t.t() @ t).sin() + t[0]

    counter = CompileCounterWithBackend("aot_eager")
    run = compiled(fn, counter, dynamic=True)
    for shape in [(3, 4), (5, 6)]:
        ours, plain = leaves(make, *shape)
        found, wanted = run(ours), fn(plain)
        assert sk.layers(found) == sk.layers(fn(ours))
        assert_same(found, wanted)
        assert_same(
            torch.autograd.grad(found.sum(), ours), torch.autograd.grad(wanted.sum(), plain)
        )
    assert counter.frame_count == 1


@pytest.mark.parametrize("cover", [lambda w: w, Tagged], ids=["bare", "covered"])
def test_a_rule_fires_in_the_graph(cover):
    ours = sk.wrap(mlp(), lambda t: cover(Ruled.encode(t)), "*.weight")
    x = torch.randn(3, 4)
    wanted = [sk.materialize(t) for t in step(ours, ours, x)]
    assert_same(step(ours, compiled(ours), x), wanted)


@main_kinds
def test_a_write_reaches_the_input(make):
    def fn(t):
        t[0].add_(1)
        return t.sum()

    plain = torch.randn(2, 3)
    ours = make(plain.clone())
    assert_same([compiled(fn)(ours), ours], [fn(plain), plain])


@main_kinds
def test_writing_to_an_input_that_aliases_another_raises_and_writes_nothing(make):
    def fn(t, row):
        t.add_(1)
        return row * 2

    plain = torch.randn(2, 3)
    ours = make(plain.clone())
    with pytest.raises(RuntimeError, match="aliased inputs that are mutated"):
        compiled(fn)(ours, ours[1])
    assert_same(ours, plain)


@main_kinds
def test_views_as_inputs_and_outputs(make):
    plain = torch.randn(3, 4)
    ours = make(plain.clone())
    run = compiled(lambda t: t * 2)
    assert_same(
        [run(ours[1]), run(ours[2]), run(ours.t())], [plain[1] * 2, plain[2] * 2, plain.t() * 2]
    )
    compiled(lambda t: t[1:].t())(ours).zero_()
    assert ours.tolist() == [plain[0].tolist(), [0] * 4, [0] * 4]


def test_a_wrapper_built_in_the_graph_passes_gradients_to_its_fields():
    def fn(left, right):
        return Tagged(LowRank(left, right), "x").sin()

    inputs = torch.randn(3, 2, requires_grad=True), torch.randn(2, 3, requires_grad=True)
    found, wanted = compiled(fn)(*inputs), (inputs[0] @ inputs[1]).sin()
    assert found.label == "x"
    assert_same(*(torch.autograd.grad(out.sum(), inputs) for out in (found, wanted)))


@pytest.mark.parametrize("seed", [lambda t: t, Tagged, Traced, Flipped.encode])
def test_backward_takes_any_gradient_for_a_wrapper_output_or_none(seed):
    ours, plain = leaves(Tagged, 3)
    used, _unused = compiled(lambda t: (t.sin(), t.cos()))(ours)
    gradient = torch.randn(3)
    used.backward(seed(gradient))
    assert_same(ours.grad, plain.cos() * gradient)


def test_a_class_with_rules_takes_a_plain_gradient_for_its_materialized_output():
    @sk.tensor
    class Watching(Tagged):
        pass

    Watching.implements(torch.exp)(lambda t: NotImplemented)
    ours, plain = leaves(Watching, 3)
    compiled(lambda t: sk.materialize(t.sin()))(ours).backward(torch.ones(3))
    assert_same(ours.grad, plain.cos())


def test_static_fields_and_classes_are_guarded():
    run = compiled(lambda t: t * len(t.label))
    assert [run(Tagged(torch.ones(1), label)).item() for label in ("a", "bc")] == [1, 2]

    @sk.tensor
    class Negated(Flipped):
        def materialize(self):
            return -super().materialize()

    a, b = Flipped(torch.ones(2)), Negated(torch.ones(2))
    assert a._stable_hash_for_caching() != b._stable_hash_for_caching()
    assert [compiled(torch.sum)(w).item() for w in (a, b)] == [2, -2]


def test_a_compiled_optimizer_step_writes_back():
    w = nn.Parameter(Int8.encode(torch.ones(2, 2)))
    w.grad = torch.ones(2, 2)
    torch.compile(torch.optim.SGD([w], lr=0.5).step, backend="aot_eager")()
    assert_same(w, torch.full((2, 2), 0.5))


class Materialized(nn.Sequential):
    def forward(self, x):
        return sk.materialize(super().forward(x))


@every_kind
@pytest.mark.parametrize("strict", [False, True])
def test_export(make, strict):
    plain = mlp()
    ours = Materialized(sk.wrap(copy.deepcopy(plain), make, "*.weight"))
    rows = {"x": {0: torch.export.Dim("rows")}}
    program = torch.export.export(ours, (torch.randn(3, 4),), dynamic_shapes=rows, strict=strict)
    x = torch.randn(5, 4)
    assert_same(program.module()(x), plain(x))
    if not strict:
        lowered = program.run_decompositions()
        assert not any(map(sk.layers, lowered.state_dict.values()))
        assert_same(lowered.module()(x), plain(x))
