"""Refusing the tools that move parameters into a flat buffer, where a wrapper would be lost.

Neither offers a hook. Each is known by two calls that it makes on the wrapper, one after the other.
"""

from __future__ import annotations

import threading
from typing import Any

import torch

from ... import _compat
from ..._compat import distributed
from ..._core.ddp import in_process_group
from ..._core.op_schema import Args, Kwargs, OpSchema
from ...errors import DispatchError
from ..dispatch.resolution import EARLY, Step, register_steps
from ..encoded.views import fully_dense
from ..spec import WrapperSpec
from ..wrapper import extend_wrapper
from ..wrapper_base import WrapperBase, is_encoded, is_wrapper, unwrap_transparent
from .resharding import leaves

Tensor = torch.Tensor


class _Latest(threading.local):
    # The memory of the wrapper that the first FSDP has looked at.
    inspected: int | None = None
    # The memory of an encoded wrapper, and where in a plain vector it was copied to.
    copied: tuple[int, int, int] | None = None


_latest = _Latest()


def _memory(w: Tensor) -> int:
    return _compat.memory_key(leaves(w)[0])


def _is_flat_parameter(w: WrapperBase) -> bool:
    """The first FSDP asks this of each parameter, just before it concatenates them."""
    _latest.inspected = _memory(w) if in_process_group() else None
    return False


def _cat(spec: WrapperSpec, schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    for w in () if _latest.inspected is None else args[0]:
        if is_wrapper(w) and w.dim() == 1 and _memory(w) == _latest.inspected:
            _latest.inspected = None
            raise DispatchError(
                f"FullyShardedDataParallel would replace a {w._sk_spec.name} by a slice of its "
                "flat parameter.\nBuild the model again, and use fully_shard or list the wrappers "
                "in `ignored_states`."
            )
    return NotImplemented


def _place(w: Tensor, part: Tensor) -> tuple[int, int, int] | None:
    """Where `part` lies, if it is a plain view of a vector, and `w` has an encoding to lose."""
    if type(part) is not Tensor or not is_encoded(w) or not _compat.has_values(part):
        return None
    return _memory(w), _compat.memory_key(part), int(part.storage_offset())


def _copy(spec: WrapperSpec, schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    if type(args[0]) is Tensor and in_process_group():
        _latest.copied = _place(args[1], args[0]) if args[0].dim() == 1 else None
    return NotImplemented


def _refuse_bucket_view(w: WrapperBase, value: Tensor) -> None:
    """Assigning the very copy that was just made of `w` has no purpose but to share its memory."""
    copied, _latest.copied, core = _latest.copied, None, unwrap_transparent(w)
    if copied is None or copied != _place(core, value) or _compat.view_base(value) is None:
        return
    if torch.equal(fully_dense(core), value):
        raise DispatchError(
            f"A {core._sk_spec.name} cannot become a view of a bucket, so what the other ranks "  # type: ignore[attr-defined]
            "send there would never reach it.\nPass parameters_as_bucket_view=False and "
            "overlap_with_ddp=False to ZeroRedundancyOptimizer, or train its fields with sk.expose."
        )


extend_wrapper(
    _sk_before_data_assignment=_refuse_bucket_view,
    **{distributed.FLAT_PARAMETER_FLAG: property(_is_flat_parameter)},
)
register_steps(
    Step("flat parameter", EARLY, lambda c, op: op.qualified_name == "aten::cat", _cat),
    Step("bucket", EARLY, lambda c, op: c.encoded and op.qualified_name == "aten::copy_", _copy),
    before="metadata",
)
