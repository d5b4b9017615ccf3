"""Modes and annotations on a device, whose backward runs on another thread."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import subclasskit as sk
from tests.device import DEVICE

aten = torch.ops.aten


@sk.observer(modules=True)
def located(op, args, kwargs, out, *, seen):
    seen.append((op, *sk.current_module()))


@sk.mode(ops=aten.sin)
def doubled_sin(op, args, kwargs):
    return op(*args) * 2


@sk.tensor
class Halves:
    half_of: torch.Tensor

    def materialize(self):
        return self.half_of * 2


@sk.parameter
class Noted(nn.Parameter):
    note: str = ""


def ones():
    return torch.ones(2, 2, device=DEVICE, requires_grad=True)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_backward_names_the_module_of_each_operator(reentrant):
    model, seen = nn.Sequential(nn.Tanh(), nn.Sigmoid()), []
    # Each thread numbers its own nodes, and this one is to be far ahead of the device's.
    for _ in range(100):
        x = ones().neg()
    with located(seen=seen):
        x = x.sin()
        out = model(x) if reentrant is None else checkpoint(model, x, use_reentrant=reentrant)
        out.sum().backward()
    where = {op: name for op, name, backward in seen if backward}
    assert where[aten.tanh_backward.default] == "Sequential.0"
    assert where[aten.sigmoid_backward.default] == "Sequential.1"
    assert where[aten.cos.default] == ""


def test_a_backward_inside_a_forward_belongs_to_that_module():
    class Slope(nn.Module):
        def forward(self, x):
            return torch.autograd.grad(x.sin().sum(), x)[0]

    with located(seen=(seen := [])):
        Slope()(ones())
    assert (aten.cos.default, "Slope", True) in seen


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("how", ["inside", "carried", "neither"])
def test_a_checkpoint_is_recomputed_under_its_mode_or_refused(how, reentrant):
    def square_of_sin(x):
        return x.sin().square()

    x = ones()
    with doubled_sin():
        fn = sk.carry(square_of_sin) if how == "carried" else square_of_sin
        loss = checkpoint(fn, x, use_reentrant=reentrant).sum()
        if how == "inside":
            loss.backward()
    if how == "neither":
        with pytest.raises(sk.SubclassError, match="recomputed without"):
            loss.backward()
        return
    if how == "carried":
        loss.backward()
    one = torch.ones(2, 2)
    assert_close(x.grad.cpu(), 4 * one.sin() * one.cos())


def test_strict_and_fallbacks_reach_backward():
    loss = (ones() * Halves(ones().detach())).sum()
    with sk.fallbacks() as seen:
        loss.backward(retain_graph=True)
    assert seen == {aten.mul.Tensor: 1}
    with pytest.raises(sk.SubclassError, match="forbids"), sk.strict():
        loss.backward()


@pytest.mark.parametrize("wrap", [None, Halves])
@pytest.mark.parametrize("preserved", [False, True])
def test_moves_keep_annotations(wrap, preserved):
    model = sk.annotate(nn.Linear(2, 2), Noted, "weight", note="n")
    if wrap:
        sk.wrap(model, wrap, "weight")
    if preserved:
        sk.preserve(model)
    for device in (DEVICE, torch.device("cpu")):
        weight = model.to(device).weight
        assert (weight.device, sk.annotations_of(weight)) == (device, {Noted: {"note": "n"}})


@pytest.mark.parametrize("make", [doubled_sin, lambda: located(seen=[])])
def test_a_foreach_write_between_forward_and_backward_is_noticed(make):
    weight = ones()
    loss = weight.square().sum()
    with make(), torch.no_grad():
        torch._foreach_mul_([weight], 2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
