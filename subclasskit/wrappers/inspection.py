"""Public functions that look into a wrapper."""

from __future__ import annotations

from typing import Any

import torch

from ..errors import ArgumentError
from .autograd import differentiable_fields, is_recorded
from .containers import nested
from .encoded.rowwise_views import row_slice
from .wrapper import Wrapper
from .wrapper_base import WrapperBase, field_values, tensor_fields


def _require_tensor(t: object, caller: str) -> None:
    if not isinstance(t, torch.Tensor):
        raise ArgumentError(f"{caller}: `t` is a {type(t).__name__}.\nPass a torch.Tensor.")


def materialize(t: torch.Tensor) -> torch.Tensor:
    """The dense value of `t` through all of our layers, differentiably.

    Companions are left behind. Any other tensor is returned as it is.
    """
    _require_tensor(t, "sk.materialize")
    # The compiler puts a method call in its graph without tracing the Python behind it.
    return t._sk_materialize() if isinstance(t, Wrapper) else t


def layers(t: torch.Tensor) -> list[type]:
    """The wrapper classes of `t`, outermost first; depth first if several fields are wrappers."""
    _require_tensor(t, "sk.layers")
    if not isinstance(t, WrapperBase):
        return []
    return [t._sk_spec.cls, *(cls for field in tensor_fields(t).values() for cls in layers(field))]


def fields_of(t: torch.Tensor, *, differentiable: bool = False) -> dict[str, Any]:
    """The fields of the outermost wrapper, by name.

    Those of a lazy view are its base's, except that a row-wise wrapper's slice has only its rows.

    With `differentiable` they have their history, so that a loss can be computed from them. That
    raises unless `t` was built from them, or came from rules with `differentiable=True`.
    """
    if not isinstance(t, WrapperBase):
        raise ArgumentError(
            f"sk.fields_of: `t` is a {type(t).__name__}.\nPass an instance of an @sk.tensor class."
        )
    if torch.compiler.is_dynamo_compiling() and isinstance(t, Wrapper) and type(t)._sk_names:
        found = {name: getattr(t, name) for name in type(t)._sk_names}
        tensors = [name for name, value in found.items() if isinstance(value, torch.Tensor)]
        return found | {name: t._sk_field(name, differentiable) for name in tensors}
    rows = None if t._sk_base is None else row_slice(t)
    shown = t if rows is None or (differentiable and is_recorded([t])) else rows
    read = differentiable_fields if differentiable else field_values
    return nested(t._sk_spec, read(shown))


def is_transparent(cls: type) -> bool:
    """Whether `cls` is a wrapper class with no `materialize` and no companions."""
    spec = getattr(cls, "_sk_spec", None)
    return spec is not None and spec.transparent
