"""The JSON that manifests and checkpoints share. docs/checkpoints.md is its specification."""
