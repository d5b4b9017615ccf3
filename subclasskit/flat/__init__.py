"""Flat buffers that hold a model's parameters, and parameters that point elsewhere."""

from .indirect import IndirectParameter
from .wrapper import FlattenParamsWrapper

__all__ = ["FlattenParamsWrapper", "IndirectParameter"]
