"""Checkpoints and manifests. docs/checkpoints.md specifies their format."""
