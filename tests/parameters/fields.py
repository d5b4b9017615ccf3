"""Annotations whose fields say how they behave, in the manner of vLLM, geoopt and Megatron."""

from collections.abc import Callable

import torch
from torch import nn

import subclasskit as sk
from tests.device import DEVICE
from tests.samples import Int8, Tagged


class Ball(nn.Module):
    """A manifold, which has no `==` and whose state is a tensor that it makes on request."""

    def __init__(self, curvature):
        super().__init__()
        self.curvature = curvature


sk.register_value(
    Ball,
    "tests.Ball",
    lambda ball: {"curvature": torch.tensor(ball.curvature, device="cpu")},
    lambda state: Ball(state["curvature"].item()),
)


@sk.parameter(name="tests.Loaded")
class Loaded(nn.Parameter):
    weight_loader: Callable | None = sk.field(default=None, persistent=False)
    output_dim: int = 0


@sk.parameter(name="tests.OnManifold")
class OnManifold(nn.Parameter):
    manifold: Ball


@sk.parameter(name="tests.Trained")
class Trained(nn.Parameter):
    main_grad: torch.Tensor | None = sk.field(default=None, follows=True, keep_dtype=True)
    ema: torch.Tensor | None = sk.field(default=None, follows=True)


@sk.parameter(name="tests.Scratch")
class Scratch(nn.Parameter):
    scratch: torch.Tensor | None = sk.field(default=None, follows=True, persistent=False)


@sk.parameter(name="tests.NeedsLoader")
class NeedsLoader(nn.Parameter):
    loader: Callable = sk.field(persistent=False)


WRAPS = {"plain": None, "transparent": Tagged, "encoded": Int8.encode}


class Layer(nn.Linear):
    def __init__(self, wrap=None, device=DEVICE, fill=1.0):
        with torch.device(device):
            super().__init__(4, 3, bias=False)
            if wrap:
                sk.wrap(self, wrap)
            sk.annotate(self, Loaded, weight_loader=self.load_shard, output_dim=1)
            sk.annotate(self, OnManifold, manifold=Ball(fill / 2))
            # No half-precision dtype holds this value.
            main_grad, ema = torch.full((3, 4), fill / 3), torch.full((3, 4), fill)
            sk.annotate(self, Trained, main_grad=main_grad, ema=ema)

    def load_shard(self, shard):
        return self, shard


def assert_fields(layer, *, fill=1.0, curvature=0.5, device=DEVICE, dtype=torch.float32):
    weight = layer.weight
    assert (weight.device, weight.dtype) == (torch.device(device), dtype)
    assert weight.weight_loader(0)[0] is layer and weight.output_dim == 1
    assert weight.manifold.curvature == curvature
    for found, value, expected in (
        (weight.main_grad, fill / 3, torch.float32),
        (weight.ema, fill, dtype),
    ):
        wanted = torch.full((3, 4), value, dtype=expected, device=device)
        torch.testing.assert_close(found, wanted, rtol=0, atol=0)
