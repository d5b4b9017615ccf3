"""Taking a wrapper apart and putting it together: for copies, pickles and checkpoints."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .._core import registry
from ..errors import ArgumentError
from .companions import separate, wrap_propagating
from .containers import flattened
from .encoded.meta_inference import anchored, device_of
from .spec import ANCHOR, LEFT_OUT, WrapperSpec
from .wrapper_base import (
    TensorMeta,
    WrapperBase,
    attributes_of,
    declared_values,
    field_values,
    make_wrapper,
    meta_of,
    with_fields,
    wrap_transparent,
)


class WrapperState(NamedTuple):
    cls: type
    values: dict[str, Any]
    # The metadata of an encoded wrapper. These keys are in saved files: add to them only.
    form: dict[str, Any]


def wrapper_state(w: WrapperBase) -> WrapperState:
    spec, base = w._sk_spec, w._sk_base
    form: dict[str, Any] = {}
    if spec.encoded:
        form = {"dtype": w.dtype, "shape": list(w.shape), "stride": list(w.stride())}
    if base is not None:
        form |= dict(zip(("offset", "conj", "neg"), meta_of(w)[4:], strict=True))
        form |= {
            "base_dtype": base.dtype,
            "base_shape": list(base.shape),
            "base_stride": list(base.stride),
        }
    return WrapperState(spec.cls, declared_values(w), form)


def wrapper_from_state(
    parts: WrapperState, left_out: Sequence[str] = (), device: torch.device | None = None
) -> WrapperBase:
    """The inverse of `wrapper_state`. Fields that the class has gained since get defaults.

    `left_out` is for an entry of a state dict, and `device` for a wrapper that holds no tensor.
    """
    cls, form = parts.cls, parts.form
    if registry.kind_of(cls) != "wrapper":
        raise ArgumentError(
            f"{cls!r} was saved as a wrapper, but is not one now.\nDefine it with @sk.tensor."
        )
    spec: WrapperSpec = cls._sk_spec  # type: ignore[attr-defined]
    absent = [field.name for field in spec.non_persistent if field.name in left_out]
    values = _completed(spec, parts.values, absent)
    spec.has_held_wrappers |= any(isinstance(value, WrapperBase) for value in values.values())
    if spec.encoded != bool(form):
        other = "propagating" if spec.companions else "transparent"
        was, now = ("encoded", other) if form else ("transparent or propagating", "encoded")
        raise ArgumentError(
            f"{spec.name} was {was} when it was saved, and is {now} now.\n"
            "Load it with the class as it was, and convert it."
        )
    if spec.transparent:
        return wrap_transparent(spec, values[spec.inner], values)
    if spec.companions:
        return wrap_propagating(spec, separate(spec, values))

    if ANCHOR in spec.hidden:
        values = anchored(spec, values, device)
    device = device_of(spec, values)
    own = TensorMeta(torch.Size(form["shape"]), tuple(form["stride"]), form["dtype"], device)
    if "base_shape" not in form:
        return make_wrapper(spec, own, values)
    base = TensorMeta(
        torch.Size(form["base_shape"]), tuple(form["base_stride"]), form["base_dtype"], device
    )
    return make_wrapper(
        spec, own._replace(offset=form["offset"], conj=form["conj"], neg=form["neg"]), values, base
    )


def _completed(spec: WrapperSpec, saved: Mapping[str, Any], left_out: list[str]) -> dict[str, Any]:
    for name in saved:
        if name not in spec.names:
            raise ArgumentError(
                f"A saved {spec.name} has the field `{name}`, which the class no longer has.\n"
                "Put the field back to load it."
            )
    values = {}
    for field in spec.fields:
        if field.name in left_out and not field.has_default:
            continue
        if field.name not in saved and not field.has_default:
            raise ArgumentError(
                f"A saved {spec.name} has no value for `{field.name}`.\nGive the field a default."
            )
        value = values[field.name] = (
            saved[field.name] if field.name in saved else field.make_default()
        )
        absent = value is None and field.is_optional
        if field.is_tensor != isinstance(value, torch.Tensor) and not absent:
            raise ArgumentError(
                f"A saved {spec.name} has a {type(value).__name__} for `{field.name}`, which does "
                "not fit the field's type.\nLoad it with the class as it was, and convert it."
            )
    flat = dict.fromkeys(left_out) | flattened(spec, values)
    return flat | {LEFT_OUT: tuple(left_out)} if left_out else flat


def rebuild_wrapper(state: dict[str, Any]) -> WrapperBase:
    """What pickles call. Its name, its module and the keys of `state` are in saved files."""
    cls: Any = registry.resolve(state["class"])
    if state.get("changes_device") and registry.kind_of(cls) == "wrapper":
        cls._sk_spec.changes_device = True
    parts = WrapperState(cls, state["values"], state["form"])
    device = state["anchor"].device if "anchor" in state else None
    w = wrapper_from_state(parts, state.get("left_out", ()), device)
    w.__dict__.update(state["attributes"])
    return w.requires_grad_(state["requires_grad"])  # type: ignore[return-value]


torch.serialization.add_safe_globals([rebuild_wrapper])


def reduce(w: WrapperBase, protocol: Any) -> tuple[Any, ...]:
    cls, values, form = wrapper_state(w)
    state: dict[str, Any] = {
        "class": registry.reference(cls),
        "values": values,
        "form": form,
        "requires_grad": w.requires_grad,
        "attributes": attributes_of(w),
    }
    if w._sk_spec.changes_device:
        state["changes_device"] = True
    if left_out := w.__dict__.get(LEFT_OUT):
        state["left_out"] = list(left_out)
        state["values"] = {name: value for name, value in values.items() if name not in left_out}
    # It is saved as a tensor, so that `map_location` applies to it.
    if (anchor := w.__dict__.get(ANCHOR)) is not None:
        state["anchor"] = anchor
    return rebuild_wrapper, (state,)


def shallow_copy(w: WrapperBase) -> WrapperBase:
    duplicate = with_fields(w, {})
    duplicate.__dict__.update(attributes_of(w))
    duplicate.requires_grad_(w.requires_grad)
    return duplicate


def deep_copy(w: WrapperBase, memo: dict[int, Any]) -> WrapperBase:
    if not w.is_leaf:
        raise ArgumentError(
            f"This {w._sk_spec.name} is the result of recorded operators, and like any such tensor "
            "cannot be deep-copied.\nCopy its `.detach()`, or use `.clone()`."
        )
    duplicate = memo[id(w)] = with_fields(
        w, {n: copy.deepcopy(v, memo) for n, v in field_values(w).items()}
    )
    duplicate.__dict__.update({n: copy.deepcopy(v, memo) for n, v in attributes_of(w).items()})
    duplicate.requires_grad_(w.requires_grad)
    # torch copies the gradient of a tensor, but not that of a parameter.
    if w.grad is not None and not isinstance(w, torch.nn.Parameter):
        duplicate.grad = copy.deepcopy(w.grad, memo)
    return duplicate
