"""Wrapper tensors: operator behaviour that composes by nesting."""

from . import interop as interop
from .copying import WrapperState as WrapperState
from .copying import wrapper_from_state as wrapper_from_state
from .copying import wrapper_state as wrapper_state
from .dispatch.registration import implements
from .encoded.fallback_tracking import fallbacks, strict
from .inspection import fields_of, is_transparent, layers, materialize
from .interop.checkpoint import WrapperStager
from .tensor import tensor
from .wrapper import Wrapper
from .wrapper_base import is_wrapper as is_wrapper

__all__ = [
    "Wrapper",
    "WrapperStager",
    "fallbacks",
    "fields_of",
    "implements",
    "is_transparent",
    "layers",
    "materialize",
    "strict",
    "tensor",
]
