"""What transformers' own quantizers set and read on a model, under private names."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any


def saves_only_adapters(model: Any) -> bool:
    return bool(getattr(model, "_hf_peft_config_loaded", False))


def save_under_own_names(model: Any) -> None:
    """By default `save_pretrained` renames and splits tensors as the original checkpoint had."""
    model._weight_conversions = []


class _NoTies(dict[str, str]):
    """Always empty, but true, since transformers swaps a false one for a dict of its own."""

    def __init__(self, on_keys: Callable[[], None]) -> None:
        self.on_keys = on_keys

    def __bool__(self) -> bool:
        return True

    def keys(self) -> Any:
        self.on_keys()
        return super().keys()


def before_weights_are_saved(cls: Any, check: Callable[[Any], None]) -> None:
    """Has `save_pretrained` call `check` on each module of this class that the model holds.

    It has no hook for a model without a quantizer, but it alone asks every module for the `keys`
    of the ties that it declares. peft asks for their `items`.
    """
    cls._tied_weights_keys = property(lambda self: _NoTies(functools.partial(check, self)))


def ignore_unexpected_keys(model: Any, pattern: str) -> None:
    model._keys_to_ignore_on_load_unexpected = {*model._keys_to_ignore_on_load_unexpected, pattern}
