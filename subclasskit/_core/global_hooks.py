"""Hooks in torch's process-wide tables, which are registered only while something needs them."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from torch.utils.hooks import RemovableHandle

from .process_state import ProcessSetting


class GlobalHook(ProcessSetting):
    """One hook, shared by all who need it.

    torch iterates over the live table, and an OrderedDict that changes makes each iterator raise
    unless it has already given its last item. So the hook is removed only if it is alone there.
    """

    def __init__(self, table: dict[int, Any], hook: Callable[..., Any]) -> None:
        super().__init__()
        self._table, self._hook, self._key = table, hook, RemovableHandle(table).id

    def start(self) -> None:
        self._table[self._key] = self._hook

    def stop(self) -> None:
        if len(self._table) == 1:
            self._table.pop(self._key, None)

    def keep_while_alive(self, owner: object) -> None:
        self.acquire()
        weakref.finalize(owner, self.release)
