"""Side-by-side timing for the benchmarks."""

from __future__ import annotations

import platform
import statistics
import time
from collections.abc import Callable, Mapping

import torch


def compare(
    work: Mapping[str, Callable[[], object]], *, rounds: int = 21, seconds: float = 0.02
) -> dict[str, float]:
    """The median seconds that one call of each function takes, on one thread.

    The functions take turns, each for about `seconds` a round, so a slow spell of the machine
    falls on all of them. The clock is the process's CPU time.
    """
    torch.set_num_threads(1)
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
    start = time.process_time()
    for _ in range(repeats):
        fn()
    return (time.process_time() - start) / repeats


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def machine() -> str:
    return f"torch {torch.__version__}, Python {platform.python_version()}, {platform.machine()}"
