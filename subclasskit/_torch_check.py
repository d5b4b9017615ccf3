"""The private torch names that the conformance checker uses."""

from __future__ import annotations

import importlib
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


def operator_path(value: object) -> str | None:
    """Where an operator, a packet or a namespace such as `aten` lies under `torch.ops`."""
    if isinstance(value, torch._ops._OpNamespace):
        return value.name
    is_operator = isinstance(value, (torch._ops.OpOverload, torch._ops.OpOverloadPacket))
    return str(value) if is_operator else None


def write_count(tensor: torch.Tensor) -> int:
    return tensor._version


def overrides_dispatch(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def as_plain_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """The data of a subclass that holds its own, with none of its overrides run."""
    with torch._C.DisableTorchFunctionSubclass():
        return torch.Tensor.detach(tensor)


def import_compiler() -> None:
    importlib.import_module("torch._dynamo")
