"""Modes: behaviour for every operator in a `with` block."""

from .._core.pytree import tensors_in
from .compose import carry, fuse
from .decorators import mode, observer
from .interop import compile  # noqa: F401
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
