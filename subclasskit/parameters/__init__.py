"""Annotations: data and methods on an `nn.Parameter`."""

from .combining import combine
from .defining import parameter, register
from .state import annotations_of, strip
from .state import apply_annotations as apply_annotations

__all__ = ["annotations_of", "combine", "parameter", "register", "strip"]
