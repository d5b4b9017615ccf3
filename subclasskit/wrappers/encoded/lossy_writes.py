"""Warning when the encoding discards most of a wrapper's first write.

Comparing values waits for the device, so only the first write of each kind is looked at.
"""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Callable, Iterator

import torch

from ... import _compat
from ..._core.op_schema import Args, Kwargs, OpSchema
from ..._core.pytree import leaf_tensors, tensors_in
from ..._core.warn import warn_once
from ..spec import WrapperSpec
from ..wrapper_base import WrapperBase, can_wrap, is_encoded, unwrap_transparent
from .fallback_tracking import untracked
from .views import value_alone

Tensor = torch.Tensor
_UPDATE, _COPY, _ASSIGNMENT = "update", "copy", "assignment"
# How steps and adapters are added. Initializers, weight decay and running averages use others.
_PRODUCTS = ("addmm", "addr", "addbmm", "baddbmm")
_UPDATES = frozenset(
    ["add", "sub", "addcdiv", "index_add", "scatter_add", *_PRODUCTS]
    + [f"_fused_{name}" for name in ("sgd", "adam", "adamw", "adagrad")]
)
# A write that tells nothing, such as one that changes no value, leaves a look for the next.
_LOOKS = 2
_MOST_SAMPLED = 1 << 16
# Even a lossless encoding may be off by this much, through its arithmetic.
_NOISE = 1e-6

# The looks left for each kind of write, by a storage that all of a wrapper's aliases share.
_left: weakref.WeakKeyDictionary[torch.UntypedStorage, _Looks] = weakref.WeakKeyDictionary()
# Wrappers of these classes come and go, as gradients do, so every step would have a first write.
_short_lived: set[tuple[WrapperSpec, str]] = set()


class _Looks(dict[str, int]):
    """A dict that can be finalized."""


class Check:
    """Samples of a wrapper's value before a write, and of the value that it should then have."""

    def __init__(self, w: WrapperBase, kind: str, looks: _Looks, writer: object) -> None:
        self.spec, self.kind, self.looks, self.writer = w._sk_spec, kind, looks, writer
        self.before = self.wanted = self.old = self.value = torch.empty(0, device="cpu")
        # Whether the operator is how an adapter is added, as opposed to an optimizer's step.
        self.merges = False

    def expect(self, dense: Tensor) -> None:
        self.wanted = _sample(dense)

    def after_operator(self, w: WrapperBase) -> None:
        got = _sample(w)
        if self.kind == _COPY:
            self._judge_copy(got, whole=w._sk_base is None)
        elif self.before.shape == got.shape and _is_real_update(self.before, self.wanted):
            self.looks[_UPDATE] = 0
            # A step on a pruned weight is meant to leave its zeros alone.
            counted = (self.before != 0) | (got != 0)
            counted |= self.merges or not counted.any()
            if _loses_update(self.before[counted], self.wanted[counted], got[counted], 0.5):
                self._warn_of_update()

    def after_assignment(self, new: Tensor, encode: Callable[[Tensor], Tensor]) -> None:
        got = _sample(new)
        if self._judge_copy(got, whole=True) or self.old.shape != self.value.shape:
            return
        before, wanted = _sample(self.old), self.wanted
        # A few elements may all lie near what is stored by chance.
        small = len(wanted) >= 64 and (wanted - before).norm() < 0.05 * wanted.norm()
        if small and _is_real_update(before, wanted) and _loses_update(before, wanted, got, 0.8):
            # The checkpoint that the wrapper was made from also differs by what is rounded away.
            # Twice that difference gets through, while twice a lost update is still lost.
            with _unnoticed(new.device):
                doubled = 2 * self.value - self.old
                encoded = encode(doubled)
            if _loses_update(before, _sample(doubled), _sample(encoded), 0.8):
                self._warn_of_update()

    def _judge_copy(self, got: Tensor, *, whole: bool) -> bool:
        wanted = self.wanted
        if whole:
            self.looks[self.kind] = 0
        error, size = (got - wanted).norm(), wanted.norm()
        zeroed = 2 * ((got == 0) & (wanted != 0)).sum() >= wanted.count_nonzero()
        # Rounding to one bit is off by 0.6, and keeps something of every element.
        if not (size > 0 and error > (0.4 if zeroed else 0.7) * size):
            return False
        name = self.spec.name
        warn_once(
            (self.spec, _COPY),
            f"{name} cannot hold the values that {self.writer} gave it: what it stored is off by "
            f"{error / size:.0%}.\nLoad dense values into a dense model, then convert that with "
            f"sk.wrap, or encode them as a {name} yourself if the loss is intended.",
        )
        return True

    def _warn_of_update(self) -> None:
        warn_once(
            (self.spec, _UPDATE),
            f"The encoding of {self.spec.name} discarded most of the change that {self.writer} "
            "made, as it does with a small optimizer step or a merged adapter.\nTrain its fields "
            "with sk.expose(model), keep the adapter apart, or first make the weights dense with "
            "sk.wrap(model, sk.materialize).",
        )


def before_operator(
    schema: OpSchema, args: Args, kwargs: Kwargs, w: WrapperBase, dense: Tensor
) -> Check | None:
    """A check, if one is due, of an operator that is about to write to `dense` in place of `w`."""
    name = schema.name.removesuffix("_")
    if name in _UPDATES and any(t is w for t in tensors_in(args[:1], {})):
        check = _due(w, _UPDATE, dense, schema.op)
        if check is not None:
            check.before = _sample(dense)
            check.merges = name in _PRODUCTS or (name == "add" and kwargs.get("alpha", 1) == 1)
        return check
    copies = name == "copy" or (name == "fill" and w._sk_base is not None)
    return _due(w, _COPY, dense, schema.op) if copies else None


def before_assignment(w: WrapperBase, value: Tensor) -> Check | None:
    """A check, if one is due, of `w.data = value`."""
    core, dense = unwrap_transparent(w), unwrap_transparent(value)
    if not is_encoded(core) or is_encoded(dense):
        return None
    check = _due(core, _ASSIGNMENT, dense, "assigning to `.data`")
    if check is not None:
        check.expect(dense)
        check.value = dense
        if (core.shape, core.device) == (dense.shape, dense.device):
            check.old = _dense(core)
    return check


def carry_over(w: WrapperBase, new: WrapperBase) -> None:
    """The fields that replace those of `w` are not due a first write again."""
    old, now = _storage(w), _storage(new)
    if old is not None and now is not None and old in _left:
        _left[now] = _left[old]


def _storage(w: WrapperBase) -> torch.UntypedStorage | None:
    """That of the largest field, since a small one may be a table that many wrappers share."""
    leaves = list(leaf_tensors(w, WrapperBase))
    if any(type(t) not in (Tensor, torch.nn.Parameter) for t in leaves):
        return None
    largest = max(filter(can_wrap, leaves), key=Tensor.numel, default=None)
    return None if largest is None else largest.untyped_storage()


def _due(w: WrapperBase, kind: str, dense: Tensor, writer: object) -> Check | None:
    storage = _storage(w)
    looks = None if storage is None else _left.get(storage)
    if storage is None or (looks is not None and looks.get(kind) == 0):
        return None
    dense = unwrap_transparent(dense)
    if type(dense) is not Tensor or not (can_wrap(dense) and dense.is_floating_point()):
        return None
    if not _compat.has_values(dense) or _compat.in_transform():
        return None
    is_parameter = isinstance(w, torch.nn.Parameter)
    if not (dense.is_cpu or is_parameter) and (w._sk_spec, kind) in _short_lived:
        return None
    if dense.is_cuda and torch.cuda.is_current_stream_capturing():
        return None
    if looks is None:
        looks = _left[storage] = _Looks()
    if kind not in looks and not dense.is_cpu:
        weakref.finalize(looks, _short_lived.add, (w._sk_spec, kind))
    looks[kind] = looks.get(kind, _LOOKS) - 1
    return Check(w, kind, looks, writer)


@contextlib.contextmanager
def _unnoticed(device: torch.device) -> Iterator[None]:
    """Modes, `sk.strict` and generators must not take the block for the program's own work."""
    undoing = _compat.UndoingDraws(device)
    with _compat.disable_current_modes(), untracked(), torch.no_grad(), undoing:
        yield


def _dense(t: Tensor) -> Tensor:
    if not isinstance(t, WrapperBase):
        return t
    with _unnoticed(t.device):
        return value_alone(t)


def _sample(t: Tensor) -> Tensor:
    """Evenly spaced elements of the value, on the host."""
    with _compat.disable_current_modes(), torch.no_grad():
        step = math.ceil(t.numel() / _MOST_SAMPLED) | 1
        return _dense(t).flatten()[::step].cpu().to(torch.float64, copy=True)


def _is_real_update(before: Tensor, wanted: Tensor) -> bool:
    """False if nothing changes, or if all is scaled by one factor, as weight decay does."""
    change = wanted - before
    if not change.norm() > _NOISE * wanted.norm():
        return False
    along = (change @ before).abs() > 0.99 * change.norm() * before.norm()
    return not (along and before.min() < before.max())


def _loses_update(before: Tensor, wanted: Tensor, got: Tensor, share: float) -> bool:
    change = wanted - before
    error = (got - wanted).norm() / change.norm()
    # Stochastic rounding is far off in each element, and yet makes the whole change on average.
    unbiased = error > 0.9 and (got - before) @ change > 0.6 * (change @ change)
    return bool(error > share and not unbiased)
