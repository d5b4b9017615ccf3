"""Runs every operator in torch's OpInfo database on a few of its samples, beside plain torch.

`benchmarks/conformance.py --opinfo` runs all the samples.
"""

import torch

from subclasskit.testing.opinfo import sweep
from tests.samples import Ruled, Traced
from tests.wrappers.kinds import KINDS, MAIN

MAKERS = KINDS | {"transparent-over-ruled": lambda t: Traced(Ruled.encode(t))}
NESTED = "transparent-over-encoded"
# For any tensor subclass, torch computes this result into a new tensor and leaves `out` alone.
WRONG_IN_TORCH = {"out": {"linalg.matrix_rank", "linalg.matrix_rank.hermitian"}}

# The last number is how many operators must run, at the least.
SWEEPS = [
    *[(kind, torch.float32, "function", "all", 640) for kind in (*MAIN, "transparent-over-ruled")],
    (NESTED, torch.float32, "function", "last", 640),
    (NESTED, torch.float32, "inplace", "all", 150),
    (NESTED, torch.float32, "out", "all", 335),
    (NESTED, torch.complex64, "function", "all", 370),
    (NESTED, torch.bfloat16, "function", "all", 520),
    (NESTED, torch.int64, "function", "all", 440),
    (NESTED, torch.bool, "function", "all", 330),
]


def run(kind, dtype, variant, operands):
    """The number of operators that ran, and a line for each that differs from plain torch."""
    options = {"dtype": dtype, "variant": variant, "operands": operands}
    outcomes = sweep(MAKERS[kind], max_samples=2, isolate=False, **options)
    ran = [outcome for outcome in outcomes if outcome.status != "skipped"]
    excused = WRONG_IN_TORCH.get(variant, ())
    return len(ran), [str(o) for o in ran if o.status != "equal" and o.name not in excused]
