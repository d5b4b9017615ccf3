import copy

import pytest
import torch
from torch import nn

import subclasskit as sk
from tests.samples import Int8, LowRank, Tagged


@sk.parameter
class Decayed:
    rate: float = 0.0


def factored(t):
    return Tagged(LowRank(torch.randn(len(t), 2), Int8.encode(torch.randn(2, t.shape[1]))))


@pytest.mark.parametrize("compiled", [False, True])
def test_the_fields_train_as_plain_parameters_would(compiled):
    model = sk.wrap(nn.Linear(4, 3, bias=False), factored)
    low_rank = model.weight.elem
    codes = low_rank.right.codes.clone()
    left, scale = (nn.Parameter(t.clone()) for t in (low_rank.left, low_rank.right.scale))
    assert sk.expose(model) is model

    torch.compiler.reset()
    run = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    pairs = [(run, model.parameters()), (lambda x: x @ (left @ (codes * scale)).t(), [left, scale])]
    x = torch.randn(5, 4)
    for forward, parameters in pairs:
        optimizer = torch.optim.Adam(parameters, 0.01)
        for _ in range(3):
            optimizer.zero_grad()
            forward(x).square().sum().backward()
            optimizer.step()
    torch.testing.assert_close(list(model.parameters()), [left, scale])
    assert sk.layers(model.weight) == [Tagged, LowRank, Int8]


def test_chosen_fields_ties_and_annotations():
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
    model[1].weight = model[0].weight
    sk.annotate(sk.wrap(model, factored), Decayed, rate=0.5)
    sk.expose(model, fields="*.left")
    ((name, left),) = model.named_parameters()
    assert name.endswith("elem.left") and left.rate == 0.5
    with torch.no_grad():
        left.zero_()
    assert not model[0].weight.any() and not model[1].weight.any()


def test_an_exposed_model_is_copied_cast_and_loaded():
    first, second = (sk.expose(sk.wrap(nn.Linear(4, 3), factored, "weight")) for _ in range(2))
    second.load_state_dict(first.state_dict())
    x = torch.randn(4)
    assert torch.equal(second(x), first(x))
    torch.testing.assert_close(
        sk.materialize(copy.deepcopy(first).double()(x.double())).float(), sk.materialize(first(x))
    )


def test_assigning_the_weight_writes_to_the_fields():
    model = sk.expose(sk.wrap(nn.Linear(2, 2), Int8.encode, "weight"))
    model.weight = torch.full((2, 2), 127.0)
    assert model.weight.tolist() == [[127, 127], [127, 127]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": "bias"}, r"Call sk\.wrap first"),
        ({"where": "nothing"}, "matches no parameter"),
        ({"fields": "codes"}, r"no floating field.\nThe wrappers have: scale"),
        ({"fields": 3}, "`fields` is 3"),
    ],
)
def test_a_failure_leaves_the_model_as_it_was(options, message):
    model = sk.wrap(nn.Linear(2, 2), Int8.encode, "weight")
    with pytest.raises(sk.SubclassError, match=message):
        sk.expose(model, **options)
    assert type(model) is nn.Linear and list(model.state_dict()) == ["weight", "bias"]
