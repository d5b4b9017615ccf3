"""Telling transformers that a model's wrappers have changed, if the program uses it."""

from __future__ import annotations

import contextvars
import importlib
import sys

from torch import nn

from .._compat import transformers as private
from .._core.warn import warn_once
from ..errors import ArgumentError
from .fields import Fields

# True inside the `save_pretrained` of a model that has been given the quantizer.
saving_attached = contextvars.ContextVar("saving_attached", default=False)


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


def _require_attached(fields: Fields) -> None:
    """A layer does not know its model, so one that was exposed alone could not announce itself."""
    if not saving_attached.get():
        raise ArgumentError(
            f"save_pretrained would store the fields of an exposed {fields._sk_class.__name__} "
            "without its weight, which from_pretrained would then draw at random.\nCall "
            "subclasskit.hf.attach(model) on the whole model first, or use sk.save."
        )


private.before_weights_are_saved(Fields, _require_attached)
