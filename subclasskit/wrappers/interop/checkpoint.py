"""Wrappers in `torch.distributed.checkpoint`.

It loads a tensor by one `copy_` for each saved shard that overlaps it. Encoding after each would
round the earlier parts again, so they are put together on the side and written once.
"""

from __future__ import annotations

import copy
import math
import weakref
from typing import Any

import torch

from ..._core import fields
from ..._core.op_schema import Args, Kwargs, OpSchema
from ..._core.protocols import BlockTensor
from ..._core.pytree import tree_leaves_with_path
from ..dispatch.resolution import EARLY, Step, register_steps
from ..encoded.rowwise_fields import is_rowwise
from ..encoded.views import fully_dense
from ..spec import WrapperSpec
from ..wrapper import extend_wrapper
from ..wrapper_base import (
    WrapperBase,
    is_encoded,
    is_lazy_view,
    static_fields,
    tensor_fields,
    transparent_layers,
    unwrap_transparent,
    view_base,
    wrap_like,
)
from .resharding import Box, all_of, box_of, leaves, with_part

Tensor = torch.Tensor
_detach = torch.ops.aten.detach.default
# For each field of an alias that `get_tensor_shard` has given out, by id: the wrapper itself.
_ENTRIES: dict[int, WrapperBase] = {}


def get_tensor_shard(self: WrapperBase, index: Any) -> Tensor:
    """What a checkpoint saves or copies into: an alias, whose views are known by their fields."""
    entry = unwrap_transparent(self)
    if not is_encoded(entry) or is_lazy_view(entry):
        return self
    alias = _detach(entry)
    for name, field in tensor_fields(entry).items():
        vars(alias)[name] = own = _detach(field)
        _ENTRIES[id(own)] = entry
        weakref.finalize(own, _ENTRIES.pop, id(own), None)
    return wrap_like(alias, transparent_layers(self))


def _copy(spec: WrapperSpec, schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    target, source = args[:2]
    if not _ENTRIES or not is_encoded(target):
        return NotImplemented
    entry = _ENTRIES.get(id(next(iter(tensor_fields(target).values()))))
    if entry is None or view_base(target).shape != entry.shape:
        return NotImplemented
    box = box_of(target)
    if box is None or source.shape != target.shape or entry.is_meta:
        return NotImplemented
    _load_part(entry, box, source)
    return target


def _load_part(entry: WrapperBase, box: Box, source: Tensor) -> None:
    core = unwrap_transparent(source)
    staged, done = vars(entry).pop("_sk_loading", (entry, []))
    if any(_overlap(box, other) for other in done):
        # Those are left from a load that failed.
        staged, done = entry, []
    if box == all_of(entry) and not is_lazy_view(core):
        entry.copy_(source)
    elif staged is entry and _has_rows_apart(entry) and box[-1] == all_of(entry)[-1]:
        entry[box].copy_(source)
    elif staged is not entry or not _copied_blocks(entry, box, core):
        alike = is_encoded(staged) and is_encoded(core) and core._sk_spec is entry._sk_spec
        joined = with_part(staged, box, core, done) if alike else None  # type: ignore[arg-type]
        staged = _with_dense_part(staged, box, core, done) if joined is None else joined
    done = [*done, box]
    if sum(math.prod(s.stop - s.start for s in part) for part in done) < entry.numel():
        vars(entry)["_sk_loading"] = staged, done
    elif staged is not entry:
        entry.copy_(staged)


def _has_rows_apart(w: WrapperBase) -> bool:
    return is_rowwise(w) and not w._sk_spec.shared_names


def _overlap(a: Box, b: Box) -> bool:
    return all(x.start < y.stop and y.start < x.stop for x, y in zip(a, b, strict=True))


def _with_dense_part(staged: Tensor, box: Box, source: Tensor, done: list[Box]) -> Tensor:
    if is_encoded(staged):
        staged = fully_dense(staged).clone() if done else staged.new_empty(staged.shape)
    staged[box] = fully_dense(source)
    return staged


def _copied_blocks(entry: WrapperBase, box: Box, source: Any) -> bool:
    if not (isinstance(entry, BlockTensor) and isinstance(source, BlockTensor)):
        return False
    ours, theirs = _blocks(entry, box), _blocks(view_base(source), box_of(source))  # type: ignore[arg-type]
    if ours is None or theirs is None or entry._sk_block_shape() != source._sk_block_shape():
        return False
    if not fields.equal(static_fields(ours), static_fields(theirs)):
        return False
    for old, new in zip(leaves(ours), leaves(theirs), strict=True):
        old.copy_(new)
    return True


def _blocks(w: Any, box: Box | None) -> WrapperBase | None:
    for dim, part in enumerate(box or ()):
        if part.start % (step := w._sk_block_shape()[dim]) or part.stop % step:
            return None
        w = w._sk_narrow(dim, part.start, part.stop - part.start)
    return w if box else None


class WrapperStager:
    """The `async_stager` for `torch.distributed.checkpoint.async_save` that takes any wrapper.

    It copies the state to the CPU, still encoded, before `async_save` returns. torch's own
    stagers copy a tensor's memory, which an encoded wrapper does not have.
    """

    should_synchronize_after_execute = False

    def stage(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        tensors = (t for _, t in tree_leaves_with_path(state_dict) if isinstance(t, Tensor))
        return copy.deepcopy(state_dict, {id(t): t.detach().to("cpu", copy=True) for t in tensors})

    def synchronize_staging(self) -> None:
        """There is nothing to wait for."""

    def close(self) -> None:
        """Nothing is kept from one checkpoint to the next."""


extend_wrapper(__get_tensor_shard__=get_tensor_shard)
register_steps(
    Step(
        "checkpoint", EARLY, lambda c, op: c.encoded and op.qualified_name == "aten::copy_", _copy
    ),
    before="metadata",
)
