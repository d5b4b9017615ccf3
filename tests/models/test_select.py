import copy
import pickle

import pytest
import torch
from torch import nn

import subclasskit as sk
from tests.samples import Int8, Tagged


@sk.parameter
class Chosen:
    pass


def build():
    model = nn.ModuleDict(
        {
            "embed": nn.Embedding(6, 4),
            "body": nn.Linear(4, 4),
            "norm": nn.BatchNorm1d(4),
            "head": nn.Linear(4, 6, bias=False),
        }
    )
    model.head.weight = model.embed.weight
    return model


def wrapped(model):
    return {name for name, t in model.state_dict().items() if sk.layers(t)}


TIED = {"embed.weight", "head.weight"}
NORM = {"norm.weight", "norm.bias"}


@pytest.mark.parametrize(
    ("where", "names"),
    [
        (nn.Linear, {"body.weight", *TIED}),
        ([nn.Embedding, "*.bias"], {"body.bias", "norm.bias", *TIED}),
        (sk.select(nn.Linear, skip="head.*"), {"body.weight"}),
        (sk.select(nn.Linear, skip=nn.Embedding), {"body.weight"}),
        (sk.select(skip=["norm.*", lambda name, p: p.dim() == 2]), {"body.bias"}),
        (sk.select("norm.*"), NORM),
        (
            sk.select("norm.*", skip="*tracked", buffers=True),
            NORM | {"norm.running_mean", "norm.running_var"},
        ),
        (["norm.*", sk.select("*_var", buffers=True)], NORM | {"norm.running_var"}),
        (sk.select("*.bias", skip=sk.select("norm.*", skip="*.weight")), {"body.bias"}),
    ],
)
@pytest.mark.parametrize("compiled", [False, True])
def test_what_is_chosen(where, names, compiled):
    model = build()
    parameters = [name for name, _ in model.named_parameters()]
    sk.wrap(torch.compile(model, backend="eager") if compiled else model, Tagged, where)
    assert wrapped(model) == names
    assert model.head.weight is model.embed.weight
    assert [name for name, _ in model.named_parameters()] == parameters


def test_a_wrapped_buffer_works_and_unwraps():
    model, x = nn.BatchNorm1d(4), torch.randn(5, 4)
    plain = copy.deepcopy(model)
    sk.wrap(model, Tagged, sk.select("running_*", buffers=True))
    torch.testing.assert_close(sk.materialize(model(x)), plain(x))
    sk.unwrap(model, sk.select(buffers=True))
    assert type(model.running_mean) is torch.Tensor
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_only_wrapping_takes_buffers():
    where = sk.select("running_mean", buffers=True)
    model = sk.wrap(nn.BatchNorm1d(4), Tagged, where)
    for call in (lambda: sk.annotate(model, Chosen, where), lambda: sk.expose(model, where)):
        with pytest.raises(sk.ArgumentError, match="running_mean is a buffer"):
            call()


def test_an_exposed_weight_is_annotated_and_skipped_through_its_fields():
    model = sk.expose(sk.wrap(build(), Int8.encode, "body.weight"))
    sk.annotate(model, Chosen, nn.Linear)
    assert isinstance(model.body.parametrizations.weight[0].scale, Chosen)
    sk.wrap(model, Tagged, sk.select("body.*", skip="body.weight"))
    assert wrapped(model) == {"body.bias"}


def test_a_glob_with_no_effect_warns():
    with pytest.warns(sk.SubclassWarning, match="'head' matches no parameter"):
        sk.wrap(build(), Tagged, sk.select(nn.Linear, skip="head"))


@pytest.mark.parametrize("where", [[], nn.Conv1d, sk.select("head.*", skip="embed.*")])
def test_choosing_nothing_is_an_error(where):
    with pytest.raises(sk.ArgumentError, match="matches no parameter"):
        sk.wrap(build(), Tagged, where)


@pytest.mark.parametrize(
    ("args", "kwargs", "name"),
    [([int], {}, "what"), ([], {"skip": None}, "skip"), ([], {"buffers": "*"}, "buffers")],
)
def test_bad_arguments(args, kwargs, name):
    with pytest.raises(sk.ArgumentError, match=f"`{name}` is"):
        sk.select(*args, **kwargs)


def test_a_selection_is_a_value():
    where = sk.select(nn.Linear, skip="head.*")
    assert pickle.loads(pickle.dumps(where)) == where
    assert (
        repr(sk.select("a", skip="b", buffers=True)) == "sk.select('a', skip=['b'], buffers=True)"
    )
