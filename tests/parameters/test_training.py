"""Annotated parameters train, in eager and compiled code, to plain torch's numbers."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx

import subclasskit as sk
from tests.parameters.annotations import MARKS, NoDecay, Sharded, marked, saved_and_loaded
from tests.samples import Flipped, Tagged


def nested(t):
    return Tagged(Flipped.encode(t), "x")


def pair(host=nested):
    plain = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))
    model = copy.deepcopy(plain)
    for layer in (model[0], model[2]):
        layer.weight = marked(host(layer.weight.detach()))
    return plain, model


def train_alike(plain, model, run=None, **options):
    x = torch.randn(5, 4, dtype=plain[0].weight.dtype)
    for net, call in ((plain, plain), (model, run or model)):
        optimizer = torch.optim.AdamW(net.parameters(), lr=0.1, **options)
        for _ in range(3):
            optimizer.zero_grad()
            sk.materialize(call(x)).square().mean().backward()
            optimizer.step()
    for got, expected in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(sk.materialize(got.data), expected.data)


def reloaded(model):
    model[0].weight = saved_and_loaded(model[0].weight)
    return model


@pytest.mark.parametrize(
    "step",
    [
        lambda model: model,
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        reloaded,
        lambda model: model.to(torch.float64),
        lambda model: model.to("cpu"),
    ],
    ids=["fresh", "deepcopy", "pickle", "torch.load", "cast", "no-op"],
)
def test_two_annotations_on_two_wrappers(step):
    plain, model = map(step, pair())
    train_alike(plain, model)
    p = model[0].weight
    assert type(p) is sk.combine(Tagged, Sharded, NoDecay) and sk.annotations_of(p) == MARKS
    assert list(sk.layers(p)) == [Tagged, Flipped] and p.label == "x"


@pytest.mark.parametrize(
    ("host", "backend"), [(torch.clone, "aot_eager"), (nested, "aot_eager"), (nested, "inductor")]
)
def test_compiled_forward_and_backward(host, backend):
    torch.compiler.reset()
    plain, model = pair(host)
    train_alike(plain, model, torch.compile(sk.preserve(model), backend=backend, fullgraph=True))
    assert sk.annotations_of(model[0].weight) == MARKS


@pytest.mark.parametrize("option", ["foreach", "fused"])
def test_fast_optimizers(option):
    train_alike(*pair(torch.clone), **{option: True})


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_default_on_a_gpu_is_foreach():
    from torch.optim.optimizer import _default_to_fused_or_foreach

    assert _default_to_fused_or_foreach([marked(torch.ones(2, device="cuda"))], False)[1]


def halved(x):
    return x / 2


def negated(x):
    return -x


@sk.parameter
class Gained(Sharded):
    def boost(self):
        return self.gain() + 1


@sk.parameter
class Boosted(Gained):
    activation: object = halved
    steps: int = 0

    def boost(self):
        return super().boost() * 10

    @property
    def rank(self):
        return self.shard_dim + 100


@pytest.mark.parametrize("host", [torch.clone, nested])
def test_compiled_code_follows_the_fields_that_it_reads_and_no_other(host):
    def f(p):
        return p.activation(p.shard(0, 2) * p.boost() + p.rank + p.detach().sum())

    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(f, backend=counter, fullgraph=True)
    p = Boosted(host(torch.randn(2, 4)))
    for name, value, frames in [
        ("steps", 1, 1),
        ("steps", 2, 1),
        ("shard_dim", 1, 2),
        ("activation", negated, 3),
    ]:
        setattr(p, name, value)
        torch.testing.assert_close(sk.materialize(compiled(p)), sk.materialize(f(p)))
        assert counter.frame_count == frames


@pytest.mark.parametrize("tracing_mode", ["real", "fake"])
def test_make_fx(tracing_mode):
    p = marked(torch.randn(2, 2))
    graph = make_fx(lambda w: w.sin() @ w, tracing_mode=tracing_mode)(p)
    torch.testing.assert_close(graph(p), p.sin() @ p)


def test_make_fx_of_a_module_takes_its_parameters_as_inputs():
    plain, model = pair(torch.clone)
    state, x = dict(model.named_parameters()), torch.randn(1, 4)
    graph = make_fx(lambda state, x: torch.func.functional_call(model, state, x))(state, x)
    torch.testing.assert_close(graph(state, x), plain(x))
