"""The speed of manifests and checkpoints. Run: python benchmarks/checkpoints.py"""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from timing import compare, machine, verdict
from torch import nn

import subclasskit as sk

# "About ten times as long" for ten times the parameters.
MOST_GROWTH = 13
MOST_OVERHEAD = 1.5


@sk.parameter
class Sharded(nn.Parameter):
    shard_dim: int = 0


@sk.tensor
class Int8:
    codes: torch.Tensor
    scale: torch.Tensor

    def materialize(self) -> torch.Tensor:
        return self.codes.to(self.scale.dtype) * self.scale

    @classmethod
    def encode(cls, dense: torch.Tensor) -> Int8:
        scale = dense.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 127
        return cls((dense / scale).round().to(torch.int8), scale)


class Fields(nn.Module):
    """A linear layer in int8, as it is kept without a wrapper."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("codes", torch.ones(width, width, dtype=torch.int8))
        self.register_buffer("scale", torch.ones(width, 1))
        self.bias = nn.Parameter(torch.ones(width))


def stack(layers: int, make: Callable[[], nn.Module]) -> nn.Module:
    """A tree with ten children to a module: `load_state_dict` is quadratic in a flat list."""
    if layers <= 10:
        return nn.Sequential(*(make() for _ in range(layers)))
    return nn.Sequential(*(stack(layers // 10, make) for _ in range(10)))


def linears(layers: int, width: int) -> nn.Module:
    return stack(layers, lambda: nn.Linear(width, width))


def growth(folder: Path) -> None:
    print("\n10,000 annotated parameters over 1,000")
    models = {n: sk.annotate(linears(n // 2, 4), Sharded) for n in (1000, 10_000)}
    calls = {"manifest": lambda model, _: sk.manifest(model), "save": sk.save, "load": sk.load}
    for name, call in calls.items():
        work = {str(n): lambda n=n, call=call: call(models[n], folder / str(n)) for n in models}
        small, large = compare(work, rounds=7, seconds=0.2).values()
        report(name, large, small, MOST_GROWTH)


def overhead(title: str, ours: nn.Module, theirs: nn.Module, folder: Path) -> None:
    print(f"\n{title}, over safetensors on the same tensors")
    our_file, their_file = folder / "ours", folder / "theirs"
    save = {
        "ours": lambda: sk.save(ours, our_file),
        "theirs": lambda: save_file(theirs.state_dict(), their_file),
    }
    report("save", *compare(save, rounds=7).values(), MOST_OVERHEAD)
    load = {
        "ours": lambda: sk.load(ours, our_file),
        "theirs": lambda: theirs.load_state_dict(load_file(their_file)),
    }
    report("load", *compare(load, rounds=7).values(), MOST_OVERHEAD)


def into_meta(title: str, layers: int, width: int, folder: Path) -> None:
    """Both sides read every byte; by default safetensors would only map the file."""
    path = folder / "ours"
    sk.save(sk.annotate(linears(layers, width), Sharded), path)
    with torch.device("meta"):
        empty = [linears(layers, width) for _ in range(2 * (3 + 5))]
    load = {
        "ours": lambda: sk.load(empty.pop(), path),
        "theirs": lambda: empty.pop().load_state_dict(
            load_file(path, backend="pread"), assign=True
        ),
    }
    report(title, *compare(load, rounds=5, seconds=0).values(), MOST_OVERHEAD)


def report(name: str, time: float, base: float, most: float) -> None:
    ratio = time / base
    times = f"{time * 1e3:7.1f} ms / {base * 1e3:6.1f} ms"
    print(f"  {name:15} {times} = {ratio:5.2f}x  (at most {most}x: {verdict(ratio <= most)})")


def main() -> None:
    print(machine())
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        growth(folder)
        for title, layers, width in [("40 tensors, 80 MiB", 20, 1024), ("2,000 tiny", 1000, 4)]:
            annotated = sk.annotate(linears(layers, width), Sharded)
            overhead(f"Annotated: {title}", annotated, linears(layers, width), folder)
            into_meta("load into meta", layers, width, folder)
        wrapped = sk.wrap(linears(20, 2048), Int8.encode, "*.weight")
        overhead("Int8: 60 tensors, 80 MiB", wrapped, stack(20, lambda: Fields(2048)), folder)


if __name__ == "__main__":
    main()
