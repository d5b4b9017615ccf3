"""What annotations cost: in a training step, on a DTensor, on a large model and in a file."""

from __future__ import annotations

import copy
import functools
import gc
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from timing import clock, compare, device, machine, parse_arguments, peer, verdict
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import subclasskit as sk
from subclasskit.formats import Int8

# "About ten times as long" for ten times the parameters.
MOST_GROWTH = 13
MOST_OVERHEAD = 1.5
MOST_ON_DTENSOR = 1.15


@sk.parameter
class Sharded(nn.Parameter):
    shard_dim: int = 0


@sk.parameter
class NoDecay(nn.Parameter):
    pass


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


def linears(layers: int, width: int, on: torch.device | str | None = None) -> nn.Module:
    return stack(layers, lambda: nn.Linear(width, width, device=on or device()))


def report(name: str, time: float, base: float, most: float) -> None:
    ratio = time / base
    times = f"{time * 1e3:7.1f} ms / {base * 1e3:6.1f} ms"
    print(f"  {name:15} {times} = {ratio:5.2f}x  (at most {most}x: {verdict(ratio <= most)})")


def annotated(model: nn.Module) -> nn.Module:
    return sk.annotate(sk.annotate(model, Sharded, shard_dim=1), NoDecay)


def training_step(model: nn.Module, x: torch.Tensor, foreach: bool) -> Callable[[], None]:
    optimizer = torch.optim.AdamW(model.parameters(), foreach=foreach)

    def step() -> None:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    return step


def training() -> None:
    layer = nn.TransformerEncoderLayer(64, 4, 256, dropout=0.0, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).to(device()), torch.randn(8, 32, 64, device=device())
    for foreach in (False, True):
        seconds = compare(
            {
                "plain": training_step(copy.deepcopy(model), x, foreach),
                "annotated": training_step(annotated(copy.deepcopy(model)), x, foreach),
            },
            rounds=61,
        )
        ratio = seconds["annotated"] / seconds["plain"]
        print(
            f"transformer step, foreach={foreach}: plain {seconds['plain'] * 1e3:.2f} ms, "
            f"annotated {ratio:.3f}x (target 1.05x: {verdict(ratio <= 1.05)})"
        )


def on_dtensor() -> None:
    """Tiny tensors on one rank, so that dispatch is all there is to time."""
    if device().type != "cpu":
        print("\nDTensor is timed with --device cpu only: its dispatch is the same on any device.")
        return
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    mesh, x = init_device_mesh("cpu", (1,)), torch.randn(4, 8)

    def work(layer: nn.Module) -> dict[str, Callable[[], object]]:
        weight = parallelize_module(layer, mesh, ColwiseParallel()).weight
        return {
            "w + w": lambda: weight + weight,
            "w.t()": weight.t,
            "forward": lambda: layer(x),
            "training step": training_step(layer, x, foreach=True),
        }

    layer = annotated(nn.Linear(8, 8))
    plain, ours = work(nn.Linear(8, 8)), work(layer)
    print(f"\n{type(layer.weight).__name__} over DTensor")
    for name in plain:
        time, base = compare({"ours": ours[name], "plain": plain[name]}, rounds=41).values()
        times = f"{time * 1e6:7.1f} us / {base * 1e6:6.1f} us = {time / base:5.2f}x"
        met = verdict(time / base <= MOST_ON_DTENSOR)
        print(f"  {name:15} {times}  (at most {MOST_ON_DTENSOR}x: {met})")
    dist.destroy_process_group()


def seconds_to_annotate(parameters: int) -> float:
    model = linears(parameters // 2, 4)
    gc.collect()
    start = clock()
    sk.annotate(model, Sharded, shard_dim=1)
    return clock() - start


def growth(folder: Path) -> None:
    print("\n10,000 annotated parameters over 1,000")
    # Each round needs fresh models, so this cannot go through `compare`.
    rounds = [(seconds_to_annotate(10_000), seconds_to_annotate(1000)) for _ in range(7)]
    report("annotate", *map(statistics.median, zip(*rounds, strict=True)), MOST_GROWTH)

    models = {n: sk.annotate(linears(n // 2, 4), Sharded) for n in (10_000, 1000)}
    calls = {"manifest": lambda model, _: sk.manifest(model), "save": sk.save, "load": sk.load}
    for name, call in calls.items():
        work = {str(n): functools.partial(call, models[n], folder / str(n)) for n in models}
        report(name, *compare(work, rounds=7, seconds=0.2).values(), MOST_GROWTH)


def overhead(title: str, layers: int, width: int, folder: Path, *, int8: bool) -> None:
    """The other side keeps the same bytes as plain tensors, through `state_dict`."""
    from safetensors.torch import load_file, save_file

    print(f"\n{title}, over safetensors on the same tensors")

    def their_model(on: torch.device | str) -> nn.Module:
        with torch.device(on):
            return stack(layers, lambda: Fields(width)) if int8 else linears(layers, width, on)

    ours, theirs = linears(layers, width), their_model(device())
    ours = sk.wrap(ours, Int8.encode, "*.weight") if int8 else sk.annotate(ours, Sharded)
    our_file, their_file = folder / "ours", folder / "theirs"
    save = {
        "ours": lambda: sk.save(ours, our_file),
        "theirs": lambda: save_file(theirs.state_dict(), their_file),
    }
    report("save", *compare(save, rounds=31).values(), MOST_OVERHEAD)
    load = {
        "ours": lambda: sk.load(ours, our_file),
        "theirs": lambda: theirs.load_state_dict(load_file(their_file)),
    }
    report("load", *compare(load, rounds=9).values(), MOST_OVERHEAD)

    # `compare` makes three calls before its rounds. Loaded models are kept, so that both sides get
    # fresh memory: whether the allocator recycles it would otherwise decide the result.
    models = [(linears(layers, width, "meta"), their_model("meta")) for _ in range(3 + 7)]
    our_next, their_next = map(iter, zip(*models, strict=True))
    if device().type == "second":
        print("  load into meta is left out: safetensors does not know this device")
        return
    load = {
        "ours": lambda: sk.load(next(our_next), our_file, device=device()),
        # Both sides read every byte; by default safetensors would only map the file.
        "theirs": lambda: next(their_next).load_state_dict(
            load_file(their_file, str(device()), backend="pread"), assign=True
        ),
    }
    report("load into meta", *compare(load, rounds=7, seconds=0).values(), MOST_OVERHEAD)


def checkpoints() -> None:
    if not (peer("numpy") and peer("safetensors")):
        return
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        growth(folder)
        overhead("Annotated: 40 tensors, 80 MiB", 20, 1024, folder, int8=False)
        overhead("Annotated: 2,000 tiny tensors", 1000, 4, folder, int8=False)
        overhead("Int8: 60 tensors, 80 MiB", 20, 2048, folder, int8=True)
        overhead("Int8: 3,000 tiny tensors", 1000, 4, folder, int8=True)


if __name__ == "__main__":
    parse_arguments()
    print(machine())
    training()
    on_dtensor()
    checkpoints()
