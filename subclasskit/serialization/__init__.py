"""Checkpoints and manifests. docs/checkpoints.md specifies their format."""

from .interop import export

__all__ = ["export"]
