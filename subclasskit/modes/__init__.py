"""Modes: behaviour for every operator in a `with` block."""

from .base import Mode
from .functions import mode, observer, tensors_in
from .stacking import carry, fuse
from .tracking import current_module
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
