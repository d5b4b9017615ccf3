"""Which module each call in a graph of dynamo's belongs to.

dynamo names the modules that the compiled code calls, but not the one whose `forward` that code is.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

from torch import fx, nn

from .. import _compat
from .._core.process_state import GlobalHook
from .module_tracker import name_modules

# What `torch.compile(module)` has returned. It registers the module as a child of its result.
_COMPILED: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def _note_compiled(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if _compat.is_compiled_module(parent):
        _COMPILED.add(parent)


COMPILED_MODULE_HOOK = GlobalHook(_compat.global_module_registration_hooks, _note_compiled)


def module_names(backend: object, calls: Sequence[fx.Node]) -> tuple[dict[fx.Node, str], bool]:
    """The name of each call's module, and whether names start where they do in eager."""
    code = _compat.compiled_code()
    stacks = {node: _compat.modules_called_at(node) for node in calls}
    models = _compat.modules_compiled_with(backend, list(_COMPILED))
    owners = [m for model in models for m in model.modules() if _runs(m, code)]
    # Modules of several classes may share a forward, by inheritance or through a decorator.
    called = {stack[0] for stack in stacks.values() if stack}
    owners = [m for m in owners if not called.isdisjoint(m.modules())] or owners
    root = [m for m in owners if m in models] or owners
    is_known = len({type(m).__name__ for m in root}) == 1
    names: dict[nn.Module, str] = {}
    found = {}
    for node, stack in stacks.items():
        name = None
        for module in (root[:1] if is_known else []) + stack:
            name = name_modules(names, module, name)
        found[node] = name or ""
    if root:
        return found, is_known and root[0] in models
    # dynamo compiles one of torch's own modules by way of a function that calls it.
    if models and _compat.in_compiled_module():
        return found, not called.isdisjoint(models)
    return found, code.co_name != "forward"


def _runs(module: nn.Module, code: Any) -> bool:
    forward: Any = module.forward
    while forward is not None and getattr(forward, "__code__", None) is not code:
        forward = getattr(forward, "__wrapped__", None)
    return forward is not None
