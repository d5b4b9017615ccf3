"""What `sk.wrap` and `sk.expose` choose, keep and warn of when they replace a parameter."""

import collections
import copy
import io
import pickle
import sys
import warnings

import pytest
import torch
from torch import nn

import subclasskit as sk
from subclasskit.models import replaced
from tests.samples import Flipped, Tagged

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


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("in_use", [True, False])
def test_a_gradient_from_before_tells_nothing(set_to_none, in_use, monkeypatch):
    model, other = nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False)
    other.weight = model.weight
    optimizer = torch.optim.SGD(other.parameters())
    step(other, optimizer)
    # Python may give a new gradient the id of the one that has just been freed.
    same_id = lambda t: 0 if type(t) is torch.Tensor else id(t)  # noqa: E731
    monkeypatch.setattr(replaced, "id", same_id, raising=False)
    sk.wrap(model, Tagged)
    optimizer.zero_grad(set_to_none)
    (other if in_use else model)(torch.ones(2)).sum().backward()
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        optimizer.step()
    assert len(seen) == (not in_use)


def theirs(cls=Theirs, **attributes):
    model = sk.wrap(nn.Linear(2, 2), cls, "weight")
    vars(model.weight).update(attributes)
    return model


@pytest.mark.parametrize("encode", [Tagged, Flipped.encode])
@pytest.mark.parametrize(
    "then",
    [
        lambda model: model,
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: model.double().float().to("cpu"),
        lambda model: sk.wrap(model, Tagged),
        lambda model: sk.unexpose(sk.expose(model)),
    ],
)
def test_an_unregistered_class_stays_on_a_wrapper(encode, then):
    plain = theirs(curvature=3)
    model = then(sk.wrap(sk.wrap(theirs(curvature=3), torch.zeros_like), encode))
    model.load_state_dict(plain.state_dict())
    assert isinstance(model.weight, Theirs) and model.weight.curvature == 3
    assert sk.layers(model.weight) and Theirs.__bases__ == (nn.Parameter,)
    for each in (plain, model):
        step(each, torch.optim.SGD(each.parameters()))
    sk.unwrap(model)
    assert type(model.weight) is Theirs and model.weight.curvature == 3
    assert torch.equal(model.weight, plain.weight)


def test_a_pickle_makes_the_stand_in_again(monkeypatch):
    data = pickle.dumps(sk.wrap(theirs(curvature=3), Tagged))
    monkeypatch.setattr(sys.modules[__name__], "Theirs", type("Theirs", (nn.Parameter,), {}))
    assert isinstance(pickle.loads(data).weight, Theirs)


def test_files_leave_an_unregistered_class_out(tmp_path):
    model = sk.wrap(theirs(loader=lambda: None), Tagged)
    torch.save(model.state_dict(), tmp_path / "state")
    assert type(torch.load(tmp_path / "state")["weight"]) is Tagged
    with pytest.warns(sk.SubclassWarning, match=r"Call sk\.register\(Theirs\)"):
        sk.save(model, tmp_path / "file")
    assert type(sk.load(nn.Linear(2, 2), tmp_path / "file").weight) is Tagged
    assert isinstance(sk.load(model, tmp_path / "file").weight, Theirs)


@pytest.mark.parametrize(
    ("body", "attributes", "message"),
    [
        ({}, {"label": 1}, "cannot also be a Tagged.*both define `label`"),
        ({"elem": lambda self: 1}, {}, "bias is a Odd.*both define `elem`"),
        ({"__slots__": ("a",)}, {}, "Odd has __slots__"),
    ],
)
def test_a_class_that_cannot_be_kept_is_refused(body, attributes, message):
    model = nn.Linear(2, 2)
    model.bias = old = type("Odd", (nn.Parameter,), body)(torch.ones(2))
    vars(old).update(attributes)
    with pytest.raises(sk.SubclassError, match=message):
        sk.wrap(model, Tagged)
    assert model.bias is old and type(model.weight) is nn.Parameter


def test_a_torch_function_that_stops_running_is_named():
    calls = []

    class Watching(nn.Parameter):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            calls.append(func)
            return super().__torch_function__(func, types, args, kwargs or {})

    with pytest.warns(sk.SubclassWarning, match="Watching.__torch_function__ no longer runs"):
        model = sk.wrap(theirs(Watching), Tagged)
    calls.clear()
    model(torch.ones(2))
    assert not calls


def test_an_unregistered_class_stays_on_a_plain_value():
    model = sk.wrap(nn.Linear(2, 2), Theirs, "weight")
    old = model.weight
    old.curvature = 3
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
