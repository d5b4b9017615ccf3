"""A flattened model and its plain twin, trained side by side."""

import copy

import pytest
import torch
from torch import nn

import subclasskit as sk

LEAVES = ["members", "flat"]
each_leaf = pytest.mark.parametrize("leaf", LEAVES)
each_optimizer = pytest.mark.parametrize("over", ["parameters", "flat_parameters"])


@sk.parameter
class NoDecay(nn.Parameter):
    pass


@sk.parameter
class Rate(nn.Parameter):
    scale: float = 1.0


def mlp():
    return nn.Sequential(nn.Linear(5, 7), nn.LayerNorm(7), nn.Tanh(), nn.Linear(7, 3))


def tied():
    model = nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5))
    model[2].weight = model[0].weight
    return model


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.extra = nn.Linear(5, 3), nn.Linear(3, 3)

    def forward(self, x, use_extra=False):
        return self.extra(self.trunk(x)) if use_extra else self.trunk(x)


def pair(model, leaf="members", **options):
    return copy.deepcopy(model), sk.FlattenParamsWrapper(model, leaf=leaf, **options)


def batch(seed, shape=(4, 5)):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def loss_of(model, seed=0):
    return model(batch(seed).to(next(model.parameters()).dtype)).square().mean()


def adamw(params, **options):
    return torch.optim.AdamW(params, lr=0.01, weight_decay=0.1, **options)


def train(model, optimizer, steps=3, loss=loss_of):
    for step in range(steps):
        optimizer.zero_grad()
        loss(model, step).backward()
        optimizer.step()


def values(model):
    return {name: sk.materialize(p.detach()) for name, p in model.named_parameters()}


def grads(model):
    named = model.named_parameters()
    return {name: None if p.grad is None else sk.materialize(p.grad) for name, p in named}


def assert_same(model, plain):
    torch.testing.assert_close(values(model), values(plain))


def assert_trains_alike(wrapper, plain, over="flat_parameters", loss=loss_of, make=adamw):
    before = copy.deepcopy(values(plain))
    train(plain, make(plain.parameters()), loss=loss)
    train(wrapper, make(getattr(wrapper, over)()), loss=loss)
    assert_same(wrapper, plain)
    assert any(not torch.equal(before[name], value) for name, value in values(plain).items())


def assert_linked(wrapper, flat=None):
    """A write to the first buffer reaches every parameter."""
    flat = wrapper.flat_param0 if flat is None else flat
    saved = flat.detach().clone()
    flat.data.fill_(3)
    assert all((value == 3).all() for value in values(wrapper).values())
    flat.data.copy_(saved)
