"""Encoded and exposed models in transformers. Importing this registers its quantizer."""

from .config import EncodeConfig
from .quantizer import attach

__all__ = ["EncodeConfig", "attach"]
