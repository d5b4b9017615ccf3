"""Public functions that look into a wrapper."""

from __future__ import annotations

from typing import Any

import torch

from ..errors import ArgumentError
from .containers import nested, read_only
from .encoded.rowwise_views import row_slice
from .spec import WrapperSpec
from .wrapper import Wrapper
from .wrapper_base import WrapperBase, field_values, tensor_fields


def _require_tensor(t: object, caller: str) -> None:
    if not isinstance(t, torch.Tensor):
        raise ArgumentError(f"{caller}: `t` is a {type(t).__name__}.\nPass a torch.Tensor.")


def materialize(t: torch.Tensor) -> torch.Tensor:
    """The dense value of `t` through all of our layers, differentiably.

    Any other tensor is returned as it is.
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


def fields_of(t: torch.Tensor) -> dict[str, Any]:
    """The fields of the outermost wrapper, by name.

    Those of a lazy view are its base's, except that a row-wise wrapper's slice has only its rows.
    """
    if not isinstance(t, WrapperBase):
        raise ArgumentError(
            f"sk.fields_of: `t` is a {type(t).__name__}.\nPass an instance of an @sk.tensor class."
        )
    rows = None if t._sk_base is None else row_slice(t)
    return _as_declared(t._sk_spec, field_values(t if rows is None else rows))


def _as_declared(spec: WrapperSpec, values: dict[str, Any]) -> dict[str, Any]:
    return {name: read_only(spec, name, value) for name, value in nested(spec, values).items()}


def is_transparent(cls: type) -> bool:
    """Whether `cls` is a wrapper class with no `materialize`."""
    spec = getattr(cls, "_sk_spec", None)
    return spec is not None and spec.transparent
