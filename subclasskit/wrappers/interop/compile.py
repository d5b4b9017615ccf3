"""The protocol through which `torch.compile` and `torch.export` see inside a wrapper."""

from __future__ import annotations

import copy
import hashlib
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ... import _compat
from ..._core import fields, registry
from ..aliases import mark_traced
from ..companions import wrap_propagating
from ..containers import item_attributes, tensor_paths
from ..encoded.meta_inference import device_of, infer
from ..spec import BASE_PREFIX, RULES, WrapperSpec
from ..wrapper import Wrapper, extend_wrapper
from ..wrapper_base import (
    TensorMeta,
    WrapperBase,
    is_traced,
    make_wrapper,
    meta_of,
    static_fields,
    tensor_fields,
    wrap_transparent,
)

Tensor = torch.Tensor
_PROCESS = uuid.uuid4().hex


class _Static:
    """A static field as the compiler's guards need it: they compare it with a deep copy."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Static) and fields.equal(self.value, other.value)

    def __hash__(self) -> int:
        return hash(type(self.value))

    def __repr__(self) -> str:
        return repr(self.value)

    def __deepcopy__(self, memo: dict[int, Any]) -> _Static:
        # An object that is equal only to itself is guarded by identity.
        if type(self.value).__eq__ is object.__eq__:
            return self
        snapshot = _Static(copy.deepcopy(self.value, memo))
        return snapshot if snapshot == self else self


def _guarded(value: Any) -> Any:
    simple = isinstance(value, (int, str, torch.dtype, torch.SymInt, type(None)))
    return value if simple else _Static(value)


def flatten(w: WrapperBase) -> tuple[list[str], Any]:
    """The context holds no sizes, which may be symbolic, so a view's base is inferred again."""
    statics = tuple(_guarded(value) for value in static_fields(w).values())
    if w._sk_spec.transparent:
        return [w._sk_spec.inner], (statics,)
    base, view = w._sk_base, None
    if base is not None:
        meta = meta_of(w)
        view = (_order(base), base.dtype, meta.offset, meta.conj, meta.neg)
    items = item_attributes(w._sk_spec, w.__dict__)
    prefix = BASE_PREFIX if base is not None and w._sk_spec.rowwise else ""
    return [items.get(path, prefix + path) for path in tensor_fields(w)], (statics, w.dtype, view)


def unflatten(
    cls: Any,
    inner: Mapping[str, Tensor],
    context: Any,
    outer_size: Any = None,
    outer_stride: Any = None,
) -> WrapperBase:
    w = _rebuilt(cls._sk_spec, inner, context, outer_size, outer_stride)
    return mark_traced(w) if w._sk_spec.has_rules and is_traced(w) else w


def _rebuilt(
    spec: WrapperSpec, inner: Mapping[str, Tensor], context: Any, shape: Any, stride: Any
) -> WrapperBase:
    statics = [value.value if isinstance(value, _Static) else value for value in context[0]]
    values = dict(zip(spec.static_names, statics, strict=True))
    if spec.transparent:
        return wrap_transparent(spec, inner[spec.inner], values)
    inner = {name.removeprefix(BASE_PREFIX): t for name, t in inner.items()}
    items = item_attributes(spec, values)
    values |= {path: inner.get(items.get(path, path)) for path in tensor_paths(spec, values)}
    if spec.companions:
        return wrap_propagating(spec, values)
    _, dtype, view = context
    if view is None and (shape is None or stride is None):
        return make_wrapper(spec, infer(spec, values)._replace(dtype=dtype), values)
    meta = TensorMeta(shape, stride, dtype, device_of(spec, values))
    if view is None:
        # The compiler gives a wrapper inside another its concrete sizes, even if its fields vary.
        if not _varies(shape) and any(_varies(t.shape) for t in inner.values()):
            shape = infer(spec, values).shape
            meta = meta._replace(shape=shape, stride=_strides(shape, _order(meta)))
        return make_wrapper(spec, meta, values)

    order, base_dtype, offset, conj, neg = view
    # A graph returns symbolic sizes and strides but no offset, so a view that leaves it fixes one.
    offset = int(offset)
    base_shape = infer(spec, values).shape
    base = TensorMeta(base_shape, _strides(base_shape, order), base_dtype, meta.device)
    return make_wrapper(spec, meta._replace(offset=offset, conj=conj, neg=neg), values, base)


def _varies(shape: Sequence[Any]) -> bool:
    return any(isinstance(size, torch.SymInt) for size in shape)


def _order(meta: TensorMeta) -> tuple[int, ...]:
    """The dimensions, from the one that moves fastest in memory."""
    return tuple(sorted(range(len(meta.shape)), key=lambda d: (meta.stride[d], meta.shape[d] != 1)))


def _strides(shape: Sequence[Any], order: Sequence[int]) -> tuple[int, ...]:
    strides, step = [1] * len(order), 1
    for dim in order:
        strides[dim], step = step, step * torch.sym_max(shape[dim], 1)
    return tuple(strides)


def set_(w: Wrapper, *args: Any, **kwargs: Any) -> Any:
    """`Tensor.set_`, by which the compiler tells a fake wrapper which storage the real one has."""
    if not (args and isinstance(args[0], torch.UntypedStorage) and _compat.is_fake(w)):
        return super(Wrapper, w).set_(*args, **kwargs)
    storage = args[0]
    if storage.device != w.device:
        # It is the fake storage of the tensor inside, which a wrapper cannot be set to. All the
        # wrappers that are given it share one of their own instead.
        storage = vars(storage).setdefault("_sk_wrapper_storage", w.untyped_storage())
    if w.untyped_storage() is not storage:
        _compat.set_storage(w, storage)
    return w


def cache_key(t: Tensor) -> str:
    """All that a traced graph depends on, for the compiler's cache on disk."""
    parts: list[Any] = [type(t).__qualname__, t.shape, t.stride(), t.dtype, t.device]
    parts += [t.storage_offset(), t.is_conj(), t.is_neg(), t.requires_grad, t.is_inference()]
    if isinstance(t, WrapperBase):
        spec = t._sk_spec
        parts += [registry.name_of(spec.cls), *flatten(t)]
        parts += map(cache_key, tensor_fields(t).values())
        # The graph has the user's code inlined, and nothing tells when that code, or what it
        # calls, has been edited. Such a graph is traced once in each process; its kernels are kept.
        if not spec.transparent or spec.has_rules or spec.defines("merge") or spec.runs_operators:
            parts += [_PROCESS, id(spec), RULES.changes]
    elif hasattr(t, "__tensor_flatten__"):
        names, context = t.__tensor_flatten__()
        inner = [getattr(t, name) for name in names]
        parts += [context, *(cache_key(x) if isinstance(x, Tensor) else x for x in inner)]
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()


extend_wrapper(
    __tensor_flatten__=flatten,
    __tensor_unflatten__=classmethod(unflatten),
    _stable_hash_for_caching=cache_key,
    set_=set_,
)
