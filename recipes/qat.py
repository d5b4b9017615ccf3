"""Calibrate a model, train it to bear 2-bit weights, and convert it, without changing its code.

Rounding a trained model to four values a weight costs accuracy, and two steps win it back. One
function mode calibrates: it sees each layer's real inputs, finds the scales that change the layer's
outputs least, and leaves them on the weight as an annotation. A second one trains: it rounds every
annotated weight in `F.linear`, and lets the gradient pass straight through. Conversion rounds in
the same way, so the deployed model gives the outputs that training saw.

Only weights are rounded, the scales stay as calibrated, and a weight that is used outside
`F.linear` is not seen by either mode.
"""

import copy

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.nn.utils import parametrize

import subclasskit as sk


@sk.tensor(rowwise=True)
class Int2:
    packed: torch.Tensor  # four codes in each byte
    scale: torch.Tensor

    def materialize(self):
        codes = torch.cat([self.packed >> shift & 3 for shift in (0, 2, 4, 6)], -1)
        return (codes.to(self.scale.dtype) - 1.5) * self.scale

    @classmethod
    def encode(cls, dense, scale=None):
        if scale is None:
            scale = dense.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 1.5
        a, b, c, d = (dense / scale + 1.5).round().clamp(0, 3).to(torch.uint8).chunk(4, -1)
        return cls(a | b << 2 | c << 4 | d << 6, scale)


@sk.parameter
class Calibrated(nn.Parameter):
    row_scale: torch.Tensor = sk.field(follows=True)


@sk.function_mode(ops=[F.linear])
def calibrate(func, args, kwargs):
    input, weight = args[:2]
    widest = Int2.encode(weight.detach()).scale
    scales = torch.stack([widest * share for share in torch.linspace(0.2, 1, 17)])
    changes = [func(input, Int2.encode(weight, scale) - weight) for scale in scales]
    best = torch.stack([change.flatten(0, -2).square().sum(0) for change in changes]).argmin(0)
    sk.annotate(weight, Calibrated, row_scale=scales[best, torch.arange(len(best))])
    return func(*args, **kwargs)


@sk.function_mode(ops=[F.linear])
def fake_quantize(func, args, kwargs):
    input, weight, *rest = args
    if not isinstance(weight, Calibrated):
        return NotImplemented
    rounded = Int2.encode(weight.detach(), weight.row_scale).materialize()
    return func(input, rounded + (weight - weight.detach()), *rest, **kwargs)


def converted(model: nn.Module) -> nn.Module:
    def encode(dense, name):
        return Int2.encode(dense, model.get_parameter(name).row_scale)

    return sk.wrap(copy.deepcopy(model), encode, nn.Linear, with_name=True)


class Rounded(nn.Module):
    """`fake_quantize` in plain torch, to compare with."""

    def __init__(self, scale: torch.Tensor) -> None:
        super().__init__()
        self.scale = scale

    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        codes = (weight.detach() / self.scale + 1.5).round().clamp(0, 3)
        return (codes - 1.5) * self.scale + (weight - weight.detach())


def train(model: nn.Module, x: torch.Tensor, y: torch.Tensor, epochs: int, lr: float) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=lr)
    for _ in range(epochs):
        for inputs, labels in zip(x.split(90), y.split(90), strict=True):
            optimizer.zero_grad()
            F.cross_entropy(model(inputs), labels).backward()
            optimizer.step()


def main() -> None:
    torch.manual_seed(0)
    images, labels = load_digits(return_X_y=True)
    split = train_test_split(images.astype("float32") / 16, labels, random_state=0)
    x, test_x, y, test_y = map(torch.as_tensor, split)

    def report(label, model):
        print(f"{label:<28}{(model(test_x).argmax(1) == test_y).float().mean():>8.1%}")

    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
    train(model, x, y, epochs=20, lr=1e-2)
    plain = copy.deepcopy(model)
    print(f"{'weights':<28}{'accuracy':>8}")
    report("float32", model)
    report("2 bits, only rounded", sk.wrap(copy.deepcopy(model), Int2.encode, nn.Linear))

    with torch.no_grad(), calibrate():
        model(x[:256])
    report("2 bits, calibrated", converted(model))

    with fake_quantize():
        train(model, x, y, epochs=8, lr=2e-3)
        in_training = model(test_x)
    deployed = converted(model)
    report("2 bits, trained", deployed)

    for index in 0, 2:
        rounding = Rounded(model[index].weight.row_scale)
        parametrize.register_parametrization(plain[index], "weight", rounding)
    train(plain, x, y, epochs=8, lr=2e-3)
    report("the same in plain torch", plain)
    torch.testing.assert_close(deployed(test_x), in_training)
    torch.testing.assert_close(deployed(test_x), plain(test_x))
    print("The converted model gives the outputs that training saw.")


if __name__ == "__main__":
    main()
