"""Running an operator on the inner tensors of one transparent class, and wrapping its results."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .. import _compat
from .._core import fields, registry
from .._core.op_schema import Args, Kwargs, OpSchema
from .._core.pytree import map_tensors
from ..errors import DispatchError
from .spec import WrapperSpec
from .wrapper_base import (
    WrapperBase,
    as_view_of,
    can_wrap,
    inner_of,
    is_traced,
    is_wrapper,
    iter_layers,
    meta_of,
    set_data_from,
    static_fields,
    transparent_layers,
    unwrap_transparent,
    with_fields,
    wrap_like,
    wrap_transparent,
)

Tensor = torch.Tensor


def unwrap_and_run(spec: WrapperSpec, schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    """Nearly every operator comes through here, so this makes no call that it can avoid."""
    name = spec.inner
    found: list[WrapperBase] = []
    if schema.has_tensor_lists or schema.has_out:
        inner_args, inner_kwargs = _unwrap(spec, (args, kwargs), found)
    else:
        inner_args, inner_kwargs = [], kwargs and _unwrap(spec, kwargs, found)
        for arg in args:
            if isinstance(arg, WrapperBase) and arg._sk_spec is spec:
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
                    statics = merged_statics(found, schema.op)
                    break
            else:
                continue
            break

    if schema.changes_metadata and first is args[0]:
        # Other wrappers, and the user, may hold the same inner tensor.
        inner_args = [torch.ops.aten.alias.default(inner_args[0]), *inner_args[1:]]

    if spec.runs_operators:
        merged: Any = wrap_transparent(spec, inner_of(first), statics)
        out = merged._sk_run_operator(schema.op, tuple(inner_args), inner_kwargs)
    elif schema.is_simple:
        out = schema.call(*inner_args, **inner_kwargs)
    else:
        with _compat.enable_conj_neg_keys():
            out = schema.call(*inner_args, **inner_kwargs)

    if schema.written:
        if schema.changes_metadata and first is args[0]:
            new = wrap_transparent(spec, inner_args[0], first.__dict__)
            new_storage = schema.name in ("set_", "resize_")
            set_data_from(first, new if new_storage else as_view_of(new, first))
        elif schema.has_out:
            for w in found:
                if meta_of(w) != meta_of(inner_of(w)):
                    set_data_from(w, wrap_transparent(spec, inner_of(w), w.__dict__))
        if spec.inner_specs and not schema.changes_metadata:
            # Autograd counts the write on the outermost wrapper alone.
            targets = schema.targets(tuple(inner_args), inner_kwargs)
            written = [t for t in targets if is_wrapper(t) and not is_traced(t)]
            torch.autograd.graph.increment_version(written)
        if len(schema.returned) == 1 and schema.returned[0]:
            return schema.get(schema.returned[0], args, kwargs)
        if len(schema.returned) > 1:
            return tuple(
                schema.get(back, args, kwargs) if back else rewrapped(spec, item, statics, found)
                for back, item in zip(schema.returned, out, strict=True)
            )
    elif schema.is_view:
        base = args[0]
        if base is not first:
            return out
        if type(out) is Tensor:
            return wrap_transparent(spec, out, statics)
        return map_tensors(lambda t: as_view_of(wrap_transparent(spec, t, statics), base), out)
    elif type(out) is Tensor and can_wrap(out):
        return wrap_transparent(spec, out, statics)
    return rewrapped(spec, out, statics, found)


def _unwrap(spec: WrapperSpec, value: Any, found: list[WrapperBase]) -> Any:
    def inner(t: Tensor) -> Tensor:
        if isinstance(t, WrapperBase) and t._sk_spec is spec:
            found.append(t)
            return inner_of(t)
        return t

    return map_tensors(inner, value)


def rewrapped(
    spec: WrapperSpec, out: Any, statics: Mapping[str, Any], found: Sequence[WrapperBase]
) -> Any:
    """Wraps each tensor in `out`, except a sparse, nested or quantized one, which cannot be."""

    def one(t: Tensor) -> Tensor:
        if not can_wrap(t):
            return t
        w = wrap_transparent(spec, t, statics)
        # An encoded operand's fields had this class too, and the result is to have it only once.
        if has_layer(t, spec) and not any(has_layer(inner_of(f), spec) for f in found):
            again = move_outermost(t, spec)
            w = wrap_transparent(spec, inner_of(again), merged_statics([w, again], "an operator"))
        return w

    return map_tensors(one, out)


def merged_statics(wrappers: Sequence[WrapperBase], op: object) -> Mapping[str, Any]:
    """The static fields of a result, from operands of one class."""
    w: Any = wrappers[0]
    spec = w._sk_spec
    for other in wrappers[1:]:
        ours, theirs = static_fields(w), static_fields(other)
        name = next((n for n in ours if not fields.equal(ours[n], theirs[n])), None)
        if name is None:
            continue
        if not spec.defines("merge"):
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
        w = with_fields(w, changes)
    return w.__dict__


def has_layer(t: object, spec: WrapperSpec) -> bool:
    return any(layer._sk_spec is spec for layer in iter_layers(t))


def order_of(spec: WrapperSpec) -> tuple[str, int]:
    """Where transparent classes meet, the one that sorts first ends up outermost."""
    return registry.name_of(spec.cls), id(spec)


def sort_layers(t: Tensor, key: Callable[[WrapperSpec], Any] = order_of) -> Any:
    layers = sorted(transparent_layers(t), key=lambda layer: key(layer._sk_spec))
    if all(a is b for a, b in zip(layers, iter_layers(t), strict=False)):
        return t
    return wrap_like(unwrap_transparent(t), layers)


def move_outermost(t: Tensor, spec: WrapperSpec) -> Any:
    """`t` with its layer of this class, if it has one, moved to the outside."""
    return sort_layers(t, lambda other: other is not spec)
