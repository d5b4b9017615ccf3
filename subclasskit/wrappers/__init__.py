"""Wrapper tensors: operator behaviour that composes by nesting."""

from .base import Wrapper
from .copying import Parts as Parts
from .copying import put_together as put_together
from .copying import take_apart as take_apart
from .definition import tensor
from .implementing import implements
from .inspection import fields_of, is_transparent, layers, materialize
from .inspection import rewrap as rewrap
from .shells import is_wrapper as is_wrapper
from .watching import fallbacks, strict

__all__ = [
    "Wrapper",
    "fallbacks",
    "fields_of",
    "implements",
    "is_transparent",
    "layers",
    "materialize",
    "strict",
    "tensor",
]
