"""Fields that are lists, tuples and dicts of tensors."""

import copy
import io
import typing

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.testing import assert_close

import subclasskit as sk
from tests.device import DEVICE


@sk.tensor(name="containers.Tag")
class Tag:
    elem: Tensor


@sk.tensor(name="containers.Sum")
class Sum:
    terms: list[Tensor]

    def materialize(self):
        return torch.stack(self.terms).sum(0)

    @classmethod
    def encode(cls, dense):
        return cls([dense / 4, dense * 0.75])


@sk.tensor(name="containers.Pair")
class Pair:
    halves: tuple[Tensor, Tensor]

    def materialize(self):
        return self.halves[0] + self.halves[1]

    @classmethod
    def encode(cls, dense, **statics):
        assert not statics
        return cls((dense / 4, dense * 0.75))


@sk.tensor(name="containers.Named")
class Named:
    parts: dict[str, Tensor]
    extra: list[Tensor] | None = None

    def materialize(self):
        return self.parts["unit"] * self.parts["a scale"] + sum(self.extra or ())

    @classmethod
    def encode(cls, dense):
        return cls({"unit": dense / 2, "a scale": dense.new_full((*dense.shape[:-1], 1), 2.0)})


def nested(dense):
    return Sum([Pair.encode(dense / 2), Named.encode(dense / 2)])


each_kind = pytest.mark.parametrize("encode", [Sum.encode, Pair.encode, Named.encode, nested])


def random(*shape):
    return torch.randn(*shape, device=DEVICE)


def layer_of(encode):
    return sk.wrap(nn.Linear(4, 3, bias=False, device=DEVICE), encode)


def reloaded(value):
    torch.save(value, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()))


@each_kind
def test_views_casts_copies_and_writes_keep_the_encoding(encode):
    dense = random(3, 4)
    w = encode(dense)
    for same in (w.clone(), copy.copy(w), copy.deepcopy(w), reloaded(w), w.double(), w.t().t()):
        assert sk.layers(same) == sk.layers(w)
        assert_close(sk.materialize(same).float(), dense)
    row, apart = w[1], copy.deepcopy(w)
    w.mul_(3)
    assert_close(sk.materialize(row), dense[1] * 3)
    assert_close(sk.materialize(apart), dense)
    assert "_sk_" not in repr(w)


@each_kind
def test_gradients_reach_the_items(encode):
    dense = random(3, 4).requires_grad_()
    (encode(dense) ** 2).sum().backward()
    assert_close(dense.grad, 2 * dense.detach())


@each_kind
def test_a_model_moves_and_loads(encode, tmp_path):
    source, x = layer_of(encode), random(2, 4)
    blank = layer_of(encode).to("meta").to_empty(device=DEVICE)
    blank.load_state_dict(reloaded(source.state_dict()))
    sk.save(source, tmp_path / "file")
    sk.load(plain := nn.Linear(4, 3, bias=False, device=DEVICE), tmp_path / "file")
    for model in (blank, plain):
        assert sk.layers(model.weight) == sk.layers(source.weight)
        assert_close(model(x), source(x))


@each_kind
@pytest.mark.parametrize("exposed", [False, True])
def test_compile_and_export(encode, exposed):
    torch.compiler.reset()
    model, x = layer_of(encode), random(2, 4)
    model = sk.expose(model) if exposed else model
    out = torch.compile(model, backend="aot_eager", fullgraph=True)(x)
    assert_close(out, model(x))
    params = list(model.parameters())
    assert_close(*(torch.autograd.grad(y.sum(), params) for y in (out, model(x))))
    assert_close(torch.export.export(model, (x,)).module()(x), out)


def test_compiled_code_follows_the_length_and_reads_items():
    torch.compiler.reset()
    fn = torch.compile(lambda w: w * 2 + w.terms[-1], backend="aot_eager", fullgraph=True)
    for count in (2, 3, 1):
        terms = [random(3) for _ in range(count)]
        assert_close(fn(Sum(terms)), sum(terms) * 2 + terms[-1])


@each_kind
def test_exposed_checkpoints(encode, tmp_path):
    source, x = sk.expose(layer_of(encode)), random(2, 4)
    sk.save(source, tmp_path / "file")
    for model in (nn.Linear(4, 3, bias=False, device="meta"), sk.expose(layer_of(encode))):
        sk.load(model, tmp_path / "file", device=DEVICE)
        assert list(model.state_dict()) == list(source.state_dict())
        assert_close(model(x), source(x))


def test_expose_chooses_items_by_path_and_writes_reach_them():
    model = sk.expose(layer_of(nested), fields="terms.0.halves.1")
    [(name, param)] = model.named_parameters()
    assert name == "parametrizations.weight.0.terms.0.halves.1"
    model.weight = dense = random(3, 4)
    assert_close(sk.materialize(model.weight), dense)
    assert_close(param, dense * 0.25 * 0.75)
    with pytest.raises(sk.SubclassError, match=r"keys of Sum\.terms"):
        model.weight.data = Sum([Pair.encode(dense)])


def test_exposed_items_stay_tied():
    model = nn.Sequential(layer_of(Sum.encode), layer_of(Sum.encode))
    model[1].weight = model[0].weight
    sk.expose(model, fields="terms.0").double()
    assert len(list(model.parameters())) == len(list(model.buffers())) == 1


def test_a_write_cannot_change_the_length_but_new_data_can():
    w = Sum([random(3) for _ in range(3)])
    before = sk.materialize(w)
    with pytest.raises(sk.SubclassError, match=r"keys of Sum\.terms from \(0, 1, 2\) to \(0, 1\)"):
        w.add_(1)
    assert_close(sk.materialize(w), before)
    w.data = before + 1
    assert len(w.terms) == len(reloaded(w).terms) == 2 and "terms.2" not in vars(w)
    assert_close(sk.materialize(w), before + 1)


def test_a_container_is_assigned_whole():
    given = [random(3), random(3)]
    w, named = Sum(given), Named.encode(random(2, 3))
    given.pop()
    sk.fields_of(w)["terms"].pop()
    assert len(w.terms) == 2
    for change in (
        lambda: w.terms.append(given[0]),
        lambda: w.terms.__setitem__(0, given[0]),
        lambda: named.parts.update(unit=given[0]),
    ):
        with pytest.raises(sk.SubclassError, match="cannot be changed in place"):
            change()
    w.terms = given
    assert_close(sk.materialize(w), given[0])
    with pytest.raises(sk.SubclassError, match="no gradient would reach"):
        w.terms = [random(3).requires_grad_()]


@pytest.mark.parametrize("change", ["write", "assign"])
def test_backward_notices_a_changed_item(change):
    w = Sum.encode(random(3, 4))
    out = random(3, 4).requires_grad_() * w
    if change == "write":
        w.terms[1].add_(1)
    else:
        w.terms = [w.terms[0]]
    with pytest.raises(sk.SubclassError, match=r"Sum\.terms\.\d, which"):
        out.sum().backward()


def test_a_differentiable_rule_reaches_the_items():
    @sk.tensor
    class Product:
        factors: "typing.Sequence[Tensor]"

        def materialize(self):
            return self.factors[0] @ self.factors[1]

    @Product.implements(F.linear, differentiable=True)
    def _(input, weight, bias=None):
        return F.linear(F.linear(input, weight.factors[1]), weight.factors[0])

    factors, x = [random(3, 2).requires_grad_(), random(2, 4).requires_grad_()], random(5, 4)
    with sk.strict():
        got = torch.autograd.grad(F.linear(x, Product(factors)).sum(), factors)
    assert_close(got, torch.autograd.grad(F.linear(x, factors[0] @ factors[1]).sum(), factors))

    torch.compiler.reset()
    model = sk.expose(layer_of(lambda _: Product([t.detach() for t in factors])))
    out = torch.compile(model, backend="aot_eager", fullgraph=True)(x)
    assert_close(torch.autograd.grad(out.sum(), list(model.parameters())), got)


def test_summary_counts_every_item():
    assert sk.summary(layer_of(Sum.encode)).stored_bytes == 2 * 3 * 4 * 4


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda t: Sum(t), r"Sum\.terms is a list of tensors, but was given a Tensor"),
        (lambda t: Sum([t, 2]), r"Sum\.terms\[1\] is a int"),
        (lambda t: Sum([]), "None or empty"),
        (lambda t: Named({"a.b": t}), r"Named\.parts has the key 'a\.b'"),
    ],
)
def test_bad_containers(build, message):
    with pytest.raises(sk.SubclassError, match=message):
        build(random(3))
