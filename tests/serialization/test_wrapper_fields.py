"""Checkpoints of wrappers with containers, with fields that are left out, or with no tensor."""

import pytest
import torch
from safetensors import safe_open
from torch import nn
from torch.testing import assert_close

import subclasskit as sk
from tests.device import DEVICE
from tests.wrappers.encoded.test_tensor_meta import Seeded, noise
from tests.wrappers.test_container_fields import Named, Pair, Sum
from tests.wrappers.test_field_options import Kept, Labelled, Loaded, Shifted

from .stored import edited, header_of


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def linear(wrap=None, device=DEVICE):
    model = nn.Linear(4, 3, bias=False, device=device)
    return sk.wrap(model, wrap) if wrap else model


@pytest.mark.parametrize("exposed", [False, True])
@pytest.mark.parametrize("into", ["plain", "meta", "alike"])
@pytest.mark.parametrize(("cls", "version"), [(Sum, 2), (Pair, 2), (Named, 2), (Kept, 1)])
def test_round_trips(cls, version, into, exposed, path):
    def build():
        model = linear(cls.encode).half()
        return sk.expose(model) if exposed else model

    sk.save(source := build(), path)
    assert header_of(path)["version"] == version
    with edited(path):
        pass  # Without a checksum, the structure is checked too.
    model = build() if into == "alike" else linear(device="meta" if into == "meta" else DEVICE)
    with pytest.warns(sk.SubclassWarning) if exposed and into == "plain" else torch.no_grad():
        sk.load(model, path, device=DEVICE)
    assert_close(sk.fields_of(model.weight), sk.fields_of(source.weight), rtol=0, atol=0)
    assert type(model.weight) is cls and model.weight.dtype == torch.float16


@pytest.mark.parametrize("device", [DEVICE, "meta"])
def test_a_wrapper_with_no_tensor(device, path):
    sk.save(linear(lambda weight: Seeded(3)), path)
    assert header_of(path)["version"] == 2
    weight = sk.load(linear(device=device), path, device=DEVICE).weight
    assert_close(sk.materialize(weight).detach(), noise(3).to(DEVICE))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["copied", "rebuilt"])
def test_each_layer_keeps_the_models_own_value(dtype, path):
    def build(outer, inner):
        return linear(lambda weight: Labelled(Sum([Loaded(-weight, inner)]), outer))

    sk.save(source := build(print, print).to(dtype), path)
    weight = sk.load(build(min, max), path).weight
    assert (weight.loader, weight.elem.terms[0].loader) == (min, max)
    assert_close(sk.materialize(weight), sk.materialize(source.weight))

    plain = sk.load(linear(), path)
    assert plain.weight.loader is None
    plain.weight.loader = len
    assert plain.state_dict()["weight"].loader is None


@pytest.mark.filterwarnings("ignore:sk.load makes new parameters")
@pytest.mark.parametrize("exposed", [False, True])
def test_a_tensor_that_is_left_out(exposed, path):
    def build(shift, device=DEVICE):
        return linear(
            lambda weight: Shifted(weight, torch.full((1,), shift, device=device)), device
        )

    source = build(1.0)
    rest = source.weight.rest.clone()
    sk.save(sk.expose(source) if exposed else source, path)
    with safe_open(path, "pt") as file:
        assert [key.rpartition(".")[2] for key in file.offset_keys()] == ["rest"]
    assert header_of(path)["version"] == 2
    assert_close(sk.materialize(sk.load(build(2.0), path).weight).detach(), rest + 2)
    for model in (linear(), build(2.0, "meta")):
        with pytest.raises(sk.SubclassError, match="`shift` of the Shifted weight"):
            sk.load(model, path)
