"""A transparent class's `dispatch` sees every operator that has no rule."""

import pytest
import torch
import torch.nn.functional as F

import subclasskit as sk
from tests.samples import Int8, Tagged

aten = torch.ops.aten
SEEN = []


@sk.tensor
class Watched:
    elem: torch.Tensor

    @classmethod
    def dispatch(cls, op, args, kwargs):
        SEEN.append((op, [sk.layers(t) for t in sk.tensors_in(args, kwargs)]))
        if op in (aten.neg.default, aten.neg_.default):
            return op(args[0].elem)
        return NotImplemented


@Watched.implements(aten.cos)
def _(x):
    return NotImplemented if x.dim() == 2 else x.elem.cos()


@pytest.fixture(autouse=True)
def _forget():
    SEEN.clear()


def ops():
    return [op for op, _ in SEEN]


def test_declining_runs_the_operator_as_usual():
    x = torch.randn(3)
    out = Watched(x) * x
    assert [(aten.mul.Tensor, [[Watched], []])] == SEEN
    assert type(out) is Watched and torch.equal(out.elem, x * x)


def test_its_value_is_the_result_and_a_write_returns_its_target():
    w = Watched(torch.ones(3))
    assert type(-w) is torch.Tensor
    assert w.neg_() is w and w.tolist() == [-1, -1, -1]


def test_a_rule_comes_first():
    Watched(torch.ones(3)).cos()
    assert ops() == []
    Watched(torch.ones(3, 3)).cos()
    assert ops() == [aten.cos.default]


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_it_sees_the_parts_of_composite_and_foreach_operators(context):
    x, w = Watched(torch.randn(2, 4)), Int8.encode(torch.randn(3, 4))
    with context():
        F.linear(x, w)
        torch._foreach_mul_([x, x], 2.0)
    assert ops() == [aten.mm.default, aten.mul_.Scalar, aten.mul_.Scalar]


def test_it_sees_all_its_operands_under_other_layers():
    Tagged(Watched(torch.ones(2))) + Watched(Tagged(torch.ones(2)))
    assert [layers for op, layers in SEEN if op is aten.add.Tensor] == [[[Watched], [Watched]]]


def test_it_sees_backward_and_is_inherited():
    @sk.tensor
    class Child(Watched):
        pass

    x = Child(torch.randn(3)).requires_grad_()
    x.tanh().sum().backward()
    assert aten.tanh_backward.default in ops()
    torch.testing.assert_close(x.grad.elem, 1 - x.elem.tanh() ** 2)


def test_one_that_could_not_work_is_refused():
    with pytest.raises(sk.SubclassError, match="classmethod"):

        @sk.tensor
        class OnAnInstance:
            elem: torch.Tensor

            def dispatch(self, op, args, kwargs):
                return NotImplemented

    with pytest.raises(sk.SubclassError, match="never be called"):

        @sk.tensor
        class Encoded(Watched):
            def materialize(self):
                return self.elem
