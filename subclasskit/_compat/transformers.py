"""What transformers' own quantizers set and read on a model, under private names."""

from __future__ import annotations

from typing import Any


def saves_only_adapters(model: Any) -> bool:
    return bool(getattr(model, "_hf_peft_config_loaded", False))


def save_under_own_names(model: Any) -> None:
    """By default `save_pretrained` renames and splits tensors as the original checkpoint had."""
    model._weight_conversions = []


def ignore_unexpected_keys(model: Any, pattern: str) -> None:
    model._keys_to_ignore_on_load_unexpected = {*model._keys_to_ignore_on_load_unexpected, pattern}
