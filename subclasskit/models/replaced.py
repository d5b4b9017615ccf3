"""What a parameter hands to those that replace it, and warnings about what it cannot."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from .. import _compat
from .._core.module_tree import Entry
from .._core.process_state import GlobalHook
from .._core.protocols import ManagedTensor
from .._core.warn import warn_once
from ..parameters import annotations_of
from ..parameters.annotations import has_dispatch, unannotated_class
from ..wrappers import is_wrapper
from ..wrappers.autograd import ENCODING_HOOK
from ..wrappers.wrapper_base import field_values

_KEY = "_sk_replaced"
# On the gradient that a parameter had when it was replaced: its version at that time.
_VERSION = "_sk_version_when_replaced"


def copy_attributes(old: torch.Tensor, new: torch.Tensor) -> None:
    cls = unannotated_class(old)
    # Another library's tensor keeps its data in `__dict__`, where it looks like any attribute.
    if is_wrapper(old) or cls is torch.Tensor or (isinstance(new, cls) and not has_dispatch(cls)):
        own = set(field_values(old) if is_wrapper(old) else ()).union(*annotations_of(old).values())
        for key, attribute in vars(old).items():
            if key not in own and not key.startswith("_sk_"):
                vars(new).setdefault(key, attribute)


class _Mark:
    """Lives as long as a replaced parameter, whose `swap_tensors` a weak reference would block."""

    def __init__(self, entry: Entry, heirs: Iterable[nn.Parameter], caller: str) -> None:
        self.name, self.caller, self.heirs = entry.names[0], caller, set(map(id, heirs))
        self.owner, grad = id(entry.tensor), entry.tensor.grad
        # The id of a gradient may be given to the next, and a reference would block a swap.
        if grad is not None:
            vars(grad)[_VERSION] = _compat.version_of(grad)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the parameter was never replaced, and default `torch.load` allows this class.
        return OrderedDict, ()


Marks = list["weakref.ref[_Mark]"]
# The hook may outlast these, if removing it could disturb another.
_WATCHED: weakref.WeakSet[_Mark] = weakref.WeakSet()


def mark(entry: Entry, heirs: Iterable[nn.Parameter], caller: str) -> weakref.ref[_Mark]:
    """Notes that the model now holds `heirs` in place of this parameter."""
    old = entry.tensor
    hooks = {key for table in _compat.hooks_of(old) for key in table or ()} - {ENCODING_HOOK}
    if hooks and not isinstance(old, ManagedTensor):
        warn_once(
            ("hooks on a replaced parameter", caller),
            f"{caller} replaces {entry.names[0]}, whose gradient hooks will no longer run. "
            f"Register them, and build any ModuleOptimizer, after calling {caller}.",
            stacklevel=4,
        )
    new = vars(old)[_KEY] = _Mark(entry, heirs, caller)
    return weakref.ref(new)


def watch(marks: Marks) -> None:
    """Looks at optimizer steps for as long as something else holds a replaced parameter."""
    for reference in marks:
        if (alive := reference()) is not None:
            _WATCHED.add(alive)
            _STEP_HOOK.keep_while_alive(alive)


def _has_new_gradient(old: torch.Tensor) -> bool:
    """If so, it is still in use, as by another model."""
    if (grad := old.grad) is None:
        return False
    version = vars(grad).pop(_VERSION, None)
    # Both backward and `zero_grad(set_to_none=False)` write to the old gradient.
    return version is None or (version != _compat.version_of(grad) and bool(grad.any()))


def _after_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if torch.compiler.is_compiling() or not _WATCHED:
        return
    params = [param for group in optimizer.param_groups for param in group["params"]]
    marked = [(p, vars(p).pop(_KEY)) for p in params if _KEY in vars(p)]
    held = set(map(id, params)) if marked else set()
    for old, found in marked:
        if not isinstance(found, _Mark) or found.owner != id(old) or found.heirs <= held:
            continue
        if old.requires_grad and not _has_new_gradient(old):
            warn_once(
                ("stale optimizer", found.caller, id(optimizer)),
                f"This {type(optimizer).__name__} steps the old {found.name}, which "
                f"{found.caller} has replaced, so the model's own is not trained. Build the "
                f"optimizer after calling {found.caller}.",
                stacklevel=3,
            )


_STEP_HOOK = GlobalHook(_compat.global_step_post_hooks, _after_step)
