"""What a wrapper is made of: facts about its class, and a tensor that shows its metadata.

Nothing here records gradients or runs the user's code.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, TypeGuard

import torch

from .. import _torch
from ..fields import Field

Tensor = torch.Tensor
_DEFAULT_HANDLER = Tensor.__torch_function__.__func__  # type: ignore[attr-defined]


class Spec:
    """Facts about one `@sk.tensor` class."""

    def __init__(self, cls: type[Shell], fields: tuple[Field, ...], transparent: bool) -> None:
        self.cls = cls
        self.name = cls.__name__
        self.fields = fields
        self.names = tuple(field.name for field in fields)
        self.tensor_names = tuple(field.name for field in fields if field.is_tensor)
        self.static_names = tuple(field.name for field in fields if not field.is_tensor)
        self.transparent = transparent
        self.inner = self.tensor_names[0]
        # How dispatch handles each operator when this is the only wrapper class among the operands.
        self.routes: dict[int, Any] = {}
        # The classes that this transparent class has been wrapped around.
        self.covered: set[Spec] = set()
        self.has_rules = False
        self.sees_functions = False


SPECS: list[Spec] = []


class Form(NamedTuple):
    """The metadata of a tensor."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    offset: int = 0
    conj: bool = False
    neg: bool = False


def form_of(t: Tensor) -> Form:
    offset: Any = t.storage_offset()
    return Form(t.shape, t.stride(), t.dtype, t.device, offset, t.is_conj(), t.is_neg())


class Shell(Tensor):
    """The base of every wrapper, as the layers below its public methods know it."""

    _sk_spec: ClassVar[Spec]
    _sk_fields: ClassVar[tuple[Field, ...]]
    _sk_on_functions: ClassVar[Callable[..., Any]]
    _sk_run: ClassVar[Callable[..., Any] | None] = None
    # A draft is what the user's methods run on while the wrapper's shape is not known.
    _sk_is_draft: bool = False
    # On a lazy view, the form of the whole value that its fields encode.
    _sk_base: Form | None = None


# What a wrapper keeps in its `__dict__` beside its fields and the user's own attributes.
BOOKKEEPING = ("_sk_base", "_sk_live", "_sk_swap")


def is_wrapper(value: object) -> TypeGuard[Shell]:
    return isinstance(value, Shell)


def is_encoded(value: object) -> TypeGuard[Shell]:
    return isinstance(value, Shell) and not value._sk_spec.transparent


def is_lazy(value: object) -> TypeGuard[Shell]:
    return isinstance(value, Shell) and value._sk_base is not None


def values_of(w: Shell) -> dict[str, Any]:
    state = w.__dict__
    return {name: state[name] for name in w._sk_spec.names}


def statics_of(w: Shell) -> dict[str, Any]:
    state = w.__dict__
    return {name: state[name] for name in w._sk_spec.static_names}


def tensors_of(w: Shell) -> dict[str, Tensor]:
    state = w.__dict__
    return {name: state[name] for name in w._sk_spec.tensor_names if state[name] is not None}


def attributes_of(w: Shell) -> dict[str, Any]:
    """What others have set on the wrapper."""
    own = (*w._sk_spec.names, *BOOKKEEPING)
    return {name: value for name, value in w.__dict__.items() if name not in own}


def inner_of(w: Shell) -> Tensor:
    return w.__dict__[w._sk_spec.inner]


def stack_of(t: object) -> Iterator[Shell]:
    """The transparent wrappers from `t` inwards, then any encoded one under them."""
    while isinstance(t, Shell):
        yield t
        t = inner_of(t) if t._sk_spec.transparent else None


def core_of(t: Tensor) -> Tensor:
    """What is under all the transparent wrappers."""
    while isinstance(t, Shell) and t._sk_spec.transparent:
        t = inner_of(t)
    return t


def is_traced(t: Tensor) -> bool:
    """Whether `t` is a compiler's stand-in."""
    while isinstance(t, Shell):
        t = next(iter(tensors_of(t).values()))
    return _torch.is_fake(t)


def is_empty(t: Tensor) -> bool:
    """Whether `t` has no elements. A shard may not, and few encodings allow for that."""
    count = t.numel()
    return isinstance(count, int) and count == 0


def can_wrap(t: Tensor) -> bool:
    """Whether a transparent wrapper can stand for `t`, which needs sizes and strides."""
    return t.layout is torch.strided and not t.is_nested and not t.is_quantized


def make(spec: Spec, form: Form, values: Mapping[str, Any], base: Form | None = None) -> Shell:
    """A wrapper with this metadata and these fields; a lazy view if `base` is given."""
    shape, stride, dtype, device, offset, conj, neg = form
    w = _torch.make_shell(spec.cls, shape, stride, offset, None, dtype, torch.strided, device)
    # It has no memory. C++ that goes round dispatch to write there is to raise, not crash.
    _torch.forbid_memory_writes(w)
    # Autograd reads these bits from the wrapper; without them complex gradients are wrong.
    if conj:
        _torch.set_conj(w, True)
    if neg:
        _torch.set_neg(w, True)
    w.__dict__.update(values)
    if base is not None:
        w.__dict__["_sk_base"] = base
    return w


def wrap(spec: Spec, inner: Tensor, statics: Mapping[str, Any]) -> Shell:
    """A transparent wrapper around `inner`."""
    if type(inner) is Tensor:
        # It shares the memory, version counter and conjugate bit of `inner`, so code that goes
        # round dispatch, such as `plain.data = wrapper`, finds the values where it expects them.
        w = _torch.make_alias(spec.cls, inner)
    else:
        w = _around_subclass(spec, inner)
    state = w.__dict__
    state[spec.inner] = inner
    for name in spec.static_names:
        state[name] = statics[name]
    return w


def _around_subclass(spec: Spec, inner: Tensor) -> Shell:
    if handles_functions_itself(type(core_of(inner))):
        see_functions(spec)
    if not isinstance(inner, Shell):
        return make(spec, form_of(inner), {})
    for layer in stack_of(inner):
        if layer._sk_spec not in spec.covered:
            spec.covered.add(layer._sk_spec)
            if layer._sk_spec.sees_functions:
                see_functions(spec)
    if is_traced(inner):
        # Aliasing it would fix its symbolic sizes.
        w = make(spec, form_of(inner), {})
        _torch.share_storage(w, inner)
        return w
    with _torch.NoDispatch(), _torch.NoSubclassFunctions():
        return _torch.make_alias(spec.cls, inner)


def handles_functions_itself(cls: Any) -> bool:
    """Whether this is another library's class, with a `__torch_function__` of its own."""
    handler = cls.__torch_function__
    if handler is _torch.no_torch_function or issubclass(cls, Shell):
        return False
    return getattr(handler, "__func__", None) is not _DEFAULT_HANDLER


def see_functions(spec: Spec) -> None:
    """Gives `__torch_function__` to a class and to those around it. It slows every attribute."""
    if not spec.sees_functions:
        spec.sees_functions = True
        spec.routes.clear()
        spec.cls.__torch_function__ = classmethod(spec.cls._sk_on_functions)  # type: ignore[assignment]
        for other in SPECS:
            if spec in other.covered or issubclass(other.cls, spec.cls):
                see_functions(other)


def rebuilt(w: Shell, changes: Mapping[str, Any]) -> Shell:
    """Another wrapper like `w`, of its bare class, with some fields replaced by equivalent ones."""
    spec, values = w._sk_spec, {**values_of(w), **changes}
    if spec.transparent:
        return wrap(spec, values[spec.inner], values)
    return make(spec, form_of(w), values, w._sk_base)


def whole(w: Shell) -> Shell:
    """The wrapper that a lazy view is a view of; any other wrapper itself."""
    return w if w._sk_base is None else make(w._sk_spec, w._sk_base, values_of(w))


def as_view_of(view: Shell, base: Tensor) -> Shell:
    """Makes a new wrapper pass for a view of `base`."""
    if view._sk_spec.transparent and type(inner_of(view)) is Tensor:
        return view
    # Autograd gives a view its base's version counter, which an inference tensor cannot take.
    if view.is_inference() != base.is_inference():
        with _torch.InferenceMode(base.is_inference()):
            view = rebuilt(view, {})
    # The compiler finds the inputs that alias each other by their storage.
    _torch.share_storage(view, base)
    return view


def become(w: Shell, other: Shell) -> None:
    """Gives `w` the metadata and fields of `other`, a wrapper of the same class."""
    with _torch.NoDispatch(), _torch.NoSubclassFunctions():
        _torch.set_data(w, other)
    state = w.__dict__
    state.update(values_of(other))
    state.pop("_sk_live", None)
    state.pop("_sk_base", None)
    if other._sk_base is not None:
        state["_sk_base"] = other._sk_base
