"""Every operator in torch's OpInfo database, on a few of its samples.

`benchmarks/conformance.py --opinfo` runs all the samples.
"""

import pytest
import torch

import subclasskit as sk
from subclasskit.testing.opinfo import sweep
from tests.samples import Flipped, Ruled, Traced
from tests.wrappers.kinds import KINDS, MAIN

MAKERS = KINDS | {"transparent-over-ruled": lambda t: Traced(Ruled.encode(t))}
NESTED = "transparent-over-encoded"
# For any tensor subclass, torch computes this result into a new tensor and leaves `out` alone.
WRONG_IN_TORCH = {"out": {"linalg.matrix_rank", "linalg.matrix_rank.hermitian"}}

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


@pytest.mark.parametrize(("kind", "dtype", "variant", "operands", "at_least"), SWEEPS, ids=str)
def test_operators_equal_plain_torch(kind, dtype, variant, operands, at_least):
    options = {"dtype": dtype, "variant": variant, "operands": operands, "max_samples": 2}
    ran = [outcome for outcome in sweep(MAKERS[kind], **options) if outcome.status != "skipped"]
    excused = WRONG_IN_TORCH.get(variant, ())
    assert not [o for o in ran if o.status != "equal" and o.name not in excused]
    assert len(ran) >= at_least


test_transparent_passes_every_check = sk.check_suite(KINDS["transparent"], isolate=False)
test_encoded_passes_every_check = sk.check_suite(Flipped.encode, isolate=False)
