"""Taking a rule's assignment to a field back to the wrapper that its operand is an alias of.

`F.linear` reaches its rule through `weight.t()`, and a differentiable rule gets a twin of its
operand, so the object that a rule assigns to is seldom the one that the user holds.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from .. import _compat
from .._core.pytree import tensors_in
from ..errors import DispatchError
from .containers import all_paths, tensor_paths, update_fields
from .saved_versions import unread_fields
from .wrapper_base import (
    WrapperBase,
    field_values,
    is_wrapper,
    tensor_fields,
    with_fields,
    with_meta,
)

W = TypeVar("W", bound=WrapperBase)
_HOOK = "_sk_on_assign"
_MOST_SOURCES = 8


class _Running(threading.local):
    # The arguments of the innermost rule that this thread is running.
    call: Any = None


running = _Running()


class _WriteBack:
    """The `_sk_on_assign` of an alias.

    It holds the `__dict__` of each source. The tensor would keep its graph and gradient alive, and
    a weak reference to it would stop `swap_tensors`.
    """

    def __init__(self, sources: list[dict[str, Any]], unshared: frozenset[str]) -> None:
        self.sources, self.unshared = sources, unshared
        # The dtype of the last source, if autocast has copied the fields on the way from it.
        self.cast: torch.dtype | None = None

    def __call__(self, new: WrapperBase) -> None:
        alias = _operand_with(self)
        if alias is None or alias.__dict__.get(_compat.PARAMETER_FLAG):
            # Outside a rule an alias has fields of its own, and from now on they differ.
            self.sources, self.unshared, self.cast = [], frozenset(), None
            return
        spec = new._sk_spec
        changes = {n: v for n, v in field_values(new).items() if v is not vars(alias).get(n)}
        for name in self.unshared.intersection(changes):
            raise DispatchError(
                f"A rule assigned {spec.name}.{name} on a view or a traced copy of the wrapper, "
                f"where it would be lost.\nKeep it in a tensor field, and write to that in place, "
                f"as in `{name}.copy_(value)`."
            )
        for state in self.sources:
            if (hook := state.get(_HOOK)) is not None and not isinstance(hook, _WriteBack):
                values = _like(state, {**state, **changes}, list(field_values(new)))
                changed = with_fields(new, values)
                hook(with_meta(changed, dtype=self.cast) if self.cast else changed)
        for state in self.sources:
            values = _like(state, changes, list(changes)) if self.cast else changes
            update_fields(spec, state, values)
            if history := state.get("_sk_fields_with_history"):
                state["_sk_fields_with_history"] = {
                    name: values.get(name, t) for name, t in history.items()
                }
            if (saved := state.get("_sk_saved_versions")) is not None:
                for name in changes.keys() & tensor_paths(spec, state):
                    saved.assigned(name)


def _like(state: dict[str, Any], values: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """These values, with each floating one in the precision of the field that it replaces."""

    def one(old: Any, new: Any) -> Any:
        floating = all(torch.is_tensor(t) and t.is_floating_point() for t in (old, new))
        return new.to(old.dtype) if floating else new

    return {name: one(state.get(name), values[name]) for name in names}


def writing_through_casts(fn: Callable[..., Any]) -> Callable[..., Any]:
    """The rule `fn`, whose writes to statistics in autocast's copies also reach the originals."""

    def run(*args: Any, **kwargs: Any) -> Any:
        watched = []
        for w in (w for t in tensors_in(running.call) for w in _wrappers_in(t)):
            hook = w._sk_on_assign
            if isinstance(hook, _WriteBack) and hook.cast:
                for name in unread_fields(w):
                    original, field = hook.sources[-1].get(name), vars(w)[name]
                    if _is_scalar(original) and _is_scalar(field):
                        # It promotes no other operand, and a count in bfloat16 would stop at 256.
                        update_fields(w._sk_spec, vars(w), {name: original})
                    else:
                        watched.append((original, field, field.clone()))
        out = fn(*args, **kwargs)
        with torch.no_grad():
            for original, field, before in watched:
                if original is not None and original.shape == field.shape:
                    original.copy_(torch.where(field != before, field.to(original), original))
        return out

    return run


def _is_scalar(t: Any) -> bool:
    return type(t) is torch.Tensor and t.dim() == 0 and not t.requires_grad


def _operand_with(hook: _WriteBack) -> WrapperBase | None:
    found = (w for t in tensors_in(running.call) for w in _wrappers_in(t))
    return next((w for w in found if w._sk_on_assign is hook), None)


def _wrappers_in(t: object) -> Iterator[WrapperBase]:
    if is_wrapper(t):
        yield t
        for field in tensor_fields(t).values():
            yield from _wrappers_in(field)


def mark_alias(alias: W, source: WrapperBase, *, temporary: bool = False, cast: bool = False) -> W:
    """Says that `alias` stands for `source`.

    A `temporary` one is made for one call of a rule, and a `cast` one is autocast's copy.
    """
    spec, state = source._sk_spec, source.__dict__
    if alias is source or not spec.has_rules or alias._sk_spec is not spec:
        return alias
    sources: list[dict[str, Any]] = [state]
    # The inner tensor gives a transparent wrapper its memory, which only that wrapper can change.
    unshared = frozenset([spec.inner] if spec.transparent else ())
    if not (temporary or cast):
        for name in all_paths(spec, state) if spec.containers else spec.names:
            if alias.__dict__.get(name) is not state[name]:
                unshared |= {name}
    earlier, dtype = state.get(_HOOK), source.dtype if cast else None
    if isinstance(earlier, _WriteBack) and not state.get(_compat.PARAMETER_FLAG):
        # A loop that takes view after view is to build no endless chain.
        sources += earlier.sources[-_MOST_SOURCES:]
        unshared, dtype = unshared | earlier.unshared, earlier.cast or dtype
    hook = alias.__dict__[_HOOK] = _WriteBack(sources, unshared)
    hook.cast = dtype
    return alias


def mark_traced(w: W) -> W:
    """Says that `w` is a compiler's copy, from which no assignment gets back."""
    if w._sk_spec.has_rules:
        w.__dict__[_HOOK] = _WriteBack([], frozenset(field_values(w)))
    return w
