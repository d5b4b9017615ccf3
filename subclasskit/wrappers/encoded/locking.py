"""Keeping threads from losing each other's writes to a wrapper, or decoding half of one.

Threads queue in the order of their claims, and wait only for an earlier claim on the same storage.
So all the views and aliases of a wrapper, and wrappers over slices of its fields, take turns, while
no tensor holds a lock that pickling or `swap_tensors` would meet.
"""

from __future__ import annotations

import itertools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from ... import _compat
from ..wrapper_base import WrapperBase, tensor_fields

Tensor = torch.Tensor
T = TypeVar("T")
_queue: list[Claim] = []


class Claim:
    """One use of some wrappers. A thread may make further claims while it holds one.

    A write lasts from decoding to storing, and excludes only other writes. A store is the part of
    it that changes the fields, and excludes reads too.
    """

    __slots__ = ("lock", "reads", "stores", "thread", "waiting", "writes")

    def __init__(
        self,
        reads: Sequence[Tensor] = (),
        writes: Sequence[Tensor] = (),
        stores: Sequence[Tensor] = (),
    ) -> None:
        self.reads, self.writes, self.stores = reads, writes or stores, stores
        self.thread, self.lock, self.waiting = threading.get_ident(), threading.Lock(), True

    def run(self, function: Callable[..., T], *args: Any) -> T:
        # Ctrl-C can cut short an `__exit__` that is written in Python, but not that of a lock.
        with self.lock:
            try:
                _queue.append(self)
                if len(_queue) > 1:
                    self.wait()
                self.waiting = False
                return function(*args)
            finally:
                self.leave()

    def leave(self) -> None:
        # `contextlib.suppress` would take as long as the rest of a claim.
        try:  # noqa: SIM105
            _queue.remove(self)
        except ValueError:
            pass

    def wait(self) -> None:
        for claim in _queue.copy():
            if claim.thread != self.thread or not claim.lock.locked():
                break
        else:
            # Every write makes claims inside its own.
            return
        ahead = itertools.takewhile(lambda claim: claim is not self, _queue.copy())
        earlier = []
        for claim in ahead:
            if claim.lock.locked():
                earlier.append(claim)
            else:
                # An interrupt may have kept it from leaving.
                claim.leave()
        behind_us = _held_up_by(self.thread, earlier)
        for claim in earlier:
            # To wait for a thread that is waiting for this one would be a deadlock.
            if claim.thread not in behind_us and _conflict(claim, self):
                with claim.lock:
                    pass


class _Fork(Claim):
    """Excludes every store, since the child has no thread that would finish one."""


def _held_up_by(thread: int, claims: list[Claim]) -> set[int]:
    """`thread`, and the threads that cannot go on before it does."""
    threads, count = {thread}, 0
    while len(threads) > count:
        count = len(threads)
        for index, claim in enumerate(claims):
            if claim.waiting and claim.thread not in threads:
                blockers = (other for other in claims[:index] if other.thread in threads)
                if any(_conflict(other, claim) for other in blockers):
                    threads.add(claim.thread)
    return threads


def _conflict(a: Claim, b: Claim) -> bool:
    if isinstance(a, _Fork) or isinstance(b, _Fork):
        return bool(a.stores or b.stores)
    pairs = ((a.writes, b.writes), (a.stores, b.reads), (a.reads, b.stores))
    return any(x and y and not set(_keys(x)).isdisjoint(_keys(y)) for x, y in pairs)


def _keys(tensors: Sequence[Tensor]) -> Iterator[int]:
    for t in tensors:
        # A store may give a tensor another storage meanwhile, so the object counts as well.
        yield id(t)
        if isinstance(t, WrapperBase):
            yield from _keys(list(tensor_fields(t).values()))
        else:
            yield _compat.memory_key(t)


def _before_fork() -> None:
    claim = _Fork()
    claim.lock.acquire()
    _queue.append(claim)
    claim.wait()
    claim.waiting = False


def _after_fork_in_parent() -> None:
    for claim in _queue.copy():
        if isinstance(claim, _Fork) and claim.thread == threading.get_ident():
            claim.leave()
            claim.lock.release()


def _after_fork_in_child() -> None:
    _after_fork_in_parent()
    _queue[:] = [claim for claim in _queue if claim.thread == threading.get_ident()]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=_after_fork_in_parent,
        after_in_child=_after_fork_in_child,
    )
