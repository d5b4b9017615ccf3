"""`F.linear` on a weight with no rule is taken in one piece, which nobody may be able to tell."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import subclasskit as sk
from tests.samples import Flipped, Int8, Tagged

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def _after_a_first_product():
    F.linear(torch.ones(2, 2), Int8.encode(torch.ones(2, 2)))


def fresh():
    @sk.tensor
    class Fresh(Flipped):
        pass

    return Fresh


WEIGHTS = {
    "int8": Int8.encode,
    "transposed": lambda t: Int8.encode(t.t().contiguous()).t(),
    "sliced": lambda t: Int8.encode(t.repeat(2, 1))[2:7],
    "nested": lambda t: Flipped.encode(Int8.encode(t)),
    "vector": lambda t: Int8.encode(t[0]),
}


@pytest.mark.parametrize("kind", WEIGHTS)
@pytest.mark.parametrize("shape", [(4,), (3, 4), (2, 3, 4), (0, 4)])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_it_gives_the_dense_result(kind, shape, mode):
    w, x = WEIGHTS[kind](torch.randn(5, 4)), torch.randn(shape)
    for bias in (None, torch.randn(5)) if w.dim() == 2 else (None,):
        with mode():
            out = F.linear(x, w, bias)
        assert type(out) is torch.Tensor
        assert torch.equal(out, F.linear(x, sk.materialize(w), bias))


def test_it_makes_no_trip_through_dispatch(monkeypatch):
    cls = fresh()
    w, x = cls.encode(torch.randn(5, 4)), torch.randn(3, 4)
    expected = F.linear(x, w.materialize())
    monkeypatch.setattr(cls, "__torch_dispatch__", classmethod(lambda *args: 1 / 0))
    assert torch.equal(F.linear(x, w), expected)


def test_trackers_and_modes_see_the_parts():
    class Seen(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            ops.append(op)
            return op(*args, **(kwargs or {}))

    w, x, ops = Int8.encode(torch.randn(5, 4)), torch.randn(3, 4), []
    with Seen():
        F.linear(x, w)
    assert ops == [aten.t.default, aten.mm.default]
    with sk.fallbacks() as counted:
        F.linear(x, w)
    assert sum(counted.values()) == 1
    with sk.strict(), pytest.raises(sk.SubclassError):
        F.linear(x, w)


def test_autocast_autograd_and_a_wrapped_bias_still_apply():
    w, x = Int8.encode(torch.randn(5, 4)), torch.randn(3, 4)
    with torch.autocast(x.device.type, torch.bfloat16):
        assert F.linear(x, w).dtype == torch.bfloat16
    assert sk.layers(F.linear(x, w, Tagged(torch.randn(5)))) == [Tagged]
    F.linear(x.requires_grad_(), w).sum().backward()
    torch.testing.assert_close(x.grad, w.materialize().sum(0).expand(3, 4))


def test_a_rule_that_comes_later_fires():
    cls = fresh()
    w, x = cls.encode(torch.randn(5, 4)), torch.randn(3, 4)
    F.linear(x, w)
    cls.implements(aten.t)(lambda w: cls.encode(x.new_zeros(4, 5)))
    assert not F.linear(x, w).any()


def test_a_custom_function_notices_a_changed_field():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(w)
            return F.linear(x, w)

        @staticmethod
        def backward(ctx, grad):
            return F.linear(grad, *ctx.saved_tensors), None

    w = Int8.encode(torch.randn(4, 4))
    out = Product.apply(torch.randn(3, 4, requires_grad=True), w)
    w.scale.mul_(2)
    with pytest.raises(sk.SubclassError, match="modified by an inplace operation"):
        out.sum().backward()
