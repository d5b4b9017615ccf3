"""What holds for every propagating wrapper, and how its companions are kept from being dropped.

Each companion has the shape, device and strides of the value, and memory of its own. So a view
picks the same elements from every field, and a write to one field leaves the others alone.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from .. import _compat
from .._core.memory import byte_range
from .._core.pytree import leaf_tensors
from ..errors import ArgumentError, DispatchError
from .spec import WrapperSpec
from .wrapper_base import (
    WrapperBase,
    can_wrap,
    is_empty,
    is_propagating,
    make_wrapper,
    meta_of,
    tensor_fields,
)

Tensor = torch.Tensor


def wrap_propagating(spec: WrapperSpec, values: Mapping[str, Any]) -> WrapperBase:
    """A propagating wrapper over fields that are `aligned`."""
    return make_wrapper(spec, meta_of(values[spec.inner]), values)


def check_companions(spec: WrapperSpec, values: Mapping[str, Any]) -> None:
    for name in spec.tensor_names:
        if not can_wrap(values[name]):
            raise ArgumentError(
                f"{spec.name}.{name} would be a sparse, nested or quantized tensor, which has no "
                "strides to share with the other fields.\nKeep it dense, or call sk.materialize "
                "first."
            )
    value = values[spec.inner]
    for name in spec.companions:
        companion = values[name]
        if companion.shape != value.shape:
            raise ArgumentError(
                f"{spec.name}.{name} has shape {tuple(companion.shape)}, but follows "
                f"`{spec.inner}`, which has shape {tuple(value.shape)}.\nGive it one element for "
                f"each of the value's, as `{name}.expand_as({spec.inner})` does."
            )
        if companion.device != value.device:
            raise ArgumentError(
                f"{spec.name}.{name} is on {companion.device}, but follows `{spec.inner}`, which "
                f"is on {value.device}.\nMove it there."
            )


def aligned(spec: WrapperSpec, values: Mapping[str, Any]) -> dict[str, Any]:
    """The fields, with a copy of each companion whose strides are not the value's."""
    check_companions(spec, values)
    fields, value = dict(values), values[spec.inner]
    if is_empty(value) or all(_same_strides(values[name], value) for name in spec.companions):
        return fields
    if not _is_dense(value):
        # A copy could not lie as the value does, if that has gaps or overlaps.
        value = fields[spec.inner] = value.clone()
    for name in spec.companions:
        if not _same_strides(old := values[name], value):
            fields[name] = old.new_empty_strided(value.shape, value.stride()).copy_(old)
    return fields


def _same_strides(a: Tensor, b: Tensor) -> bool:
    return all(n == 1 or i == j for n, i, j in zip(a.shape, a.stride(), b.stride(), strict=True))


def _is_dense(t: Tensor) -> bool:
    step = 1
    for stride, size in sorted((s, n) for s, n in zip(t.stride(), t.shape, strict=True) if n != 1):
        if stride != step:
            return False
        step *= size
    return True


def separate(spec: WrapperSpec, values: Mapping[str, Any]) -> dict[str, Any]:
    """The user's fields, `aligned`, with a copy of each that shares memory with an earlier one."""
    check_companions(spec, values)
    fields = dict(values)
    for index, name in enumerate(spec.companions, 1):
        if any(may_overlap(fields[name], fields[other]) for other in spec.tensor_names[:index]):
            fields[name] = fields[name].clone()
    return aligned(spec, fields)


def may_overlap(a: Tensor, b: Tensor) -> bool:
    return any(_leaves_overlap(x, y) for x in leaf_tensors(a) for y in leaf_tensors(b))


def _leaves_overlap(a: Tensor, b: Tensor) -> bool:
    if _compat.is_fake(a) or _compat.is_fake(b):
        return _compat.memory_key(a) == _compat.memory_key(b)
    x, y = byte_range(a), byte_range(b)
    return bool(x and y and x.space == y.space and x.start < y.end and y.start < x.end)


def lifted(spec: WrapperSpec, plain: Tensor, user: object) -> WrapperBase:
    """What a tensor that is not of this class counts as, for the operator or action `user`."""
    if not spec.defines("lift"):
        raise DispatchError(
            f"{user} needs {_names(spec)} of {spec.name} for a plain tensor or a number, which has "
            f"none.\nDefine the classmethod {spec.name}.lift(cls, plain), or pass a {spec.name}."
        )
    w = spec.cls.lift(plain)
    if not isinstance(w, WrapperBase) or w._sk_spec is not spec:
        got = f"a {type(w).__name__}"
    elif (w.shape, w.dtype) != (plain.shape, plain.dtype):
        got = f"{w.dtype} of shape {tuple(w.shape)}"
    else:
        return w
    raise DispatchError(
        f"{spec.name}.lift returned {got} for {plain.dtype} of shape {tuple(plain.shape)}.\n"
        f"Return a {spec.name} whose `{spec.inner}` is the tensor that it was given."
    )


def _names(spec: WrapperSpec) -> str:
    return " and ".join(f"`{name}`" for name in spec.companions)


def would_drop(spec: WrapperSpec, culprit: str, way_out: str = "") -> DispatchError:
    """The error for whatever has room for the value alone."""
    return DispatchError(
        f"{culprit} would drop {_names(spec)} of {spec.name}.\n"
        f"{way_out or 'Call sk.materialize first to keep only the value.'}"
    )


def nested_specs(t: object) -> Iterator[WrapperSpec]:
    """The class of `t`, and of every wrapper among its fields at any depth."""
    if isinstance(t, WrapperBase):
        yield t._sk_spec
        for field in tensor_fields(t).values():
            yield from nested_specs(field)


def propagating_spec(t: object) -> WrapperSpec | None:
    """The outermost propagating class in `t`, under any other wrappers."""
    if not WrapperSpec.any_has_companions:
        return None
    return next((spec for spec in nested_specs(t) if spec.companions), None)


def require_no_companions(t: Tensor, culprit: str) -> None:
    if (spec := propagating_spec(t)) is not None:
        raise would_drop(spec, culprit)


def require_room_in_fields(w: WrapperBase, new: WrapperBase) -> None:
    """Refuses, before any field of `w` is written, to give companions to one that has none."""
    if propagating_spec(new):
        for name, value in tensor_fields(new).items():
            spec = propagating_spec(value)
            if spec and spec not in nested_specs(w.__dict__[name]):
                raise would_drop(
                    spec,
                    f"A write to {w._sk_spec.name}.{name}",
                    f"Make that field a {spec.name} too, or write only the sk.materialize of the "
                    "new value.",
                )


def inner_classes(operands: Iterable[Tensor]) -> set[WrapperSpec]:
    """The classes that count as plain in a call, because another operand holds them in a field.

    Such a class gets its turn when the operator runs on that operand's fields. This holds only
    where one of the two classes is propagating, which cannot change places with another.
    """
    if not WrapperSpec.any_has_companions:
        return set()
    wrappers = [t for t in operands if isinstance(t, WrapperBase)]
    if all(w._sk_spec is wrappers[0]._sk_spec for w in wrappers):
        return set()
    pairs = {(w._sk_spec, inner) for w in wrappers for inner in nested_specs(w)}
    # Where each holds the other, the one without companions comes off first.
    return {
        inner
        for outer, inner in pairs
        if (inner.companions and not outer.companions)
        or (outer.companions and (inner, outer) not in pairs)
    }


def carrier(wrappers: list[WrapperBase]) -> WrapperSpec | None:
    """The class, among operands that are not transparent, that must take a call with companions.

    An encoded wrapper over propagating fields is decoded first. Any other counts as plain.
    """
    found = [w for w in wrappers if propagating_spec(w)]
    return min(found, key=is_propagating)._sk_spec if found else None
