"""What files make of fields with options, and of registered values."""

import json
from typing import Any

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import subclasskit as sk
from tests.device import DEVICE
from tests.parameters.fields import (
    WRAPS,
    Ball,
    Layer,
    Loaded,
    NeedsLoader,
    Scratch,
    Trained,
    assert_fields,
)

from .stored import Holds, edited, header_of


@pytest.fixture(params=WRAPS)
def wrap(request):
    return WRAPS[request.param]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def linear(device=DEVICE):
    return nn.Linear(4, 3, bias=False, device=device)


@sk.parameter
class Derived(nn.Parameter):
    zeros: torch.Tensor = sk.field(init=False, follows=True, persistent=False)

    def __post_init__(self):
        self.zeros = torch.zeros(self.shape)


@sk.tensor
class Curved:
    elem: torch.Tensor
    space: Any = None


@pytest.mark.parametrize("device", [DEVICE, "meta"])
def test_save_and_load(wrap, device, path):
    sk.save(Layer(wrap, fill=2.0).half(), path)
    assert header_of(path)["entries"]["weight"]["annotations"]["tests.Loaded"] == {"output_dim": 1}
    layer = sk.load(Layer(device=device), path, device=DEVICE)
    assert_fields(layer, fill=2.0, curvature=1.0, dtype=torch.float16)

    plain = sk.load(linear(device), path, device=DEVICE)
    assert plain.weight.weight_loader is None
    assert_close(plain.state_dict()["weight.main_grad"], layer.weight.main_grad)


def test_the_models_own_tensors_follow_a_load(wrap, path):
    sk.save(sk.wrap(linear().double(), wrap or torch.clone), path)
    assert_fields(sk.load(Layer(), path, strict=False), dtype=torch.float64)


def test_a_meta_tensor_is_no_value_to_keep(path):
    sk.save(sk.annotate(linear(), Scratch, scratch=torch.ones(1)), path)
    model = sk.annotate(linear("meta"), Scratch, scratch=torch.ones(1, device="meta"))
    assert sk.load(model, path, device=DEVICE).weight.scratch is None


@pytest.mark.parametrize(
    ("cls", "fields", "name"), [(NeedsLoader, {"loader": len}, "loader"), (Derived, {}, "zeros")]
)
def test_a_field_with_no_value_to_load(cls, fields, name, path):
    source, model = sk.annotate(linear(), cls, **fields), linear()
    sk.save(source, path)
    sk.manifest(source).save(manifest := path.with_suffix(".json"))
    before = model.weight.clone()
    for load in (lambda: sk.load(model, path), lambda: sk.Manifest.load(manifest).apply(model)):
        with pytest.raises(sk.SubclassError, match=f"(?s){name}.*annotate the model"):
            load()
        assert type(model.weight) is nn.Parameter and torch.equal(model.weight, before)
    own = getattr(sk.annotate(model, cls, **fields).weight, name)
    assert getattr(sk.load(model, path).weight, name) is own


def test_an_older_file_does_not_replace_what_is_not_persistent(path):
    sk.save(sk.annotate(linear(), Loaded), path)
    with edited(path) as header:
        header["entries"]["weight"]["annotations"]["tests.Loaded"]["weight_loader"] = "old"
    assert (
        sk.load(sk.annotate(linear(), Loaded, weight_loader=len), path).weight.weight_loader is len
    )


def test_manifests(wrap, path):
    layer = Layer(wrap)
    sk.manifest(layer).save(path)
    manifest = sk.Manifest.load(path)
    assert manifest == sk.manifest(layer) and "weight_loader" not in path.read_text()
    assert manifest.diff(layer.half()) == manifest.diff(Layer(wrap, "meta")) == []
    assert sk.manifest(Layer(wrap, "meta")).diff(layer) == []

    layer.weight.ema += 1
    layer.weight.manifold = Ball(3.0)
    assert len(manifest.diff(layer)) == 2 and manifest.apply(layer) == []
    assert_fields(layer, dtype=torch.float16)
    assert manifest.apply(plain := linear()) == []
    assert plain.weight.weight_loader is None and plain.weight.ema.device == DEVICE


def test_a_registered_value_in_a_wrapper_and_in_containers(path):
    def build(curvature):
        model = sk.wrap(linear(), lambda weight: Curved(weight, Ball(curvature)))
        return sk.annotate(model, Holds, anything={"balls": [Ball(curvature)]})

    sk.save(build(2.0), path)
    weight = sk.load(build(1.0), path).weight
    assert weight.space.curvature == weight.anything["balls"][0].curvature == 2.0


def test_a_value_that_is_not_registered(path):
    class Sphere(Ball):
        pass

    with pytest.raises(sk.SubclassError, match=r"(?s)weight.Holds.anything.*sk\.register_value"):
        sk.save(sk.annotate(linear(), Holds, anything=Sphere(1.0)), path)
    sk.save(Layer(), path)
    with edited(path) as header:
        fields = header["entries"]["weight"]["annotations"]["tests.OnManifold"]
        fields["manifold"]["registered"][0] = "os.system"
    with pytest.raises(sk.SubclassError, match=r"(?s)weight.manifold.*register_value\(cls, 'os"):
        sk.load(linear(), path)


def test_functions_that_fail(path):
    class Odd:
        pass

    model = sk.annotate(linear(), Holds, anything=Odd())
    for to_state, words in (lambda odd: 1 / 0, "ZeroDivision"), (lambda odd: odd, "another Odd"):
        sk.register_value(Odd, "tests.Odd", to_state, int)
        with pytest.raises(sk.SubclassError, match=f"weight.Holds.anything.*{words}"):
            sk.save(model, path)
    sk.register_value(Odd, "tests.Odd", lambda odd: "text", int)
    sk.save(model, path)
    with pytest.raises(sk.SubclassError, match=r"weight\.anything.*from_state.*ValueError"):
        sk.load(linear(), path)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((1, "a", str, str), "Pass a class"),
        ((dict, "a", str, str), "their own way"),
        ((nn.Parameter, "a", str, str), "their own way"),
        ((bytearray, "", str, str), "not empty"),
        ((bytearray, "a", str, None), "from_state"),
        ((bytearray, "tests.Ball", str, str), "asks for the name"),
    ],
)
def test_bad_registrations(arguments, words):
    with pytest.raises(sk.SubclassError, match=words):
        sk.register_value(*arguments)


@pytest.mark.parametrize(
    ("cls", "fields", "version"),
    [
        (Loaded, {"weight_loader": len}, 1),
        (Trained, {"ema": torch.ones(2)}, 1),
        (Holds, {"anything": {"registered": [torch.ones(1)]}}, 1),
        (Holds, {"anything": (1, {2: Ball(1.0)})}, 2),
        (NeedsLoader, {"loader": len}, 2),
    ],
)
def test_the_version_is_the_lowest_that_holds_the_file(wrap, cls, fields, version, path):
    model = sk.annotate(sk.wrap(linear(), wrap or torch.clone), cls, **fields)
    sk.save(model, path)
    assert header_of(path)["version"] == version
    sk.manifest(model).save(path)
    assert json.loads(path.read_text())["version"] == version
