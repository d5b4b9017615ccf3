"""Quantized tensors that are ready to use, and are written as you would write your own."""

from .int4 import Int4
from .int8 import Int8
from .mxfp8 import MXFP8
from .nf4 import NF4

__all__ = ["MXFP8", "NF4", "Int4", "Int8"]
