"""Refuses to recompute a forward under other value-changing modes than it first ran under."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ... import _compat
from ..._compat import callers
from ...errors import DispatchError

if TYPE_CHECKING:
    from ..mode import Mode


class Record:
    """The modes that took part in one checkpointed forward."""

    def __init__(self) -> None:
        # The modes that the checkpointed function itself has on now, and so has on at every run.
        self.own: list[Mode] = []
        self.needed: dict[int, Mode] = {}

    def owns(self, mode: Mode) -> bool:
        return any(mode is own for own in self.own)

    def require_needed(self) -> None:
        active = members(_compat.user_modes())
        for mode in self.needed.values():
            if not any(map(mode._sk_equals, active)):
                raise DispatchError(
                    f"A forward that ran under {mode!r} is being recomputed without it, which "
                    "would give wrong gradients.\nCall backward() inside the block, or, if it is a "
                    "checkpoint, pass it sk.carry(fn) in place of fn."
                )


def members(stack: Sequence[Any]) -> list[Mode]:
    """Our modes in a mode stack, with fused observers listed one by one."""
    return [mode for entry in stack if hasattr(entry, "_sk_members") for mode in entry._sk_members]


def _record_of(region: Any) -> Record:
    if not hasattr(region, "_sk_record"):
        region._sk_record = Record()
        callers.before_recomputation(region, region._sk_record.require_needed)
    return region._sk_record


def open_records() -> list[Record]:
    """The records of the checkpointed forwards that are running, for the first time or again."""
    regions = (*callers.recomputed_regions(), callers.running_recomputation())
    return [_record_of(region) for region in regions if region is not None]


def note_change(mode: Mode) -> None:
    """Records that `mode` has decided the result of an operator."""
    for record in map(_record_of, callers.recomputed_regions()):
        if not record.owns(mode):
            record.needed[id(mode)] = mode
    if (region := callers.running_recomputation()) is not None:
        record = _record_of(region)
        if not record.owns(mode) and not any(map(mode._sk_equals, record.needed.values())):
            raise DispatchError(
                f"A checkpoint whose forward ran without {mode!r} is being recomputed under it, "
                "which would give wrong gradients.\nRun the forward inside the block too, or use "
                "@sk.observer if the mode only looks."
            )
