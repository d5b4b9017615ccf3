"""The peak memory of `sk.load` on an ordinary checkpoint, and of `sk.wrap(atomic=False)`.

Each runs in a process of its own. The peak is the growth of the resident set, so it counts pages of
mapped files and what the allocator keeps. It needs Linux.
"""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import timing
import torch
from timing import apart, resident
from torch import nn

import subclasskit as sk
from subclasskit.formats import MXFP8, NF4, Int4, Int8


@sk.tensor
class Whole:
    """Int8 as a user would write it. It is not row-wise, so `encode` gets the whole tensor."""

    codes: torch.Tensor
    scale: torch.Tensor

    def materialize(self) -> torch.Tensor:
        return self.codes.to(self.scale.dtype) * self.scale

    @classmethod
    def encode(cls, dense: torch.Tensor) -> Any:
        scale = dense.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 127
        return cls((dense / scale).round().to(torch.int8), scale)


MIB = 2**20
FORMATS = (Int8, Int4, NF4, MXFP8, Whole)
WEIGHTS = [nn.Linear, nn.Embedding]
# The rows of the embedding. With few, the largest tensor is small, which makes the bound tight.
MODELS = {"deep": 1024, "large embedding": 16384}


def build(rows: int, dtype: torch.dtype, depth: int = 32) -> nn.Module:
    layers = (nn.Linear(1024, 1024, dtype=dtype) for _ in range(depth))
    return nn.Sequential(nn.Embedding(rows, 1024, dtype=dtype), *layers)


def growth(work: Callable[[], object]) -> int:
    before = resident("VmRSS")
    work()
    return max(0, resident("VmHWM") - before)


def largest(model: nn.Module) -> int:
    return max(param.numel() * param.element_size() for param in model.parameters())


def write(path: Path, *sizes: Any) -> None:
    from safetensors.torch import save_file

    save_file(build(*sizes).state_dict(), path)


def load(path: Path, tiny: Path, rows: int, dtype: torch.dtype, cls: Any) -> tuple[int, int]:
    """The peak, and its bound: the encoded model plus three of its largest dense tensors."""
    with torch.device("meta"):
        first, model = build(512, dtype, 0), build(rows, dtype)
    # The code that a load runs is paged in first, by a model of one small tensor.
    sk.load(sk.wrap(first, cls.encode, WEIGHTS), tiny)
    sk.wrap(model, cls.encode, WEIGHTS)
    peak = growth(lambda: sk.load(model, path))
    return peak, sk.summary(model).stored_bytes + 3 * largest(model)


def wrap(rows: int, dtype: torch.dtype, cls: Any, atomic: bool) -> tuple[int, int]:
    """The peak above the dense model, and the size of the encoded one."""
    sk.wrap(build(512, dtype, 0), cls.encode, WEIGHTS, atomic=atomic)
    model = build(rows, dtype)
    peak = growth(lambda: sk.wrap(model, cls.encode, WEIGHTS, atomic=atomic))
    return peak, sk.summary(model).stored_bytes


def main() -> None:
    timing.parse_arguments()
    if timing.device().type != "cpu" or sys.platform != "linux":
        print("This measures the host's memory, on Linux, with the model on the CPU.")
        return
    if not (timing.peer("numpy") and timing.peer("safetensors")):
        return
    torch.set_num_threads(1)
    print(timing.machine())
    # The first operators on the meta device import much of torch, which the processes inherit.
    sk.wrap(build(512, torch.float32, 0).to("meta"), Int4.encode, WEIGHTS)
    with tempfile.TemporaryDirectory() as folder:
        path, tiny = Path(folder, "model.safetensors"), Path(folder, "tiny.safetensors")
        print("\nsk.load into a wrapped meta model: the peak and its bound, in MiB")
        for name, rows in MODELS.items():
            for dtype in (torch.float32, torch.bfloat16):
                apart(write, path, rows, dtype)
                apart(write, tiny, 512, dtype, 0)
                print(f"  {name}, {dtype}, {path.stat().st_size / MIB:.0f} MiB dense")
                for cls in FORMATS:
                    peak, bound = apart(load, path, tiny, rows, dtype, cls)
                    sizes = f"{peak / MIB:5.0f} of {bound / MIB:3.0f}"
                    met = timing.verdict(peak < bound)
                    print(f"    {cls.__name__:6}{sizes}  {peak / bound:.2f}x, {met}", flush=True)
    print("\nsk.wrap in Int8: the peak above the dense float32 model, in MiB")
    for name, rows in MODELS.items():
        (both, size), (one, _) = (apart(wrap, rows, torch.float32, Int8, a) for a in (True, False))
        print(
            f"  {name}: {both / MIB:.0f} by default, {one / MIB:.0f} with atomic=False; "
            f"the encoded model has {size / MIB:.0f}"
        )


if __name__ == "__main__":
    main()
