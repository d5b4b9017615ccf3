"""Process-wide settings that are on for as long as any thread needs them."""

from __future__ import annotations

import abc
import contextlib
import threading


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
