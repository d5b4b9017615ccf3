"""The class that every `@sk.tensor` class derives from."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from .. import _compat
from .._core.type_errors import SYMBOLS, checked_symbol
from ..errors import ArgumentError, DefinitionError, DispatchError
from . import autograd, copying
from .companions import require_no_companions
from .construction import construct, replace_field, warn_of_lost_annotations
from .dispatch.registration import rule_decorator
from .dispatch.resolution import torch_dispatch, torch_function
from .encoded.mutation import assign, default_reencode
from .encoded.views import value_alone
from .propagating.decomposition import number_source
from .wrapper_base import (
    WrapperBase,
    declared_values,
    is_encoded,
    is_traced,
    tensor_fields,
    unwrap_transparent,
    with_fields,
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
        if "_sk_spec" in vars(cls):
            if "requires_grad" in kwargs and _is_remaking(args, kwargs):
                return cls._sk_remade(*args, **kwargs)
            if _compat.is_exporting():
                return cls._sk_record_construction(args, kwargs)
        return construct(cls, args, kwargs)

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        """`__new__` does the work."""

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

    def _sk_field(self, name: str, differentiable: bool) -> Tensor:
        return (autograd.differentiable_fields(self) if differentiable else vars(self))[name]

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
        self._sk_before_data_assignment(value)
        assign(self, value)
        autograd.keep_gradient_encoded(self)

    def detach(self) -> Tensor:
        out = Tensor.detach(self)
        # `nn.Parameter(w)` is `w.detach()` with a flag, and warns of what `w` was built around.
        if not torch.compiler.is_compiling() and "_sk_around" in self.__dict__:
            out.__dict__["_sk_around"] = self.__dict__["_sk_around"]
        return out

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        Tensor.requires_grad_(self, requires_grad)
        autograd.keep_gradient_encoded(self)
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._sk_spec.tensor_holders and not self._sk_under_construction:
            return replace_field(self, name, value)
        if name in self._sk_spec.static_names:
            if self._sk_on_assign is not None:
                self._sk_on_assign(with_fields(self, {name: value}))
            if self._sk_spec.encoded and (saved := vars(self).get("_sk_saved_versions")):
                saved.replaced(name, getattr(self, name))
        if name == "__dict__":
            self._sk_before_dict_assignment(value)
        super().__setattr__(name, value)
        if name == "requires_grad":
            autograd.keep_gradient_encoded(self)
        elif name == _compat.PARAMETER_FLAG:
            warn_of_lost_annotations(self)

    def tolist(self) -> Any:
        return value_alone(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        if self.requires_grad and torch.is_grad_enabled() and not force:
            raise ArgumentError(
                f"Can't call numpy() on a {self._sk_spec.name} that requires grad.\n"
                "Use tensor.detach().numpy() instead."
            )
        array = value_alone(self).numpy(force=force)
        if isinstance(unwrap_transparent(self), WrapperBase):
            # A write would be lost in a decoded copy, or would leave the companions behind.
            array.flags.writeable = False
        return array

    def _sk_memory(self, wanted: str) -> Tensor:
        core = unwrap_transparent(self)
        if is_encoded(core):
            raise DispatchError(
                f"{wanted} needs the values in memory, and {core._sk_spec.name} only has their "
                "encoding.\nUse one of its fields, or call sk.materialize on it first. For "
                "async_save, pass async_stager=sk.WrapperStager()."
            )
        require_no_companions(core, wanted)
        return core

    def data_ptr(self) -> Any:
        core = unwrap_transparent(self)
        return _NoPointer(self) if isinstance(core, WrapperBase) else core.data_ptr()

    def storage(self) -> Any:
        # safetensors asks this of a tensor whose `untyped_storage` has no pointer.
        core = unwrap_transparent(self)
        if isinstance(core, WrapperBase):
            raise DispatchError(
                f"{core._sk_spec.name} has fields in place of one storage, so safetensors cannot "
                "write it as one tensor.\nUse sk.save. Before save_pretrained, call "
                "subclasskit.hf.attach(model). For Trainer on a module of your own, call "
                "sk.expose(model) with all fields, and freeze those that should not train. Pass "
                "safe_serialization=False to accelerate."
            )
        return Tensor.storage(self)

    def const_data_ptr(self) -> int:
        return self._sk_memory("const_data_ptr()").const_data_ptr()  # type: ignore[attr-defined]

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
        return format(value_alone(self), spec) if self.dim() == 0 and spec else str(self)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        name = type(self).__name__
        with _compat.disable_current_modes(), torch.no_grad():
            if self._sk_base is None or is_traced(self):
                parts = [f"{key}={value!r}" for key, value in declared_values(self).items()]
            else:
                # The fields are those of the base, and say little about the view.
                name, parts = f"view of {name}", [repr(value_alone(self))]
        if self.grad_fn is not None:
            parts.append(f"grad_fn=<{type(self.grad_fn).__name__}>")
        elif self.requires_grad:
            parts.append("requires_grad=True")
        text = f"{name}({', '.join(parts)})"
        return f"Parameter({text})" if isinstance(self, torch.nn.Parameter) else text


def _is_remaking(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a call is `type(p)(value, requires_grad=...)`, perhaps with `**p.__dict__`."""
    is_value = len(args) == 1 and isinstance(args[0], Tensor)
    return is_value and (len(kwargs) == 1 or _compat.PARAMETER_FLAG in kwargs)


class _NoPointer:
    """The `data_ptr()` of a wrapper with no memory of its own. It raises when used as a number.

    To find ties, an RNN on CUDA puts its weights' pointers in a set, and accelerate in a dict.
    """

    def __init__(self, w: Wrapper) -> None:
        self._wrapper = w

    def __hash__(self) -> int:
        return id(self)

    def _refuse(self, *args: Any) -> Any:
        return self._wrapper._sk_memory("data_ptr()")

    __bool__ = __eq__ = __index__ = __lt__ = __gt__ = __add__ = __radd__ = _refuse
    __sub__ = __rsub__ = __mod__ = _refuse


def extend_wrapper(**members: Any) -> None:
    """How an `interop` module gives every wrapper the methods that an outside system looks for."""
    for name, member in members.items():
        if name in vars(Wrapper):
            raise DefinitionError(f"Wrapper.{name} is defined twice.\nKeep one definition.")
        setattr(Wrapper, name, member)


def _as_number(convert: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
    @_compat.never_compiled(callees=True)
    def method(self: Tensor) -> Any:
        # `torch.tensor` converts the items of a list with dispatch turned off.
        with _compat.enable_python_dispatch():
            return convert(number_source(self))

    return method


for _name in ("__bool__", "__complex__", "__float__", "__index__", "__int__", "item"):
    setattr(Wrapper, _name, _as_number(getattr(Tensor, _name)))

# In the class body, `__eq__` would take away the hash.
for _name in SYMBOLS:
    if hasattr(Tensor, _name):
        setattr(
            Wrapper, _name, _compat.never_compiled(callees=False)(checked_symbol(Wrapper, _name))
        )
