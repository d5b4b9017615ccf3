import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import subclasskit as sk
from tests.wrappers.propagating.kinds import Bare, Masked

T = torch.Tensor


def define(fields, **members):
    """`fields` gives each name its type and the options of its `sk.field`, if it has one."""
    options = {name: sk.field(**rest[0]) for name, (_, *rest) in fields.items() if rest}
    hints = {name: hint for name, (hint, *_) in fields.items()}
    return sk.tensor(type("Made", (), {"__annotations__": hints, **options, **members}))


FOLLOWS = (T, {"follows": True})
PAIR = {"value": (T,), "extra": FOLLOWS}


@pytest.mark.parametrize(
    ("fields", "members", "message"),
    [
        ({"value": (T,), "n": (int, {"follows": True})}, {}, "Made.n .* not a tensor field"),
        ({"value": FOLLOWS}, {}, "Made.value .* it is the value"),
        (PAIR | {"value": (T, {"keep_dtype": True})}, {}, "Made.value has keep_dtype"),
        (PAIR | {"scale": (T,)}, {}, "Made.scale is neither"),
        (PAIR | {"extra": (T | None, {"follows": True})}, {}, "Made.extra may be None"),
        (PAIR | {"extra": (T, {"follows": True, "shared": True})}, {}, "Made.extra .*shared"),
        (PAIR | {"more": (list[T],)}, {}, "Made.more holds several"),
        (PAIR | {"lift": (int,)}, {}, "Made.lift would hide"),
        (PAIR, {"materialize": lambda self: self.value}, "Made.extra .* has materialize"),
        (PAIR, {"lift": lambda self, plain: self}, "Made.lift is an instance method"),
    ],
)
def test_a_wrong_definition_names_the_field_and_the_way_out(fields, members, message):
    with pytest.raises(sk.SubclassError, match=message + ".*\n."):
        define(fields, **members)


def test_other_kinds_may_use_the_names_lift_and_per_field():
    transparent = define({"elem": (T,), "lift": (float,), "per_field": (bool,)})
    out = transparent(torch.ones(2), 0.5, True) + torch.ones(2)
    assert (out.lift, out.per_field) == (0.5, True)
    encoded = define(
        {"elem": (T,)}, materialize=lambda self: self.elem * self.lift(), lift=lambda self: 3
    )
    assert_close(encoded(torch.ones(2)) + torch.ones(2), torch.full((2,), 4.0))
    assert not hasattr(encoded, "per_field")


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (torch.ones(3), r"Bare.extra has shape \(3,\).*\n.*expand_as"),
        (torch.ones(2, 3, device="meta"), "Bare.extra is on meta"),
        (torch.ones(2, 3).to_sparse(), "Bare.extra would be a sparse"),
    ],
)
def test_a_companion_must_be_like_the_value(extra, message):
    with pytest.raises(sk.SubclassError, match=message):
        Bare(torch.ones(2, 3), extra)
    x = Bare(torch.ones(2, 3), torch.zeros(2, 3))
    with pytest.raises(sk.SubclassError, match=message):
        x.extra = extra
    assert_close(x.extra, torch.zeros(2, 3))


def test_an_assigned_field_is_laid_out_as_the_others():
    x, new = Bare(torch.ones(2, 3), torch.zeros(2, 3)), torch.randn(3, 2).t()
    x.extra = new
    assert_close(x.view(-1).extra, new.reshape(-1))
    x.value = new.double()
    assert (x.dtype, x.stride(), x.extra.stride()) == (torch.float64, (1, 2), (1, 2))


@pytest.mark.parametrize("lift", [lambda cls, t: t, lambda cls, t: cls(t[0], t[0])])
def test_lift_must_stand_for_its_argument(lift):
    cls = define(PAIR, lift=classmethod(lift))
    with pytest.raises(sk.SubclassError, match="lift returned"):
        cls(torch.ones(2), torch.ones(2)).copy_(torch.ones(2))


def test_post_init_may_compute_a_companion():
    def post_init(self):
        self.extra = torch.zeros_like(self.value)

    cls = define(PAIR | {"extra": (T, {"follows": True, "init": False})}, __post_init__=post_init)
    assert_close(cls(torch.ones(2, 3)).t().extra, torch.zeros(3, 2))


def test_defining_classes_and_rules_loads_neither_the_compiler_nor_sympy():
    program = (
        "import sys, tests.wrappers.propagating.kinds;"
        "assert not {'sympy', 'torch._dynamo'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[3], check=True)


def test_inspection():
    x = Masked.lift(torch.ones(2))
    assert sk.materialize(x) is x.value
    assert list(sk.fields_of(x)) == ["value", "valid", "label"]
    assert sk.layers(x) == [Masked]
    assert not x.numpy().flags.writeable
