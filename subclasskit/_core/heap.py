"""Handing freed memory back to the system, between the tensors of a model that is converted."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable

# Smaller holes are soon filled again, and trimming would cost more than the work that made them.
_SMALLEST = 2**20


@functools.cache
def _malloc_trim() -> Callable[[ctypes.c_size_t], int] | None:
    return getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def trim(nbytes: int) -> None:
    """Called between one tensor and the next, with the size of either.

    glibc keeps blocks of up to 32 MiB in its heap, and an aligned block does not fit in the hole
    that one of its own size has left. So the holes can grow larger than the dense model.
    """
    if nbytes >= _SMALLEST and (malloc_trim := _malloc_trim()):
        malloc_trim(ctypes.c_size_t(0))
