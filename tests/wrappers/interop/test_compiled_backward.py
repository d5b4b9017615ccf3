"""What a compiled step saves, which gradients it takes, and tensors from outside the graph."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import subclasskit as sk
from tests.samples import Flipped, Int8, Tagged
from tests.wrappers.kinds import assert_same, leaves, main_kinds

TABLE = torch.linspace(-1, 1, 16)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(fn, backend="aot_eager"):
    return torch.compile(fn, backend=backend, fullgraph=True)


@sk.tensor
class Looked:
    codes: torch.Tensor

    def materialize(self):
        return TABLE[self.codes.long()]


@sk.tensor
class LookedByRule(Looked):
    pass


@LookedByRule.implements(F.linear)
def _(input, weight, bias=None):
    return F.linear(input, TABLE[weight.codes.long()], bias)


@sk.tensor
class Int8ByRule(Int8):
    pass


@Int8ByRule.implements(F.linear)
def _(input, weight, bias=None):
    return F.linear(input, weight.codes.to(input.dtype)) * weight.scale.squeeze(-1)


def coded(cls):
    return lambda w: cls(torch.randint(16, w.shape, dtype=torch.uint8))


@pytest.mark.parametrize(
    "encode", [Int8.encode, Int8ByRule.encode, coded(Looked), coded(LookedByRule)]
)
def test_a_compiled_step_saves_no_decoded_weight(encode):
    model = sk.wrap(nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(2))), encode)
    x, saved = torch.randn(2, 32, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        out = compiled(model, "aot_eager_decomp_partition")(x)
    assert {t.dtype.itemsize for t in saved if t.numel() == 32 * 32} == {1}
    inputs = [x, *model.parameters()]
    assert_same(torch.autograd.grad(out.sum(), inputs), torch.autograd.grad(model(x).sum(), inputs))


def with_rule(op, rule):
    @sk.tensor
    class Ruled:
        elem: torch.Tensor

    Ruled.implements(op)(rule)
    return Ruled


@pytest.mark.parametrize("inner", [lambda t: t, Flipped.encode, lambda t: Tagged(t, "x")])
def test_a_class_with_rules_takes_plain_wrapped_and_missing_gradients(inner):
    cls = with_rule(torch.cos, lambda x: x.elem.cos())
    run = compiled(lambda t: (t.sin(), t.clone()))
    for seed in (lambda t: t, cls, Flipped.encode):
        ours, plain = leaves(lambda t: cls(inner(t)), 3)
        with warnings.catch_warnings(action="error", category=sk.SubclassWarning):
            run(ours)[0].backward(seed(torch.full((3,), 2.0)))
        assert_same(ours.grad, plain.cos() * 2)


def test_rules_see_a_wrapped_gradient_and_a_plain_one_warns():
    cls = with_rule(torch.neg, lambda x: type(x)(x.elem * -3))
    run = compiled(lambda t: -t)
    ours, _ = leaves(cls, 3)
    assert_same(torch.autograd.grad(run(ours).sum(), ours)[0], torch.full((3,), -3.0))
    with pytest.warns(sk.SubclassWarning, match="plain gradient"):
        run(ours).backward(torch.ones(3))


def test_a_wrapped_gradient_of_a_plain_parameter_can_be_detached_in_place():
    layer, x = nn.Linear(2, 2), torch.randn(3, 2)
    layer(Tagged(x, "x")).sum().backward()
    assert layer.weight.grad.detach_() is layer.weight.grad
    assert_same(layer.weight.grad, x.sum(0).expand(2, 2))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older compilers fail on such a gradient")
def test_a_plain_parameter_with_a_wrapped_gradient_compiles():
    layer, x = nn.Linear(2, 2), torch.randn(3, 2)
    layer(Tagged(x, "x")).sum().backward()
    assert sk.layers(layer.weight.grad) == [Tagged]
    compiled(layer)(x).sum().backward()
    assert_same(layer.weight.grad, 2 * x.sum(0).expand(2, 2))


@main_kinds
def test_export_takes_a_wrapper_attribute(make):
    class Shift(nn.Module):
        def forward(self, x):
            return F.linear(x, self.offset) + self.offset[0] * self.offset.shape[0]

    model, x = Shift(), torch.randn(3)
    model.offset = make(torch.randn(3, 3))
    exported = torch.export.export(model, (x,)).module()
    assert sk.layers(exported(x)) == sk.layers(model(x))
    assert_same(exported(x), sk.materialize(model(x)))
