"""`sk.register` on real parameter classes, with their own constructors, attributes and `to`."""

import copy
import pickle

import pytest
import torch
from torch import nn

import subclasskit as sk
from tests.libraries import bitsandbytes as bnb
from tests.parameters.annotations import Sharded, saved_and_loaded
from tests.samples import Tagged

LAYERS = {
    "int8": lambda: bnb.nn.Linear8bitLt(64, 8, has_fp16_weights=False),
    "4-bit": lambda: bnb.nn.Linear4bit(64, 8, quant_type="nf4"),
}
STEPS = {
    "nothing": lambda layer: layer,
    "deepcopy": copy.deepcopy,
    "pickle": lambda layer: pickle.loads(pickle.dumps(layer)),
    "to": lambda layer: layer.to("cpu"),
}


@pytest.fixture(autouse=True, scope="module")
def _registered():
    sk.register(bnb.nn.Int8Params)
    sk.register(bnb.nn.Params4bit)


@pytest.mark.parametrize("build", LAYERS.values(), ids=LAYERS)
@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_an_annotated_quantized_layer_computes_what_the_bare_one_does(build, step):
    bare, x = build(), torch.randn(2, 64)
    layer = sk.annotate(copy.deepcopy(bare), Sharded, "weight", shard_dim=1)
    # This is the call that quantizes.
    bare, layer = bare.to("cpu"), step(layer.to("cpu"))
    assert not layer.weight.is_floating_point()
    assert isinstance(layer.weight, type(bare.weight)) and layer.weight.shard_dim == 1
    assert torch.equal(layer(x), bare(x))


def test_it_combines_with_a_wrapper():
    layer = nn.Linear(64, 8)
    layer.weight = bnb.nn.Params4bit(layer.weight.detach(), quant_type="nf4", blocksize=128)
    sk.wrap(sk.annotate(layer, Sharded, "weight", shard_dim=1), Tagged, "weight")
    for weight in (layer.weight, copy.deepcopy(layer.weight), saved_and_loaded(layer.weight)):
        assert type(weight) is sk.combine(Tagged, bnb.nn.Params4bit, Sharded)
        assert (weight.quant_type, weight.blocksize, weight.shard_dim) == ("nf4", 128, 1)
