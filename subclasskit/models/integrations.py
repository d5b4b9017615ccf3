"""Telling transformers that a model's wrappers have changed, if the program uses it."""

from __future__ import annotations

import importlib
import sys

from torch import nn

from .._core.warn import warn_once


def announce(model: nn.Module) -> None:
    """`save_pretrained` has no hook but a quantizer on the model, so one is put there now."""
    if "transformers.modeling_utils" not in sys.modules:
        return
    classes = {base for module in model.modules() for base in type(module).__mro__}
    if not any(cls.__module__.startswith("transformers.") for cls in classes):
        return
    try:
        hf = importlib.import_module("subclasskit.hf")
    except ImportError as error:
        warn_once(
            "old transformers",
            f"This version of transformers is not supported ({error}), so save_pretrained cannot "
            "store encoded or exposed weights. Use sk.save, or upgrade transformers.",
            stacklevel=3,
        )
    else:
        hf.attach(model)
