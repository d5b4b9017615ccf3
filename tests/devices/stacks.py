"""One training step under each of the package's tools. All are lossless, so plain is the oracle."""

import contextlib

import pytest
import torch
from torch import nn

import subclasskit as sk
from tests.samples import Flipped, Tagged


@sk.parameter
class Marked(nn.Parameter):
    group: int = 0


@sk.mode
def unchanged(op, args, kwargs):
    return op(*args, **kwargs)


# `plain` is the control: if it fails, the test is at fault and not the package.
STACKS = {
    "plain": lambda model: model,
    "annotated": lambda model: sk.annotate(model, Marked),
    "transparent": lambda model: sk.wrap(model, Tagged, "*weight*"),
    "encoded": lambda model: sk.wrap(model, Flipped.encode, "*weight*"),
    "nested": lambda model: sk.wrap(model, lambda w: Tagged(Flipped.encode(w)), "*weight*"),
    "flat-members": lambda model: sk.FlattenParamsWrapper(model, leaf="members"),
    "flat-leaf": lambda model: sk.FlattenParamsWrapper(model, leaf="flat"),
    "mode": lambda model: model,
    "module-optimizer": lambda model: model,
}
every_stack = pytest.mark.parametrize("stack", STACKS)


def sgd(params):
    return torch.optim.SGD(params, lr=0.1, momentum=0.9)


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 8))


class Training:
    """Applies the stack to the model, and only then moves the model to the device."""

    def __init__(self, stack, model, device, factory=sgd):
        self.model = STACKS[stack](model).to(device)
        self.block = unchanged if stack == "mode" else contextlib.nullcontext
        if stack == "module-optimizer":
            self.optimizer = sk.ModuleOptimizer(self.model, factory)
        elif stack.startswith("flat"):
            self.optimizer = factory(list(self.model.flat_parameters()))
        else:
            self.optimizer = factory(list(self.model.parameters()))

    def step(self, x):
        with self.block():
            self.optimizer.zero_grad()
            out = self.model(x)
            loss = sk.materialize(out[0] if isinstance(out, tuple) else out).square().mean()
            if isinstance(self.optimizer, sk.ModuleOptimizer):
                self.optimizer.backward(loss)
            else:
                loss.backward()
                self.optimizer.step()

    def weights(self):
        return [sk.materialize(param.detach()) for param in self.model.parameters()]


def assert_same_weights(ours, plain):
    torch.testing.assert_close(ours.weights(), plain.weights(), rtol=1e-4, atol=1e-5)
