"""A whole model in one safetensors file: wrappers, annotations and ties too."""

from .loading import load
from .saving import save

__all__ = ["load", "save"]
