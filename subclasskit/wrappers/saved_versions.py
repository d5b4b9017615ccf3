"""Noticing that a field has changed between a forward and its backward.

A node that saves a wrapper checks the wrapper's version counter, which its fields do not share. So
a wrapper keeps the versions that its fields had when autograd last recorded a use of it, and they
are compared when a node uses it again in backward.
"""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator
from typing import Any

import torch

from .. import _compat
from .._core.op_schema import Args
from .._core.pytree import tensors_in
from ..errors import DispatchError
from .containers import tensor_paths
from .encoded.fallback_tracking import untracked
from .encoded.meta_inference import decode
from .wrapper_base import (
    WrapperBase,
    is_wrapper,
    static_fields,
    tensor_fields,
    view_base,
    with_fields,
)

Tensor = torch.Tensor
_KEY = "_sk_saved_versions"
_UNREAD: dict[Hashable, frozenset[str]] = {}
_MOST_KNOWN = 4096


class SavedVersions:
    """What the nodes that used one wrapper saw of it. Nodes are known by their sequence numbers."""

    __slots__ = ("fields", "last", "own", "statics")

    def __init__(self, own: int) -> None:
        self.own = own
        self.last = -1
        # For each field: its version, the first node that saw that, and the last that saw another.
        self.fields: dict[str, tuple[int, int, int]] = {}
        # For each static field that was assigned: the last node that saw the old value, and that.
        self.statics: dict[str, tuple[int, Any]] = {}

    def assigned(self, name: str) -> None:
        self.fields[name] = (-1, -1, -1)

    def replaced(self, name: str, old: Any) -> None:
        if name not in self.statics or self.statics[name][0] != self.last:
            self.statics[name] = (self.last, old)


def track_fields(args: Args, check: bool = True) -> None:
    """Called after each use of the wrappers among `args`, as a rule may first update a field."""
    checks = check and _compat.current_graph_task_id() != -1
    recorded = _compat.is_building_node(args)
    if not (checks or recorded):
        return
    for arg in args:
        for w in arg if type(arg) is list else (arg,):
            # Most operands in backward are gradients, of which nothing has been noted.
            if isinstance(w, WrapperBase) and (recorded or _KEY in w.__dict__):
                if _compat.len_torch_dispatch_stack() and _compat.is_being_traced():
                    return
                with _compat.DisableTorchFunctionSubclass():
                    node = _compat.current_autograd_node() if checks else None
                    if node is not None and (path := _changed_since(w, _compat.sequence_nr(node))):
                        raise _modified(w, path, node)
                    if recorded:
                        _note(w, _compat.next_sequence_nr() - 1)


def _note(w: WrapperBase, number: int) -> None:
    state, own = w.__dict__, _compat.version_of(w)
    saved = state.get(_KEY)
    # After a write to the wrapper itself, torch refuses the earlier nodes that saved it.
    if saved is None or saved.own != own:
        saved = state[_KEY] = SavedVersions(own)
    spec = w._sk_spec
    for name in tensor_paths(spec, state) if spec.containers else spec.tensor_names:
        if (field := state[name]) is not None:
            version, seen = _compat.version_of(field), saved.fields.get(name)
            if seen is None or seen[0] != version:
                saved.fields[name] = (version, number, saved.last)
            elif number < seen[1]:
                # Each thread numbers its nodes from zero.
                saved.fields[name] = (version, number, seen[2])
            if isinstance(field, WrapperBase):
                _note(field, number)
    if number > saved.last:
        saved.last = number


def _changed_since(w: WrapperBase, number: int) -> str | None:
    """The path of a field that has changed the value of `w` since this node was recorded."""
    state = w.__dict__
    saved = state.get(_KEY)
    if saved is None or number > saved.last or saved.own != _compat.version_of(w):
        return None
    for name, (version, first, outdated) in saved.fields.items():
        field, path = state.get(name), None
        if field is None or _compat.version_of(field) != version or first > number <= outdated:
            path = name
        elif isinstance(field, WrapperBase) and (inner := _changed_since(field, number)):
            path = f"{name}.{inner}"
        if path and name not in unread_fields(w):
            return path
    if saved.statics:
        old = {name: value for name, (last, value) in saved.statics.items() if number <= last}
        if old and _decodes_otherwise(view_base(w), old):
            return next(iter(old))
    return None


def _decodes_otherwise(w: WrapperBase, statics: dict[str, Any]) -> bool:
    """Most static fields, such as a name or a count of steps, have no part in the value."""
    decoded = []
    for each in (w, with_fields(w, statics)):
        undoing = _compat.UndoingDraws(w.device)
        with _compat.disable_current_modes(), torch.no_grad(), untracked(), undoing:
            decoded.append(decode(each).nan_to_num())
    return not torch.equal(*decoded)


def _modified(w: WrapperBase, path: str, node: Any) -> DispatchError:
    return DispatchError(
        f"{w._sk_spec.name}.{path}, which {node.name()} needs for gradient computation, has been "
        "modified by an inplace operation or assigned since the forward pass.\n"
        "Call backward before the write or the optimizer's step, or run the forward pass again."
    )


@contextlib.contextmanager
def restoring_fields(w: WrapperBase) -> Iterator[None]:
    """For a block that only puts back the values which `w` had, as an all-gather does."""
    tensors = list(_held(w))
    with _compat.preserve_versions([t for t in tensors if not t.is_inference()]):
        yield
    for t in filter(is_wrapper, tensors):
        t.__dict__.pop(_KEY, None)


def _held(t: Tensor) -> Iterator[Tensor]:
    yield t
    if isinstance(t, WrapperBase):
        for field in tensor_fields(t).values():
            yield from _held(field)


def unread_fields(w: WrapperBase) -> frozenset[str]:
    """The tensor fields that the value does not depend on, such as statistics for calibration."""
    held = tensor_fields(w)
    if not w._sk_spec.encoded:
        return frozenset()
    statics = [v if isinstance(v, int | float | str) else id(v) for v in static_fields(w).values()]
    key = (w._sk_spec, *held, *statics)
    unread = _UNREAD.get(key)
    if unread is None:
        base = view_base(w)
        seen = _Operands(w.device)
        with _compat.disable_current_modes(), torch.no_grad(), untracked(), seen:
            seen.ids.update(map(id, _held(decode(base))))
        unread = frozenset(n for n, t in held.items() if seen.ids.isdisjoint(map(id, _held(t))))
        if unread and seen.branches:
            # Another wrapper with other values may read them.
            return unread
        if len(_UNREAD) >= _MOST_KNOWN:
            _UNREAD.clear()
        _UNREAD[key] = unread
    return unread


class _Operands(_compat.UndoingDraws):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.ids: set[int] = set()
        self.branches = False

    def observe(self, op: Any, args: Any, kwargs: Any) -> None:
        super().observe(op, args, kwargs)
        self.ids.update(map(id, tensors_in(args, kwargs)))
        self.branches |= torch.Tag.data_dependent_output in getattr(op, "tags", ())
        self.branches |= op is torch.ops.aten.is_nonzero.default
