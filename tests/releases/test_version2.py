"""Every later release must open the files of format version 2 that are in version2/."""

import json

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import subclasskit as sk
from tests.releases.version2_models import (
    FOLDER,
    MODELS,
    Constant,
    Loaded,
    OnManifold,
    Shadowed,
    Terms,
    layer,
    scaled,
)
from tests.releases.write import codes, values
from tests.serialization.stored import header_of


def weight_of(name, model=None, **options):
    model = nn.Linear(4, 2, bias=False, device="meta") if model is None else model
    return sk.load(model, FOLDER / f"{name}.safetensors", **options).weight


@pytest.mark.parametrize("name", MODELS)
def test_the_files_are_of_version_2(name):
    assert header_of(FOLDER / f"{name}.safetensors")["version"] == 2


def test_a_registered_value():
    weight = weight_of("registered")
    assert isinstance(weight, OnManifold) and weight.manifold.curvature == 0.5
    assert torch.equal(weight, values(2, 4))


def test_a_manifest():
    path, model = FOLDER / "manifest.json", layer()
    assert json.loads(path.read_text())["version"] == 2
    assert sk.Manifest.load(path).apply(model) == []
    assert model.weight.manifold.curvature == 0.5


def test_a_field_that_the_model_has_to_give():
    weight = weight_of("not_persistent", sk.annotate(layer(), Loaded, rank=0, loader=len))
    assert sk.annotations_of(weight) == {Loaded: {"rank": 3, "loader": len}}
    with pytest.raises(sk.SubclassError, match="loader"):
        weight_of("not_persistent")


def test_containers():
    weight = weight_of("containers")
    assert sk.layers(weight) == [Terms] and list(weight.named) == ["gain"]
    assert torch.equal(sk.materialize(weight), (values(2, 4) + 1) * 2)


def test_a_wrapper_with_no_tensor():
    weight = weight_of("no_tensor")
    assert sk.layers(weight) == [Constant]
    assert torch.equal(sk.materialize(weight), torch.full((2, 4), 0.25))


def test_a_propagating_wrapper():
    weight = weight_of("propagating")
    assert sk.layers(weight) == [Shadowed]
    expected = values(2, 4), values(2, 4).double() + 2**-40
    assert_close((weight.value, weight.exact), expected, atol=0, rtol=0)


def test_a_part_of_an_exposed_wrapper():
    weight = weight_of("part", sk.expose(scaled(3.0)), strict=False)
    assert torch.equal(sk.materialize(weight), codes(2, 4) * 0.5)
