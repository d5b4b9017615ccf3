"""Backward uses the values that forward saw, or raises."""

import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import subclasskit as sk
from tests.samples import Tagged
from tests.wrappers.kinds import assert_same

MODIFIED = "modified by an inplace operation"


@sk.tensor
class Scaled:
    unit: torch.Tensor
    scale: torch.Tensor

    def materialize(self):
        return self.unit * self.scale

    @classmethod
    def encode(cls, dense):
        return cls(dense / 2, torch.tensor(2.0))


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(w)
        return x @ w.materialize() if hasattr(w, "materialize") else x @ w

    @staticmethod
    def backward(ctx, grad):
        return grad @ sk.materialize(ctx.saved_tensors[0]).t(), None


MAKERS = {
    "transparent": lambda t: Tagged(t, "x"),
    "encoded": lambda t: Scaled(t, torch.tensor(2.0)),
    "encoded in transparent": lambda t: Tagged(Scaled(t, torch.tensor(2.0)), "x"),
    "encoded in encoded": lambda t: Scaled(Scaled(t, torch.tensor(2.0)), torch.tensor(3.0)),
    "transparent in encoded": lambda t: Scaled(Tagged(t, "x"), torch.tensor(2.0)),
}
USES = {
    "itself": lambda x, w: x * w,
    "transposed": F.linear,
    "a row": lambda x, w: x * w[0],
    "detached": lambda x, w: x @ w.detach(),
    "in a list": lambda x, w: torch.einsum("ij,jk", x, w),
    "by a custom function": Product.apply,
}


def innermost(w):
    while True:
        name = "elem" if isinstance(w, Tagged) else "unit"
        if not isinstance(getattr(w, name), Tagged | Scaled):
            return w, name
        w = getattr(w, name)


WRITES = {
    "to the source": lambda w, source: source.neg_(),
    "to the field": lambda w, source: getattr(*innermost(w)).neg_(),
    "by assignment": lambda w, source: setattr(*innermost(w), -source),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
@pytest.mark.parametrize("trained", [False, True])
def test_a_write_before_backward_raises_or_changes_nothing(make, write, trained):
    for name, use in USES.items():
        source, x = torch.randn(2, 2), torch.randn(2, 2, requires_grad=True)
        w = nn.Parameter(make(source), trained)
        (want,) = torch.autograd.grad(use(x, w).sum(), x)
        stale = use(x, w).sum()
        write(w, source)
        fresh = use(x, w).sum()
        try:
            assert_same(torch.autograd.grad(stale, x)[0], sk.materialize(want), msg=name)
        except (RuntimeError, sk.SubclassError) as error:
            assert MODIFIED in str(error), name
        dense = sk.materialize(w).detach()
        assert_same(torch.autograd.grad(fresh, x), torch.autograd.grad(use(x, dense).sum(), x))


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("exposed", [False, True])
def test_an_optimizer_step_before_backward_raises(exposed, foreach):
    layer = sk.wrap(nn.Linear(2, 2), Scaled.encode, "weight")
    layer = sk.expose(layer) if exposed else layer
    x = torch.ones(1, 2, requires_grad=True)
    stale = layer(x).sum()
    layer(x).sum().backward()
    torch.optim.SGD(layer.parameters(), lr=0.1, foreach=foreach).step()
    with pytest.raises((RuntimeError, sk.SubclassError), match=MODIFIED):
        torch.autograd.grad(stale, x)


def test_data_may_be_moved_out_and_back_as_in_torch():
    w, x = nn.Parameter(Scaled.encode(torch.ones(2))), torch.ones(2, requires_grad=True)
    loss = (x * w).sum()
    w.data = w.data.clone()
    loss.backward()
    assert x.grad.tolist() == [1, 1]


def test_a_later_step_in_another_thread_is_not_taken_for_an_old_one():
    w, x = Scaled.encode(torch.ones(2)), torch.ones(2, requires_grad=True)
    for _ in range(3):
        torch.autograd.grad((x * w).sum(), x)
    w.scale.mul_(3)
    thread = threading.Thread(target=lambda: (x * w).sum().backward())
    thread.start()
    thread.join()
    assert x.grad.tolist() == [3, 3]


@pytest.mark.filterwarnings("ignore::subclasskit.SubclassWarning")
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("exposed", [False, True])
@pytest.mark.parametrize("differentiable", [False, True])
def test_a_running_peak_does_not_disturb_training(differentiable, exposed, in_place):
    @sk.tensor
    class Observed:
        w: torch.Tensor
        peak: torch.Tensor

        def materialize(self):
            return self.w * 1

    @Observed.implements(F.linear, differentiable=differentiable)
    def _(input, weight, bias=None):
        with torch.no_grad():
            peak = torch.maximum(weight.peak, input.abs().max())
            if in_place:
                weight.peak.copy_(peak)
            else:
                weight.peak = peak
        return F.linear(input, weight.w, bias)

    def loss(layer):
        return checkpoint(layer, layer(x) * 9, use_reentrant=False).sum() + layer.weight.sum()

    plain, x = nn.Linear(2, 2, bias=False), torch.randn(3, 2, requires_grad=True)
    ours = nn.Linear(2, 2, bias=False)
    sk.wrap(ours, lambda _: Observed(plain.weight.detach().clone(), torch.zeros(())))
    ours = sk.expose(ours, fields="w") if exposed else ours
    assert_same(
        torch.autograd.grad(loss(ours), [x, *ours.parameters()]),
        torch.autograd.grad(loss(plain), [x, plain.weight]),
    )
    assert_same(ours.weight.peak, torch.maximum(x.abs().max(), plain(x).abs().max() * 9))


def test_a_field_that_only_some_values_read_is_checked_for_those():
    @sk.tensor
    class Switched:
        whole: torch.Tensor
        extra: torch.Tensor
        on: torch.Tensor

        def materialize(self):
            return self.whole + (self.extra if self.on else 0)

    def step(on):
        w = Switched(torch.ones(2), torch.ones(2), torch.tensor(on))
        out = torch.ones(2, requires_grad=True) * w
        w.extra.add_(1)
        out.sum().backward()

    step(False)
    with pytest.raises(sk.SubclassError, match=MODIFIED):
        step(True)


def test_a_static_field_assigned_before_backward_raises_only_if_it_changes_the_value():
    @sk.tensor
    class Times:
        unit: torch.Tensor
        factor: float
        step: int = 0

        def materialize(self):
            return self.unit * self.factor

    w, x = Times(torch.ones(2), 2.0), torch.ones(2, requires_grad=True)
    stale = (x * w).sum()
    w.step += 1
    assert torch.autograd.grad(stale, x, retain_graph=True)[0].tolist() == [2, 2]
    w.factor = 3.0
    w.factor = 4.0
    fresh = (x * w).sum()
    with pytest.raises(sk.SubclassError, match=MODIFIED):
        torch.autograd.grad(stale, x)
    assert torch.autograd.grad(fresh, x)[0].tolist() == [4, 4]
