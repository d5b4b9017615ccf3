"""An annotated parameter that is built inside a wrapping mode, and the class generated for it.

One library gives its layers a parameter class of their own. Another wants every tensor of a model
to be its wrapper. By hand, that takes a third class that derives from both, and one more for each
further pair. Here the layer is simply built inside `sk.wrapping`: its parameter is an instance of
both classes, and still is after a copy, a cast or a save.

Only a transparent wrapper can be a wrapping mode; `sk.wrap` puts an encoded one on a model. Results
of operators keep the wrapper, but never the annotation.
"""

import copy
import pickle

import torch
from torch import nn

import subclasskit as sk


@sk.parameter
class Bounded(nn.Parameter):
    limit: float = 1.0

    @torch.no_grad()
    def project(self):
        self.clamp_(-self.limit, self.limit)


@sk.tensor
class Tagged:
    elem: torch.Tensor
    owner: str = ""


class Gain(nn.Module):
    """Knows nothing of `Tagged`."""

    def __init__(self, size):
        super().__init__()
        self.weight = Bounded(torch.zeros(size), limit=0.5)

    def forward(self, x):
        return x * self.weight


def main():
    with sk.wrapping(Tagged, owner="critic"):
        layer = Gain(3)
    generated = type(layer.weight)
    print("Class:", generated.__name__)
    print("Bases:", ", ".join(base.__name__ for base in generated.__bases__))
    assert generated is sk.combine(Bounded, Tagged) and isinstance(layer.weight, nn.Parameter)

    torch.manual_seed(0)
    x = torch.randn(32, 3)
    y, plain = x * torch.tensor([-2.0, 0.25, 2.0]), nn.Parameter(torch.zeros(3))
    optimizer = torch.optim.SGD([layer.weight, plain], lr=0.5)
    for _ in range(30):
        optimizer.zero_grad()
        (layer(x) - y).square().mean().backward()
        (x * plain - y).square().mean().backward()
        optimizer.step()
        layer.weight.project()
        plain.detach().clamp_(-0.5, 0.5)
    print("Trained:", layer.weight)
    print("Output:", layer(x[0]).detach())

    for again in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), layer.double()):
        weight = again.weight
        assert (type(weight), weight.limit, weight.owner) == (generated, 0.5, "critic")
        torch.testing.assert_close(sk.materialize(weight).float(), plain)
    print("It matches plain torch, and keeps its class through deepcopy, pickle and a cast.")


if __name__ == "__main__":
    main()
