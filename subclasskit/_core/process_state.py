"""Process-wide settings that are on for as long as any thread needs them."""

from __future__ import annotations

import abc
import contextlib
import threading
import weakref
from collections.abc import Callable
from typing import Any

from torch.utils.hooks import RemovableHandle


class ProcessSetting(abc.ABC):
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._holders = 0

    @abc.abstractmethod
    def start(self) -> None:
        """Turns the setting on unless it is on already."""

    @abc.abstractmethod
    def stop(self) -> None:
        """Puts back what `start` changed."""

    def acquire(self) -> None:
        with self._lock:
            # Counted first, as the collector may run another holder's `release` at any point.
            self._holders += 1
            self.start()

    def hold(self, exits: contextlib.ExitStack) -> None:
        """Keeps the setting on until `exits` is closed."""
        self.acquire()
        exits.callback(self.release)

    def release(self) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                self.stop()


class GlobalHook(ProcessSetting):
    """A hook in one of torch's process-wide tables, registered only while something needs it.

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
