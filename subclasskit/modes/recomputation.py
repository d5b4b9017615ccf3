"""Refuses to recompute a forward under other value-changing modes than it first ran under.

A region is a forward that backward may run again: torch's state for a non-reentrant checkpoint, or
the node of an `autograd.Function`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.utils.checkpoint import CheckpointFunction

from .. import _compat
from .._compat import callers
from .._core.warn import warn_once
from ..errors import DispatchError
from .stack import (
    BLOCK_HOOKS,
    Block,
    StackEntry,
    function_modes_in,
    modes_in,
    open_blocks,
    run_in_block,
    tracing,
)


class _Record:
    """The modes that took part in the forward of one region."""

    def __init__(self) -> None:
        # The blocks that are open inside the region, and that a recomputation will open too.
        self.blocks: set[Block] = set()
        self.needed: dict[int, StackEntry] = {}
        # For a higher-order operator, every mode that was active, whether or not it took part.
        self.active: list[StackEntry] = []
        # The function modes that were entered around it, outermost first.
        self.functions: list[Any] = []
        self.is_watched = False

    def enters(self, mode: StackEntry) -> bool:
        return any(mode is own for block in self.blocks for own in block.modes)

    def require_needed(self, functions: Iterable[Any] = ()) -> None:
        active = [*modes_in(_compat.user_modes()), *functions]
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
        self.functions = [mode for mode in _entered_functions() if not self.enters(mode)]
        if not isinstance(region, BackwardCFunction):
            region.recompute_fn = functools.partial(self._recompute, region.recompute_fn)
        elif callers.always_recomputes(region) and hasattr(region, "run_function"):
            region.run_function = functools.partial(self._recompute, region.run_function)
        elif callers.always_recomputes(region):
            region.register_prehook(lambda gradients: self.require_needed())
        # A wrapper runs an operator again only for its derivative, which no mode changes.
        elif not callers.function_of(region).__module__.startswith("subclasskit."):
            region.register_prehook(self._before_backward)
            region.register_hook(self._after_backward)

    def _recompute(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.require_needed(_entered_functions())
        # `backward` is a function, so torch has taken the function modes off for the time of it.
        active = function_modes_in(_compat.function_modes())
        needed = [mode for mode in self.functions if id(mode) in self.needed]
        if not (missing := [mode for mode in needed if not any(map(mode._sk_equals, active))]):
            return fn(*args, **kwargs)
        return run_in_block(lambda b: b.open(_compat.user_modes(), missing, ()), fn, args, kwargs)

    def _before_backward(self, gradients: Any) -> None:
        self.first_node = _compat.next_sequence_nr()

    def _after_backward(self, *gradients: Any) -> None:
        # It has recomputed if it keeps a callable and built a graph without `create_graph=True`.
        built = not torch.is_grad_enabled() and _compat.next_sequence_nr() > self.first_node
        if built and any(map(callable, vars(_compat.current_autograd_node()).values())):
            self.require_needed()


def _entered_functions() -> list[Any]:
    # A block that `sk.carry` has opened enters only what was missing.
    entered: list[Any] = []
    for block in open_blocks():
        entered += [m for m in block.functions if not (block.is_carried and m in entered)]
    return entered


def _record_of(region: Any) -> _Record:
    return vars(region).get("_sk_record") or vars(region).setdefault("_sk_record", _Record())


def _regions_in_forward() -> list[Any]:
    return callers.checkpoints_in_forward() + callers.autograd_functions_in_forward()


def open_records() -> list[_Record]:
    """The records of the regions that are running, for the first time or again."""
    regions = (*_regions_in_forward(), callers.checkpoint_in_recomputation())
    return [_record_of(region) for region in regions if region is not None]


def _note_block(block: Block) -> None:
    if callers.outside_recomputable_code():
        return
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
    # A compiled graph has the mode in it whenever it runs.
    if callers.outside_recomputable_code() or tracing.graph is not None:
        return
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
