import copy
import functools
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.optim.optimizer import _default_to_fused_or_foreach
from torch.testing._internal.two_tensor import TwoTensor

import subclasskit as sk
from tests.parameters.annotations import MARKS, Loaded, NoDecay, Sharded, marked
from tests.samples import Flipped, Int8, Tagged


@sk.parameter
class Wide(Sharded):
    width: int = 1


@sk.parameter
class Deep(Sharded):
    depth: int = 1


FIELDS = {Sharded: {"shard_dim": 1}, NoDecay: {"reason": "r"}, Wide: {"width": 2}, Deep: {}}
HOSTS = [lambda t: t, Tagged, Flipped.encode, lambda t: TwoTensor(t, t.clone())]


def stacked(classes, data):
    return functools.reduce(lambda t, cls: cls(t, **FIELDS[cls]), classes, data)


@given(st.lists(st.sampled_from(list(FIELDS)), min_size=1), st.sampled_from(HOSTS), st.randoms())
def test_order_does_not_matter(classes, host, random):
    data = host(torch.ones(2))
    p, q = stacked(classes, data), stacked(random.sample(classes, len(classes)), data)
    assert type(p) is type(q) is sk.combine(type(data), *classes)
    assert sk.annotations_of(p) == sk.annotations_of(q)
    assert all(isinstance(p, cls) for cls in (*classes, type(data), nn.Parameter))
    assert sk.annotations_of(sk.strip(p)) == sk.annotations_of(data) == {}


def test_the_tensor_class_comes_first():
    cls = sk.combine(Sharded, Int8, NoDecay)
    assert cls.__mro__[1] is Int8 and pickle.loads(pickle.dumps(cls)) is cls
    assert sk.combine(sk.combine(Int8, Sharded), NoDecay, nn.Parameter) is cls
    assert sk.combine(Sharded) is Sharded and sk.combine(Sharded, Wide) is Wide


def test_threads_get_one_class():
    fresh = sk.parameter(type("Fresh", (), {}))
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: sk.combine(fresh, Sharded), range(16)))) == 1


@pytest.mark.parametrize(
    ("other", "body", "name"),
    [
        (Sharded, {"__annotations__": {"shard_dim": int}}, "shard_dim"),
        (Sharded, {"shard": lambda self: None}, "shard"),
        (Sharded, {"__annotations__": {"gain": int}}, "gain"),
        (Int8, {"__annotations__": {"scale": float}, "scale": 1.0}, "scale"),
        (Int8, {"__annotations__": {"encode": bool}}, "encode"),
        (Int8, {"materialize": lambda self: None}, "materialize"),
        (Loaded, {"__annotations__": {"output_dim": int}}, "output_dim"),
    ],
)
def test_a_shared_name_raises_naming_both(other, body, name):
    rival = sk.parameter(type("Rival", (), body))
    with pytest.raises(sk.SubclassError, match=f"both define `{name}`") as error:
        sk.combine(rival, other)
    assert "Rival" in str(error.value) and other.__name__ in str(error.value)


@pytest.mark.parametrize(
    ("classes", "message"),
    [((), "no class"), ((Sharded, int), "class int"), ((Int8, Tagged, Sharded), "Nest them")],
)
def test_what_cannot_be_combined(classes, message):
    with pytest.raises(sk.SubclassError, match=message):
        sk.combine(*classes)


def test_a_class_defined_again_says_so():
    old, new = (sk.parameter(type("Again", (), {"run": print})) for _ in range(2))
    with pytest.raises(sk.SubclassError, match="Again has been defined again"):
        new(old(torch.ones(1)))


def test_each_post_init_runs_once():
    calls = []
    first = sk.parameter(type("First", (), {"__post_init__": lambda self: calls.append(1)}))
    second = sk.parameter(type("Second", (), {"__post_init__": lambda self: calls.append(2)}))
    p = second(first(torch.ones(1)))
    copy.deepcopy(sk.annotate(p, first))
    assert calls == [1, 2]


@pytest.mark.parametrize("host", HOSTS)
def test_results_carry_no_annotation(host):
    p = marked(host(torch.ones(2, 2)))
    for result in (p + 1, p.t(), p[0], p.clone(), p.data, p.double(), torch.zeros_like(p)):
        assert sk.annotations_of(result) == {} and not isinstance(result, nn.Parameter)
    assert sk.annotations_of(p.detach()) == ({} if type(p.data) is torch.Tensor else MARKS)


def test_a_plain_state_dict_needs_nothing_of_ours():
    state = sk.annotate(nn.Linear(2, 2), Sharded).state_dict()
    assert {type(t) for t in state.values()} == {torch.Tensor}
    assert b"subclasskit" not in pickle.dumps(state)


@pytest.mark.parametrize("host", HOSTS)
def test_a_generated_class_is_called_as_accelerate_calls_it(host):
    p = marked(host(torch.ones(2)))
    q = type(p)(p.to("meta"), **vars(p))
    assert type(q) is type(p) and sk.annotations_of(q) == MARKS
    assert type(p)(p.data, requires_grad=False).shard_dim == 0


def test_a_field_of_the_wrapper_is_not_quietly_ignored():
    with pytest.raises(sk.SubclassError, match="no field `label`"):
        sk.combine(Tagged, Sharded)(Tagged(torch.ones(1)), label="x")


def test_a_wrappers_own_constructor_still_builds_the_wrapper():
    p = marked(Flipped.encode(torch.ones(2)))
    assert type(p.encode(torch.ones(2))) is Flipped


@pytest.mark.parametrize("host", HOSTS)
def test_strip_keeps_memory_wrappers_and_requires_grad(host):
    p = marked(host(torch.ones(2)), False)
    stripped = sk.strip(p)
    stripped.mul_(2)
    assert isinstance(stripped, nn.Parameter) and not stripped.requires_grad
    assert sk.layers(stripped) == sk.layers(p) and not hasattr(stripped, "shard_dim")
    assert torch.equal(p, host(torch.full((2,), 2.0))) and sk.annotations_of(p) == MARKS


def test_optimizers_still_choose_foreach(monkeypatch):
    # Stands in for a GPU: the choice is made by exact type, and then by device.
    monkeypatch.setitem(
        _default_to_fused_or_foreach.__globals__,
        "_get_foreach_kernels_supported_devices",
        lambda: ["cpu"],
    )
    params = [Sharded(torch.ones(1)), marked(torch.ones(1)), Loaded(torch.ones(1))]
    assert _default_to_fused_or_foreach(params, False) == (False, True)
    assert _default_to_fused_or_foreach([marked(Tagged(torch.ones(1)))], False) == (
        _default_to_fused_or_foreach([Tagged(torch.ones(1))], False)
    )
