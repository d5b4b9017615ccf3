"""torch's database of operator samples."""

from __future__ import annotations

import warnings
from typing import Any

import torch


def opinfo_database() -> list[Any]:
    """torch's operator samples. Importing them freezes the backend flags, which this undoes."""
    flags: Any = vars(torch.backends.m)  # type: ignore[attr-defined]
    switch = "__allow_nonbracketed_mutation_flag"
    before = flags[switch]
    try:
        with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
            from torch.testing._internal.common_methods_invocations import op_db
    finally:
        flags[switch] = before
    return op_db


def leaves_output_uninitialised(entry: Any) -> bool:
    # torch 2.11 has no flag for it. These are the entries that 2.13 flags.
    by_name = "empty" in entry.name.split("_") or entry.name.endswith("_attention_forward")
    return getattr(entry, "has_nondeterministic_output", by_name)
