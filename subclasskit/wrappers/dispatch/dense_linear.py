"""`F.linear` on an encoded weight with no rule, in one piece where autograd records nothing.

torch splits it into `t` and `addmm` before dispatch, and on a small weight those two trips cost
several times the product. A `__torch_function__` would see it whole, but slows every attribute
read. So a kernel ahead of autograd takes it, which only a call under a mode or on a dispatch
subclass reaches, and which is registered once there is a use for it.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from ... import _compat
from ..._core.op_schema import Args, Kwargs, OpSchema
from ..._core.process_state import ForkSafeLock
from ..encoded.fallback_tracking import is_tracked
from ..encoded.views import value_of
from ..saved_versions import track_fields
from ..spec import LINEAR, WrapperSpec
from ..wrapper_base import WrapperBase, can_wrap

Tensor = torch.Tensor
aten = torch.ops.aten
# All that dispatch sees of `F.linear` on a contiguous input.
_PARTS = (aten.t.default, aten.mm.default, aten.addmm.default)
_LOCK = ForkSafeLock()


def _has_no_rule(spec: WrapperSpec) -> bool:
    """Whether its products go to the fallback. Generated kernels come with `__torch_function__`."""
    ruled = spec.has_torch_function or (spec.has_rules and any(map(spec.has_rule, _PARTS)))
    return spec.encoded and not ruled


def applies(spec: WrapperSpec, schema: OpSchema) -> bool:
    return schema.op in (aten.mm.default, aten.addmm.default) and _has_no_rule(spec)


def prepare(spec: WrapperSpec, schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    """Leaves this product to the fallback, and registers the kernel for the later ones."""
    if not _library.cache_info().currsize and _compat.is_plain_eager(args):
        _LOCK.run(_library)
    return NotImplemented


@functools.cache
def _library() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    _compat.answer_before_autograd(library, LINEAR, _linear)
    return library


def _linear(*args: Any) -> Tensor | None:
    w = args[1]
    if isinstance(w, WrapperBase) and _has_no_rule(w._sk_spec) and _compat.is_plain_eager(args):
        return None if torch.jit.is_tracing() else in_one_piece(*args)
    return None


def in_one_piece(x: Tensor, w: WrapperBase, bias: Tensor | None = None) -> Tensor | None:
    """For a plain eager call: the result, or None if someone is to see the call in parts."""
    if type(x) is not Tensor or is_tracked():
        return None
    if bias is not None and _compat.overrides_dispatch(bias):
        return None
    # For any other input torch's choice of kernel, and so the rounding, depends on the weight.
    if not (can_wrap(x) and x.dim() > 1 and x.is_contiguous() and w.dim() == 2):
        return None
    with _compat.AutoDispatchBelowADInplaceOrView():
        out = torch.nn.functional.linear(x, value_of(w), bias)
    track_fields((x, w, bias))
    return out
