"""Every private torch name that the package uses, and every difference between torch versions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

DispatchKey = torch._C.DispatchKey

# ---------------------------------------------------------------------------------- operators

OpOverload = torch._ops.OpOverload
OpOverloadPacket = torch._ops.OpOverloadPacket
HigherOrderOperator = torch._ops.HigherOrderOperator


def schema(op: OpOverload) -> Any:
    return op._schema


def raw_call(op: OpOverload) -> Callable[..., Any]:
    """The operator's C++ entry point, which saves the Python frame of `op(...)`."""
    return op._op


def custom_overload(target: object) -> OpOverload | None:
    """The operator behind a `torch.library.custom_op`."""
    return target._opoverload if isinstance(target, torch.library.CustomOpDef) else None


def is_dispatched(op: OpOverload) -> bool:
    """False for the overloads that only TorchScript knows, such as `aten.add.int`."""
    return torch._C._dispatch_has_kernel(op.name())


def composite_kernel(op: OpOverload) -> Callable[..., Any] | None:
    """The kernel that autograd would have replaced `op` by, if there is one."""
    name, key = op.name(), DispatchKey.CompositeImplicitAutograd
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    if not is_dispatched(op) or not has(name, key) or has(name, DispatchKey.CPU):
        return None
    call = op._op_dk
    return lambda *args, **kwargs: call(key, *args, **kwargs)
