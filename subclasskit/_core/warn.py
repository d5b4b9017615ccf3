"""Warning once for each cause, however many parameters or steps share it."""

from __future__ import annotations

import warnings
from collections.abc import Hashable

from ..errors import SubclassWarning

_given: set[Hashable] = set()
_given_under: object = None


def warn_once(cause: Hashable, message: str, stacklevel: int = 1) -> None:
    """Gives `message`, which names the way out. `cause` is kept, so it must hold no tensor."""
    global _given_under
    # `catch_warnings` installs another list of filters. As in Python's own registry, a warning
    # that one block has ignored or recorded is not lost to the next.
    if _given_under is not warnings.filters:
        _given_under = warnings.filters
        _given.clear()
    if cause not in _given:
        warnings.warn(message, SubclassWarning, stacklevel=stacklevel + 1)
        _given.add(cause)
