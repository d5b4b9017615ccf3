"""accelerate, which moves or loads a parameter `p` by calling `type(p)(value, requires_grad=...)`.

The value is a wrapper like `p`, or else dense values from a checkpoint or the offload folder. The
call is not given `p`, so only the module knows what those are to be encoded like.
"""

from __future__ import annotations

import inspect
from typing import Any, NoReturn

import torch
from torch import nn

from ... import _compat
from ..._core.pytree import leaf_tensors
from ...errors import DispatchError
from ..companions import require_no_companions
from ..containers import all_paths
from ..encoded.mutation import converted
from ..encoded.views import is_transposed
from ..state_dict import filled, is_incomplete
from ..tensor import tensor
from ..wrapper import Wrapper, extend_wrapper
from ..wrapper_base import WrapperBase, is_lazy_view, is_wrapper, unwrap_transparent, with_fields

Tensor = torch.Tensor


@tensor
class Unconverted(Wrapper):
    """A value on its way to a preserved module, which converts it. Anywhere else it raises."""

    value: Tensor
    wanted: str
    _sk_one_dtype = True

    def tensor_meta(self) -> tuple[Any, ...]:
        return self.value.shape, self.value.dtype, self.value.device

    def materialize(self) -> NoReturn:
        raise DispatchError(
            f"This parameter comes from {self.wanted}(value, requires_grad=...), which is how "
            f"accelerate loads one, and the value does not give all the fields of {self.wanted}.\n"
            "Call sk.preserve(model) before accelerate loads or offloads the model."
        )

    def _sk_in_place_of(self, old: Tensor | None) -> Tensor:
        if not is_wrapper(old) or isinstance(old, Unconverted):
            return self
        new: Tensor
        if is_incomplete(self.value):
            new = filled(self.value, old, "An offloaded parameter")
        else:
            new = _converted(old, self.value)
        return nn.Parameter(new, self.requires_grad)


def _converted(old: WrapperBase, value: Tensor) -> Tensor:
    require_no_companions(old, "accelerate, which has only the dense values of this parameter,")
    if is_transposed(old):
        return _converted(old.t(), value.t()).t()  # type: ignore[arg-type]
    new = None if is_lazy_view(unwrap_transparent(old)) else converted(old, value)
    if new is None or (not value.is_meta and any(t.is_meta for t in leaf_tensors(new))):
        raise DispatchError(
            f"accelerate has only the dense values of a {old._sk_spec.name} that is a view, or "
            "that needs its old fields to encode them.\nCall sk.expose(model) first, so that "
            "accelerate moves the fields."
        )
    return new


def _needs_only_a_value(cls: Any) -> bool:
    """Whether all the instances of the class encode a value in the same way."""
    spec = cls._sk_spec
    if spec.static_names or spec.shared_names or spec.keep_dtype or spec.has_held_wrappers:
        return False
    if any(field.is_optional for field in spec.fields) or cls.reencode is not Wrapper.reencode:
        return False
    if spec.encoded and spec.defines("encode"):
        return len(inspect.signature(cls.encode).parameters) == 1
    return spec.transparent


def _remade(cls: Any, value: Tensor, /, requires_grad: bool, **state: Any) -> Tensor:
    """`init_empty_weights` also passes the whole `__dict__` of the old parameter."""
    spec, value = cls._sk_spec, value.detach()
    if is_wrapper(value) and value._sk_spec is spec and not is_incomplete(value):
        new = nn.Parameter(with_fields(value, {}), requires_grad)
        skipped = ("_sk_", *_compat.BOOKKEEPING)
        own = all_paths(spec, vars(new))
        vars(new).update(
            {k: v for k, v in state.items() if not (k in own or k.startswith(skipped))}
        )
        return new
    if not is_wrapper(value) and _needs_only_a_value(cls):
        return nn.Parameter(cls(value) if spec.transparent else cls.encode(value), requires_grad)
    return nn.Parameter(Unconverted(value, spec.name), requires_grad)


extend_wrapper(_sk_remade=classmethod(_remade))
