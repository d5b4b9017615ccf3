"""The class that every `@sk.tensor` class derives from, and what calling such a class does."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch

from .. import _compat
from .._core import fields
from .._core.op_schema import Args, Kwargs
from .._core.type_errors import SYMBOLS, checked_symbol
from ..errors import ArgumentError, DefinitionError, DispatchError
from . import autograd, copying
from .dispatch.registration import rule_decorator
from .dispatch.resolution import torch_dispatch, torch_function
from .encoded.meta_inference import shapeless
from .encoded.mutation import assign, default_reencode
from .encoded.views import fully_dense
from .spec import WrapperSpec
from .wrapper_base import (
    WrapperBase,
    attributes_of,
    can_wrap,
    field_values,
    is_encoded,
    is_traced,
    set_data_from,
    tensor_fields,
    unwrap_transparent,
    wrap_transparent,
)

Tensor = torch.Tensor
F = TypeVar("F", bound=Callable[..., Any])


class Wrapper(WrapperBase):
    """The base that `@sk.tensor` adds. Name it yourself for a type checker to see `implements`."""

    __torch_function__ = _compat.disabled_torch_function_impl
    __torch_dispatch__ = classmethod(torch_dispatch)  # type: ignore[assignment]
    _sk_torch_function = torch_function
    reencode = default_reencode
    __reduce_ex__ = copying.reduce
    __copy__ = copying.shallow_copy
    __deepcopy__ = copying.deep_copy

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Any:
        return _construct(cls, args, kwargs)

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        if _compat.is_exporting():
            _compat.export_construction(self, args, kwargs)

    @classmethod
    def implements(cls, *ops: Any, differentiable: bool = False) -> Callable[[F], F]:
        """Makes a function the rule for these operators or torch functions.

        It takes the operator's own arguments, and returns NotImplemented to decline. It supplies
        only the value, unless `differentiable`: then autograd follows it to the fields.
        """
        flat = [op for item in ops for op in (item if isinstance(item, (list, tuple)) else [item])]
        return rule_decorator(flat, (cls,), differentiable)

    def _sk_materialize(self) -> Tensor:
        return autograd.materialized(self)

    # ------------------------------------------------------------------ what torch would get wrong

    @property
    def data(self) -> Tensor:
        return _compat.get_data(self)

    @data.setter
    def data(self, value: Tensor) -> None:
        if not isinstance(value, Tensor):
            raise ArgumentError(
                f"The data of a {self._sk_spec.name} cannot be a {type(value).__name__}.\n"
                "Assign a tensor."
            )
        assign(self, value)
        autograd.keep_gradient_encoded(self)

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        Tensor.requires_grad_(self, requires_grad)
        autograd.keep_gradient_encoded(self)
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "__dict__":
            self._sk_before_dict_assignment(value)
        elif name in self._sk_spec.tensor_names and not self._sk_under_construction:
            return _replace_field(self, name, value)
        super().__setattr__(name, value)
        if name == "requires_grad":
            autograd.keep_gradient_encoded(self)

    def tolist(self) -> Any:
        return fully_dense(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        if self.requires_grad and torch.is_grad_enabled() and not force:
            raise ArgumentError(
                f"Can't call numpy() on a {self._sk_spec.name} that requires grad.\n"
                "Use tensor.detach().numpy() instead."
            )
        array = fully_dense(self).numpy(force=force)
        if is_encoded(unwrap_transparent(self)):
            # It is a decoded copy, so a write to it would be lost.
            array.flags.writeable = False
        return array

    def _sk_memory(self, wanted: str) -> Tensor:
        core = unwrap_transparent(self)
        if is_encoded(core):
            raise DispatchError(
                f"{wanted} needs the values in memory, and {core._sk_spec.name} only has their "
                "encoding.\nUse one of its fields, or call sk.materialize on it first."
            )
        return core

    def data_ptr(self) -> int:
        return self._sk_memory("data_ptr()").data_ptr()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        memory = self._sk_memory("DLPack")
        return memory.detach().requires_grad_(self.requires_grad).__dlpack__(*args, **kwargs)

    def share_memory_(self) -> Any:
        for field in tensor_fields(self).values():
            field.share_memory_()
        return self

    def is_shared(self) -> bool:
        return all(field.is_shared() for field in tensor_fields(self).values())

    def __format__(self, spec: str) -> str:
        return format(fully_dense(self), spec) if self.dim() == 0 and spec else str(self)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        name = type(self).__name__
        with _compat.disable_current_modes(), torch.no_grad():
            if self._sk_base is None or is_traced(self):
                parts = [f"{key}={value!r}" for key, value in field_values(self).items()]
            else:
                # The fields are those of the base, and say little about the view.
                name, parts = f"view of {name}", [repr(fully_dense(self))]
        if self.grad_fn is not None:
            parts.append(f"grad_fn=<{type(self.grad_fn).__name__}>")
        elif self.requires_grad:
            parts.append("requires_grad=True")
        return f"{name}({', '.join(parts)})"


def extend_wrapper(**members: Any) -> None:
    """How an `interop` module gives every wrapper the methods that an outside system looks for."""
    for name, member in members.items():
        if name in vars(Wrapper):
            raise DefinitionError(f"Wrapper.{name} is defined twice.\nKeep one definition.")
        setattr(Wrapper, name, member)


def _construct(cls: type[WrapperBase], args: Args, kwargs: Kwargs) -> WrapperBase:
    spec = vars(cls).get("_sk_spec")
    if spec is None:
        raise DefinitionError(
            f"{cls.__name__} derives from a wrapper class but has not been defined as one.\n"
            "Decorate it with @sk.tensor."
        )
    values = fields.bind(spec.name, spec.fields, args, kwargs)
    _check_values(spec, values)
    if spec.defines("__post_init__"):
        values = _post_init(spec, values)
        _check_values(spec, values)

    tensors = {name: values[name] for name in spec.tensor_names if values[name] is not None}
    if not tensors:
        raise ArgumentError(
            f"Every tensor field of {spec.name} is None, so it has no device.\nPass at least one."
        )
    if autograd.is_recorded(tensors.values()):
        # A write to the wrapper would change the value of a field but not its history.
        values |= {name: t.clone() for name, t in tensors.items() if not _is_made_of_leaves(t)}
    return autograd.build(spec, values)


def _is_made_of_leaves(t: Tensor) -> bool:
    """Such a field is not copied, so a write reaches the parameters of nested exposed wrappers."""
    if t.grad_fn is None:
        return True
    built = isinstance(t, WrapperBase) and autograd.is_as_built(t)
    return built and all(map(_is_made_of_leaves, t.__dict__["_sk_fields_with_history"].values()))


def _post_init(spec: WrapperSpec, values: dict[str, Any]) -> dict[str, Any]:
    """The fields after the user's `__post_init__`."""
    # An encoded wrapper has no shape yet: the hook may be there to reject these very fields.
    w: Any = shapeless(spec, values)
    if spec.transparent and len(values) == len(spec.names):
        w = wrap_transparent(spec, values[spec.inner], values)
        w._sk_under_construction = True
    w.__post_init__()
    for name in spec.names:
        if name not in w.__dict__:
            raise DefinitionError(
                f"{spec.name}.__post_init__ did not set `{name}`, which has init=False.\n"
                "Set it there, or give it a default."
            )
    for name in attributes_of(w):
        if name != "_sk_under_construction":
            raise DefinitionError(
                f"{spec.name}.__post_init__ set `{name}`, which is not a field, so a view, a cast "
                "or a parameter would lack it.\nDeclare it with dataclasses.field(init=False), or "
                "make it a property."
            )
    return field_values(w)


def _replace_field(w: WrapperBase, name: str, value: Any) -> None:
    """What `w.field = value` does for a tensor field. Views of `w` keep the old one."""
    spec = w._sk_spec
    _check_values(spec, {name: value})
    if value is not None and autograd.is_recorded([value]) and not is_traced(value):
        raise ArgumentError(
            f"{spec.name}.{name} was assigned a tensor that requires grad, which no gradient would "
            f"reach.\nBuild a new {spec.name} from it, use sk.expose, or assign its `.detach()`."
        )
    if spec.transparent and not is_traced(value):
        set_data_from(w, wrap_transparent(spec, value, w.__dict__))
    w.__dict__[name] = value
    w.__dict__.pop("_sk_fields_with_history", None)


def _is_or_lists_tensor(value: Any) -> bool:
    """Any other object is the user's own, such as a configuration, and may hold what it likes."""
    if isinstance(value, list | tuple):
        return any(map(_is_or_lists_tensor, value))
    return isinstance(value, Tensor)


def _check_values(spec: WrapperSpec, values: Mapping[str, Any]) -> None:
    for field in spec.fields:
        if field.name not in values:
            continue
        value, name = values[field.name], f"{spec.name}.{field.name}"
        if not field.is_tensor:
            if _is_or_lists_tensor(list(value.values()) if isinstance(value, dict) else value):
                raise ArgumentError(
                    f"{name} was given a tensor, but it is a static field, which casts, moves and "
                    "gradients would pass by.\nDeclare it as torch.Tensor, or pass a number."
                )
        elif not isinstance(value, Tensor):
            if value is not None or not field.is_optional:
                raise ArgumentError(
                    f"{name} is a tensor field, but was given a {type(value).__name__}.\n"
                    "Pass a torch.Tensor."
                )
        elif _compat.is_functorch_wrapped(value):
            raise ArgumentError(
                f"{name} was given a tensor that torch.func is transforming, and the transform "
                f"cannot see inside a wrapper.\nBuild the {spec.name} first and pass it in."
            )
        elif spec.transparent and not can_wrap(value):
            raise ArgumentError(
                f"{name} was given a sparse, nested or quantized tensor, which has no strides for "
                f"{spec.name} to show.\nDefine materialize, so that the wrapper is an encoded one."
            )


# In the class body, `__eq__` would take away the hash.
for _name in SYMBOLS:
    if hasattr(Tensor, _name):
        setattr(
            Wrapper, _name, _compat.never_compiled(callees=False)(checked_symbol(Wrapper, _name))
        )
