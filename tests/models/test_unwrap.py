import copy
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import subclasskit as sk
from tests.samples import Flipped, Int8, LowRank, Tagged


@sk.parameter
class Rated:
    rate: float = 0.0
    ema: torch.Tensor | None = sk.field(default=None, follows=True)


@sk.tensor
class Summed:
    terms: list[torch.Tensor]
    scale: torch.Tensor = sk.field(keep_dtype=True)

    def materialize(self):
        return sum(self.terms) * self.scale.to(self.terms[0].dtype)


ENCODINGS = {
    "int8": Int8.encode,
    "nested": lambda t: Tagged(LowRank(torch.randn(len(t), 2), Int8.encode(t[:2])), "x"),
    "container": lambda t: Summed([t / 2, t / 3], torch.tensor(1.5)),
}


def tied():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    model[1].weight.requires_grad_(False)
    model[1].weight.note = "kept"
    return sk.annotate(model, Rated, "0.weight", rate=0.5, ema=torch.ones(4, 4))


def outline(model):
    named = model.named_parameters()
    return [(n, type(p), sk.layers(p), p.requires_grad) for n, p in named], list(map(type, model))


@pytest.mark.parametrize("encode", ENCODINGS.values(), ids=ENCODINGS)
def test_unexpose_undoes_expose_and_keeps_what_was_trained(encode):
    model, x = sk.wrap(tied(), encode, nn.Linear), torch.randn(3, 4)
    before = outline(model)
    sk.expose(model).double()
    model(x.double()).square().sum().backward()
    torch.optim.SGD(model.parameters(), 0.01).step()
    twin, trained = copy.deepcopy(model), model(x.double())

    assert sk.unexpose(model) is model
    assert outline(model) == before
    assert torch.equal(model(x.double()), trained) and torch.equal(twin(x.double()), trained)
    assert model[2].weight is model[0].weight
    assert (model[0].weight.rate, model[1].weight.note) == (0.5, "kept")
    assert torch.equal(model[0].weight.ema, torch.ones(4, 4).double())
    assert torch.equal(sk.expose(model)(x.double()), trained)


def test_an_unexposed_weight_trains_as_a_plain_one():
    plain = nn.LSTM(3, 3)
    model = sk.expose(sk.wrap(copy.deepcopy(plain), Flipped.encode, "weight*"))
    twin, x = copy.deepcopy(model), torch.randn(2, 3)
    sk.unexpose(sk.unexpose(model, "weight_hh*"))
    assert list(model.state_dict()) == list(plain.state_dict())
    torch.testing.assert_close(twin(x), plain(x))
    for each in (model, plain):
        each(x)[0].sum().backward()
        torch.optim.SGD(each.parameters(), 0.1).step()
    torch.testing.assert_close(model(x), plain(x))


def test_a_shared_field_is_tied_again():
    left = torch.randn(4, 2)
    model = sk.wrap(tied(), lambda t: LowRank(left, t[:2].clone()), nn.Linear)
    count = len(list(sk.expose(model).parameters()))
    assert len(list(sk.expose(sk.unexpose(model)).parameters())) == count


def differing(model):
    model[1].parametrizations.weight[0].left.rate = 2.0


def stacked(model):
    parametrize.register_parametrization(model[1], "weight", nn.Tanh())


@pytest.mark.parametrize("call", [sk.unexpose, sk.unwrap])
@pytest.mark.parametrize(
    ("change", "message"), [(differing, r"one value of Rated\.rate"), (stacked, "another param")]
)
def test_a_refusal_changes_nothing(call, change, message):
    model = sk.wrap(tied(), lambda t: LowRank(t[:, :2].clone(), t[:2].clone()), nn.Linear)
    change(sk.expose(sk.annotate(model, Rated, "1.weight")))
    x = torch.randn(3, 4)
    before, out = outline(model), model(x)
    with pytest.raises(sk.ArgumentError, match=message):
        call(model)
    assert outline(model) == before and torch.equal(model(x), out)


@pytest.mark.parametrize("exposed", [None, "0.weight", "*"])
@pytest.mark.parametrize("encode", ENCODINGS.values(), ids=ENCODINGS)
def test_unwrap_gives_the_plain_model(encode, exposed):
    model = tied()
    before, bias = outline(model), model[0].bias
    sk.wrap(model, encode, nn.Linear)
    values = [sk.materialize(layer.weight) for layer in model]
    assert sk.unwrap(sk.expose(model, exposed) if exposed else model) is model
    assert outline(model) == before and model[0].bias is bias
    assert model[2].weight is model[0].weight and model[0].weight.rate == 0.5
    assert all(torch.equal(layer.weight, v) for layer, v in zip(model, values, strict=True))


def test_where_sees_the_names_of_the_weights():
    model = sk.expose(sk.wrap(tied(), Int8.encode, nn.Linear))
    sk.unwrap(model, sk.select(nn.Linear, skip="2.weight"))
    assert [parametrize.is_parametrized(layer) for layer in model] == [True, False, True]
    with pytest.raises(sk.ArgumentError, match="matches no parameter"):
        sk.unexpose(model, "1.weight")


@pytest.mark.parametrize(("call", "message"), [(sk.unexpose, "no exposed"), (sk.unwrap, "wrapper")])
def test_there_has_to_be_something_to_undo(call, message):
    with pytest.raises(sk.ArgumentError, match=message):
        call(tied())


@pytest.mark.parametrize("call", [sk.unexpose, sk.unwrap])
def test_an_optimizer_of_the_fields_is_told(call):
    model = sk.expose(sk.wrap(nn.Linear(2, 2), Int8.encode, "weight"))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    call(model)
    with pytest.warns(sk.SubclassWarning, match=r"steps the old weight\.scale"):
        optimizer.step()


def test_wrap_passes_the_first_name():
    model = sk.wrap(tied(), Tagged, nn.Linear, with_name=True)
    assert [layer.weight.label for layer in model] == ["0.weight", "1.weight", "0.weight"]


@pytest.mark.parametrize(("atomic", "alive"), [(True, [3, 3, 3]), (False, [3, 2, 1])])
def test_wrap_frees_each_weight_unless_atomic(atomic, alive):
    model = sk.annotate(nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))), Rated)
    storages, counts = [weakref.ref(layer.weight.untyped_storage()) for layer in model], []

    def encode(dense):
        counts.append(sum(storage() is not None for storage in storages))
        return Int8.encode(dense)

    sk.wrap(model, encode, nn.Linear, atomic=atomic)
    assert counts == alive


def test_an_error_says_what_was_already_wrapped():
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))

    def encode(dense, name):
        return dense[0] if name == "2.weight" else Int8.encode(dense)

    with pytest.raises(sk.ArgumentError, match=r"2 of 4, from 0.weight to 1.weight. 2.weight and"):
        sk.wrap(model, encode, nn.Linear, with_name=True, atomic=False)
    assert [sk.layers(layer.weight) for layer in model] == [[Int8], [Int8], [], []]
