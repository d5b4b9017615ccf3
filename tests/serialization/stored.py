"""Classes and checks that the tests of manifests and checkpoints share."""

import contextlib
import dataclasses
import enum
import json
import typing
from typing import Any

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import subclasskit as sk
from subclasskit.wrappers import is_wrapper, wrapper_state


class Kind(enum.Enum):
    ROWS = "rows"
    COLUMNS = "columns"


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Range(typing.NamedTuple):
    low: int
    high: int = 9


@dataclasses.dataclass(frozen=True)
class Plan:
    kind: Kind
    spans: tuple[Range, ...] = ()
    weights: torch.Tensor | None = None


@sk.parameter(name="stored.Sharded")
class Sharded(nn.Parameter):
    shard_dim: int = 0


@sk.parameter(name="stored.NoDecay")
class NoDecay(nn.Parameter):
    pass


@sk.parameter(name="stored.Holds")
class Holds(nn.Parameter):
    anything: Any = None


@sk.parameter(name="stored.Planned")
class Planned(nn.Parameter):
    plan: Plan | None = None
    access: list[Access] = dataclasses.field(default_factory=list)


class Net(nn.Module):
    def __init__(self, tied=True, width=4):
        super().__init__()
        self.embed = nn.Embedding(6, width)
        self.hidden = nn.Linear(width, width)
        self.head = nn.Linear(width, 6, bias=False)
        self.register_buffer("steps", torch.randint(1000, ()))
        self.register_buffer("offsets", torch.arange(float(width)), persistent=False)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.hidden(self.embed(ids)) + self.offsets)


IDS = torch.tensor([0, 3, 5])


def holding(**tensors):
    module = nn.Module()
    for name, tensor in tensors.items():
        if isinstance(tensor, nn.Parameter):
            module.register_parameter(name, tensor)
        else:
            module.register_buffer(name, tensor)
    return module


def bits(value):
    """A value in a form that compares equal only if types and bits are the same."""
    if isinstance(value, torch.Tensor):
        if is_wrapper(value):
            return bits(tuple(wrapper_state(value)))
        if value.is_meta:
            return value.dtype, value.shape
        flat = torch.empty(value.numel(), dtype=value.dtype)
        flat.view(value.shape).copy_(value.detach())
        return value.dtype, value.shape, flat.view(torch.uint8).tolist()
    if isinstance(value, dict):
        return type(value), [(bits(k), bits(v)) for k, v in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [bits(item) for item in value]
    if isinstance(value, set | frozenset):
        return type(value), sorted(map(repr, value))
    if dataclasses.is_dataclass(type(value)):
        return type(value), bits(vars(value))
    return type(value), repr(value)


def tensors_of(model):
    parameters = model.named_parameters(remove_duplicate=False)
    return dict([*parameters, *model.named_buffers(remove_duplicate=False)])


def state(model):
    """Everything about a model's tensors that a checkpoint promises to keep."""
    first = {}
    return {
        name: (
            type(t),
            isinstance(t, nn.Parameter),
            t.requires_grad,
            first.setdefault(id(t), name),
            bits(t),
            bits(sk.annotations_of(t)),
        )
        for name, t in tensors_of(model).items()
    }


@contextlib.contextmanager
def refused(model, match, error=sk.SubclassError):
    """The block raises, and the model still holds the same objects with the same contents."""
    before, objects = state(model), tensors_of(model)
    with pytest.raises(error, match=match):
        yield
    assert state(model) == before
    assert all(tensor is objects[name] for name, tensor in tensors_of(model).items())


def header_of(path):
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["subclasskit"])


@contextlib.contextmanager
def edited(path, *, keep_checksum=False):
    """Yields the header of a checkpoint, and writes it back, by default with no checksum."""
    header, tensors = header_of(path), {k: v.clone() for k, v in load_file(path).items()}
    with safe_open(path, "pt") as file:
        metadata = file.metadata() if keep_checksum else {}
    yield header
    save_file(tensors, path, metadata | {"subclasskit": json.dumps(header, separators=(",", ":"))})
