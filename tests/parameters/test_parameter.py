import abc
import dataclasses
import inspect
from typing import ClassVar

import pytest
import torch
from torch import nn

import subclasskit as sk
from tests.parameters.annotations import Loaded, Sharded
from tests.samples import Tagged


@sk.parameter
class Grouped(Sharded):
    group: "str"
    ranks: list[int] = dataclasses.field(default_factory=list)
    rows: int = dataclasses.field(init=False)
    limit: ClassVar[int] = 8

    def __post_init__(self):
        if self.shard_dim >= self.dim():
            raise ValueError("no such dimension")
        self.rows = self.shape[self.shard_dim]


def test_fields_work_as_in_a_dataclass():
    p, q = Grouped(torch.ones(2, 3), group="tp", shard_dim=1), Grouped(torch.ones(2), group="dp")
    assert sk.annotations_of(p) == {
        Grouped: {"shard_dim": 1, "group": "tp", "ranks": [], "rows": 3}
    }
    assert p.ranks is not q.ranks and p.limit == 8 and p.gain() == 2
    assert Sharded.shard_dim == 0 and not hasattr(Grouped, "ranks")
    with pytest.raises(ValueError, match="no such dimension"):
        Grouped(torch.ones(2), group="tp", shard_dim=1)


def test_methods_are_ordinary_methods():
    p = Sharded(torch.arange(4.0))
    assert inspect.ismethod(p.shard) and inspect.isfunction(Sharded.shard)
    assert p.shard(1, 2).tolist() == Sharded.shard(p, 1, 2).tolist() == [2, 3]


@pytest.mark.parametrize("bases", [(), (torch.Tensor,), (nn.Parameter,)])
def test_the_base_may_be_left_out(bases):
    @sk.parameter
    class Named(*bases):
        """What it is called."""

        title: str = "x"

        def __repr__(self):
            return f"{self.title}: {super().__repr__()}"

    p = Named(torch.ones(1), title="y")
    assert type(p) is Named and isinstance(p, nn.Parameter) and type(p + 1) is torch.Tensor
    assert repr(p).startswith("y: Parameter with Named(title='y') containing:\ntensor([1.]")
    assert repr(Named(Tagged(torch.ones(1)))).startswith("x: ")
    assert Named.__doc__ == "What it is called."


def test_a_new_parameter_shares_memory_and_no_history():
    data = torch.ones(2, requires_grad=True) * 2
    p = Sharded(data)
    assert p.data_ptr() == data.data_ptr() and p.is_leaf and type(data) is torch.Tensor


@pytest.mark.parametrize(
    ("data", "given", "expected"),
    [
        (torch.ones(1), None, True),
        (torch.ones(1, dtype=torch.complex64), None, True),
        (torch.ones(1, dtype=torch.int8), None, False),
        (nn.Parameter(torch.ones(1), requires_grad=False), None, False),
        (nn.Parameter(torch.ones(1), requires_grad=False), True, True),
        (torch.ones(1), False, False),
    ],
)
def test_requires_grad(data, given, expected):
    with torch.no_grad():
        assert Sharded(data, given).requires_grad is expected


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Sharded([1.0]), "`data` is an instance of list"),
        (lambda: Sharded(torch.ones(1), 1), "`requires_grad` is 1"),
        (lambda: Sharded(torch.ones(1), True, 1), "by position"),
        (lambda: sk.combine(Sharded, Loaded)(torch.ones(1), True, 1), "by position"),
        (lambda: Sharded(torch.ones(1).int(), True), "torch.int32 tensor has no gradient"),
        (lambda: Sharded(torch.ones(1), shard_dmi=1), "no field `shard_dmi`"),
        (lambda: Grouped(torch.ones(1)), "needs a value for `group`"),
        (lambda: Grouped(torch.ones(1), group="", rows=1), "no field `rows`"),
        (lambda: sk.annotations_of(nn.Linear(1, 1)), "`t` is an instance of Linear"),
        (lambda: sk.strip(None), "`t` is an instance of NoneType"),
        (lambda: sk.parameter("name"), "name="),
        (lambda: sk.parameter(Sharded), "already defined"),
        (lambda: sk.register(torch.Tensor), "subclass of nn.Parameter"),
        (lambda: sk.register(nn.UninitializedParameter), "tensor class"),
        (lambda: type("Child", (Sharded,), {})(torch.ones(1)), "Decorate Child"),
    ],
)
def test_bad_calls_name_the_argument(call, message):
    with pytest.raises(sk.SubclassError, match=message):
        call()


@pytest.mark.parametrize(
    ("bases", "body", "message"),
    [
        *[
            ((), {"__annotations__": {name: int}}, f"Bad.{name} would hide Tensor's")
            for name in ("values", "indices", "mode", "dtype", "requires_grad")
        ],
        ((), {"__annotations__": {"x": list}, "x": []}, "default_factory"),
        ((), {"x": dataclasses.field(default=1)}, "Bad.x has no type"),
        ((Sharded,), {"shard_dim": 1}, "Bad.shard_dim has no type"),
        ((), {"__init__": lambda self: None}, "__post_init__"),
        ((), {"__torch_function__": classmethod(print)}, "sk.tensor"),
        ((), {"__slots__": ("x",)}, "__slots__"),
        ((abc.ABC,), {}, "metaclass ABCMeta"),
        ((Tagged,), {}, "tensor class Tagged"),
        ((Loaded,), {}, "Loaded"),
    ],
)
def test_bad_definitions_fail_at_once(bases, body, message):
    with pytest.raises(sk.SubclassError, match=message):
        sk.parameter(type("Bad", bases, body))


def test_a_dataclass_on_top_is_refused_when_it_is_used():
    @dataclasses.dataclass
    @sk.parameter
    class Both:
        k: int = 0

    for use in (Both, lambda t: sk.annotate(nn.Parameter(t), Both)):
        with pytest.raises(sk.SubclassError, match="Both is also a dataclass"):
            use(torch.ones(1))


def test_a_stable_name_has_one_owner():
    with pytest.raises(sk.SubclassError, match=r"tests\.NoDecay"):
        sk.parameter(name="tests.NoDecay")(type("Other", (), {}))


def test_fields_may_have_the_names_of_arguments():
    @sk.parameter
    class Odd:
        cls: int = 0
        self: int = 0
        target: int = 0

    values = {"cls": 1, "self": 2, "target": 3}
    for p in (
        Odd(torch.ones(1), **values),
        sk.combine(Odd, Loaded)(torch.ones(1), **values),
        sk.annotate(nn.Parameter(torch.ones(1)), Odd, **values),
    ):
        assert sk.annotations_of(p)[Odd] == values
