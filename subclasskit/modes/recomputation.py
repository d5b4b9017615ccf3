"""Refuses to recompute a forward under other value-changing modes than it first ran under.

A region is a forward that backward may run again: torch's state for a non-reentrant checkpoint, or
the node of an `autograd.Function`.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.utils.checkpoint import CheckpointFunction

from .. import _compat
from .._compat import callers
from .._core.warn import warn_once
from ..errors import DispatchError
from .stack import BLOCK_HOOKS, Block, StackEntry, modes_in


class _Record:
    """The modes that took part in the forward of one region."""

    def __init__(self) -> None:
        # The blocks that are open inside the region, and that a recomputation will open too.
        self.blocks: set[Block] = set()
        self.needed: dict[int, StackEntry] = {}
        # For a higher-order operator, every mode that was active, whether or not it took part.
        self.active: list[StackEntry] = []
        self.is_watched = False

    def enters(self, mode: StackEntry) -> bool:
        return any(mode is own for block in self.blocks for own in block.modes)

    def require_needed(self) -> None:
        active = modes_in(_compat.user_modes())
        for mode in self.needed.values():
            if not any(map(mode._sk_equals, active)):
                raise DispatchError(
                    f"A forward that ran under {mode!r} is being recomputed without it, which "
                    "would give wrong gradients.\nCall backward() inside the block, or, if it is a "
                    "checkpoint, pass it sk.carry(fn) in place of fn."
                )

    def watch(self, region: Any) -> None:
        """Has `require_needed` called when backward runs `region` again."""
        self.is_watched = True
        if not isinstance(region, BackwardCFunction):
            recompute = region.recompute_fn

            def checked(*args: Any) -> Any:
                self.require_needed()
                return recompute(*args)

            region.recompute_fn = checked
        elif callers.always_recomputes(region):
            region.register_prehook(lambda gradients: self.require_needed())
        # A wrapper runs an operator again only for its derivative, which no mode changes.
        elif not callers.function_of(region).__module__.startswith("subclasskit."):
            region.register_prehook(self._before_backward)
            region.register_hook(self._after_backward)

    def _before_backward(self, gradients: Any) -> None:
        self.first_node = _compat.next_sequence_nr()

    def _after_backward(self, *gradients: Any) -> None:
        # It has recomputed if it keeps a callable and built a graph without `create_graph=True`.
        built = not torch.is_grad_enabled() and _compat.next_sequence_nr() > self.first_node
        if built and any(map(callable, vars(_compat.current_autograd_node()).values())):
            self.require_needed()


def _record_of(region: Any) -> _Record:
    return vars(region).get("_sk_record") or vars(region).setdefault("_sk_record", _Record())


def _regions_in_forward() -> list[Any]:
    return callers.checkpoints_in_forward() + callers.autograd_functions_in_forward()


def open_records() -> list[_Record]:
    """The records of the regions that are running, for the first time or again."""
    regions = (*_regions_in_forward(), callers.checkpoint_in_recomputation())
    return [_record_of(region) for region in regions if region is not None]


def _note_block(block: Block) -> None:
    # A region that called `sk.carry` itself would carry no mode when it is recomputed.
    records = [record for record in open_records() if record not in block.carried_from]
    for record in records:
        block.cleanups.append(functools.partial(record.blocks.discard, block))
        record.blocks.add(block)


def note_higher_order_operator(mode: StackEntry) -> None:
    for region in callers.autograd_functions_in_forward():
        _record_of(region).active.append(mode)


def note_result(mode: StackEntry) -> None:
    """Records that the `dispatch` or a rule of `mode` has decided the result of an operator."""
    for region in _regions_in_forward():
        if not (record := _record_of(region)).enters(mode):
            record.needed[id(mode)] = mode
            if not record.is_watched:
                record.watch(region)
    if (region := callers.checkpoint_in_recomputation()) is not None:
        record = _record_of(region)
        if not record.enters(mode) and not any(map(mode._sk_equals, record.needed.values())):
            raise DispatchError(
                f"A checkpoint whose forward ran without {mode!r} is being recomputed under it, "
                "which would give wrong gradients.\nRun the forward inside the block too, or use "
                "@sk.observer if the mode only looks."
            )
    node = _compat.current_autograd_node()
    if not isinstance(node, BackwardCFunction):
        return
    record = _record_of(node)
    if not callers.always_recomputes(node):
        # Such a Function is checked after its backward, which may have entered the mode itself.
        record.needed = {key: m for key, m in record.needed.items() if not mode._sk_equals(m)}
        return
    function = callers.function_of(node)
    if not (issubclass(function, CheckpointFunction) or any(map(mode._sk_equals, record.active))):
        # A higher-order operator's backward is one graph, and only part of that is recomputation.
        warn_once(
            ("recomputed under a mode", type(mode).__qualname__),
            f"The backward of {function.__name__} recomputes its forward under {mode!r}, which "
            "that forward ran without.\nRun the forward inside the block too.",
        )


BLOCK_HOOKS.append(_note_block)
