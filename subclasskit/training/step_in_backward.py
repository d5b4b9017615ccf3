"""One backward pass that updates each module as soon as nothing needs its old weights."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.autograd.graph import Node
from torch.optim import Optimizer

from .. import _compat
from .._core import pytree
from .._core.memory import MemoryIndex
from ..errors import SubclassError
from .backward_graph import BackwardGraph, StaleReads


@dataclass(frozen=True, eq=False)
class OptimizedParameter:
    """A parameter, with its module, its optimizer and the index of its group there."""

    param: torch.Tensor
    name: str
    module: str
    optimizer: Optimizer
    group: int


@dataclass(eq=False)
class _PendingModule:
    """The parameters of one module, and the nodes that must run before they change."""

    entries: list[OptimizedParameter] = field(default_factory=list)
    waiting: set[Node] = field(default_factory=set)


class StepInBackward:
    """Hooks on the nodes of one graph. Nothing is left on the model, so nothing keeps it alive."""

    def __init__(self, entries: Mapping[int, OptimizedParameter], clip_value: float | None) -> None:
        self.entries, self.clip_value = entries, clip_value
        self.updated: dict[int, OptimizedParameter] = {}
        self._updated_memory: MemoryIndex[int] = MemoryIndex()
        self._watching = False
        self._backward_id: int | None = None
        # Each device runs its part of backward on a thread of its own.
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def attached(self, graph: BackwardGraph, early: Iterable[OptimizedParameter]) -> Iterator[None]:
        units: dict[str, _PendingModule] = {}
        unit_of: dict[int, _PendingModule] = {}
        for entry in early:
            unit = unit_of[id(entry.param)] = units.setdefault(entry.module, _PendingModule())
            unit.entries.append(entry)
            unit.waiting.add(graph.accumulators[id(entry.param)])
        for node, params in graph.readers.items():
            for param in params & unit_of.keys():
                unit_of[param].waiting.add(node)
        waiters: dict[Node, list[_PendingModule]] = {}
        for unit in units.values():
            unit.waiting |= graph.barriers
            for node in unit.waiting:
                waiters.setdefault(node, []).append(unit)

        with contextlib.ExitStack() as hooks:
            for root in graph.roots:
                hooks.enter_context(root.register_prehook(self._begin))
            for node in graph.watched:
                self._watch(node, hooks)
            for node, waiting in waiters.items():
                done = functools.partial(self._done, node, waiting)
                hooks.enter_context(node.register_hook(done))
            yield
        for entry in self.updated.values():
            if entry.param.grad is not None:
                raise SubclassError(
                    f"{entry.name} got more gradient after its update, from a nested backward or "
                    "another library's hook.\n"
                    "Use loss.backward() and then optimizer.step() for this model."
                )

    def _begin(self, _: Any) -> None:
        if self._backward_id is None:
            self._backward_id = _compat.current_graph_task_id()

    def _watch(self, node: Node, hooks: contextlib.ExitStack) -> None:
        self._watching = True
        # If the node raises, the engine restores the thread's mode stack itself.
        active = contextlib.ExitStack()

        def enter(_: Any) -> None:
            if self._updated_memory:
                mode = StaleReads(self._updated_memory, lambda param: self.entries[param].name)
                active.enter_context(mode)

        hooks.enter_context(node.register_prehook(enter))
        hooks.enter_context(node.register_hook(lambda *_: active.close()))

    def _done(self, node: Node, units: list[_PendingModule], *_: Any) -> None:
        with self._lock:
            for unit in units:
                if _compat.current_graph_task_id() != self._backward_id:
                    # More gradient may follow a nested backward, so the update waits to the end.
                    unit.entries.clear()
                unit.waiting.discard(node)
                if not unit.waiting:
                    self._step([entry for entry in unit.entries if entry.param.grad is not None])
                    unit.entries.clear()

    def _step(self, entries: list[OptimizedParameter]) -> None:
        params = [entry.param for entry in entries]
        if params and self.clip_value is not None:
            torch.nn.utils.clip_grad_value_(params, self.clip_value)
        self.updated.update({id(entry.param): entry for entry in entries})
        for optimizer in dict.fromkeys(entry.optimizer for entry in entries):
            _step_only(optimizer, [entry for entry in entries if entry.optimizer is optimizer])
        for param in params:
            param.grad = None
            for leaf in pytree.leaf_tensors(param) if self._watching else ():
                self._updated_memory.add(id(param), leaf)
        # A fused optimizer leaves the version alone, and autograd would then not notice that an
        # older graph has saved these weights.
        torch.autograd.graph.increment_version(params)


def _step_only(optimizer: Optimizer, entries: list[OptimizedParameter]) -> None:
    """Steps with the groups narrowed to `entries`."""
    groups = optimizer.param_groups
    narrowed: dict[int, dict[str, Any]] = {}
    for entry in entries:
        group = narrowed.setdefault(entry.group, {**groups[entry.group], "params": []})
        group["params"].append(entry.param)
    for index, group in narrowed.items():
        if "param_names" in group:
            names = dict(zip(map(id, groups[index]["params"]), group["param_names"], strict=True))
            group["param_names"] = [names[id(param)] for param in group["params"]]
    is_torchs = type(optimizer).__module__.startswith("torch.optim.")
    holders: list[dict[str, Any]] = [] if is_torchs else [*narrowed.values(), vars(optimizer)]
    before = [_numbers(holder) for holder in holders]
    optimizer.param_groups = list(narrowed.values())
    try:
        optimizer.step()
    finally:
        optimizer.param_groups = groups
    for old, holder in zip(before, holders, strict=True):
        for key, value in _numbers(holder).items():
            if old.get(key) != value:
                raise SubclassError(
                    f"{type(optimizer).__name__} changes {key!r} at each step for all its "
                    "parameters at once, so it cannot step one module at a time.\n"
                    "Use loss.backward() and then optimizer.step()."
                )


def _numbers(holder: dict[str, Any]) -> dict[str, object]:
    """What would show a counter or a running statistic that is not kept per parameter."""
    return {
        key: (id(value), _compat.version_of(value)) if isinstance(value, torch.Tensor) else value
        for key, value in holder.items()
        if isinstance(value, int | float | torch.Tensor) and not isinstance(value, bool)
    }
