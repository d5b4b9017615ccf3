"""Running an operator on the inner tensors of one transparent class, and wrapping its results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .. import _torch, fields, registry
from ..errors import DispatchError
from ..operators import Args, Kwargs, Plan, map_tensors
from .shells import (
    Shell,
    Spec,
    as_view_of,
    become,
    can_wrap,
    core_of,
    form_of,
    inner_of,
    stack_of,
    statics_of,
    wrap,
)

Tensor = torch.Tensor


def run(spec: Spec, plan: Plan, args: Args, kwargs: Kwargs) -> Any:
    """The path of nearly every operator: no pytree, and no call that can be avoided."""
    name = spec.inner
    found: list[Shell] = []
    if plan.has_tensor_lists or plan.has_out:
        inner_args, inner_kwargs = _peel(spec, (args, kwargs), found)
    else:
        inner_args, inner_kwargs = [], kwargs and _peel(spec, kwargs, found)
        for arg in args:
            if isinstance(arg, Shell) and arg._sk_spec is spec:
                found.append(arg)
                arg = arg.__dict__[name]
            inner_args.append(arg)

    first = found[0]
    statics: Mapping[str, Any] = first.__dict__
    if spec.static_names:
        for other in found[1:]:
            theirs = other.__dict__
            for static in spec.static_names:
                if statics[static] is not theirs[static]:
                    statics = merged(found, plan.op)
                    break
            else:
                continue
            break

    if plan.changes_metadata and first is args[0]:
        # Other wrappers, and the user, may hold the same inner tensor.
        inner_args = [torch.ops.aten.alias.default(inner_args[0]), *inner_args[1:]]

    if first._sk_run is not None:
        carrier = wrap(spec, inner_of(first), statics)
        out = carrier._sk_run(plan.op, tuple(inner_args), inner_kwargs)  # type: ignore[misc]
    elif plan.is_simple:
        out = plan.call(*inner_args, **inner_kwargs)
    else:
        with _torch.lazy_bits_honoured():
            out = plan.call(*inner_args, **inner_kwargs)

    if plan.written:
        if plan.changes_metadata and first is args[0]:
            new = wrap(spec, inner_args[0], first.__dict__)
            become(first, new if plan.name in ("set_", "resize_") else as_view_of(new, first))
        elif plan.has_out:
            for w in found:
                if form_of(w) != form_of(inner_of(w)):
                    become(w, wrap(spec, inner_of(w), w.__dict__))
        if len(plan.returned) == 1 and plan.returned[0]:
            return plan.get(plan.returned[0], args, kwargs)
        if len(plan.returned) > 1:
            return tuple(
                plan.get(back, args, kwargs) if back else rewrapped(spec, item, statics, found)
                for back, item in zip(plan.returned, out, strict=True)
            )
    elif plan.is_view:
        base = args[0]
        if base is not first:
            return out
        if type(out) is Tensor:
            return wrap(spec, out, statics)
        return map_tensors(lambda t: as_view_of(wrap(spec, t, statics), base), out)
    elif type(out) is Tensor and can_wrap(out):
        return wrap(spec, out, statics)
    return rewrapped(spec, out, statics, found)


def _peel(spec: Spec, value: Any, found: list[Shell]) -> Any:
    def inner(t: Tensor) -> Tensor:
        if isinstance(t, Shell) and t._sk_spec is spec:
            found.append(t)
            return inner_of(t)
        return t

    return map_tensors(inner, value)


def rewrapped(spec: Spec, out: Any, statics: Mapping[str, Any], found: Sequence[Shell]) -> Any:
    """Wraps each tensor in `out`. A sparse, nested or quantized one cannot be, and stays bare."""

    def one(t: Tensor) -> Tensor:
        if not can_wrap(t):
            return t
        w = wrap(spec, t, statics)
        # The class came back out of an encoded operand's fields; it is to be there once.
        if has_layer(t, spec) and not any(has_layer(inner_of(f), spec) for f in found):
            again = raised(t, spec)
            return wrap(spec, inner_of(again), merged([w, again], "an operator"))
        return w

    return map_tensors(one, out)


def merged(wrappers: Sequence[Shell], op: object) -> Mapping[str, Any]:
    """The static fields of a result, from operands of one class."""
    w: Any = wrappers[0]
    spec = w._sk_spec
    for other in wrappers[1:]:
        ours, theirs = statics_of(w), statics_of(other)
        name = next((n for n in ours if not fields.equal(ours[n], theirs[n])), None)
        if name is None:
            continue
        if not hasattr(w, "merge"):
            raise DispatchError(
                f"{op} mixes {spec.name}.{name} = {ours[name]!r} with {theirs[name]!r}.\n"
                f"Define {spec.name}.merge(self, other) -> dict to give the result's fields."
            )
        changes = w.merge(other)
        if not isinstance(changes, Mapping) or not changes.keys() <= ours.keys():
            raise DispatchError(
                f"{spec.name}.merge returned {changes!r}.\n"
                f"Return a dict whose keys are among the static fields: {', '.join(ours)}."
            )
        w = wrap(spec, inner_of(w), {**ours, **changes})
    return w.__dict__


def has_layer(t: object, spec: Spec) -> bool:
    return any(layer._sk_spec is spec for layer in stack_of(t))


def order_of(spec: Spec) -> tuple[str, int]:
    """Where transparent classes meet, the one that sorts first ends up outermost."""
    return registry.name_of(spec.cls), id(spec)


def _restacked(t: Any, layers: list[Shell]) -> Any:
    if all(a is b for a, b in zip(layers, stack_of(t), strict=False)):
        return t
    t = core_of(t)
    for layer in reversed(layers):
        t = wrap(layer._sk_spec, t, layer.__dict__)
    return t


def _layers(t: Tensor) -> list[Shell]:
    return [layer for layer in stack_of(t) if layer._sk_spec.transparent]


def raised(t: Tensor, spec: Spec) -> Any:
    """`t` with its layer of this class, if it has one, moved to the outside."""
    return _restacked(t, sorted(_layers(t), key=lambda layer: layer._sk_spec is not spec))


def in_order(t: Tensor) -> Any:
    return _restacked(t, sorted(_layers(t), key=lambda layer: order_of(layer._sk_spec)))
