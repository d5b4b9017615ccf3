"""Modes: behaviour for every operator in a `with` block."""

from .._core.pytree import tensors_in
from .backend import compile_backend
from .compose import carry, fuse
from .decorators import function_mode, mode, observer, probe
from .interop import compile  # noqa: F401
from .mode import Mode
from .module_tracker import current_module
from .wrapping import ModeTensor, wrapping

__all__ = [
    "Mode",
    "ModeTensor",
    "carry",
    "compile_backend",
    "current_module",
    "function_mode",
    "fuse",
    "mode",
    "observer",
    "probe",
    "tensors_in",
    "wrapping",
]
