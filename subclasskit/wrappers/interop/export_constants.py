"""A wrapper that a module holds as an ordinary attribute, under `torch.export`.

Export lifts a plain tensor attribute as a constant, and gives up on a subclass that it does not
follow. So the wrapper is built again inside the graph, from its fields as constants.
"""

from __future__ import annotations

from typing import Any

import torch

from ... import _compat
from ..._core.op_schema import Args, Kwargs
from ..._core.pytree import map_tensors, tensors_in
from ...errors import DispatchError
from ..containers import nested
from ..dispatch.resolution import ABOVE, Step, register_steps
from ..spec import enable_torch_function
from ..wrapper import extend_wrapper
from ..wrapper_base import WrapperBase, field_values, is_traced, is_wrapper, tensor_fields

Tensor = torch.Tensor


def _is_constant(t: Tensor) -> bool:
    return is_wrapper(t) and not is_traced(t) and not _compat.is_tracked_by_export(t)


def _hash(w: WrapperBase) -> int:
    """Export looks each attribute up in a set before it traces, and asks nothing else of it."""
    if (
        _compat.in_non_strict_export()
        and not isinstance(w, torch.nn.Parameter)
        and not is_traced(w)
    ):
        enable_torch_function(w._sk_spec)
    return id(w)


def _in_graph(t: Any) -> Any:
    if not _is_constant(t):
        return t
    spec, values = t._sk_spec, field_values(t)
    for name, inner in tensor_fields(t).items():
        # An operator on a real tensor lifts it, and gives a fake one that export follows.
        values[name] = _in_graph(inner) if is_wrapper(inner) else torch.ops.aten.alias(inner)
    values = nested(spec, values)
    given = {field.name: values[field.name] for field in spec.fields if field.init}
    again = spec.cls(**given)
    if t._sk_base is not None or (again.dtype, again.stride()) != (t.dtype, t.stride()):
        raise DispatchError(
            f"torch.export met a {spec.name} attribute that is a view or a cast, which its fields "
            "alone do not give.\nHold it with register_buffer, or pass strict=True."
        )
    return again


def _reads_values(spec: Any, function: Any) -> bool:
    return getattr(function, "__name__", "") not in _compat.METADATA_METHODS


def _rebuild(function: Any, types: Any, args: Args, kwargs: Kwargs) -> Any:
    if not _compat.is_exporting() or not any(map(_is_constant, tensors_in(args, kwargs))):
        return NotImplemented
    args, kwargs = map_tensors(_in_graph, (args, kwargs))
    return function(*args, **kwargs)


register_steps(Step("export constant", ABOVE, _reads_values, _rebuild), before="function rule")
extend_wrapper(__hash__=_hash)
