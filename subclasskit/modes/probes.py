"""Observers that keep a tensor for each operator, and so never wait for the device."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from .. import _compat
from .._compat import callers
from .._core.warn import warn_once
from ..errors import DispatchError
from ..wrappers import materialize
from .mode import Mode
from .module_tracker import CurrentModule, current_module
from .stack import tracing

# A probe warns when its records pass either, as they do if nobody clears them.
MOST_RECORDS, MOST_BYTES = 100_000, 2**28


class Record(NamedTuple):
    """What a probe returned for one operator. `module` is None without `modules=True`."""

    op: Any
    module: CurrentModule | None
    value: torch.Tensor


class Probe(Mode):
    """A mode that appends what its function returns to `records`."""

    _sk_measure: Any

    def __init__(self) -> None:
        self.records: list[Record] = []
        self._sk_bytes = 0

    def clear(self) -> None:
        """Empties `records`."""
        self.records.clear()

    def observe(self, op: Any, args: Any, kwargs: Any, out: Any) -> None:
        # The first run has been recorded, and the compiler recomputes what it chooses.
        if callers.checkpoint_in_recomputation() is not None:
            return
        # Other modes would change the measurement, or take it for a part of the program.
        stack = _compat.user_modes() if _compat.len_torch_dispatch_stack() else ()
        try:
            if stack:
                _compat.set_user_modes(())
            value = self._sk_measure(op, args, kwargs, out)
            if value is None:
                return
            if not isinstance(value, torch.Tensor):
                raise DispatchError(
                    f"{self!r} returned a {type(value).__name__} for {op}.\nReturn one tensor or "
                    "None, and read the values later, from the probe's records."
                )
            # It may be a view of an activation, which it would keep alive and change with.
            value = (value if type(value) is torch.Tensor else materialize(value)).clone()
            record = Record(op, current_module() if self._sk_modules else None, value)
            if tracing.graph is None:
                self._sk_keep(record)
            else:
                tracing.graph.keep(self, record)
        finally:
            if stack:
                _compat.set_user_modes(stack)

    def _sk_keep(self, record: Record) -> None:
        value = record.value
        self._sk_bytes = (self._sk_bytes if self.records else 0) + value.numel() * value.itemsize
        self.records.append(record)
        if len(self.records) > MOST_RECORDS or self._sk_bytes > MOST_BYTES:
            warn_once(
                ("records", type(self).__qualname__),
                f"{self!r} holds {len(self.records):,} records of {self._sk_bytes:,} bytes.\n"
                "Read them and call its clear() at each step, and have it return small tensors.",
            )
