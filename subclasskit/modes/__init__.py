"""Modes: behaviour for every operator in a `with` block."""

from .compose import carry, fuse
from .decorators import mode, observer, tensors_in
from .interop import checkpoint, compile  # noqa: F401
from .mode import Mode
from .module_tracker import current_module
from .wrapping import ModeTensor, wrapping

__all__ = [
    "Mode",
    "ModeTensor",
    "carry",
    "current_module",
    "fuse",
    "mode",
    "observer",
    "tensors_in",
    "wrapping",
]
