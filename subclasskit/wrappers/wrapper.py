"""The class that every `@sk.tensor` class derives from."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from .. import _compat
from .._core.type_errors import SYMBOLS, checked_symbol
from ..errors import ArgumentError, DispatchError
from . import autograd, copying
from .construction import construct, replace_field
from .dispatch.registration import rule_decorator
from .dispatch.torch_dispatch import dispatch
from .dispatch.torch_function import on_function
from .encoded.mutation import assign, default_reencode
from .encoded.views import fully_dense
from .interop import compile as compile_interop
from .interop import fsdp, swap_tensors
from .wrapper_base import (
    WrapperBase,
    field_values,
    is_encoded,
    is_traced,
    tensor_fields,
    unwrap_transparent,
)

Tensor = torch.Tensor
F = TypeVar("F", bound=Callable[..., Any])


class Wrapper(WrapperBase):
    """The base that `@sk.tensor` adds. Name it yourself for a type checker to see `implements`."""

    __torch_function__ = _compat.disabled_torch_function_impl
    __torch_dispatch__ = classmethod(dispatch)  # type: ignore[assignment]
    _sk_on_functions = on_function
    reencode = default_reencode
    new_zeros = fsdp.new_zeros
    fsdp_pre_all_gather = property(fsdp.pre_all_gather)
    fsdp_post_all_gather = fsdp.post_all_gather

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Any:
        return construct(cls, args, kwargs)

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
            swap_tensors.exchange(self, value)
        elif name in self._sk_spec.tensor_names and not self._sk_is_draft:
            return replace_field(self, name, value)
        super().__setattr__(name, value)
        if name == "requires_grad":
            autograd.keep_gradient_encoded(self)

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], torch.UntypedStorage) and _compat.is_fake(self):
            compile_interop.alias_stand_in(self, args[0])
            return self
        return super().set_(*args, **kwargs)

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

    # ------------------------------------------------------------------------ copying and tracing

    def __reduce_ex__(self, protocol: Any) -> Any:
        return copying.reduce(self)

    def __copy__(self) -> Any:
        return copying.shallow_copy(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copying.deep_copy(self, memo)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return compile_interop.flatten(self)

    @classmethod
    def __tensor_unflatten__(
        cls, inner: Any, context: Any, outer_size: Any = None, outer_stride: Any = None
    ) -> Any:
        return compile_interop.unflatten(cls._sk_spec, inner, context, outer_size, outer_stride)

    def __coerce_tangent_metadata__(self) -> Tensor:
        return compile_interop.expected_tangent(self)

    def __coerce_same_metadata_as_tangent__(self, context: Any, expected: Any = None) -> Any:
        return compile_interop.as_tangent(self, context, expected)

    def _stable_hash_for_caching(self) -> str:
        return compile_interop.cache_key(self)


# In the class body, `__eq__` would take away the hash.
for _name in SYMBOLS:
    if hasattr(Tensor, _name):
        setattr(
            Wrapper, _name, _compat.never_compiled(callees=False)(checked_symbol(Wrapper, _name))
        )
