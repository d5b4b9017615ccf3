"""Operators, time and live memory by module, as a plot and a Chrome trace.

Each question is an observer of a few lines, and sk.fuse runs them all in one dispatch. Open the
trace at ui.perfetto.dev or chrome://tracing.

An operator's time runs from the end of the one before, so it includes the Python between them and
the cost of dispatch; on a GPU it is the time to launch. Memory is that of the results made inside
the block, without a kernel's own workspace.

Usage: python profile_modules.py [folder for the files]
"""

import json
import sys
import time
import weakref
from collections import Counter, OrderedDict
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import nn

import subclasskit as sk


@sk.observer(modules=True)
def count(op, args, kwargs, out, *, into):
    into[sk.current_module().name] += 1


class Clock(sk.Mode, modules=True):
    def __enter__(self):
        self.spans, self.last = [], time.perf_counter()
        return super().__enter__()

    def observe(self, op, args, kwargs, out):
        start, self.last = self.last, time.perf_counter()
        self.spans.append((op, sk.current_module(), start, self.last - start))


class Memory(sk.Mode, modules=True):
    """The bytes that each module has made and that are still alive, after each operator."""

    def __init__(self):
        self.live, self.history = Counter(), []

    def observe(self, op, args, kwargs, out):
        name = sk.current_module().name
        for storage in storages(out) - storages(args, kwargs):
            self.live[name] += storage.nbytes()
            weakref.finalize(storage, self.live.subtract, {name: storage.nbytes()})
        self.history.append(self.live.copy())


def storages(*values):
    return {t.untyped_storage() for t in sk.tensors_in(*values) if t.layout == torch.strided}


def write_trace(path, clock, memory):
    events = []
    for (op, place, start, seconds), live in zip(clock.spans, memory.history, strict=True):
        at = {"pid": 0, "tid": 0, "ts": (start - clock.spans[0][2]) * 1e6}
        events.append(at | {"ph": "X", "name": str(place), "dur": seconds * 1e6})
        events.append(at | {"ph": "X", "name": str(op), "dur": seconds * 1e6})
        events.append(at | {"ph": "C", "name": "live bytes", "args": {"all": live.total()}})
    path.write_text(json.dumps({"traceEvents": events}))


def plot(path, counts, seconds, clock, memory):
    figure = Figure(figsize=(10, 3), layout="constrained")
    left, middle, right = figure.subplots(1, 3, width_ratios=(1, 1, 2))
    labels = [name or "(no module)" for name in counts]
    colours = [f"C{index}" for index in range(len(counts))]
    left.barh(labels, counts.values(), color=colours)
    middle.barh(labels, [seconds[name] * 1e3 for name in counts], color=colours)
    left.set(title="Operators", ylim=(len(counts) - 0.5, -0.5))
    middle.set(title="Milliseconds", ylim=left.get_ylim(), yticks=[])
    sizes = [[live[name] / 2**20 for live in memory.history] for name in counts]
    right.stackplot(range(len(memory.history)), sizes, colors=colours, step="post")
    backward = [index for index, (_, place, *_) in enumerate(clock.spans) if place.backward]
    if backward:
        right.axvline(backward[0], color="black", linestyle="--")
        right.margins(y=0.15)
        right.text(backward[0], 0.92, " backward", transform=right.get_xaxis_transform())
    right.set(title="Live MiB, by the module that made them", xlabel="operator")
    figure.savefig(path, dpi=110)


def main(folder="."):
    torch.manual_seed(0)
    layers = OrderedDict(norm=nn.LayerNorm(256), up=nn.Linear(256, 1024), act=nn.GELU())
    model = nn.Sequential(layers | {"down": nn.Linear(1024, 256)})
    x = torch.randn(512, 256)

    def gradients():
        return torch.autograd.grad(model(x).square().mean(), list(model.parameters()))

    plain = gradients()
    counts, seconds, clock, memory = Counter(), Counter(), Clock(), Memory()
    with sk.fuse(count(into=counts), memory, clock):
        profiled = gradients()
    for _, place, _, duration in clock.spans:
        seconds[place.name] += duration
    for name in counts:
        peak = max(live[name] for live in memory.history) / 2**20
        print(f"{name or '(no module)':16}{counts[name]:3} operators", end="")
        print(f"{seconds[name] * 1e3:7.2f} ms{peak:6.2f} MiB at its peak")
    plot(Path(folder) / "profile_modules.png", counts, seconds, clock, memory)
    write_trace(Path(folder) / "profile_modules.json", clock, memory)

    torch.testing.assert_close(profiled, plain, rtol=0, atol=0)
    # Nothing but the gradients outlives the step.
    assert memory.live.total() == sum(gradient.nbytes for gradient in plain)
    assert memory.live["Sequential.up"] == model.up.weight.nbytes + model.up.bias.nbytes
    print("The gradients match plain torch, and are all the memory that is still counted as live.")


if __name__ == "__main__":
    main(*sys.argv[1:])
