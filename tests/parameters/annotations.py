"""Annotations that these tests share."""

import io

import torch
from torch import nn

import subclasskit as sk


@sk.parameter
class Sharded(nn.Parameter):
    shard_dim: int = 0

    def shard(self, rank, world):
        return self.chunk(world, self.shard_dim)[rank]

    def gain(self):
        return self.shard_dim + 1


@sk.parameter(name="tests.NoDecay")
class NoDecay:
    reason: str = ""


@sk.register
class Loaded(nn.Parameter):
    """Written as a third party would, with its own constructor and no knowledge of us."""

    def __new__(cls, data, **kwargs):
        return super().__new__(cls, data=data, requires_grad=kwargs.get("requires_grad", True))

    def __init__(self, data, output_dim=0, requires_grad=True):
        self._output_dim = output_dim
        self.kind = "row" if output_dim else "column"

    @property
    def output_dim(self):
        return self._output_dim

    def gain_of_loader(self):
        return self._output_dim + 1


MARKS = {Sharded: {"shard_dim": 1}, NoDecay: {"reason": "norm"}}


def marked(data, requires_grad=None):
    return Sharded(NoDecay(data, requires_grad, reason="norm"), shard_dim=1)


def saved_and_loaded(thing, **options):
    buffer = io.BytesIO()
    torch.save(thing, buffer)
    buffer.seek(0)
    return torch.load(buffer, **options)
