"""Which module is running, in forward and in backward.

`torch.utils.module_tracker` infers backward from gradient hooks, so it never sees the end of a
module whose inputs need no gradient, and cannot tell parallel branches apart. Here each autograd
node is marked with the module that made it.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from .. import _compat
from .._core.process_state import ProcessSetting
from .._core.pytree import tensors_in
from ..errors import SubclassError
from .stack import BLOCK_HOOKS, Block, entered_modes, modes_in

_MADE_BY = "subclasskit.module"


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
    # Nodes that a submodule's graph leads to, but that were made before it was called.
    earlier: list[Any] = field(default_factory=list)


class _Calls(threading.local):
    def __init__(self) -> None:
        self.stack: list[_Call] = []


class _Tracker(ProcessSetting):
    """Global module hooks, which exist while any thread is under a mode with `modules=True`."""

    def __init__(self) -> None:
        super().__init__()
        self.hooks: list[Any] = []
        self.calls = _Calls()
        self.names: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()

    def start(self) -> None:
        if not self.hooks:
            self.hooks = [
                register_module_forward_pre_hook(self.before),
                register_module_forward_hook(self.after, always_call=True),
            ]

    def stop(self) -> None:
        while self.hooks:
            self.hooks.pop().remove()
        self.calls = _Calls()
        self.names.clear()

    def before(self, module: nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling():
            return
        stack = self.calls.stack
        # The hooks run in every thread, and must not touch the modules of one that did not ask.
        if not stack and not any(mode._sk_modules for mode in entered_modes()):
            return
        if module not in self.names:
            root = f"{stack[-1].name}." if stack else ""
            for name, inner in module.named_modules(prefix=root + type(module).__name__):
                if not stack or inner not in self.names:
                    self.names[inner] = name
        name = self.names.get(module, "")
        stack.append(
            _Call(module, name, _compat.current_graph_task_id(), _compat.next_sequence_nr())
        )

    def after(self, module: nn.Module, args: Any, output: Any) -> None:
        if torch.compiler.is_compiling():
            return
        stack = self.calls.stack
        # Tracking may have begun in the middle of this call.
        if not stack or stack[-1].module is not module:
            return
        call = stack.pop()
        nodes = call.earlier + [t.grad_fn for t in tensors_in(output)]
        while nodes:
            node = nodes.pop()
            if node is None or _MADE_BY in node.metadata:
                continue
            if _compat.sequence_nr(node) >= call.first_node:
                node.metadata[_MADE_BY] = call.name
                nodes.extend(following for following, _ in node.next_functions)
            elif stack:
                stack[-1].earlier.append(node)

    def track_during(self, block: Block) -> Callable[[], None] | None:
        if not any(mode._sk_modules for mode in modes_in(block.stack)):
            return None
        self.acquire()
        return self.release


_TRACKER = _Tracker()
BLOCK_HOOKS.append(_TRACKER.track_during)


def current_module() -> CurrentModule:
    """The innermost module whose forward or backward is running, for a mode with `modules=True`.

    The result has a `name`, such as "Net.layers.0", and a flag `backward`.
    """
    if not _TRACKER.hooks:
        raise SubclassError(
            "sk.current_module() was called while no active mode tracks modules.\n"
            "Define the mode with modules=True, as in @sk.observer(modules=True), and enter it."
        )
    stack, backward_id = _TRACKER.calls.stack, _compat.current_graph_task_id()
    # A forward can run inside a backward (a checkpoint), and a backward inside a forward.
    if stack and stack[-1].backward_id == backward_id:
        return CurrentModule(stack[-1].name, backward_id != -1)
    node = _compat.current_autograd_node()
    name = None if node is None else node.metadata.get(_MADE_BY)
    return CurrentModule(name or (stack[-1].name if stack else ""), backward_id != -1)
