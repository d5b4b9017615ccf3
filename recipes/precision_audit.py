"""Measure what low precision costs each module: rounding error, overflow and underflow.

A model that misbehaves in float16 does not say where. This mode runs each operator a second time
in float64 on the same inputs, so an error is charged to the operator that made it and not to those
that inherit it. The model's own results are not changed.

It is a mode and not a probe, because it has to copy the inputs before an in-place operator writes
to them. As a probe's do, its figures stay on the device until they are read.

It more than doubles the time, and needs a device with float64. Random operators cannot be run
twice, and are left out; those with no float64 kernel are listed in `unchecked`.

Usage: python precision_audit.py [folder for the plot]
"""

import sys
from collections import OrderedDict
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import nn
from torch.fx.node import map_aggregate

import subclasskit as sk


def widened(value):
    """A copy, since the operator may write to it, with floats in float64."""
    if isinstance(value, torch.Tensor):
        return value.to(widened(value.dtype), copy=True)
    return torch.float64 if isinstance(value, torch.dtype) and value.is_floating_point else value


class PrecisionAudit(sk.Mode, modules=True):
    def __init__(self):
        self.figures = {}
        self.unchecked = set()

    def dispatch(self, op, args, kwargs):
        random = torch.Tag.nondeterministic_seeded in op.tags
        floats = any(t.is_floating_point() for t in sk.tensors_in(args, kwargs))
        if random or not floats or op.is_view or "empty" in op.name():
            return NotImplemented
        wide_args, wide_kwargs = map_aggregate((args, kwargs), widened)
        out = op(*args, **kwargs)
        try:
            exact = op(*wide_args, **wide_kwargs)
        except RuntimeError:
            self.unchecked.add(op)
            return out
        # The foreach operators of an optimizer write to their first argument and return nothing.
        results = (args[0], wide_args[0]) if out is None else (out, exact)
        for got, wanted in zip(*map(sk.tensors_in, results), strict=True):
            if got.is_floating_point() and got.layout == torch.strided:
                self.compare(got.double(), wanted)
        return out

    def compare(self, got, wanted):
        finite = got.isfinite() & wanted.isfinite()
        size = wanted.where(finite, 0).norm()
        error = ((got - wanted).where(finite, 0).norm() / size).where(size > 0, 0)
        overflow = (got.isinf() & wanted.isfinite()).sum()
        underflow = ((got == 0) & (wanted != 0)).sum()
        place = sk.current_module()
        worst, over, under = self.figures.get(place, (error, 0, 0))
        self.figures[place] = error.maximum(worst), over + overflow, under + underflow

    @property
    def found(self):
        """The worst relative error and the two counts, for each module and pass."""
        return {
            place: {"error": float(error), "overflow": int(over), "underflow": int(under)}
            for place, (error, over, under) in self.figures.items()
        }

    def plot(self, path):
        found = self.found
        names = list(dict.fromkeys(place.name for place in found))
        titles = ("Worst relative error", "Values that overflowed", "Values flushed to zero")
        figure = Figure(figsize=(9, 3), layout="constrained")
        panels = figure.subplots(1, 3, sharey=True)
        for axes, key, title in zip(
            panels, ("error", "overflow", "underflow"), titles, strict=True
        ):
            for backward, label in enumerate(("forward", "backward")):
                widths = [found.get((name, backward), {}).get(key, 0) for name in names]
                rows = [row - 0.2 + 0.4 * backward for row in range(len(names))]
                axes.barh(rows, widths, 0.4, label=label, log=key == "error")
            axes.set_title(title)
            if key != "error":
                axes.locator_params(axis="x", integer=True, nbins=5)
        panels[0].set_yticks(range(len(names)), [name or "(no module)" for name in names])
        panels[0].invert_yaxis()
        panels[1].legend()
        figure.savefig(path, dpi=110)


class NaiveNorm(nn.Module):
    """RMS normalisation as it is written in papers. The squares do not fit in float16."""

    def forward(self, x):
        return x * x.square().mean(-1, keepdim=True).rsqrt()


def main(folder="."):
    torch.manual_seed(0)
    layers = OrderedDict(
        up=nn.Linear(32, 64), norm=NaiveNorm(), act=nn.GELU(), down=nn.Linear(64, 8)
    )
    model, x = nn.Sequential(layers).half(), torch.randn(128, 32).half() * 130

    def step():
        model.zero_grad()
        out = model(x)
        out.square().mean().backward()
        return [out, *(p.grad for p in model.parameters())]

    with PrecisionAudit() as audit:
        audited = step()
    for place, row in audit.found.items():
        print(f"{place!s:28}error {row['error']:.1e}", end="  ")
        print(f"overflow {row['overflow']:3}  underflow {row['underflow']:4}")
    print("Not checked:", ", ".join(map(str, audit.unchecked)) or "nothing")
    audit.plot(Path(folder) / "precision_audit.png")

    torch.testing.assert_close(audited, step(), rtol=0, atol=0, equal_nan=True)
    with torch.no_grad():
        hidden = model.up(x)
        exact = nn.functional.linear(x.double(), model.up.weight.double(), model.up.bias.double())
    error = float((hidden - exact).norm() / exact.norm())
    torch.testing.assert_close(
        audit.found["Sequential.up", False]["error"], error, rtol=1e-6, atol=0
    )
    assert audit.found["Sequential.norm", False]["overflow"] == hidden.square().isinf().sum() > 0
    print("The results match plain torch, and so do an error and a count worked out by hand.")


if __name__ == "__main__":
    main(*sys.argv[1:])
