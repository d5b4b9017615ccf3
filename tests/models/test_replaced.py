"""What `sk.wrap` and `sk.expose` choose, keep and warn of when they replace a parameter."""

import collections
import copy
import io
import warnings

import pytest
import torch
from torch import nn

import subclasskit as sk
from subclasskit.models import replaced
from tests.samples import Tagged

REPLACE = {"wrap": lambda model: sk.wrap(model, Tagged), "expose": sk.expose}


class Theirs(nn.Parameter):
    pass


def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.ones(2)).sum().backward()
    optimizer.step()


@pytest.mark.parametrize("name", REPLACE)
def test_an_earlier_optimizer_warns_once(name):
    model = sk.wrap(nn.Linear(2, 2), Tagged)
    optimizer = torch.optim.SGD(model.parameters())
    step(model, optimizer)
    REPLACE[name](model)
    with pytest.warns(sk.SubclassWarning, match=f"old weight, which sk.{name}") as seen:
        step(model, optimizer)
        step(model, optimizer)
    assert len(seen) == 1


@pytest.mark.parametrize("name", REPLACE)
def test_healthy_programs_get_no_warning(name):
    model, other = sk.wrap(nn.Linear(2, 2), Tagged), nn.Linear(2, 2)
    other.weight = model.weight
    REPLACE[name](model)
    twin = copy.deepcopy(other)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for each in (model, other, twin):
            step(each, torch.optim.SGD(each.parameters()))


@pytest.mark.parametrize("name", REPLACE)
def test_steps_are_watched_only_while_an_old_parameter_lives(name, monkeypatch):
    table = collections.OrderedDict()
    monkeypatch.setattr(replaced, "_STEP_HOOK", replaced.GlobalHook(table, replaced._after_step))
    model = sk.wrap(nn.Linear(2, 2), Tagged)
    assert not table
    old = model.weight
    REPLACE[name](model)
    assert table
    torch.save(old, file := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(file.getvalue())), old)
    del old
    assert not table


@pytest.mark.parametrize("name", REPLACE)
def test_attributes_are_kept_and_lost_hooks_named(name):
    model = sk.wrap(nn.Linear(2, 2, bias=False), Tagged)
    model.weight.no_decay = True
    model.weight.register_hook(lambda grad: grad * 0)
    with pytest.warns(sk.SubclassWarning, match="weight, whose gradient hooks"):
        (param,) = REPLACE[name](model).parameters()
    assert param.no_decay


def test_an_unregistered_class_is_kept_or_refused():
    model = sk.wrap(nn.Linear(2, 2), Theirs, "weight")
    old = model.weight
    old.curvature = 3
    with pytest.raises(sk.SubclassError, match=r"sk\.register\(Theirs\)"):
        sk.wrap(model, Tagged)
    assert model.weight is old and type(model.bias) is nn.Parameter
    sk.wrap(model, torch.neg)
    assert type(model.weight) is Theirs and model.weight.curvature == 3
    assert torch.equal(model.weight, -old) and model.weight.requires_grad


@pytest.mark.parametrize(
    "where",
    ["1.weight", "1._orig_mod.weight", lambda name, _: name == "1.weight", "1.*.weight"],
)
def test_a_compiled_module_is_found_by_either_name(where):
    model = nn.Sequential(nn.Linear(2, 2), torch.compile(nn.Linear(2, 2)))
    sk.wrap(model, Tagged, where)
    assert [isinstance(p, Tagged) for p in model.parameters()] == [False, False, True, False]
