import pytest
import torch
from torch import nn

import subclasskit as sk
from tests.samples import Flipped, Int8, Tagged


@sk.parameter
class Split:
    split_dim: int = 0


def tied():
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 4), nn.Linear(4, 5))
    model[2].weight = model[0].weight
    return model


def test_annotations_attributes_ties_and_requires_grad_are_kept():
    model, tokens = tied(), torch.arange(5)
    sk.annotate(model, Split, "2.weight", split_dim=1)
    model[1].weight.requires_grad_(False).note = "kept"
    before = model(tokens)
    assert sk.wrap(sk.wrap(model, Flipped.encode, "[12].weight"), Tagged, "*.weight") is model

    assert model[0].weight is model[2].weight and model[0].weight.requires_grad
    assert sk.layers(model[0].weight) == [Tagged, Flipped]
    assert sk.annotations_of(model[0].weight) == {Split: {"split_dim": 1}}
    assert (model[1].weight.requires_grad, model[1].weight.note) == (False, "kept")
    assert type(model[1].bias) is nn.Parameter
    assert torch.equal(model(tokens), before)


def test_a_predicate_chooses_and_fn_gets_each_value_once_detached():
    seen = []
    sk.wrap(tied(), lambda t: seen.append(t) or Tagged(t), lambda name, p: p.dim() == 2)
    assert [(type(t), t.requires_grad) for t in seen] == [(torch.Tensor, False)] * 2


def test_materialize_takes_the_wrappers_off_again():
    model = sk.annotate(sk.wrap(tied(), Int8.encode, "*.weight"), Split)
    sk.wrap(model, sk.materialize)
    assert sk.layers(model[0].weight) == [] and isinstance(model[0].weight, Split)


@pytest.mark.parametrize(
    ("fn", "where", "error", "message"),
    [
        (Tagged, "*.wieght", sk.SubclassError, "matches no parameter"),
        (Tagged, 3, sk.SubclassError, "`where` is 3"),
        (None, "*", sk.SubclassError, "`fn` is None"),
        (lambda t: Tagged(t.t()), "*", sk.SubclassError, r"shape \(4, 5\) for 0\.weight"),
        (lambda t: t if t.dim() == 2 else None, "*", sk.SubclassError, r"NoneType for 1\.bias"),
        (lambda t: t.long(), "*", sk.SubclassError, "requires grad"),
        (lambda t: Tagged(t + 0 * t[0, 0]), "*", IndexError, r"wrapping 1\.bias"),
    ],
)
def test_a_failure_leaves_the_model_as_it_was(fn, where, error, message):
    model = tied()
    before = list(model.parameters())
    with pytest.raises(error, match=message):
        sk.wrap(model, fn, where)
    assert all(a is b for a, b in zip(model.parameters(), before, strict=True))


def test_an_assignment_that_raises_rolls_back_the_earlier_ones():
    class Refusing(nn.Linear):
        def __setattr__(self, name, value):
            if isinstance(value, Tagged):
                raise RuntimeError("refused")
            super().__setattr__(name, value)

    model = nn.Sequential(nn.Linear(2, 2), Refusing(2, 2))
    before = list(model.parameters())
    with pytest.raises(RuntimeError, match="refused"):
        sk.wrap(model, Tagged)
    assert list(map(id, model.parameters())) == list(map(id, before))
