import dataclasses
import inspect

import pytest
import torch

import subclasskit as sk
from tests.samples import Flipped, Int8, LowRank, Tagged

Tensor = torch.Tensor


def define(fields, *bases, **members):
    return sk.tensor(type("Bad", bases, {"__annotations__": fields, **members}))


def decode(self):
    return self.a


@pytest.mark.parametrize(
    ("fields", "members", "message"),
    [
        ({"values": Tensor}, {}, r"Bad\.values would hide Tensor's(.|\n)*`bad_values`"),
        ({"a": Tensor, "dtype": str}, {}, r"Bad\.dtype would hide"),
        ({"a": Tensor, "encode": int}, {}, r"Bad\.encode would hide subclasskit's"),
        ({"label": str}, {}, r"no tensor field \(its fields: label: str\)(.|\n)*Declare one"),
        (
            {"a": Tensor, "b": Tensor},
            {},
            r"several tensor fields \(a, b\)(.|\n)*Define materialize",
        ),
        ({"a": Tensor | None}, {}, r"Bad\.a may be None"),
        ({"a": Tensor, "more": set[Tensor]}, {"materialize": decode}, r"Bad\.more has the type"),
        ({"a": Tensor, "tags": list}, {"tags": []}, "default_factory"),
        ({"a": Tensor}, {"encode": classmethod(decode)}, "has encode but no materialize"),
        ({"a": Tensor}, {"materialize": decode, "encode": decode}, "Make it a classmethod"),
        ({"a": Tensor}, {"materialise": decode}, r"def materialize\(self\)"),
        ({"a": Tensor}, {"materialize": property(decode)}, "not a method"),
        ({"a": Tensor}, {"__dataclass_fields__": {}}, "Remove @dataclass"),
        ({"a": Tensor}, {"__init__": decode}, "__post_init__"),
        ({"a": Tensor}, {"__torch_dispatch__": decode}, "implements"),
    ],
)
def test_a_bad_definition_names_the_field_and_the_way_out(fields, members, message):
    with pytest.raises(sk.SubclassError, match=message):
        define(fields, **members)


def test_bad_bases_and_targets():
    with pytest.raises(sk.SubclassError, match="two wrappers"):
        define({}, Tagged, Flipped)
    with pytest.raises(sk.SubclassError, match="derives from Parameter"):
        define({"a": Tensor}, torch.nn.Parameter)
    with pytest.raises(sk.SubclassError, match="once"):
        sk.tensor(Tagged)
    with pytest.raises(sk.SubclassError, match="name="):
        sk.tensor("mine")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: Tagged(), "needs a value for `elem`"),
        (lambda t: Tagged([1.0]), r"Tagged\.elem is a tensor field, but was given a list"),
        (lambda t: Tagged(t, "a", "b"), "takes 2 fields by position"),
        (lambda t: Tagged(t, lable="a"), "no field `lable`"),
        (lambda t: Tagged(t, elem=t), "`elem` twice"),
        (lambda t: Tagged(t, label=t), r"Tagged\.label was given a tensor"),
        (lambda t: Tagged(t.to_sparse()), "sparse"),
        (lambda t: sk.materialize([t]), "`t` is a list"),
        (lambda t: sk.layers(None), "`t` is a NoneType"),
        (lambda t: sk.fields_of(t), "`t` is a Tensor"),
    ],
)
def test_a_bad_call_names_the_argument(call, message):
    with pytest.raises(sk.SubclassError, match=message):
        call(torch.ones(2))


def test_a_subclass_must_be_decorated_too():
    class Undecorated(Tagged):
        extra: int = 0

    with pytest.raises(sk.SubclassError, match=r"@sk\.tensor"):
        Undecorated(torch.ones(2))


def test_fields_work_as_in_a_dataclass():
    @sk.tensor
    class Affine:
        codes: "torch.Tensor"
        shift: torch.Tensor | None = None
        _: dataclasses.KW_ONLY
        notes: tuple = dataclasses.field(default_factory=tuple)
        count: int = dataclasses.field(init=False)

        def __post_init__(self):
            self.count = self.codes.numel()

        def materialize(self):
            return self.codes if self.shift is None else self.codes + self.shift

    @sk.tensor
    class Doubled(Affine):
        factor: float = 2.0

        def materialize(self):
            return super().materialize() * self.factor

    t = torch.arange(3.0)
    assert sk.fields_of(Affine(t)) == {"codes": t, "shift": None, "notes": (), "count": 3}
    w = Doubled(t, torch.ones(2, 1), 3.0, notes=("a",))
    assert isinstance(w, Affine) and isinstance(w, Tensor) and w.shape == (2, 3)
    assert torch.equal(w[1] + 0, (t + 1) * 3)
    assert w.clone().notes == ("a",)
    assert list(inspect.signature(Doubled).parameters) == ["codes", "shift", "factor", "notes"]


def test_metadata_is_inferred_without_decoding():
    devices = []

    @sk.tensor
    class Turned:
        rows: Tensor

        def materialize(self):
            devices.append(self.rows.device.type)
            return self.rows.double().t()

    w = Turned(torch.ones(2, 3))
    assert (w.shape, w.stride(), w.dtype, w.device.type) == ((3, 2), (1, 3), torch.float64, "cpu")
    assert devices == ["meta"]


def test_a_materialize_that_needs_values_runs_once_for_real():
    devices = []

    @sk.tensor
    class Runs:
        items: Tensor
        counts: Tensor

        def materialize(self):
            devices.append(self.items.device.type)
            return self.items.repeat_interleave(self.counts)

    assert Runs(torch.ones(2), torch.tensor([2, 3])).shape == (5,)
    assert devices.count("cpu") == 1
    assert Runs(torch.ones(2), torch.tensor([1, 1])).shape == (2,)


def test_a_materialize_that_returns_no_tensor():
    with pytest.raises(sk.SubclassError, match="materialize returned a NoneType"):
        define({"a": Tensor}, materialize=lambda self: None)(torch.ones(2))


def test_layers_and_materialize_go_through_nesting():
    left, right = torch.randn(3, 2), torch.randn(2, 3)
    w = Tagged(LowRank(Flipped.encode(left), Int8.encode(right)))
    assert sk.layers(w) == [Tagged, LowRank, Flipped, Int8]
    assert type(sk.materialize(w)) is Tensor
    assert torch.equal(sk.materialize(w), left @ Int8.encode(right).materialize())
    assert sk.materialize(left) is left and sk.layers(left) == []


def test_replacing_a_field_keeps_the_wrapper_true():
    w = Tagged(torch.zeros(2))
    w.elem = torch.ones(2, 3, dtype=torch.float64)
    assert (w.shape, w.dtype, w.data_ptr()) == ((2, 3), torch.float64, w.elem.data_ptr())

    q = Int8.encode(torch.ones(2, 2))
    q.scale = q.scale * 2
    assert torch.allclose(q + 0, torch.full((2, 2), 2.0))
    with pytest.raises(sk.SubclassError, match=r"Int8\.scale is a tensor field"):
        q.scale = 2.0
    with pytest.raises(sk.SubclassError, match=r"no gradient would reach(.|\n)*sk\.expose"):
        q.scale = torch.nn.Parameter(q.scale)


@pytest.mark.parametrize(
    "materialize",
    [
        lambda self: self.a.to(self.dtype),
        lambda self: self.a + torch.ones(self.shape[-1]),
        lambda self: self.a.view(self.size()),
        lambda self: self * 2,
    ],
)
def test_materialize_cannot_read_the_metadata_that_it_defines(materialize):
    with pytest.raises(sk.SubclassError, match=r"Bad asks for its own \w+ before it has one"):
        define({"a": Tensor}, materialize=materialize)(torch.ones(4, 1, dtype=torch.float64))


def test_fields_that_do_not_fit_together_are_named():
    with pytest.raises(RuntimeError, match=r"codes of \(2, 2\), scale of \(3,\)"):
        Int8(torch.ones(2, 2, dtype=torch.int8), torch.ones(3))


def test_post_init_may_convert_a_field_and_gradients_still_pass():
    @sk.tensor
    class Precise:
        elem: Tensor

        def __post_init__(self):
            self.elem = self.elem.double()

    t = torch.ones(2, requires_grad=True)
    w = Precise(t)
    w.sum().backward()
    assert w.dtype == torch.float64 and t.grad.tolist() == [1, 1]


def test_a_static_field_may_list_objects_that_hold_tensors():
    @dataclasses.dataclass(eq=False)
    class Calibration:
        sample: torch.Tensor

    @sk.tensor
    class Noted:
        elem: torch.Tensor
        notes: object = None

    circular = {}
    circular["self"] = circular
    for notes in [(Calibration(torch.ones(1)),), circular]:
        assert (Noted(torch.ones(2), notes) + 1).notes is notes
    with pytest.raises(sk.SubclassError, match="static field"):
        Noted(torch.ones(2), {"samples": [torch.ones(1)]})
