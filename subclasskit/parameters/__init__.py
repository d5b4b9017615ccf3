"""Annotations: data and methods on an `nn.Parameter`."""

from .annotations import annotations_of, strip
from .annotations import apply_annotations as apply_annotations
from .class_cache import combine
from .interop import accelerate, compile, tensor_subclasses  # noqa: F401
from .interop.registered import register
from .interop.registered import stand_in as stand_in
from .parameter import parameter

__all__ = ["annotations_of", "combine", "parameter", "register", "strip"]
