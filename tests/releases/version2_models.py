"""The models in version2/, one for each thing that makes a file version 2.

    python -m tests.releases.version2_models

That writes the files that are missing. Never write one again, or change what it refers to here.
"""

from pathlib import Path

import torch
from torch import nn

import subclasskit as sk
from tests.releases.classes import Scaled
from tests.releases.write import codes, values

FOLDER = Path(__file__).parent / "version2"


class Ball:
    def __init__(self, curvature):
        self.curvature = curvature


sk.register_value(Ball, "releases.Ball", lambda ball: ball.curvature, Ball)


@sk.parameter(name="releases.OnManifold")
class OnManifold(nn.Parameter):
    manifold: Ball


@sk.parameter(name="releases.Loaded")
class Loaded(nn.Parameter):
    rank: int
    loader: object = sk.field(persistent=False)


@sk.tensor(name="releases.Terms")
class Terms:
    added: list[torch.Tensor]
    named: dict[str, torch.Tensor]

    def materialize(self):
        return sum(self.added) * self.named["gain"]


@sk.tensor(name="releases.Constant")
class Constant:
    fill: float

    def tensor_meta(self):
        return (2, 4), torch.float32, "cpu"

    def materialize(self):
        return torch.full((2, 4), self.fill)


@sk.tensor(name="releases.Shadowed")
class Shadowed:
    value: torch.Tensor
    exact: torch.Tensor = sk.field(follows=True, keep_dtype=True)

    @classmethod
    def lift(cls, plain):
        return cls(plain, plain.double())


def layer(weight=None):
    made = nn.Linear(4, 2, bias=False)
    made.weight = nn.Parameter(values(2, 4) if weight is None else weight)
    return made


def scaled(scale):
    return layer(Scaled(codes(2, 4), torch.full((2, 1), scale)))


MODELS = {
    "registered": lambda: sk.annotate(layer(), OnManifold, manifold=Ball(0.5)),
    "not_persistent": lambda: sk.annotate(layer(), Loaded, rank=3, loader=print),
    "containers": lambda: layer(Terms([values(2, 4), torch.ones(4)], {"gain": torch.tensor(2.0)})),
    "no_tensor": lambda: layer(Constant(0.25)),
    "propagating": lambda: layer(Shadowed(values(2, 4), values(2, 4).double() + 2**-40)),
    "part": lambda: sk.expose(scaled(0.5)),
}

if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name, make in MODELS.items():
        if not (path := FOLDER / f"{name}.safetensors").exists():
            sk.save(make(), path, where="*.scale" if name == "part" else "*")
    if not (path := FOLDER / "manifest.json").exists():
        sk.manifest(MODELS["registered"]()).save(path)
