import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad, grad, gradcheck, gradgradcheck

import subclasskit as sk
from tests.samples import Flipped, Int8, LowRank, Tagged
from tests.wrappers.kinds import assert_same, every_kind, leaves, main_kinds


@sk.tensor
class ByValue(LowRank):
    pass


@sk.tensor
class Followed(LowRank):
    pass


def factored_linear(input, weight, bias=None):
    if not isinstance(weight, LowRank):
        return NotImplemented
    return F.linear(F.linear(input, weight.right), weight.left, bias)


ByValue.implements(F.linear)(factored_linear)
Followed.implements(F.linear, differentiable=True)(factored_linear)


@every_kind
def test_a_leaf_gets_the_gradient_of_its_value_and_accumulates(make):
    ours, plain = leaves(make, 3, 3)
    for t in (ours, plain, ours, plain):
        (t @ t[0]).sin().sum().backward()
    assert_same(ours.grad, plain.grad)


@every_kind
def test_double_backward(make):
    def second(t):
        (first,) = grad((t @ t).sin().sum(), t, create_graph=True)
        return grad(first.square().sum(), t)

    assert_same(*map(second, leaves(make, 3, 3)))


@every_kind
def test_gradients_reach_the_tensor_that_was_wrapped(make):
    t = torch.randn(2, 3, dtype=torch.float64, requires_grad=True)

    def fn(t):
        return sk.materialize(make(t).sin() * make(t * 2)[0])

    assert gradcheck(fn, t) and gradgradcheck(fn, t)
    fn(t).sum().backward()
    assert not sk.layers(t.grad)


@pytest.mark.parametrize("cls", [LowRank, ByValue, Followed])
@pytest.mark.parametrize("cover", [lambda w: w, Tagged], ids=["bare", "covered"])
def test_gradients_reach_fields_through_rules_and_fallback(cls, cover):
    shapes = [(2, 4), (3, 2), (2, 4)]
    inputs = [torch.randn(s, dtype=torch.float64, requires_grad=True) for s in shapes]

    def fn(x, left, right):
        w = cover(cls(left, Flipped.encode(right)))
        return sk.materialize(F.linear(x, w) + w.sum(1))

    x, left, right = inputs
    assert_same(fn(*inputs), x @ (left @ right).t() + (left @ right).sum(1))
    assert gradcheck(fn, inputs, fast_mode=True) and gradgradcheck(fn, inputs, fast_mode=True)


def test_a_differentiable_rule_needs_no_dense_value_in_backward():
    left, right = torch.randn(3, 2, requires_grad=True), torch.randn(2, 4, requires_grad=True)
    x = torch.randn(5, 4, requires_grad=True)
    with sk.strict():
        found = grad(F.linear(x, Followed(left, right)).sum(), (x, left, right))
    assert_same(found, grad(F.linear(x, left @ right).sum(), (x, left, right)))


def test_a_differentiable_rule_leaves_no_leaf_without_a_gradient():
    w = Followed(torch.randn(3, 2), torch.randn(2, 4)).requires_grad_()
    x = torch.randn(5, 4)
    F.linear(x, w).sum().backward()
    assert_same(w.grad, x.sum(0).expand(3, 4))


def test_only_the_fields_that_require_grad_get_one():
    codes, scale = torch.tensor([[1, 2]], dtype=torch.int8), torch.ones(1, 1, requires_grad=True)
    Int8(codes, scale).sum().backward()
    assert scale.grad.item() == 3


def test_changing_a_field_before_backward_is_noticed():
    left, right = torch.randn(2, 2, requires_grad=True), torch.randn(2, 2)
    loss = LowRank(left, right).sum()
    right.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_class_may_keep_its_gradient_encoded():
    @sk.tensor
    class Diagonal:
        entries: torch.Tensor

        def materialize(self):
            return self.entries.diag()

        def encode_grad(self, dense):
            return Diagonal(dense.diagonal().clone())

    w = torch.nn.Parameter(Diagonal(torch.randn(3)))
    x = torch.randn(3, 3)
    (w * x).sum().backward()
    assert type(w.grad) is Diagonal and torch.equal(w.grad.entries, x.diagonal())


@main_kinds
@pytest.mark.parametrize(
    "fn",
    [
        lambda t: torch.fft.ifft(t).abs().square() * torch.arange(3),
        lambda t: torch.polar(t.real.exp(), t.imag).imag,
        lambda t: torch.linalg.eig(t)[0].abs(),
        lambda t: torch.linalg.pinv(t).imag,
        lambda t: (t.conj() * t.conj().imag).imag,
    ],
    ids=["ifft", "polar", "eig", "pinv", "bits"],
)
def test_complex_values_and_gradients(make, fn):
    ours, plain = leaves(make, 3, 3, dtype=torch.complex128)
    assert_same(fn(ours), fn(plain))
    assert_same(grad(fn(ours).sum(), ours), grad(fn(plain).sum(), plain))


@main_kinds
def test_forward_mode(make):
    t, tangent = torch.randn(3), torch.randn(3)
    with forward_ad.dual_level():
        out = forward_ad.make_dual(make(t), tangent).sin()
        assert_same(forward_ad.unpack_dual(out).tangent, t.cos() * tangent)


@main_kinds
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(make, reentrant):
    ours, plain = leaves(make, 3, 3)
    for t in (ours, plain):
        out = torch.utils.checkpoint.checkpoint(lambda t: (t @ t).sin(), t, use_reentrant=reentrant)
        out.sum().backward()
    assert_same(ours.grad, plain.grad)


@every_kind
def test_torch_func(make):
    t, x = torch.randn(3, 3), torch.randn(4, 3)

    def loss(w, x):
        return F.linear(x, w).sin().sum()

    for transformed in [
        torch.func.grad(loss),
        torch.func.grad(loss, argnums=1),
        torch.func.vmap(loss, (0, None)),
        torch.func.vmap(torch.func.grad(loss), (None, 0)),
    ]:
        assert_same(transformed(make(t), x), transformed(t, x))


def test_torch_func_through_a_rule():
    left, right, x = torch.randn(3, 2), torch.randn(2, 4), torch.randn(4)
    gradient = torch.func.grad(lambda x, w: F.linear(x, w).sin().sum())
    assert_same(gradient(x, ByValue(left, right)), gradient(x, left @ right))


def test_wrapping_inside_torch_func_says_why_it_cannot():
    with pytest.raises(sk.SubclassError, match=r"torch\.func(.|\n)*Build the Tagged first"):
        torch.func.grad(lambda t: Tagged(t).sum())(torch.ones(2))
