"""Train a classifier that provably keeps its answer when each pixel changes a little.

An `Interval` holds a lower and an upper bound on each element, and an unchanged model maps bounds
on its input to bounds on its logits. An image is certified if its class wins even when its own
logit is at its lowest and all others are at their highest. The rules are differentiable, so that
worst case can be the loss. This is interval bound propagation (Gowal et al., 2018).

The bounds ignore floating-point rounding, and grow loose with depth. A layer with no rule raises,
so no bound is ever dropped. To train through a layer, even one that only reshapes, its rule must be
differentiable.
"""

import copy

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import subclasskit as sk

RADIUS, STEPS = 0.05, 150


@sk.tensor
class Interval:
    low: torch.Tensor
    high: torch.Tensor = sk.field(follows=True)

    @classmethod
    def lift(cls, plain):
        return cls(plain, plain)


@Interval.implements(F.linear, differentiable=True)
def _(input, weight, bias=None):
    if isinstance(weight, Interval) or isinstance(bias, Interval):
        return NotImplemented
    middle = F.linear((input.high + input.low) / 2, weight, bias)
    radius = F.linear((input.high - input.low) / 2, weight.abs())
    return Interval(middle - radius, middle + radius)


@Interval.implements(torch.relu, differentiable=True)
def _(input):
    return Interval(input.low.relu(), input.high.relu())


def bounds(model, x, radius):
    logits = sk.fields_of(model(Interval(x - radius, x + radius)), differentiable=True)
    return logits["low"], logits["high"]


def bounds_in_plain_torch(model, x, radius):
    low, high = x - radius, x + radius
    for layer in model:
        if isinstance(layer, nn.Linear):
            up, down = layer.weight.clamp(min=0).T, layer.weight.clamp(max=0).T
            low, high = low @ up + high @ down + layer.bias, high @ up + low @ down + layer.bias
        else:
            low, high = layer(low), layer(high)
    return low, high


def worst_logits(low, high, labels):
    return torch.where(F.one_hot(labels, 10).bool(), low, high)


def train(model, x, labels, radius):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for step in range(STEPS):
        # The bounds of an untrained model are too wide to learn from, so the radius grows.
        low, high = bounds(model, x, radius * min(1, 2 * step / STEPS))
        optimizer.zero_grad()
        F.cross_entropy(worst_logits(low, high, labels), labels).backward()
        optimizer.step()
    return model


def main():
    torch.manual_seed(0)
    pixels, digits = load_digits(return_X_y=True)
    order = torch.randperm(len(digits))
    x, test_x = (torch.tensor(pixels).float()[order] / 16).split(1400)
    labels, test_labels = torch.tensor(digits)[order].split(1400)
    start = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    print(f"{'trained on':12}{'accuracy':>10}{f'certified within {RADIUS}':>24}")
    for name, radius in {"points": 0, "intervals": RADIUS}.items():
        model = train(copy.deepcopy(start), x, labels, radius)
        low, high = bounds(model, test_x, RADIUS)
        correct = model(test_x).argmax(1) == test_labels
        certified = worst_logits(low, high, test_labels).argmax(1) == test_labels
        print(f"{name:12}{correct.float().mean():10.1%}{certified.float().mean():24.1%}")

        corners = test_x + RADIUS * torch.randn(20, *test_x.shape).sign()
        assert (model(corners).argmax(-1) == test_labels)[:, certified].all()
        results = []
        for pair in ((low, high), bounds_in_plain_torch(model, test_x, RADIUS)):
            loss = F.cross_entropy(worst_logits(*pair, test_labels), test_labels)
            results.append((pair, torch.autograd.grad(loss, model.parameters())))
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    print("The bounds and their gradients match plain torch.")


if __name__ == "__main__":
    main()
