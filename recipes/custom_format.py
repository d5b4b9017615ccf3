"""A ternary weight format in a dozen lines: checked, and faster than dense with no kernel written.

The class says only how to encode and decode. `sk.check` tests it against plain torch, and
`sk.autokernel` derives a fused product from `materialize`. A product with one row is limited by
the memory that it reads, so a weight of 2.5 bits beats one of 32. The plot shows what that costs in
error, beside the formats that ship with the package.

The first run compiles a kernel for each format, which needs a C++ compiler and takes a minute.
Rounding to three values is coarse: a real model needs training for it, as in qat.py. The times are
those of one short run on one thread; benchmarks/kernels.py measures with more care.
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch.utils.benchmark import Timer

import subclasskit as sk
from subclasskit.formats import MXFP8, NF4, Int4, Int8

WIDTH = 2048


@sk.autokernel
@sk.tensor(rowwise=True)
class Ternary:
    packed: torch.Tensor  # (..., groups, 16), with four codes in each byte
    scale: torch.Tensor  # (..., groups, 1)

    def materialize(self):
        codes = torch.cat([self.packed >> shift & 3 for shift in (0, 2, 4, 6)], -1)
        return ((codes.to(self.scale.dtype) - 1) * self.scale).flatten(-2)

    @classmethod
    def encode(cls, dense):
        groups = dense.unflatten(-1, (-1, 64))
        kept = groups.abs() > 0.75 * groups.abs().mean(-1, keepdim=True)
        scale = (groups.abs() * kept).sum(-1, True) / kept.sum(-1, True).clamp(min=1)
        a, b, c, d = (groups.sign() * kept + 1).to(torch.uint8).chunk(4, -1)
        return cls(a | b << 2 | c << 4 | d << 6, scale)


def seconds_for_product(x: torch.Tensor, weight: torch.Tensor, nbytes: int) -> float:
    """A model's weights do not fit in the CPU's caches, so 128 MiB of copies take turns."""
    copies = [weight.clone() for _ in range(2**27 // nbytes)]
    names = {"F": F, "x": x, "copies": copies}
    timer = Timer("for weight in copies: F.linear(x, weight)", globals=names)
    return timer.blocked_autorange(min_run_time=0.2).median / len(copies)


def plot(results: dict[str, tuple[float, float]], path: Path) -> None:
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.axhline(1, color="gray", linestyle=":")
    for name, (error, time) in results.items():
        axes.plot(error, time, "o", color="tab:red" if name == "Ternary" else "tab:blue")
        axes.annotate(name, (error, time), (0, 7), textcoords="offset points", ha="center")
    axes.set(xscale="log", xlabel="relative error of the product", ylabel="time over float32")
    axes.set(title=f"One row times a weight of {WIDTH} x {WIDTH}", xmargin=0.1, ymargin=0.15)
    axes.set_ylim(bottom=0)
    figure.savefig(path, dpi=110)


def main(folder: str = ".") -> None:
    checks = ["value", "operators", "autograd", "saving"]
    report = sk.check(Ternary.encode, shape=(16, 64), tolerance=0.7, checks=checks, isolate=False)
    print(report)
    if not report:
        raise SystemExit(1)

    torch.manual_seed(0)
    dense, x = torch.randn(WIDTH, WIDTH), torch.randn(1, WIDTH)
    exact, results = F.linear(x, dense), {}
    dense_seconds = seconds_for_product(x, dense, dense.nbytes)
    print(f"{'format':<9}{'bits':>6}{'error':>8}{'time over float32':>20}")
    for cls in Ternary, Int4, NF4, MXFP8, Int8:
        weight = cls.encode(dense)
        out = F.linear(x, weight)
        torch.testing.assert_close(out, F.linear(x, weight.materialize()), rtol=1e-4, atol=1e-3)
        fields = [t for t in sk.fields_of(weight).values() if isinstance(t, torch.Tensor)]
        nbytes = sum(t.nbytes for t in fields)
        error = float((out - exact).norm() / exact.norm())
        time = seconds_for_product(x, weight, nbytes) / dense_seconds
        results[cls.__name__] = error, time
        print(f"{cls.__name__:<9}{8 * nbytes / dense.numel():>6.1f}{error:>8.3f}{time:>20.2f}")
    plot(results, Path(folder) / "custom_format.png")
    print("Each product matches plain torch on the decoded weight.")


if __name__ == "__main__":
    main(*sys.argv[1:])
