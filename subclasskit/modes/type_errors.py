"""A handler's `TypeError`, which torch would swallow under an operator symbol.

`a + b` would report unsupported operands instead, and `a == b` would quietly compare identities.
"""

from __future__ import annotations

import dis
from types import FrameType
from typing import Any

from .. import _torch
from ..errors import DispatchError


class HiddenTypeError(DispatchError):
    """Takes a `TypeError` to the end of the block, where it is raised as itself."""

    def __init__(self, mode: object, op: Any, original: TypeError) -> None:
        super().__init__(f"{op} under {mode!r} raised {type(original).__name__}: {original}")
        self.original = original


def would_be_swallowed(caller: FrameType | None) -> bool:
    """Whether the frame that called into torch is evaluating a symbol such as `+` or `==`."""
    if caller is None:
        return False
    if caller.f_globals.get("__name__") == _torch.TENSOR_MODULE:
        return caller.f_code.co_name.startswith("__") or caller.f_code.co_name == "wrapped"
    instruction = dis.opname[caller.f_code.co_code[caller.f_lasti]]
    return instruction in ("BINARY_OP", "COMPARE_OP", "UNARY_INVERT")
