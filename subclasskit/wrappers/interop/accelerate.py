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
from ..encoded.views import is_transposed, value_alone
from ..state_dict import filled, is_incomplete
from ..tensor import tensor
from ..wrapper import Wrapper, extend_wrapper
from ..wrapper_base import WrapperBase, is_lazy_view, is_wrapper, unwrap_transparent, with_fields

Tensor = torch.Tensor
# On a parameter that accelerate's dense values were encoded into: its version at that time.
_FROM_DENSE = "_sk_from_dense"
# On a meta parameter whose fields accelerate took away. Dense values for it were decoded from them.
_OFFLOADED = "_sk_offloaded_fields"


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
        if is_incomplete(self.value):
            whole = filled(self.value, old, "An offloaded parameter")
            return nn.Parameter(whole, self.requires_grad)
        new = nn.Parameter(_converted(old, self.value), self.requires_grad)
        if _OFFLOADED in vars(old) and not _has_values_of(new, self.value):
            raise DispatchError(
                f"accelerate has kept only the dense values of an offloaded {self.wanted}, and "
                "encoding them again would change them.\nBuild the model again and call "
                "sk.expose(model), so that accelerate offloads the fields. To load a dense "
                "checkpoint, build it under init_empty_weights."
            )
        vars(new)[_FROM_DENSE] = _compat.version_of(new)
        return new


def _in_place_of(new: WrapperBase, old: Tensor | None) -> Tensor:
    """Notes an offload. Whether it is to the CPU or the disk shows only when the values return."""
    if is_wrapper(old) and new.is_meta:
        own_fields = not old.is_meta and vars(old).get(_FROM_DENSE) != _compat.version_of(old)
        if own_fields or _OFFLOADED in vars(old):
            vars(new)[_OFFLOADED] = True
    return new


@torch.no_grad()
def _has_values_of(w: Tensor, dense: Tensor) -> bool:
    """Allows for the rounding of the dtype, which can move a scale that is found again."""
    if dense.is_meta or not is_wrapper(unwrap_transparent(w)):
        return True
    got, want = value_alone(w), value_alone(dense)
    if not (want.is_floating_point() or want.is_complex()):
        return torch.equal(got, want)
    wide = torch.promote_types(want.dtype, torch.float32)
    error, size = (torch.linalg.vector_norm(t, dtype=wide) for t in (got - want, want))
    return not error > 2 * torch.finfo(want.dtype).eps * size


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
        made = cls(value) if spec.transparent else cls.encode(value)
        # Only a preserved module knows whether the values may be rounded, as a checkpoint's may.
        if _has_values_of(made, value):
            return nn.Parameter(made, requires_grad)
    return nn.Parameter(Unconverted(value, spec.name), requires_grad)


extend_wrapper(_sk_remade=classmethod(_remade), _sk_in_place_of=_in_place_of)
