"""Cloning keeps what it is handed, and an interrupted recovery is whole."""

import copy
import threading
import types

import pytest
import torch
from torch import nn

import subclasskit as sk
from tests.flat.interrupts import interrupted


@pytest.mark.parametrize("by", ["reference", "copy", "deepcopy"])
def test_a_clone_shares_only_what_has_no_copy(by):
    model = nn.Sequential(nn.Linear(2, 2))
    model[0].log = types.SimpleNamespace(locks=[threading.Lock()], lines=[])
    clone = sk.module_clone(model, by=by)
    assert clone[0].log.locks[0] is model[0].log.locks[0]
    assert clone[0].log.lines is not model[0].log.lines
    assert (clone[0].weight is model[0].weight) == (by == "reference")


class Intercepting(nn.Parameter):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return super().__torch_function__(func, types, args, kwargs or {})


class OwnData(nn.Parameter):
    data = property(lambda self: self.detach())


def test_a_clone_keeps_an_unregistered_class_or_warns():
    model = nn.ParameterList([Intercepting(torch.ones(2))])
    model[0].curvature = 2
    copied = sk.module_clone(model, by="deepcopy")[0]
    assert type(copied) is Intercepting and copied.curvature == 2
    with pytest.warns(sk.SubclassWarning, match="OwnData"):
        sk.module_clone(nn.ParameterList([OwnData(torch.ones(2))]), by="deepcopy")


def stepped(steps):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    optimizer = sk.ModuleOptimizer(model, torch.optim.Adam, {"1": torch.optim.Adam})
    for _ in range(steps):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
    return model, optimizer


def counts(optimizer):
    return {state["step"].item() for state in optimizer.state.values()}


def test_an_interrupted_recovery_is_whole():
    state = sk.extract_state_dict(stepped(2), by="deepcopy")
    new = {id(p) for table in state[0].params for p in table.values()}
    for model, optimizer in interrupted(
        lambda: stepped(1), lambda t: sk.recover_state_dict(t, state)
    ):
        replaced = {id(p) in new for p in model.parameters()}
        assert (replaced, counts(optimizer)) in [({False}, {1}), ({True}, {2})]


def test_an_interrupted_optimizer_load_is_whole():
    state = copy.deepcopy(stepped(2)[1].state_dict())
    for optimizer in interrupted(lambda: stepped(1)[1], lambda o: o.load_state_dict(state)):
        assert counts(optimizer) in ({1}, {2})
