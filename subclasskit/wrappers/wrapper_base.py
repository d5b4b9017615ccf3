"""A wrapper instance: a tensor with the metadata of its value, and its fields in `__dict__`.

Nothing here records gradients or runs the user's code.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, TypeGuard

import torch

from .. import _compat
from .._core.fields import Field
from .._core.protocols import WrapperTensor
from .containers import all_paths, nested, tensor_paths, update_fields
from .spec import WrapperSpec, enable_torch_function

Tensor = torch.Tensor
_CPU = torch.device("cpu")
_DEFAULT_HANDLER = Tensor.__torch_function__.__func__  # type: ignore[attr-defined]


class TensorMeta(NamedTuple):
    """The metadata of a tensor."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    offset: int = 0
    conj: bool = False
    neg: bool = False


def meta_of(t: Tensor) -> TensorMeta:
    # A named tuple's own constructor takes as long as reading these.
    values = t.shape, t.stride(), t.dtype, t.device, t.storage_offset(), t.is_conj(), t.is_neg()
    return tuple.__new__(TensorMeta, values)


class WrapperBase(Tensor, WrapperTensor):
    """The base of every wrapper, as the layers below its public methods know it."""

    _sk_spec: ClassVar[WrapperSpec]
    _sk_fields: ClassVar[tuple[Field, ...]]
    # The names of the fields again, for the compiler. Empty where they are not read as they lie.
    _sk_names: ClassVar[tuple[str, ...]]
    _sk_torch_function: ClassVar[Callable[..., Any]]
    # What a call of the class does for accelerate, and under `torch.export`.
    _sk_remade: ClassVar[Callable[..., Any]]
    _sk_prepare_export: ClassVar[Callable[[], None]]
    _sk_prepare_parallel: ClassVar[Callable[[], None]]
    _sk_record_construction: ClassVar[Callable[..., Any]]
    # True on the instance that `__post_init__` and shape inference run the user's code on.
    _sk_under_construction: bool = False
    # On a lazy view, the metadata of its base, which is the value that the fields encode.
    _sk_base: TensorMeta | None = None
    # On a wrapper that `sk.expose` has built for one use. It is called with what the wrapper is
    # about to become, so that the model's parameters follow, and may refuse.
    _sk_on_assign: Callable[[WrapperBase], None] | None = None

    def untyped_storage(self) -> torch.UntypedStorage:
        # A view with another dtype cannot be given the meta storage of its base, so it names it.
        named = unwrap_transparent(self).__dict__.get("_sk_storage")
        return Tensor.untyped_storage(self) if named is None else named

    def _sk_inner_tensors(self) -> dict[str, Tensor]:
        return tensor_fields(self)

    def _sk_unwrap_transparent(self) -> Tensor:
        return unwrap_transparent(self)

    def _sk_in_place_of(self, old: Tensor | None) -> Tensor:
        """What a preserved module holds when it is given this wrapper for its parameter `old`."""
        return self

    def _sk_before_dict_assignment(self, incoming: dict[str, Any]) -> None:
        """Called just before `self.__dict__ = incoming`, for an extension to override."""

    def _sk_before_data_assignment(self, value: Tensor) -> None:
        """The same for `self.data = value`."""


# What a wrapper keeps in its `__dict__` beside its fields and the user's own attributes.
BOOKKEEPING = (
    "_sk_around",
    "_sk_base",
    "_sk_fields_with_history",
    "_sk_loading",
    "_sk_on_assign",
    "_sk_saved_versions",
    "_sk_storage",
    "_sk_swap",
)


def is_wrapper(value: object) -> TypeGuard[WrapperBase]:
    return isinstance(value, WrapperBase)


def is_encoded(value: object) -> TypeGuard[WrapperBase]:
    return isinstance(value, WrapperBase) and value._sk_spec.encoded


def is_propagating(value: object) -> TypeGuard[WrapperBase]:
    return isinstance(value, WrapperBase) and bool(value._sk_spec.companions)


def is_lazy_view(value: object) -> TypeGuard[WrapperBase]:
    return isinstance(value, WrapperBase) and value._sk_base is not None


def field_values(w: WrapperBase) -> dict[str, Any]:
    """All the fields as the wrapper holds them, with containers taken apart."""
    state, spec = w.__dict__, w._sk_spec
    # Here and below, a comprehension would cost as much again for its frame.
    values = {}
    for name in all_paths(spec, state) if spec.containers else spec.names:
        values[name] = state[name]
    return values


def declared_values(w: WrapperBase) -> dict[str, Any]:
    """The fields as the constructor takes them."""
    return nested(w._sk_spec, w.__dict__)


def static_fields(w: WrapperBase) -> dict[str, Any]:
    state = w.__dict__
    return {name: state[name] for name in w._sk_spec.static_names}


def declared_statics(w: WrapperBase) -> dict[str, Any]:
    """The static fields that the user has declared as such."""
    state = w.__dict__
    return {f.name: state[f.name] for f in w._sk_spec.fields if not (f.is_tensor or f.container)}


def tensor_fields(w: WrapperBase) -> dict[str, Tensor]:
    """Each tensor by its path, which for an item of a container is such as `factors.0`."""
    state, spec = w.__dict__, w._sk_spec
    held = {}
    for path in tensor_paths(spec, state) if spec.containers else spec.tensor_names:
        if (field := state[path]) is not None:
            held[path] = field
    return held


def attributes_of(w: WrapperBase) -> dict[str, Any]:
    """What others have set on the wrapper."""
    own = {*all_paths(w._sk_spec, w.__dict__), *BOOKKEEPING}
    return {name: value for name, value in w.__dict__.items() if name not in own}


def inner_of(w: WrapperBase) -> Tensor:
    return w.__dict__[w._sk_spec.inner]


def iter_layers(t: object) -> Iterator[WrapperBase]:
    """The transparent wrappers from `t` inwards, then any other kind under them."""
    while isinstance(t, WrapperBase):
        yield t
        t = inner_of(t) if t._sk_spec.transparent else None


def unwrap_transparent(t: Tensor) -> Tensor:
    """What is under all the transparent wrappers."""
    while isinstance(t, WrapperBase) and t._sk_spec.transparent:
        t = inner_of(t)
    return t


def transparent_layers(t: object) -> list[WrapperBase]:
    return [layer for layer in iter_layers(t) if layer._sk_spec.transparent]


def wrap_like(t: Tensor, layers: list[WrapperBase]) -> Tensor:
    """`t` inside new wrappers like these transparent ones, which are given outermost first."""
    for layer in reversed(layers):
        t = wrap_transparent(layer._sk_spec, t, layer.__dict__)
    return t


def is_traced(t: Tensor) -> bool:
    """Whether `t` is made of fake tensors, as it is while the compiler traces."""
    while isinstance(t, WrapperBase):
        if type(t.__dict__.get(t._sk_spec.inner)) is Tensor:
            return False
        t = next(iter(tensor_fields(t).values()))
    return _compat.is_fake(t)


def is_empty(t: Tensor) -> bool:
    """Whether `t` has no elements. A shard may not, and few encodings allow for that."""
    count = t.numel()
    return isinstance(count, int) and count == 0


def can_wrap(t: Tensor) -> bool:
    """Whether a transparent wrapper can stand for `t`, which needs sizes and strides."""
    return t.layout is torch.strided and not t.is_nested and not t.is_quantized


def make_wrapper(
    spec: WrapperSpec, meta: TensorMeta, values: Mapping[str, Any], base: TensorMeta | None = None
) -> WrapperBase:
    """A wrapper with this metadata and these fields; a lazy view if `base` is given."""
    shape, stride, dtype, device, offset, conj, neg = meta
    layout = (spec.cls, shape, stride, offset, None, dtype, torch.strided, device)
    # It has no memory, and C++ that goes round dispatch is to raise rather than crash. Readers such
    # as `torch.jit.save` follow a null pointer on the CPU, but refuse a meta storage.
    if device == _CPU and not spec.transparent and not _holds_fakes(spec, values):
        w = _compat.make_wrapper_subclass(*layout, storage_size=0)
        whole = base or meta
        count = math.prod(whole.shape)
        if spec.companions and count:
            # It lies as its value does, which may have gaps and an offset.
            count = offset + 1 + sum((n - 1) * s for n, s in zip(shape, stride, strict=True))
        _compat.move_storage_to_meta(w, count * whole.dtype.itemsize)
    else:
        w = _compat.make_wrapper_subclass(*layout)
    _compat.set_throw_on_mutable_data_ptr(w)
    # Autograd reads these bits from the wrapper; without them complex gradients are wrong.
    if conj:
        _compat.set_conj(w, True)
    if neg:
        _compat.set_neg(w, True)
    w.__dict__.update(values)
    if base is not None:
        w.__dict__["_sk_base"] = base
    return w


def _holds_fakes(spec: WrapperSpec, values: Mapping[str, Any]) -> bool:
    for name in tensor_paths(spec, values) if spec.containers else spec.tensor_names:
        field = values[name]
        if type(field) is not Tensor and field is not None and is_traced(field):
            return True
    return False


def wrap_transparent(spec: WrapperSpec, inner: Tensor, statics: Mapping[str, Any]) -> WrapperBase:
    """A transparent wrapper around `inner`."""
    if type(inner) is Tensor:
        # It shares the memory, version counter and conjugate bit of `inner`, so code that goes
        # round dispatch, such as `plain.data = wrapper`, finds the values where it expects them.
        w = _compat.make_subclass(spec.cls, inner)
    else:
        w = _around_subclass(spec, inner)
    state = w.__dict__
    state[spec.inner] = inner
    for name in spec.static_names:
        state[name] = statics[name]
    return w


def _around_subclass(spec: WrapperSpec, inner: Tensor) -> WrapperBase:
    if has_foreign_torch_function(type(unwrap_transparent(inner))):
        enable_torch_function(spec)
    if not isinstance(inner, WrapperBase):
        return make_wrapper(spec, meta_of(inner), {})
    for layer in iter_layers(inner):
        if layer._sk_spec not in spec.inner_specs:
            spec.inner_specs.add(layer._sk_spec)
            if layer._sk_spec.has_torch_function:
                enable_torch_function(spec)
    if is_traced(inner):
        # Aliasing it would fix its symbolic sizes.
        w = make_wrapper(spec, meta_of(inner), {})
        _compat.functionalize_unsafe_set(w, inner)
        return w
    with _compat.DisableTorchDispatch(), _compat.DisableTorchFunctionSubclass():
        return _compat.make_subclass(spec.cls, inner)


def has_foreign_torch_function(cls: Any) -> bool:
    """Whether this is another library's class, with a `__torch_function__` of its own."""
    handler = cls.__torch_function__
    if handler is _compat.disabled_torch_function_impl or issubclass(cls, WrapperBase):
        return False
    return getattr(handler, "__func__", None) is not _DEFAULT_HANDLER


def with_fields(w: WrapperBase, changes: Mapping[str, Any]) -> WrapperBase:
    """A wrapper like `w`, without annotations, with some fields replaced by equivalent ones."""
    spec, values = w._sk_spec, {**field_values(w), **changes}
    if spec.containers:
        values = {path: values[path] for path in all_paths(spec, values)}
    if spec.transparent:
        return wrap_transparent(spec, values[spec.inner], values)
    return make_wrapper(
        spec, meta_of(w if spec.encoded else values[spec.inner]), values, w._sk_base
    )


def with_meta(w: WrapperBase, **changes: Any) -> WrapperBase:
    """The fields of an encoded wrapper, which is no lazy view, under other metadata."""
    return make_wrapper(w._sk_spec, meta_of(w)._replace(**changes), field_values(w))


def view_base(w: WrapperBase) -> WrapperBase:
    """The wrapper that a lazy view is a view of; any other wrapper itself."""
    return w if w._sk_base is None else make_wrapper(w._sk_spec, w._sk_base, field_values(w))


def make_view(w: WrapperBase, meta: TensorMeta | None, base: TensorMeta | None) -> WrapperBase:
    """A view of an encoded wrapper: its fields under this metadata, or else under its own.

    It is lazy if `base` is given.
    """
    spec, values = w._sk_spec, field_values(w)
    recast = meta is not None and meta.dtype != w.dtype
    on_meta = w.is_cpu and Tensor.untyped_storage(w).device != _CPU
    if recast or not on_meta or "_sk_storage" in w.__dict__:
        return as_view_of(make_wrapper(spec, meta or meta_of(w), values, base), w)
    view = _alias(w, spec.cls, meta)
    if base is not None:
        values["_sk_base"] = base
    view.__dict__.update(values)
    return view


def as_view_of(view: WrapperBase, base: Tensor) -> WrapperBase:
    """Makes a new wrapper pass for a view of `base`.

    The compiler finds the inputs that alias each other by their storage.
    """
    if view._sk_spec.transparent and type(inner_of(view)) is Tensor:
        return view
    on_meta = _has_meta_storage(base)
    if on_meta and view.dtype == base.dtype and "_sk_storage" not in vars(unwrap_transparent(base)):
        storage, needed = base.untyped_storage(), view.untyped_storage().nbytes()
        # What a rule returns for a view may be larger than its base.
        if storage.nbytes() < needed:
            storage.resize_(needed)
        alias = _alias(base, type(view), meta_of(view))
        alias.__dict__.update(view.__dict__)
        return alias
    # Autograd gives a view its base's version counter, which an inference tensor cannot take.
    if view.is_inference() != base.is_inference():
        with _compat.InferenceMode(base.is_inference()):
            view = with_fields(view, {})
    if on_meta:
        # Setting the storage would set the device to meta too.
        view.__dict__["_sk_storage"] = base.untyped_storage()
    else:
        _compat.functionalize_unsafe_set(view, base)
    return view


def _has_meta_storage(t: Tensor) -> bool:
    return isinstance(t, WrapperBase) and t.is_cpu and t.untyped_storage().device != _CPU


def _alias(t: Tensor, cls: type, meta: TensorMeta | None) -> WrapperBase:
    if meta is None:
        return _compat.strided_alias(t, cls)
    alias = _compat.strided_alias(t, cls, meta.shape, meta.stride, meta.offset)
    _compat.set_conj(alias, meta.conj)
    _compat.set_neg(alias, meta.neg)
    return alias


def set_data_from(w: WrapperBase, other: WrapperBase) -> None:
    """Gives `w` the metadata and fields of `other`, a wrapper of the same class."""
    if w._sk_on_assign is not None:
        w._sk_on_assign(other)
    with _compat.DisableTorchDispatch(), _compat.DisableTorchFunctionSubclass():
        _compat.set_data(w, other)
    state = w.__dict__
    update_fields(w._sk_spec, state, field_values(other))
    state.pop("_sk_fields_with_history", None)
    state.pop("_sk_base", None)
    state.pop("_sk_storage", None)
    if "_sk_storage" in other.__dict__:
        state["_sk_storage"] = other.__dict__["_sk_storage"]
    state.pop("_sk_saved_versions", None)
    if other._sk_base is not None:
        state["_sk_base"] = other._sk_base
