"""Which module is running, in forward and in backward.

`torch.utils.module_tracker` infers backward from gradient hooks, so it never sees the end of a
module whose inputs need no gradient, and cannot tell parallel branches apart. Here each autograd
node is marked with the module that made it.
"""

from __future__ import annotations

import collections
import operator
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from .. import _compat
from .._core.process_state import ProcessSetting
from .._core.pytree import tensors_in
from ..errors import SubclassError
from .stack import BLOCK_HOOKS, Block, entered_modes, open_blocks, tracing

_MADE_BY = "subclasskit.module"
_tracks_modules = operator.attrgetter("_sk_modules")


class CurrentModule(NamedTuple):
    """The running module's dotted name, which is empty outside every module, and its pass."""

    name: str
    backward: bool

    def __str__(self) -> str:
        return f"{self.name or 'no module'} ({'backward' if self.backward else 'forward'})"


@dataclass
class _Call:
    module: nn.Module
    name: str
    backward_id: int
    first_node: int
    # The nodes of its inputs. Each thread numbers its own nodes, so their numbers say nothing.
    inputs: list[Any]
    # Whether the call may still be running.
    running: Callable[[], object] = lambda: True
    # Nodes that a submodule's graph leads to, but that were made before it was called.
    earlier: list[Any] = field(default_factory=list)


class _Arguments(tuple[Any, ...]):
    """A module's arguments, which torch lets go of when the call ends in any way.

    It runs no hook after an interrupt, not even one with `always_call=True`.
    """

    def __init__(self, args: Any) -> None:
        # A tuple cannot be referred to weakly, but a set can.
        self.lifetime: set[None] = set()


def _running(stack: list[_Call]) -> list[_Call]:
    """`stack`, after the calls that an interrupt has ended are taken off."""
    for depth, call in enumerate(stack):
        if call.running() is None:
            del stack[depth:]
    return stack


def name_modules(names: Any, module: nn.Module, caller: str | None) -> str:
    """The name of `module`, which is put in the mapping `names` with those of its submodules."""
    if module not in names:
        root = "" if caller is None else f"{caller}."
        # The module itself goes last, so that names that an interrupt cut short are made again.
        for name, inner in reversed(
            list(module.named_modules(prefix=root + type(module).__name__))
        ):
            if caller is None or inner not in names:
                names[inner] = name
    return names.get(module, "")


class _Calls(threading.local):
    def __init__(self) -> None:
        self.stack: list[_Call] = []


class _Tracker(ProcessSetting):
    """Global module hooks, which exist while any thread is under a mode with `modules=True`."""

    def __init__(self) -> None:
        super().__init__()
        self.key = RemovableHandle(collections.OrderedDict()).id
        # The calls of the thread that opened each block, for the threads of its backward passes.
        self.stacks: dict[Block, list[_Call]] = {}
        self.calls = _Calls()
        self.names: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()

    def start(self) -> None:
        _compat.set_global_forward_hooks(self.key, self.before, self.after)

    def stop(self) -> None:
        _compat.remove_global_forward_hooks(self.key)
        self.stacks.clear()
        self.calls = _Calls()
        self.names.clear()

    def before(self, module: nn.Module, args: Any) -> _Arguments | None:
        if torch.compiler.is_compiling():
            return None
        stack = _running(self.calls.stack)
        # The hooks run in every thread, and must not touch the modules of one that did not ask.
        if not stack and not any(map(_tracks_modules, entered_modes())):
            return None
        call = _Call(
            module,
            name_modules(self.names, module, stack[-1].name if stack else None),
            _compat.current_graph_task_id(),
            _compat.next_sequence_nr(),
            [t.grad_fn for t in tensors_in(args)],
        )
        # Another hook could replace the arguments in the middle of the call, or test their class.
        held = _Arguments(args) if _compat.has_one_pair_of_hooks(module) else None
        if held is not None:
            call.running = weakref.ref(held.lifetime)
        stack.append(call)
        return held

    def after(self, module: nn.Module, args: Any, output: Any) -> None:
        if torch.compiler.is_compiling():
            return
        stack = _running(self.calls.stack)
        depths = [depth for depth, call in enumerate(stack) if call.module is module]
        # Tracking may have begun in the middle of this call.
        if not depths:
            return
        # Any later calls were interrupted, and this forward has caught the interrupt.
        call = stack[depths[-1]]
        del stack[depths[-1] :]
        nodes = call.earlier + [t.grad_fn for t in tensors_in(output)]
        while nodes:
            node = nodes.pop()
            if node is None or _MADE_BY in node.metadata:
                continue
            if _compat.sequence_nr(node) >= call.first_node and node not in call.inputs:
                node.metadata[_MADE_BY] = call.name
                nodes.extend(following for following, _ in node.next_functions)
            elif stack:
                stack[-1].earlier.append(node)

    def track_during(self, block: Block) -> None:
        if not any(map(_tracks_modules, block.active)):
            return
        depth = len(_running(self.calls.stack))

        def leave() -> None:
            del self.calls.stack[depth:]
            self.stacks.pop(block, None)
            self.release(block)

        block.cleanups.append(leave)
        self.acquire(block, block.thread)
        self.stacks[block] = self.calls.stack


_TRACKER = _Tracker()
BLOCK_HOOKS.append(_TRACKER.track_during)


def current_module() -> CurrentModule:
    """The innermost module whose forward or backward is running, for a mode with `modules=True`.

    The result has a `name`, such as "Net.layers.0", and a flag `backward`.
    """
    if tracing.graph is not None and tracing.graph.tracks_modules:
        return tracing.graph.module
    if not _TRACKER.stacks:
        raise SubclassError(
            "sk.current_module() was called while no active mode tracks modules.\n"
            "Define the mode with modules=True, as in @sk.observer(modules=True), and enter it."
        )
    stack, backward_id = _running(_TRACKER.calls.stack), _compat.current_graph_task_id()
    # A forward can run inside a backward (a checkpoint), and a backward inside a forward.
    if stack and stack[-1].backward_id == backward_id:
        return CurrentModule(stack[-1].name, backward_id != -1)
    node = _compat.current_autograd_node()
    name = None if node is None else node.metadata.get(_MADE_BY)
    if not (name or stack) and node is not None:
        # A forward has called backward, which a device runs on another thread.
        stacks = (_TRACKER.stacks.get(block) for block in reversed(open_blocks()))
        stack = next(filter(None, stacks), [])
    return CurrentModule(name or (stack[-1].name if stack else ""), backward_id != -1)
