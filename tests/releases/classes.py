"""What the stored files refer to by name. Never move this module, or change what is in it."""

import torch
from torch import nn

import subclasskit as sk

aten = torch.ops.aten


@sk.parameter
class NoDecay(nn.Parameter):
    pass


@sk.parameter(name="releases.Sharded")
class Sharded(nn.Parameter):
    shard_dim: int = 0


@sk.parameter
class Follows(nn.Parameter):
    other: torch.Tensor | None = None


@sk.tensor
class Labelled:
    elem: torch.Tensor
    label: str = ""


@sk.tensor(name="releases.Scaled")
class Scaled:
    codes: torch.Tensor
    scale: torch.Tensor

    def materialize(self):
        return self.codes.to(self.scale.dtype) * self.scale


@sk.mode(ops=[aten.mm])
def scale_products(op, args, kwargs, *, by=2.0):
    return op(*args, **kwargs) * by


@sk.observer
def log_ops(op, args, kwargs, out, *, log):
    log.append(str(op))


class ShiftProducts(sk.Mode, ops=[aten.mm]):
    def __init__(self, by):
        super().__init__()
        self.by = by

    def dispatch(self, op, args, kwargs):
        return op(*args, **kwargs) + self.by


class Places(sk.Mode):
    def __init__(self):
        super().__init__(modules=True)
        self.seen = []

    def observe(self, op, args, kwargs, out):
        if op is aten.tanh.default:
            self.seen.append(sk.current_module())


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.act = nn.Linear(4, 4), nn.Tanh()
        self.second, self.head = nn.Linear(4, 4), nn.Linear(4, 2)
        self.second.weight = self.first.weight
        self.register_buffer("shift", torch.zeros(4))

    def forward(self, x):
        return self.head(self.second(self.act(self.first(x))) + self.shift)


def adam(params):
    return torch.optim.Adam(params, lr=0.01)


def sgd(params):
    return torch.optim.SGD(params, lr=0.05, momentum=0.9)
