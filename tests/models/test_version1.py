"""The files in version1/ were written by the first release, and every later one must open them.

Never write them again or change the classes here.
A new format version gets a folder and a test file of its own.
"""

import dataclasses
import enum
import json
import pickle
from pathlib import Path
from typing import Any

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import subclasskit as sk
from tests.serialization.stored import bits, header_of, state

FOLDER = Path(__file__).parent / "version1"


@sk.tensor(name="v1.Scaled")
class Scaled:
    codes: torch.Tensor
    scale: torch.Tensor
    zero: torch.Tensor | None = None

    def materialize(self):
        return self.codes.to(self.scale.dtype) * self.scale


@sk.tensor(name="v1.Labelled")
class Labelled:
    elem: torch.Tensor
    label: str = ""


@sk.parameter(name="v1.Sharded")
class Sharded(nn.Parameter):
    shard_dim: int = 0


# Known by its module and its own name, as a class is by default.
@sk.parameter
class NoDecay(nn.Parameter):
    pass


class Side(enum.Enum):
    LEFT = 1


@dataclasses.dataclass
class Span:
    side: Side
    width: int


@sk.parameter(name="v1.Notes")
class Notes(nn.Parameter):
    anything: Any = None
    span: Span | None = None


class Theirs(nn.Parameter):
    pass


sk.register(Theirs, name="v1.Theirs")


def counting(*shape):
    return torch.arange(1.0, 1 + torch.Size(shape).numel()).view(shape) / 4


def plain():
    model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 2), nn.Linear(2, 3), nn.Linear(3, 3))
    model.register_buffer("table", torch.zeros(2, 3))
    model.register_buffer("row", torch.zeros(3))
    model.register_buffer("rows", torch.zeros(2, 2))
    model.register_buffer("phase", torch.zeros(2))
    model.register_buffer("cache", counting(2), persistent=False)
    return model


def saved(*, every_value=False):
    """The model in the files. Default `torch.load` takes fewer kinds of value than our formats."""
    model, codes = plain(), torch.tensor([[1, -2], [3, 4], [-5, 6]], dtype=torch.int8)
    nested = Labelled(Scaled(codes, Labelled(counting(3, 1), "scale")), "outer")
    model[0].weight = model[2].weight = Sharded(NoDecay(nested), shard_dim=1)
    model[1].weight = Sharded(counting(2, 2).t(), requires_grad=False)
    model[1].bias = Notes(counting(2), anything={"mask": torch.tensor([True, False]), 2: (0.5,)})
    model[2].bias = Theirs(counting(3))
    model[2].bias.output_dim = 1
    model[3].weight = nn.Parameter(Scaled(codes.repeat(1, 2)[:, :3].clone(), counting(3, 1)))
    model[3].bias = nn.Parameter(counting(3))
    model.table = counting(2, 3)
    model.row = model.table[1]
    model.rows = Scaled(codes.clone(), counting(3, 1))[1:]
    model.phase = counting(2).to(torch.complex128)
    if every_value:
        values = [float("inf"), 1j, b"\0", torch.bfloat16, torch.device("cpu"), torch.Size([2])]
        values += [{1}, frozenset("a"), slice(1, None), range(3), torch.strided]
        values += [torch.channels_last, nn.Parameter(counting(1)), Labelled(counting(1))]
        sk.annotate(model[3].bias, Notes, anything=values, span=Span(Side.LEFT, 2))
    return sk.preserve(model)


def linked_and_exposed():
    model = nn.Linear(2, 3)
    model.weight = nn.Parameter(Scaled(counting(3, 2).to(torch.int8), counting(3, 1)))
    model.register_buffer("steps", torch.tensor(7))
    model.bias = Notes(counting(3), anything=model.steps)
    return sk.expose(model)


def assert_is_saved(model, **options):
    assert state(model) == state(saved(**options))
    weight = model[0].weight
    assert sk.materialize(weight).tolist() == [[0.25, -0.5], [1.5, 2.0], [-3.75, 4.5]]
    assert sk.layers(weight) == [Labelled, Scaled, Labelled] and model[2].weight is weight
    assert sk.annotations_of(weight) == {Sharded: {"shard_dim": 1}, NoDecay: {}}


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_the_checkpoint(device):
    with torch.device(device):
        model = plain()
    assert_is_saved(sk.load(model, FOLDER / "model.safetensors"), every_value=True)
    assert model.row.data_ptr() == model.table[1].data_ptr()
    # A tensor that can be written to keeps its own strides.
    assert model[1].weight.stride() == ((1, 2) if device == "meta" else (2, 1))


def test_the_checkpoint_with_an_exposed_wrapper():
    model = nn.Linear(2, 3, device="meta")
    model.register_buffer("steps", torch.empty((), device="meta"))
    sk.load(model, FOLDER / "exposed.safetensors")
    assert state(model) == state(linked_and_exposed())
    assert model.bias.anything is model.steps and model.steps == 7
    assert sk.materialize(model.weight).tolist() == [[0, 0], [0, 0.5], [0.75, 0.75]]


def test_the_manifest():
    model, expected = plain(), saved(every_value=True)
    assert sk.Manifest.load(FOLDER / "manifest.json").apply(model) == []
    assert model[2].weight is model[0].weight
    for name, param in expected.named_parameters():
        assert bits(sk.annotations_of(model.get_parameter(name))) == bits(sk.annotations_of(param))


def unpickled():
    return pickle.loads((FOLDER / "model.pickle").read_bytes())


def loaded_by_torch():
    with torch.serialization.safe_globals([nn.Sequential, nn.Embedding, nn.Linear]):
        return torch.load(FOLDER / "model.pt")


@pytest.mark.parametrize("read", [unpickled, loaded_by_torch])
def test_a_whole_model_that_is_still_preserved(read):
    model = read()
    assert_is_saved(model)
    assert sk.annotations_of(model.to("meta")[1].weight) == {Sharded: {"shard_dim": 0}}


def test_a_state_dict_with_default_torch_load():
    found = torch.load(FOLDER / "state_dict.pt")
    assert bits(dict(found)) == bits(dict(saved().state_dict()))
    assert sk.annotations_of(found["0.weight"]) == {Sharded: {"shard_dim": 1}, NoDecay: {}}


def test_what_is_written_as_version_one_has_not_drifted(tmp_path):
    """The first release must be able to read whatever still calls itself version 1."""
    model = saved(every_value=True)
    for name, each in [("model.safetensors", model), ("exposed.safetensors", linked_and_exposed())]:
        sk.save(each, tmp_path / name)
        assert header_of(tmp_path / name) == header_of(FOLDER / name)
        now, then = (sorted(load_file(folder / name).items()) for folder in (tmp_path, FOLDER))
        assert bits(now) == bits(then)
    sk.manifest(model).save(tmp_path / "manifest.json")
    now, then = (json.loads((path / "manifest.json").read_bytes()) for path in (tmp_path, FOLDER))
    assert now == then
