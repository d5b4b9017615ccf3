"""Process-wide settings that are on for as long as any thread needs them, and their locks."""

from __future__ import annotations

import abc
import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from torch.utils.hooks import RemovableHandle

T = TypeVar("T")

_LOCKS: weakref.WeakSet[ForkSafeLock] = weakref.WeakSet()
_SETTINGS: weakref.WeakSet[ProcessSetting] = weakref.WeakSet()


class ForkSafeLock:
    """A reentrant lock that is free in a forked child, where its holder no longer exists."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _LOCKS.add(self)

    def run(self, fn: Callable[..., T], *args: Any) -> T:
        # On one line, or a trace function that raises could stop it between the call and the
        # release: https://github.com/python/cpython/issues/74174
        with self._lock: return fn(*args)  # fmt: skip  # noqa: E701


class ProcessSetting(abc.ABC):
    """Every method can be called again after an interrupt, and then finishes the job."""

    def __init__(self) -> None:
        self._lock = ForkSafeLock()
        # Each holder, with the thread that will release it, or None if any may.
        self._holders: dict[Hashable, int | None] = {}
        _SETTINGS.add(self)

    @abc.abstractmethod
    def start(self) -> None:
        """Turns on whatever part of the setting is not on."""

    @abc.abstractmethod
    def stop(self) -> None:
        """Puts back whatever `start` has changed."""

    def acquire(self, holder: Hashable, thread: int | None = None) -> None:
        """Keeps the setting on until `release(holder)`, which the caller arranges first."""
        self._holders[holder] = thread
        self._lock.run(self.start)

    def hold(self, exits: contextlib.ExitStack) -> None:
        """Keeps the setting on until `exits` is closed."""
        holder = object()
        exits.callback(self.release, holder)
        self.acquire(holder)

    def release(self, holder: Hashable) -> None:
        self._holders.pop(holder, None)
        self._lock.run(self._stop_unless_held)

    def _stop_unless_held(self) -> None:
        if not self._holders:
            self.stop()


class _Entry:
    """The one entry that all our hooks share in a table, so that none keeps another there."""

    def __init__(self, table: dict[int, Any]) -> None:
        self.table, self.key, self.lock = table, RemovableHandle(table).id, ForkSafeLock()
        self.hooks: dict[GlobalHook, Callable[..., Any]] = {}

    def call_all(self, *args: Any) -> Any:
        """The first result that is not None. No hook sees what another has returned."""
        results = [hook(*args) for hook in list(self.hooks.values())]
        return next((result for result in results if result is not None), None)


_ENTRIES: dict[int, _Entry] = {}


class GlobalHook(ProcessSetting):
    """A hook in one of torch's process-wide tables, registered only while something needs it.

    torch iterates over the live table, and an OrderedDict that changes makes each iterator raise
    unless it has already given its last item. So the entry is removed only if it is alone there.
    """

    def __init__(self, table: dict[int, Any], hook: Callable[..., Any]) -> None:
        super().__init__()
        self._entry, self._hook = _ENTRIES.setdefault(id(table), _Entry(table)), hook
        self._lock = self._entry.lock

    def start(self) -> None:
        self._entry.hooks[self] = self._hook
        self._update_table()

    def stop(self) -> None:
        self._entry.hooks.pop(self, None)
        self._update_table()

    def _update_table(self) -> None:
        entry = self._entry
        hooks = list(entry.hooks.values())
        if hooks:
            entry.table[entry.key] = hooks[0] if len(hooks) == 1 else entry.call_all
        elif len(entry.table) == 1:
            entry.table.pop(entry.key, None)

    def keep_while_alive(self, owner: object) -> None:
        holder = object()
        weakref.finalize(owner, self.release, holder)
        self.acquire(holder)


def _forget_other_threads() -> None:
    for lock in _LOCKS:
        lock._lock = threading.RLock()
    for setting in _SETTINGS:
        for holder, thread in list(setting._holders.items()):
            if thread not in (None, threading.get_ident()):
                setting.release(holder)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
