"""A handler's `TypeError`, which torch would swallow under an operator symbol.

`a + b` would report unsupported operands instead, and `a == b` would quietly compare identities.
"""

from __future__ import annotations

from typing import Any

from ..errors import DispatchError


class HiddenTypeError(DispatchError):
    """Takes a `TypeError` to the end of the block, where it is raised as itself."""

    def __init__(self, mode: object, op: Any, original: TypeError) -> None:
        super().__init__(f"{op} under {mode!r} raised {type(original).__name__}: {original}")
        self.original = original
