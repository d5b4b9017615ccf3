"""The operators that an encoded wrapper runs on its fields, so that the encoding is kept.

Each returns NotImplemented for the calls that it leaves to the dense fallback.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from ... import _compat
from ..._compat import callers
from ..._core.op_schema import Args, Kwargs, OpSchema
from ..._core.pytree import map_tensors
from ...errors import DispatchError
from ..containers import field_of
from ..spec import WrapperSpec
from ..wrapper_base import (
    TensorMeta,
    WrapperBase,
    field_values,
    is_encoded,
    make_wrapper,
    meta_of,
    set_data_from,
    tensor_fields,
    with_fields,
    with_meta,
)
from .declared_meta import is_device
from .field_options import follows_casts, with_unread_statics
from .locking import Claim
from .meta_inference import device_of, meta_tensor
from .mutation import assign, mismatched_field, store
from .views import lazy_view, meta_view, view_from_meta

Tensor = torch.Tensor
Handler = Callable[[OpSchema, Args, Kwargs], Any]


def _copied(w: WrapperBase, options: Kwargs, copy: Callable[..., Tensor]) -> Any:
    """`w` with `copy(field, dtype, device)` for each field, and the metadata that `options` ask."""
    dtype, device = options.get("dtype") or w.dtype, options.get("device") or w.device
    if options.get("layout") not in (None, torch.strided) or options.get("pin_memory"):
        return NotImplemented
    same_kind = dtype.is_floating_point and w.is_floating_point()
    same_kind = same_kind or (dtype.is_complex and w.is_complex())
    if dtype != w.dtype and not (same_kind and dtype.itemsize > 1):
        return NotImplemented

    meta, base = meta_of(w), w._sk_base
    layout = options.get("memory_format") or torch.preserve_format
    if base is not None or layout != torch.preserve_format:
        stride = torch.empty_like(meta_tensor(meta), memory_format=layout).stride()
        # A view keeps the encoding only if it is all of its base, and is to stay as it lies.
        if base is not None and (stride != meta.stride or not _spans(meta, base)):
            return NotImplemented
        meta = meta._replace(stride=stride)

    def field_dtype(path: str, field: Tensor) -> torch.dtype:
        if dtype == w.dtype or not follows_casts(field) or field_of(path) in spec.keep_dtype:
            return field.dtype
        if not field.is_complex():
            return dtype.to_real()
        return torch.promote_types(dtype, torch.complex64)

    def field_device(field: Tensor) -> torch.device:
        # A field that is kept apart from the value, as an offloaded one is, stays there.
        return device if field.device == meta.device or device.type == "meta" else field.device

    spec, values = w._sk_spec, field_values(w)
    values |= {n: copy(t, field_dtype(n, t), field_device(t)) for n, t in tensor_fields(w).items()}
    if device != meta.device:
        values |= {n: device for n in spec.static_names if is_device(values[n], meta.device)}
        # "cuda" has become "cuda:0" by now. A `materialize` that names its device has not moved.
        wanted, device = device, device_of(spec, values)
        if not is_device(wanted, device):
            return NotImplemented
    base = base and base._replace(dtype=dtype, device=device)
    return make_wrapper(spec, meta._replace(dtype=dtype, device=device), values, base)


def _spans(meta: TensorMeta, base: TensorMeta) -> bool:
    return meta[2:] == base[2:] and math.prod(meta.shape) == math.prod(base.shape)


def _to_copy(schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    def copy(field: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
        return field.to(device, dtype, kwargs.get("non_blocking", False), copy=True)

    return Claim((args[0],)).run(_copied, args[0], kwargs, copy)


def _empty_like(schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    """Keeps the encoding for `Module.to_empty`. Any other empty tensor is scratch space."""
    w, device = args[0], kwargs.get("device")
    if device is None or not (w.is_meta or device.type == "meta" or callers.in_to_empty()):
        return NotImplemented

    def blank(field: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
        # Stray bytes in a field of indices could make `materialize` fail.
        factory = torch.empty_like if isinstance(field, WrapperBase) else torch.zeros_like
        return factory(field, dtype=dtype, device=device)

    return _copied(w, kwargs, blank)


def _new_empty_strided(schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    """Autograd stores a gradient by copying it into one of these, so an encoded one needs it."""
    w, size, stride = args
    if not w._sk_spec.defines("encode_grad") or w._sk_base is not None or tuple(size) != w.shape:
        return NotImplemented
    copy = _to_copy(schema, args, kwargs) if _compat.in_backward() else NotImplemented
    return copy if copy is NotImplemented else with_meta(copy, stride=tuple(stride))


def _copy(schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    w, source = args[:2]
    if not isinstance(source, WrapperBase) or source._sk_spec is not w._sk_spec:
        return NotImplemented
    if w.shape != source.shape or mismatched_field(w, with_unread_statics(w, source)):
        return NotImplemented
    if w.dtype != source.dtype and not (w.is_floating_point() and source.is_floating_point()):
        return NotImplemented
    if w._sk_base is not None or source._sk_base is not None:
        # Two views that each show all of their base in the same way, as `view(-1)` does.
        meta, base = meta_of(w), w._sk_base
        if base is None or (meta, base) != (meta_of(source), source._sk_base):
            return NotImplemented
        if not _spans(meta, base) or torch.empty_like(meta_tensor(meta)).stride() != meta.stride:
            return NotImplemented
    store(w, source, schema.get("non_blocking", args, kwargs))
    return w


def _set(schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    w = args[0]
    if len(args) != 2 or not isinstance(args[1], Tensor):
        raise DispatchError(
            f"{schema.op} gives raw memory to a {w._sk_spec.name}, which only has fields.\n"
            "Assign a tensor to its `.data`, or call sk.materialize on it first."
        )
    assign(w, args[1])
    return w


def _reshape_in_place(schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    """`t_`, `squeeze_` and their kin turn the wrapper into a lazy view of what it was."""
    w, on_meta = args[0], meta_view(args[0])
    schema.call(on_meta, *map_tensors(lambda t: meta_tensor(meta_of(t)), args[1:]), **kwargs)
    set_data_from(w, view_from_meta(w, on_meta))
    return w


def _each_field(schema: OpSchema, args: Args, kwargs: Kwargs) -> dict[str, Any]:
    return {name: schema.call(t, *args[1:], **kwargs) for name, t in tensor_fields(args[0]).items()}


def _pin_memory(schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    return with_fields(args[0], _each_field(schema, args, kwargs))


def _is_pinned(schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    return args[0].is_cpu and all(_each_field(schema, args, kwargs).values())


def _record_stream(schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    w = args[0]
    for field in tensor_fields(w).values():
        # The host's memory belongs to no stream, and torch raises for it.
        if w.is_cpu or not field.is_cpu:
            schema.call(field, *args[1:], **kwargs)


def _is_set_to(schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    w, other = args
    if not is_encoded(other) or other._sk_spec is not w._sk_spec or meta_of(w) != meta_of(other):
        return False
    return all(t is other.__dict__.get(name) for name, t in tensor_fields(w).items())


# Their results alias their argument although their schemas do not say so; `kron` writes to one.
UNDECLARED_VIEWS = ("aten::_unsafe_view", "aten::unsafe_split", "aten::unsafe_split_with_sizes")

_BY_NAME: dict[str, Handler] = {
    "aten::clone": _to_copy,
    "aten::_to_copy": _to_copy,
    "aten::empty_like": _empty_like,
    "aten::new_empty_strided": _new_empty_strided,
    "aten::copy_": _copy,
    "aten::set_": _set,
    "aten::_pin_memory": _pin_memory,
    "aten::is_pinned": _is_pinned,
    "aten::record_stream": _record_stream,
    "aten::is_set_to": _is_set_to,
}


def _handler(schema: OpSchema) -> Handler | None:
    return _BY_NAME.get(
        schema.qualified_name, _reshape_in_place if schema.changes_metadata else None
    )


def _is_view(schema: OpSchema) -> bool:
    return schema.is_view or schema.qualified_name in UNDECLARED_VIEWS


def applies(spec: WrapperSpec, schema: OpSchema) -> object:
    return spec.encoded and (_is_view(schema) or _handler(schema))


def run(spec: WrapperSpec, schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    """The result if this is a structural operator on an encoded wrapper, else NotImplemented."""
    if not args or not is_encoded(args[0]) or schema.has_out or schema.decompose:
        return NotImplemented
    if _is_view(schema):
        return lazy_view(spec, schema, args, kwargs)
    handler = _handler(schema)
    return handler(schema, args, kwargs) if handler else NotImplemented
