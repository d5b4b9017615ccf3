"""Modes: behaviour for every operator in a `with` block."""

from .base import Mode
from .functions import mode, observer
from .stacking import carry, fuse
from .tracking import current_module

__all__ = ["Mode", "carry", "current_module", "fuse", "mode", "observer"]
