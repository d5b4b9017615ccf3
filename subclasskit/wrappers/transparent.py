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


def unwrap_plain(spec: WrapperSpec, schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    """`unwrap_and_run` for wrappers around plain tensors, which have the same static fields.

    Nearly every operator comes through here, so this makes no call that it can avoid.
    """
    name, names, first, inner_args = spec.inner, spec.static_names, None, []
    call, strided = schema.call_plain, schema.is_simple
    for arg in args:
        if type(arg) is spec.cls or isinstance(arg, WrapperBase):
            state = arg.__dict__
            if first is None:
                first = state
            else:
                for static in names:
                    if state[static] is not first[static]:
                        return NotImplemented
            arg = state[name]
            if type(arg) is not Tensor:
                return NotImplemented
        elif isinstance(arg, Tensor):
            strided = False
            if first is None and type(arg) is not Tensor:
                call = schema.call
        elif first is None:
            call = schema.call
        inner_args.append(arg)
    if first is None:
        return NotImplemented
    if schema.is_view:
        # The tensor inside the view is to share the version counter of that inside the base.
        with _compat.enable_view_tracking():
            out = call(*inner_args, **kwargs)
    elif schema.is_simple:
        out = call(*inner_args, **kwargs) if kwargs else call(*inner_args)
    else:
        with _compat.enable_conj_neg_keys():
            out = call(*inner_args, **kwargs)
    if schema.written:
        return args[0]
    if type(out) is not Tensor or not (strided or can_wrap(out)):
        return rewrapped(spec, out, first, ())
    w = _compat.make_subclass(spec.cls, out)
    state = w.__dict__
    state[name] = out
    for static in names:
        state[static] = first[static]
    return w


def takes_plain(schema: OpSchema) -> bool:
    """Whether each tensor is a positional argument, and a write is to the first and returns it."""
    kinds = schema.types[len(schema.positional) :]
    if schema.has_tensor_lists or schema.changes_metadata or any("Tensor" in k for k in kinds):
        return False
    if schema.is_view:
        return schema.returns_one_tensor and sum("Tensor" in k for k in schema.types) == 1
    return not schema.written or schema.written == schema.returned == schema.names[:1]


def unwrap_and_run(spec: WrapperSpec, schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    found: list[WrapperBase] = []
    inner_args, inner_kwargs = _unwrap(spec, args, found), kwargs and _unwrap(spec, kwargs, found)
    first = found[0]
    statics = merged_statics(found, schema.op) if spec.static_names else first.__dict__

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
        if (
            spec.inner_specs
            and not schema.changes_metadata
            and "running_mean" not in schema.written
        ):
            # Autograd counts the write on the outermost wrapper alone. It counts none to the
            # statistics of batch norm, which it has saved for backward by then.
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
        if all(w.__dict__[name] is other.__dict__[name] for name in spec.static_names):
            continue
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
