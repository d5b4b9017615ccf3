"""Interrupts, modes and deletion leave a flat model whole."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn

import subclasskit as sk
from tests.flat.interrupts import interrupted
from tests.flat.models import (
    NoDecay,
    adamw,
    assert_linked,
    assert_same,
    each_leaf,
    grads,
    loss_of,
    mlp,
    pair,
    train,
)


@sk.tensor
class Outer:
    elem: torch.Tensor


@sk.tensor
class Inner:
    elem: torch.Tensor


def trained_once():
    torch.manual_seed(0)
    model = nn.Linear(5, 2)
    model.bias.register_hook(lambda grad: 2 * grad)
    loss_of(model).backward()
    return model


def assert_goes_on_like(model, plain):
    assert_same(model, plain)
    loss_of(model).backward()
    torch.testing.assert_close(grads(model), {k: 2 * g for k, g in grads(plain).items()})


def assert_ordinary(model):
    assert all(type(p) is nn.Parameter and p.is_leaf and not vars(p) for p in model.parameters())
    assert all(p.untyped_storage().nbytes() == p.nbytes for p in model.parameters())


@each_leaf
def test_an_interrupted_flatten_changes_nothing(leaf):
    plain = trained_once()
    for model in interrupted(trained_once, lambda m: sk.FlattenParamsWrapper(m, leaf=leaf)):
        assert_ordinary(model)
        assert_goes_on_like(model, plain)


@each_leaf
def test_an_interrupted_unflatten_is_whole(leaf):
    def build():
        return sk.FlattenParamsWrapper(trained_once(), leaf=leaf)

    plain = trained_once()
    for model in interrupted(build, lambda model: model.unflatten()):
        assert_goes_on_like(model, plain)
        if hasattr(model, "flat_param0"):
            assert_linked(model)
        else:
            assert_ordinary(model)


@each_leaf
def test_an_interrupted_repair_is_whole(leaf):
    def build():
        model = sk.FlattenParamsWrapper(trained_once(), leaf=leaf)
        model.weight.data = model.weight.data.mT.contiguous().mT
        model.weight.grad = model.weight.grad.mT.contiguous().mT
        return model

    plain = trained_once()
    for model in interrupted(build, lambda model: model.flat_param0):
        assert_goes_on_like(model, plain)
        assert_linked(model)


@pytest.fixture
def no_collector():
    train(model := mlp(), adamw(model.parameters()))  # The imports of a first step leave cycles.
    gc.disable()
    yield
    gc.enable()


@each_leaf
@pytest.mark.parametrize("wrap", [False, True])
def test_a_deleted_model_is_freed_without_the_collector(leaf, wrap, no_collector):
    model = sk.FlattenParamsWrapper(sk.wrap(mlp(), Inner) if wrap else mlp(), leaf=leaf)
    optimizer = adamw(model.flat_parameters())
    train(model, optimizer)
    held = [weakref.ref(t) for t in (model[0].weight, model.flat_param0, model.flat_param0.grad)]
    del model, optimizer
    # A device's autograd thread may hold the last graph for a moment, but not past its next task.
    torch.ones((), requires_grad=True).neg().backward()
    assert [ref() is None for ref in held] == [True] * 3


@each_leaf
def test_layers_train_on_after_their_container_and_wrapper_are_dropped(leaf):
    plain = mlp()
    model = copy.deepcopy(plain)
    optimizer = adamw(sk.FlattenParamsWrapper(nn.ModuleList(model), leaf=leaf).flat_parameters())
    for each in plain, model:
        each[0].bias.data = torch.ones(7)
    train(model, optimizer)
    train(plain, adamw(plain.parameters()))
    assert_same(model, plain)


@each_leaf
def test_no_mode_sees_the_bookkeeping(leaf):
    seen = []
    watch = sk.observer(lambda op, args, kwargs, out: seen.append(op))
    module = trained_once()
    with watch():
        model = sk.FlattenParamsWrapper(module, leaf=leaf)
        assert model.flat_param0.grad is not None
        model.unflatten()
    assert not seen


@each_leaf
def test_a_repair_under_wrapping_keeps_the_layers(leaf):
    plain, model = pair(sk.wrap(mlp(), Inner), leaf)
    optimizer = adamw(model.flat_parameters())
    copy.deepcopy(model)
    with sk.wrapping(Outer):
        train(model, optimizer)
    train(plain, adamw(plain.parameters()))
    assert all(sk.layers(p) == [Inner] for p in model.parameters())
    assert_same(model, plain)


def test_hooks_of_members_run_once_whenever_they_were_registered():
    module, calls = mlp(), []
    module[0].bias.register_hook(lambda grad: calls.append("before"))
    model = sk.FlattenParamsWrapper(module, leaf="flat")
    loss = loss_of(model)
    for name, param in ("after", module[0].bias), ("a", module[3].bias), ("b", module[3].bias):
        param.register_hook(lambda grad, name=name: calls.append(name))
    loss.backward()
    assert sorted(calls) == ["a", "after", "b", "before"]


@pytest.mark.parametrize("annotated", [False, True])
def test_wrapped_members_of_a_flat_leaf_compile(annotated):
    torch.compiler.reset()
    module = sk.wrap(mlp(), Inner, "*.bias")
    plain, model = pair(sk.annotate(module, NoDecay) if annotated else module, "flat")
    train(torch.compile(model, backend="aot_eager", fullgraph=True), adamw(model.flat_parameters()))
    train(plain, adamw(plain.parameters()))
    assert_same(model, plain)
