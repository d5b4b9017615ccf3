"""Side-by-side timing and peak memory for the benchmarks, and their `--device` option."""

from __future__ import annotations

import argparse
import importlib
import multiprocessing
import platform
import re
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

# With this folder on the path, transformers would take kernels.py for a package of that name.
_FOLDER = Path(__file__).resolve().parent
sys.path[:] = [str(_FOLDER.parent), *(p for p in sys.path if Path(p).resolve() != _FOLDER)]

_device = torch.device("cpu")


def parse_arguments(parser: argparse.ArgumentParser | None = None) -> argparse.Namespace:
    """Adds `--device` to the benchmark's own options, and makes that device ready."""
    global _device
    parser = parser or argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda", "second"])
    options = parser.parse_args()
    if options.device == "second":
        from tests.devices import backend

        _device = backend.install()
    elif options.device == "cuda":
        if not torch.cuda.is_available():
            parser.error("--device cuda: torch finds no CUDA device")
        _device = torch.device("cuda", 0)
    return options


def device() -> torch.device:
    """Benchmarks name it at each tensor, because a default device would slow every call."""
    return _device


def peer(name: str) -> ModuleType | None:
    """Another library, or None and a note if it is not installed."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        print(f"{error.name} is not installed, so what needs it is left out.", file=sys.stderr)
        return None


def clock() -> float:
    """The process's CPU time, or on an accelerator the wall clock once its work is finished."""
    if _device.type == "cpu":
        return time.process_time()
    torch.get_device_module(_device).synchronize(_device)
    return time.perf_counter()


def compare(
    work: Mapping[str, Callable[[], object]],
    *,
    rounds: int = 21,
    seconds: float = 0.02,
    threads: int = 1,
) -> dict[str, float]:
    """The median seconds that a call of each function takes. Several threads use the wall clock.

    The functions take turns, each for about `seconds` a round, so a slow spell of the machine
    falls on all of them.
    """
    torch.set_num_threads(threads)
    repeats = {}
    for name, fn in work.items():
        fn()
        repeats[name] = max(1, round(seconds / max(_time(fn, 2), 1e-7)))
    samples: dict[str, list[float]] = {name: [] for name in work}
    for _ in range(rounds):
        for name, fn in work.items():
            samples[name].append(_time(fn, repeats[name]))
    return {name: statistics.median(times) for name, times in samples.items()}


def _time(fn: Callable[[], object], repeats: int) -> float:
    now = time.perf_counter if _device.type == "cpu" and torch.get_num_threads() > 1 else clock
    start = now()
    for _ in range(repeats):
        fn()
    return (now() - start) / repeats


def resident(key: str) -> int:
    """The bytes of VmRSS, or of its peak VmHWM, on Linux."""
    return int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def apart(function: Callable[..., Any], *args: Any) -> Any:
    """The result of a call in a process of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *args).result()


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def machine() -> str:
    host = f"torch {torch.__version__}, Python {platform.python_version()}, {platform.machine()}"
    if _device.type == "cuda":
        return f"{host}, {torch.cuda.get_device_name(_device)} (the targets were set for a CPU)"
    if _device.type == "second":
        return f"{host}, the tests' second device (its times mean nothing)"
    return host
