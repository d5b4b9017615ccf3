"""`keep_dtype` and `persistent=False` on the fields of a wrapper."""

import copy
import io
import pickle
from collections.abc import Callable

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.testing import assert_close

import subclasskit as sk
from tests.device import DEVICE


@sk.tensor(name="options.Kept")
class Kept:
    unit: Tensor
    scale: Tensor = sk.field(keep_dtype=True)

    def materialize(self):
        return self.unit * self.scale

    @classmethod
    def encode(cls, dense):
        scale = dense.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 1000
        return cls(dense / scale, scale)


@sk.tensor(name="options.Loaded")
class Loaded:
    negated: Tensor
    loader: Callable | None = sk.field(default=None, persistent=False)

    def materialize(self):
        return -self.negated

    @classmethod
    def encode(cls, dense):
        return cls(-dense)


@sk.tensor(name="options.Labelled")
class Labelled:
    elem: Tensor
    loader: Callable | None = sk.field(default=None, persistent=False)


@sk.tensor(name="options.Shifted")
class Shifted:
    rest: Tensor
    shift: Tensor = sk.field(persistent=False)

    def materialize(self):
        return self.rest + self.shift


def linear():
    return nn.Linear(4, 3, bias=False, device=DEVICE)


def reloaded(value):
    torch.save(value, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()))


def dtypes(w):
    return w.dtype, w.unit.dtype, w.scale.dtype


HALF = (torch.float16, torch.float16, torch.float32)


def test_a_kept_scale_survives_casts_and_writes():
    # The scale is too small for float16.
    dense = torch.tensor([[1e-5, 2e-5], [0, 0]], device=DEVICE)
    w = Kept.encode(dense).half()
    assert dtypes(w) == dtypes(reloaded(w)) == HALF
    assert_close(sk.materialize(w), dense.half())
    w.mul_(2)
    assert dtypes(w) == HALF
    assert_close(sk.materialize(w), dense.half() * 2, atol=1e-7, rtol=0)
    w.data = dense.half()
    assert dtypes(w) == HALF
    w.data = dense.double()
    assert dtypes(w) == (torch.float64, torch.float64, torch.float32)


def test_a_rule_gets_the_kept_scale_under_autocast():
    @sk.tensor
    class Ruled(Kept):
        pass

    seen = []

    @Ruled.implements(F.linear)
    def _(input, weight, bias=None):
        seen.append(dtypes(weight))
        return NotImplemented

    with torch.autocast(torch.device(DEVICE).type, torch.float16):
        out = sk.wrap(linear(), Ruled.encode)(torch.randn(2, 4, device=DEVICE))
    assert out.dtype == torch.float16 and set(seen) == {HALF}


@pytest.mark.parametrize("order", ["never", "before", "after"])
@pytest.mark.parametrize("fields", ["*", "unit"])
def test_a_model_is_cast_around_its_kept_scale(order, fields, tmp_path):
    model, x = sk.wrap(linear(), Kept.encode), torch.randn(2, 4, device=DEVICE).half()
    scale, wanted = model.weight.scale.clone(), model(x.float()).half()
    model = sk.expose(model, fields=fields) if order == "before" else model
    model.half()
    model = sk.expose(model, fields=fields) if order == "after" else model
    sk.save(model, tmp_path / "file")
    sk.load(again := linear().to("meta").half(), tmp_path / "file", device=DEVICE)
    torch.compiler.reset()
    for each in (model, again, torch.compile(model, backend="aot_eager", fullgraph=True)):
        assert dtypes(each.weight) == HALF and torch.equal(each.weight.scale, scale)
        assert_close(out := each(x), wanted, atol=5e-3, rtol=5e-3)
        out.sum().backward()
    model.float()
    assert dtypes(model.weight) == (torch.float32,) * 3
    assert all(p.grad.dtype == torch.float32 for p in model.parameters())


class Owner(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.weight = nn.Parameter(wrap(torch.randn(3, device=DEVICE), self.load))

    def load(self):
        return self


@pytest.mark.parametrize("wrap", [Loaded, Labelled, lambda t, f: Labelled(Loaded(t, f), f)])
@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_leaves_the_loader_out(wrap, assign):
    source, model = Owner(wrap), Owner(wrap)
    state = source.state_dict()
    assert state["weight"].loader is None and b"Owner" not in pickle.dumps(state)
    assert_close(sk.materialize(state["weight"]), sk.materialize(source.weight))
    for given in (state, reloaded(state)):
        model.load_state_dict(given, assign=assign)
        assert model.weight.loader() is model and given["weight"].loader is None
        assert torch.equal(sk.materialize(model.weight), sk.materialize(source.weight))
    for duplicate in (copy.deepcopy(source), pickle.loads(pickle.dumps(source))):
        assert duplicate.weight.loader() is duplicate
        assert duplicate.state_dict()["weight"].loader is None
    assert source.weight.detach().loader() is source


def test_a_write_keeps_the_loader():
    model, dense = Owner(Loaded), torch.ones(3, device=DEVICE)
    model.load_state_dict({"weight": dense})
    model.weight.data = sk.materialize(model.weight.detach()) * 2
    assert model.weight.loader() is model
    assert_close(sk.materialize(model.weight), dense * 2)


def test_a_loaded_model_leaves_the_loader_out_too(tmp_path):
    sk.save(sk.wrap(linear(), Loaded.encode), tmp_path / "file")
    sk.load(model := linear(), tmp_path / "file")
    model.weight.loader = model.reset_parameters
    assert model.state_dict()["weight"].loader is None


@sk.tensor(name="options.Rows", rowwise=True)
class Rows:
    units: dict[str, Tensor]
    scale: Tensor = sk.field(keep_dtype=True)
    tables: list[Tensor] = sk.field(shared=True, persistent=False)
    loader: Callable | None = sk.field(default=None, persistent=False)

    def tensor_meta(self):
        return self.units["a"].shape, self.scale.dtype, self.scale.device

    def materialize(self):
        return (self.units["a"] + self.units["b"]) * self.scale * self.tables[0]

    @classmethod
    def encode(cls, dense, tables=None):
        tables = tables or [dense.new_full((1,), 2.0)]
        unit, scale = dense / tables[0] / 4, dense.new_full((*dense.shape[:-1], 1), 2.0)
        return cls({"a": unit, "b": unit.clone()}, scale, tables)


def test_the_options_hold_for_rows():
    dense = torch.randn(5, 4, device=DEVICE).half()
    w = Rows.encode(dense.float()).half()
    w.loader = print
    w[1:3] = dense[1:3] = 1.0
    for part, wanted in ((w[2:], dense[2:]), (torch.cat([w, w]), torch.cat([dense, dense]))):
        assert type(part) is Rows and part.loader is print
        assert (part.units["a"].dtype, part.scale.dtype) == (torch.float16, torch.float32)
        assert part.units["b"].shape == wanted.shape
        assert_close(sk.materialize(part), wanted)
    module = nn.Module()
    module.register_buffer("rows", w)
    with pytest.raises(sk.SubclassError, match=r"left out Rows\.tables"):
        module.state_dict()["rows"] + 1
    module.load_state_dict(reloaded(module.state_dict()))
    assert_close(sk.materialize(w), dense)


def shifted(by):
    return sk.wrap(linear(), lambda dense: Shifted(dense, torch.full((1,), by, device=DEVICE)))


@pytest.mark.parametrize("assign", [False, True])
def test_a_tensor_that_was_left_out_comes_from_the_model_or_raises(assign):
    source, model, plain = shifted(1.0), shifted(5.0), linear()
    state = reloaded(source.state_dict())
    assert state["weight"].shift is None
    model.load_state_dict(state, assign=assign)
    assert_close(sk.materialize(model.weight), source.weight.rest + 5)
    with pytest.raises(RuntimeError, match=r"Shifted\.shift"):
        plain.load_state_dict(state, assign=assign)
    assert type(plain.weight) is nn.Parameter


def test_an_exposed_field_that_is_not_persistent_is_such_a_buffer():
    model = sk.expose(shifted(1.0))
    assert list(model.state_dict()) == ["parametrizations.weight.0.rest"]
    assert len(list(model.buffers())) == 1


def decode(self):
    return self.a


@pytest.mark.parametrize(
    ("hint", "members", "message"),
    [
        (int, {"b": {"keep_dtype": True}, "materialize": decode}, r"Bad\.b has keep_dtype=True"),
        (int, {"a": {"keep_dtype": True}}, r"Bad\.a has keep_dtype=True(.|\n)*Remove"),
        (int, {"a": {"persistent": False}}, r"Bad\.a has persistent=False(.|\n)*Remove"),
        (list[Tensor], {}, r"Bad\.b is a container(.|\n)*Define materialize"),
        (list[list[Tensor]], {"materialize": decode}, r"Bad\.b has the type"),
    ],
)
def test_an_option_on_the_wrong_kind_of_field(hint, members, message):
    body = {k: sk.field(**v) if isinstance(v, dict) else v for k, v in members.items()}
    with pytest.raises(sk.SubclassError, match=message):
        sk.tensor(type("Bad", (), {"__annotations__": {"a": Tensor, "b": hint}, **body}))
