"""Refuses to recompute a forward without a mode that may have changed its values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .. import _torch
from ..errors import DispatchError

if TYPE_CHECKING:
    from .base import Mode


class Record:
    """The modes that took part in one checkpointed forward."""

    def __init__(self) -> None:
        # The modes that the checkpointed function itself has on now, and so will have again.
        self.own: list[Mode] = []
        self.needed: set[type[Mode]] = set()

    def check(self) -> None:
        missing = self.needed - {type(mode) for mode in members(_torch.user_modes())}
        if missing:
            names = " and ".join(sorted(cls.__name__ for cls in missing))
            raise DispatchError(
                f"A forward that ran under {names} is being recomputed without it, which would "
                "give wrong gradients.\nCall backward() inside the block, or, if it is a "
                "checkpoint, pass it sk.carry(fn) in place of fn."
            )


def members(stack: Sequence[Any]) -> list[Mode]:
    """Our modes in a mode stack, with fused observers listed one by one."""
    return [mode for entry in stack if hasattr(entry, "_sk_members") for mode in entry._sk_members]


def open_records() -> list[Record]:
    """The records of the checkpointed forwards that are running."""
    records = []
    for region in _torch.recomputed_regions():
        if not hasattr(region, "_sk_record"):
            region._sk_record = Record()
            _torch.before_recomputation(region, region._sk_record.check)
        records.append(region._sk_record)
    return records


def note_change(mode: Mode) -> None:
    """Records that `mode` is about to decide the result of an operator."""
    for record in open_records():
        if not any(mode is own for own in record.own):
            record.needed.add(type(mode))
