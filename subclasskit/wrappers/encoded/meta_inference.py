"""Finding the shape, strides and dtype of the value that an encoded wrapper's fields stand for."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, NoReturn

import torch

from ... import _compat
from ...errors import ArgumentError, DefinitionError
from ..containers import all_paths, tensors_among
from ..spec import ANCHOR, LEFT_OUT, WrapperSpec
from ..wrapper_base import (
    TensorMeta,
    WrapperBase,
    can_wrap,
    field_values,
    is_traced,
    make_wrapper,
    meta_of,
    tensor_fields,
    with_fields,
    wrap_transparent,
)
from .declared_meta import declared_meta, make_anchor
from .fallback_tracking import untracked

Tensor = torch.Tensor
_CPU, _META = torch.device("cpu"), torch.device("meta")
_KNOWN: dict[Hashable, TensorMeta] = {}
_MOST_KNOWN = 4096
_CONSTANTS = (WrapperSpec, int, float, str, torch.dtype, torch.device)


def _not_yet(wanted: str) -> Any:
    def refuse(self: Any, *args: Any, **kwargs: Any) -> NoReturn:
        name = self._sk_spec.name
        raise DefinitionError(
            f"{name} asks for its own {wanted} before it has one: that comes from what "
            f"{name}.materialize returns.\nUse its fields; a static one can hold a size or dtype."
        )

    return refuse


@functools.cache
def _shapeless_class(cls: type[WrapperBase]) -> type[WrapperBase]:
    body: dict[str, Any] = {name: property(_not_yet(name)) for name in ("shape", "dtype", "ndim")}
    body |= {name: _not_yet(name) for name in ("size", "dim", "numel", "stride")}
    body |= {
        "__new__": lambda _, *args, **kwargs: cls(*args, **kwargs),
        "__len__": _not_yet("length"),
        "__torch_function__": _compat.disabled_torch_function_impl,
        "__torch_dispatch__": classmethod(_not_yet("value")),
        "__module__": cls.__module__,
        "_sk_under_construction": True,
    }
    return types.new_class(cls.__name__, (cls,), exec_body=lambda names: names.update(body))


def shapeless(spec: WrapperSpec, values: Mapping[str, Any]) -> WrapperBase:
    """A wrapper that holds the fields but has no shape yet, for the user's methods to run on."""
    w = _compat.make_wrapper_subclass(
        _shapeless_class(spec.cls), (0,), device=fields_device(spec, values)
    )
    w.__dict__.update(values)
    return w


def _devices(spec: WrapperSpec, values: Mapping[str, Any]) -> list[torch.device]:
    tensors = tensors_among(spec, values).values()
    # A 0-d tensor may stay on the CPU beside tensors that are elsewhere.
    return [t.device for t in tensors if t.dim() or not t.is_cpu] or [_CPU]


def fields_device(spec: WrapperSpec, values: Mapping[str, Any]) -> torch.device:
    return _devices(spec, values)[0]


def _may_be_elsewhere(
    spec: WrapperSpec, values: Mapping[str, Any], devices: list[torch.device]
) -> bool:
    """Whether only `materialize` can tell the device of the value, as with offloaded fields."""
    if _META in devices or values.get(ANCHOR) is not None:
        return False
    named = [values[name] for name in spec.static_names if type(values[name]) is torch.device]
    return spec.changes_device or spec.has_tensor_meta or len({*devices, *named}) > 1


def device_of(spec: WrapperSpec, values: Mapping[str, Any]) -> torch.device:
    """The device of the value that these fields stand for."""
    devices = _devices(spec, values)
    return infer(spec, values).device if _may_be_elsewhere(spec, values, devices) else devices[0]


def anchored(
    spec: WrapperSpec, values: Mapping[str, Any], device: torch.device | None = None
) -> dict[str, Any]:
    """The fields, with an anchor if and only if they have no other tensor.

    A new anchor is on `device`, or else where `tensor_meta` says.
    """
    values = {**values, ANCHOR: None} if ANCHOR in spec.hidden else dict(values)
    if spec.containers:
        values = {path: values[path] for path in all_paths(spec, values)}
    if tensors_among(spec, values):
        return values
    if device is None and spec.has_tensor_meta:
        device = infer(spec, values).device
    if device is None or ANCHOR not in spec.hidden:
        raise ArgumentError(
            f"Every tensor field of {spec.name} is None or empty, so it has no device.\n"
            f"Pass at least one tensor, or define {spec.name}.tensor_meta(self)."
        )
    return values | {ANCHOR: make_anchor(device)}


def _declared(w: WrapperBase) -> TensorMeta | None:
    meta = declared_meta(w)
    if meta is None:
        return None
    if w.is_meta or w.__dict__[ANCHOR] is not None:
        return meta._replace(device=w.device)
    # "cuda" becomes "cuda:0".
    return (
        meta if meta.device == w.device else meta._replace(device=make_anchor(meta.device).device)
    )


def without_fields(w: WrapperBase, names: Collection[str], fn: Callable[[Any], Tensor]) -> Any:
    """`fn` of a wrapper that lacks these fields, or the name of the one that it asks for."""
    spec, values = w._sk_spec, field_values(w) | {LEFT_OUT: ()}
    partial = shapeless(spec, values) if w._sk_under_construction else with_fields(w, values)
    for name in names:
        del partial.__dict__[name]
    try:
        return fn(partial)
    except AttributeError as error:
        if error.name not in names:
            raise
        return error.name


def raw_materialize(w: Any) -> Any:
    return type(w).materialize.__wrapped__(w)


def _materialize_entry(w: WrapperBase) -> Any:
    """`materialize` for an entry of a state dict, whose defaults are not the values it had."""
    dense = without_fields(w, w.__dict__[LEFT_OUT], raw_materialize)
    if isinstance(dense, str):
        name = w._sk_spec.name
        raise ArgumentError(
            f"This {name} is from a state dict, which has left out {name}.{dense}, and its value "
            f"depends on that.\nLoad it into a model that has a {name} in its place, or remove "
            "persistent=False."
        )
    return dense


def decode(w: WrapperBase) -> Tensor:
    """What the user's `materialize` returns for a wrapper that is no lazy view."""
    materialize = getattr(type(w).materialize, "__wrapped__", None)  # type: ignore[attr-defined]
    if materialize is None:
        raise DefinitionError(
            f"{w._sk_spec.name}.materialize was replaced after @sk.tensor, so it has no gradient "
            "and cannot read a view.\nOverride it in a subclass."
        )
    if w._sk_spec.non_persistent and w.__dict__[LEFT_OUT]:
        materialize = _materialize_entry
    # Autocast would make the dtype of the value depend on where it is asked for.
    with _compat.DisableAutocast():
        if is_traced(w):
            with _compat.traced_decoding():
                dense = materialize(w)
        else:
            dense = materialize(w)
    if not isinstance(dense, Tensor) or not can_wrap(dense):
        kind = f"{dense.layout} tensor" if isinstance(dense, Tensor) else type(dense).__name__
        raise DefinitionError(
            f"{w._sk_spec.name}.materialize returned a {kind}.\n"
            "Return the dense tensor that the fields stand for."
        )
    return dense


def infer(spec: WrapperSpec, values: Mapping[str, Any]) -> TensorMeta:
    """The metadata of the dense value, found on meta tensors if `materialize` runs there.

    Those forget their devices, so where that matters it is run on fake tensors, which are slower.
    """
    if spec.companions:
        return meta_of(values[spec.inner])
    w = shapeless(spec, values)
    if spec.has_tensor_meta and (declared := _declared(w)) is not None:
        return declared
    if any(map(_compat.is_fake, tensor_fields(w).values())):
        with untracked():
            return _dense_meta(decode(w))
    key = _key((spec, torch.get_default_dtype(), *field_values(w).values()))
    meta = _KNOWN.get(key)
    if meta is None:
        # The user's modes must not take this for work, or wrap what it makes.
        with _compat.disable_current_modes(), torch.no_grad(), untracked():
            # Whatever goes wrong here goes wrong again below if it is not the stand-ins' fault.
            if _may_be_elsewhere(spec, values, _devices(spec, values)):
                with contextlib.suppress(Exception), _compat.fake_tensor_mode():
                    meta = _on_stand_ins(w, _empty_like)
            if meta is None:
                with contextlib.suppress(Exception):
                    meta = _on_stand_ins(w, _on_meta)._replace(device=w.device)
            if meta is None:
                meta, key = _by_decoding(w), None
        if meta.device != w.device and len(set(_devices(spec, values))) == 1:
            spec.changes_device = True
        if key is not None:
            if len(_KNOWN) >= _MOST_KNOWN:
                _KNOWN.clear()
            _KNOWN[key] = meta
    return meta


def _on_stand_ins(w: WrapperBase, stand_in: Callable[[Tensor], Tensor]) -> TensorMeta:
    fields = {name: map_leaves(stand_in, t) for name, t in tensor_fields(w).items()}
    return _dense_meta(decode(shapeless(w._sk_spec, field_values(w) | fields)))


def _empty_like(t: Tensor) -> Tensor:
    return torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device)


def _by_decoding(w: WrapperBase) -> TensorMeta:
    try:
        return _dense_meta(decode(w))
    except Exception as error:
        shapes = ", ".join(f"{name} of {tuple(t.shape)}" for name, t in tensor_fields(w).items())
        error.add_note(f"{w._sk_spec.name}.materialize was run on {shapes}, to find its shape.")
        raise


def _dense_meta(dense: Tensor) -> TensorMeta:
    """Only a lazy view has gaps, overlaps or an offset, whatever `materialize` returned."""
    stride = dense.stride()
    if not dense.is_contiguous():
        stride = torch.empty_like(meta_tensor(meta_of(dense))).stride()
    return TensorMeta(dense.shape, stride, dense.dtype, dense.device)


def meta_tensor(meta: TensorMeta) -> Tensor:
    """A meta tensor with these sizes and strides."""
    return torch.empty_strided(meta.shape, meta.stride, dtype=meta.dtype, device=_META)


def _on_meta(t: Tensor) -> Tensor:
    return meta_tensor(meta_of(t)) if can_wrap(t) else t.to(_META)


def map_leaves(fn: Callable[[Tensor], Tensor], t: Tensor, *, resized: bool = False) -> Any:
    """`t` over `fn(leaf)` for each tensor under its wrappers. Unless `resized`, shapes are kept."""
    if not isinstance(t, WrapperBase):
        return fn(t)
    spec, values = t._sk_spec, field_values(t)
    values |= {name: map_leaves(fn, old, resized=resized) for name, old in tensor_fields(t).items()}
    if spec.transparent:
        return wrap_transparent(spec, values[spec.inner], values)
    if resized:
        return make_wrapper(spec, infer(spec, values)._replace(dtype=t.dtype), values)
    device = device_of(spec, values)
    base = t._sk_base and t._sk_base._replace(device=device)
    return make_wrapper(spec, meta_of(t)._replace(device=device), values, base)


def _key(value: Any) -> Any:
    """All that the metadata can depend on, or None if that may change without notice."""
    if isinstance(value, WrapperBase):
        parts = [_key(field) for field in field_values(value).values()]
        own = (value._sk_spec, meta_of(value), value._sk_base)
        return None if None in parts else (*own, *parts)
    if isinstance(value, Tensor):
        plain = type(value) is Tensor and can_wrap(value)
        return (value.shape, value.stride(), value.dtype, value.device) if plain else None
    if isinstance(value, tuple):
        parts = [_key(item) for item in value]
        return None if None in parts else tuple(parts)
    constant = value is None or isinstance(value, _CONSTANTS)
    return (type(value), value) if constant else None
