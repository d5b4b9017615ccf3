"""Backward uses the values that forward saw, or raises as torch does."""

import pytest
import torch
from torch import nn

import subclasskit as sk
from tests.flat.models import adamw, batch, each_leaf, grads, loss_of, mlp, pair


def stale():
    return pytest.raises(RuntimeError, match="modified by an inplace operation")


METHODS = {
    "-=": lambda t: t.__isub__(1),
    "copy_": lambda t: t.copy_(torch.ones_like(t)),
    "setitem": lambda t: t.__setitem__(0, 1.0),
    "init": nn.init.zeros_,
}
OTHERS = {
    "view": lambda t: t[:3].zero_(),
    "detach": lambda t: t.detach().neg_(),
    "out=": lambda t: torch.neg(t, out=t),
    "foreach": lambda t: torch._foreach_mul_([t], 2.0),
    "data": lambda t: setattr(t, "data", torch.ones_like(t)),
}
WRITES = METHODS | OTHERS


@each_leaf
@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_a_buffer_fails_only_the_earlier_graph(leaf, write):
    model = sk.FlattenParamsWrapper(mlp(), leaf=leaf)
    before = loss_of(model)
    with torch.no_grad():
        WRITES[write](model.flat_param0)
    penalty = sum(p.square().sum() for p in model.parameters())
    (penalty + loss_of(model)).backward()
    with stale():
        before.backward()


@each_leaf
@pytest.mark.parametrize("write", METHODS)
def test_a_method_of_the_buffer_is_noticed_without_the_wrapper(leaf, write):
    model = sk.FlattenParamsWrapper(mlp(), leaf=leaf)
    loss = loss_of(model.module)
    with torch.no_grad():
        METHODS[write](model.flat_param0)
    with stale():
        loss.backward()


@pytest.mark.parametrize("write", [*METHODS, "load", "foreach step", "fused step"])
def test_a_write_to_a_member_fails_a_graph_that_saved_the_buffer(write):
    model = sk.FlattenParamsWrapper(mlp(), leaf="flat")
    loss_of(model).backward()
    penalty = model.flat_param0.square().sum()
    if write == "load":
        model.load_state_dict(mlp().state_dict())
    elif write.endswith("step"):
        adamw(model.parameters(), **{write.split()[0]: True}).step()
    else:
        with torch.no_grad():
            METHODS[write](model[0].bias)
    with stale():
        penalty.backward()


@each_leaf
def test_a_write_to_a_member_that_was_not_saved_is_harmless(leaf):
    plain, model = pair(mlp(), leaf)
    for each in plain, model:
        loss = loss_of(each)
        with torch.no_grad():
            each[3].bias.zero_()
        loss.backward()
    torch.testing.assert_close(grads(model), grads(plain))


@each_leaf
def test_a_replacement_does_not_reach_an_earlier_graph(leaf):
    model = sk.FlattenParamsWrapper(mlp(), leaf=leaf)
    loss = loss_of(model)
    model.load_state_dict(mlp().state_dict(), assign=True)
    with stale():
        loss.backward()


def test_linking_between_forward_and_backward_raises():
    module = mlp()
    loss = module(batch(0)).sum()
    model = sk.FlattenParamsWrapper(module, leaf="flat")
    with pytest.raises(sk.SubclassError, match="between forward and backward"):
        loss.backward()
    loss_of(model).backward()
    assert model.flat_param0.grad.any()
