"""What a field may hold, in both kinds of file."""

import dataclasses
import enum
from collections import OrderedDict

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

import subclasskit as sk
from tests.samples import Int8
from tests.serialization.stored import Access, Holds, Kind, Plan, Planned, Range, bits, holding


@pytest.fixture(params=["checkpoint", "manifest"])
def round_trip(request, tmp_path):
    def run(param, between=lambda: None):
        path, fresh = tmp_path / "file", holding(w=nn.Parameter(torch.zeros(2)))
        if request.param == "checkpoint":
            sk.save(holding(w=param), path)
            between()
            return sk.load(fresh, path).w
        sk.manifest(holding(w=param)).save(path)
        between()
        assert sk.Manifest.load(path).apply(fresh) == []
        return fresh.w

    return run


KEYS = st.none() | st.booleans() | st.integers() | st.text(max_size=5) | st.binary(max_size=5)
ATOMS = (
    KEYS
    | st.floats()
    | st.complex_numbers()
    | st.sampled_from([torch.bfloat16, torch.device("cuda:1"), torch.Size([2, 3]), "\ud800"])
    | st.sampled_from([torch.strided, torch.channels_last, slice(1, None), range(0, 8, 2)])
    | st.sampled_from([torch.tensor([1.0, torch.nan]), torch.tensor(True), torch.ones(0, 3)])
)
VALUES = st.recursive(
    ATOMS,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(KEYS | st.sampled_from(["tuple", "tensor"]), inner, max_size=3)
        | st.dictionaries(KEYS, inner, max_size=2).map(OrderedDict)
        | st.sets(KEYS, max_size=3)
        | st.frozensets(KEYS, max_size=3)
    ),
    max_leaves=8,
)


@given(VALUES)
@settings(suppress_health_check=list(HealthCheck))
def test_values_keep_their_type_and_bits(round_trip, value):
    assert bits(round_trip(Holds(torch.ones(2), anything=value)).anything) == bits(value)


def test_tensors_of_every_sort(round_trip):
    value = [
        torch.randn(3, 2).t(),
        torch.randn(2, dtype=torch.complex128).conj(),
        Int8.encode(torch.randn(2, 3)),
        nn.Parameter(torch.ones(1)),
    ]
    loaded = round_trip(Holds(torch.ones(2), anything=value)).anything
    assert bits(loaded) == bits(value)
    assert type(loaded[3]) is nn.Parameter and loaded[3].requires_grad


def test_declared_enums_dataclasses_and_named_tuples(round_trip):
    plan = Plan(Kind.COLUMNS, (Range(1), Range(2, 3)), torch.randn(3))
    access = [Access.READ, Access.READ | Access.WRITE, Access(0)]
    loaded = round_trip(Planned(torch.ones(2), plan=plan, access=access))
    assert bits(loaded.plan) == bits(plan) and loaded.access == access


def test_no_constructor_runs_again(round_trip):
    @dataclasses.dataclass(frozen=True, slots=True)
    class Doubling:
        size: int

        def __post_init__(self):
            object.__setattr__(self, "size", self.size * 2)

    @sk.parameter
    class Counted:
        config: Doubling
        count: int = 0

        def __post_init__(self):
            self.count += 1

    loaded = round_trip(Counted(torch.ones(2), config=Doubling(1)))
    assert (loaded.config.size, loaded.count) == (2, 1)


def define(members, *fields):
    """The same three classes, as one release or another defines them."""
    mode = enum.Enum("Mode", members)
    config = dataclasses.make_dataclass("Config", [("mode", mode), *fields])

    @sk.parameter
    class Configured:
        settings: config

    return Configured, config, mode


def test_a_dataclass_may_gain_a_field_and_an_enum_a_member(round_trip):
    annotation, config, mode = define(["FAST"])
    param = annotation(torch.ones(2), settings=config(mode.FAST))
    loaded = round_trip(param, lambda: define(["SLOW", "FAST"], ("bits", int, 8))).settings
    assert (loaded.mode.name, loaded.mode.value, loaded.bits) == ("FAST", 2, 8)


@pytest.mark.parametrize(
    ("later", "message"),
    [((["SLOW"],), r"Mode\.FAST.*no such member"), ((["FAST"], ("bits", int)), r"Config\.bits")],
)
def test_a_change_that_old_files_cannot_follow(round_trip, later, message):
    annotation, config, mode = define(["FAST"])
    with pytest.raises(sk.SubclassError, match=message):
        round_trip(annotation(torch.ones(2), settings=config(mode.FAST)), lambda: define(*later))


def nested(depth):
    return [nested(depth - 1)] if depth else 0


def circular():
    items = []
    items += [items, items]
    return items


def test_nesting_up_to_the_limit(round_trip):
    assert round_trip(Holds(torch.ones(2), anything=nested(32))).anything == nested(32)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"f": lambda: 0}, r"w\.Holds\.anything\.f cannot be stored: it is a function"),
        (np.float64(1), "it is a float64"),
        (Kind.ROWS, "it is a Kind, which no field's type declares"),
        (Range(1), "it is a Range, which no field's type declares"),
        (torch.eye(2).to_sparse(), "sparse"),
        (Holds(torch.ones(1)), "annotated parameter outside the model"),
        (nested(33), "more than 32 levels"),
        (circular(), "holds itself"),
    ],
    ids=range(8),
)
def test_what_cannot_be_stored_is_named(round_trip, tmp_path, value, message):
    with pytest.raises(sk.SubclassError, match=message):
        round_trip(Holds(torch.ones(2), anything=value))
    assert not list(tmp_path.iterdir())


def test_a_dataclass_with_a_stray_attribute(round_trip):
    plan = Plan(Kind.ROWS)
    vars(plan)["cache"] = 1
    with pytest.raises(sk.SubclassError, match="`cache` is not a field"):
        round_trip(Planned(torch.ones(2), plan=plan))
