"""`__torch_dispatch__` for every wrapper.

The order is: the most specific rule; a transparent wrapper's own `dispatch`, then its inner
tensors; the structural operators; decomposition; the dense fallback.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ... import _compat
from ..._core.op_schema import Args, Kwargs, OpSchema, schema_of
from ..._core.protocols import OperatorRunner
from ..._core.pytree import map_tensors, tensors_in
from ..._core.type_errors import pending, raise_swallowed, record
from ...errors import DispatchError
from .. import transparent
from ..encoded import fallback, structural_ops
from ..interop import collectives
from ..wrapper_base import (
    WrapperBase,
    WrapperSpec,
    inner_of,
    is_encoded,
    is_traced,
    is_wrapper,
    iter_layers,
    static_fields,
    tensor_fields,
    unwrap_transparent,
)
from . import rule_call
from .rule_call import has_rule

Tensor = torch.Tensor
Route = Callable[[WrapperSpec, OpSchema, Args, Kwargs], Any]
_NO_KWARGS: Kwargs = {}


# After a graph break, dynamo would otherwise compile this frame as if it were the user's.
@_compat.never_compiled(callees=True)
def dispatch(
    cls: type[WrapperBase], op: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
) -> Any:
    if pending.entry:
        raise_swallowed()
    spec = cls._sk_spec
    route, schema = spec.routes.get(id(op)) or _route(spec, op)
    if len(types) > 1 and route is transparent.run:
        for other in types:
            if getattr(other, "_sk_spec", spec) is not spec:
                route = _resolve
    try:
        return route(spec, schema, args, kwargs or _NO_KWARGS)
    except TypeError as error:
        record(op, error)
        raise


def _route(spec: WrapperSpec, op: Any) -> tuple[Route, OpSchema]:
    if not isinstance(op, _compat.OpOverload):
        raise DispatchError(
            f"{spec.name} cannot be an operand of the higher-order operator {op}.\n"
            "Call sk.materialize on it first."
        )
    schema = schema_of(op)
    ruled = has_rule(spec, op) or (
        id(op) in rule_call.PRODUCTS and has_rule(spec, rule_call.LINEAR)
    )
    ruled = ruled or hasattr(spec.cls, "dispatch")
    direct = spec.transparent and not (ruled or schema.decompose or schema.is_foreach)
    direct = direct and not (spec.sees_functions and schema.written)
    route = _ON_METADATA.get(str(op)) or (transparent.run if direct else _resolve)
    if spec.transparent and schema.is_foreach and not schema.returned and not spec.has_rules:
        route = _update_batch
    route = collectives.route_for(spec, schema, _resolve) or route
    spec.routes[id(op)] = route, schema
    return route, schema


def _resolve(spec: WrapperSpec, schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    wrappers = [t for t in tensors_in(args, kwargs) if isinstance(t, WrapperBase)]
    outer = {w._sk_spec for w in wrappers if w._sk_spec.transparent}
    if schema.written and not schema.changes_metadata:
        _count_writes(schema.targets(args, kwargs))
    # Rules and `materialize` may conjugate, which does nothing while these keys are off.
    with _compat.enable_conj_neg_keys():
        if schema.is_foreach:
            out = _batch(schema, args, kwargs, wrappers)
            if out is not NotImplemented:
                return out
        if outer:
            return _through_layers(outer, schema, args, kwargs, wrappers)
        out = rule_call.apply(schema, args, kwargs)
        if out is NotImplemented:
            out = structural_ops.run(schema, args, kwargs)
        if out is not NotImplemented:
            return out
        if schema.decompose:
            return schema.decompose(*args, **kwargs)
        return fallback.run(schema, args, kwargs)


def _count_writes(targets: list[Tensor]) -> None:
    """Autograd counts a write to a wrapper, but a differentiable rule saved the fields."""
    for w in targets:
        if not isinstance(w, WrapperBase) or is_traced(w):
            continue
        # A transparent wrapper has one count with its tensor, unless that is another library's.
        if not w._sk_spec.transparent or not (
            type(inner_of(w)) is Tensor or is_wrapper(inner_of(w))
        ):
            torch.autograd.graph.increment_version(list(tensor_fields(w).values()))


def _through_layers(
    outer: set[WrapperSpec],
    schema: OpSchema,
    args: Args,
    kwargs: Kwargs,
    wrappers: list[WrapperBase],
) -> Any:
    """Takes off one transparent class. One with a rule goes last, so that it sees all its own."""

    def is_ruled(spec: WrapperSpec) -> bool:
        as_linear = id(schema.op) in rule_call.PRODUCTS and has_rule(spec, rule_call.LINEAR)
        return as_linear or has_rule(spec, schema.op)

    def turn(spec: WrapperSpec) -> tuple[bool, tuple[str, int]]:
        return is_ruled(spec) or hasattr(spec.cls, "dispatch"), transparent.order_of(spec)

    spec = min(outer, key=turn)
    given = args, kwargs
    if len(outer) > 1 and not (schema.changes_metadata or schema.has_out or schema.is_view):
        given = map_tensors(lambda t: transparent.move_outermost(t, spec), given)

    out = rule_call.apply(schema, *given) if is_ruled(spec) else NotImplemented
    if out is NotImplemented:
        # A class with rules must see the operators that this one is made of, as in training.
        if schema.decompose and (
            spec.has_rules or schema.is_view or not _ruled_inside(schema, wrappers)
        ):
            return schema.decompose(*args, **kwargs)
        out = rule_call.apply_dispatch(spec, schema, *given)
    if out is NotImplemented:
        out = transparent.run(spec, schema, *given)
    if len(outer) == 1 or schema.is_view:
        return out
    if schema.written:
        originals = dict(zip(map(id, tensors_in(*given)), tensors_in(args, kwargs), strict=True))
        return map_tensors(lambda t: originals.get(id(t), t), out)
    return map_tensors(transparent.sort_layers, out)


def _ruled_inside(schema: OpSchema, wrappers: list[WrapperBase]) -> bool:
    return any(has_rule(layer._sk_spec, schema.op) for w in wrappers for layer in iter_layers(w))


def _update_batch(spec: WrapperSpec, schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    """An optimizer's step, in one pass if its wrappers are all alike and around plain tensors."""
    first, peeled = None, []
    for arg in args:
        if isinstance(arg, (list, tuple)):
            arg = list(arg)
            for index, t in enumerate(arg):
                if isinstance(t, WrapperBase):
                    state = t.__dict__
                    first = first or state
                    if t._sk_spec is not spec or type(state[spec.inner]) is not Tensor:
                        return _resolve(spec, schema, args, kwargs)
                    for name in spec.static_names:
                        if state[name] is not first[name]:
                            return _resolve(spec, schema, args, kwargs)
                    arg[index] = state[spec.inner]
        peeled.append(arg)
    if issubclass(spec.cls, OperatorRunner) or any(map(is_wrapper, (*args, *kwargs.values()))):
        return _resolve(spec, schema, args, kwargs)
    with _compat.enable_conj_neg_keys():
        return schema.call(*peeled, **kwargs)


def _batch(schema: OpSchema, args: Args, kwargs: Kwargs, wrappers: list[WrapperBase]) -> Any:
    """Splits a foreach or fused operator, so that each tensor meets its own rules and fields.

    That also keeps no more than one dense copy alive. NotImplemented leaves it in one piece.
    """
    spec, statics = wrappers[0]._sk_spec, static_fields(wrappers[0])
    if _ruled_inside(schema, wrappers):
        out = rule_call.apply(schema, args, kwargs) if not spec.transparent else NotImplemented
        if out is not NotImplemented or spec.transparent:
            return out
    lists = [arg for arg in args if isinstance(arg, (list, tuple)) and arg]
    alike = spec.transparent and not spec.has_rules
    alike = alike and all(
        w._sk_spec is spec and all(w.__dict__[name] is value for name, value in statics.items())
        for w in wrappers
    )
    # A result for a plain tensor in the list must stay plain.
    if alike and (schema.written or all(isinstance(t, WrapperBase) for t in lists[0])):
        return NotImplemented
    if schema.loop is not None:
        return schema.loop(*args, **kwargs)
    if len(lists[0]) == 1 or schema.returned:
        return NotImplemented
    for index in range(len(lists[0])):
        one = [arg[index : index + 1] if isinstance(arg, (list, tuple)) else arg for arg in args]
        schema.call(*one, **kwargs)
    return None


def _same_size(spec: WrapperSpec, schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    return args[0].shape == args[1].shape


def _can_take_data(spec: WrapperSpec, schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    # `plain.data = wrapper` asks this, but only below autograd does the question get here.
    return isinstance(args[0], WrapperBase) or not is_encoded(unwrap_transparent(args[1]))


def _set_storage(spec: WrapperSpec, schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    storage = args[1]
    try:
        storage.data_ptr()
    except RuntimeError as error:
        raise DispatchError(
            f"{schema.op} was given the storage of a wrapper, which holds no data.\n"
            "Pass the wrapper itself, or the storage of one of its fields."
        ) from error
    return _resolve(spec, schema, args, kwargs)


_ON_METADATA: dict[str, Route] = {
    "aten.is_same_size.default": _same_size,
    "aten._has_compatible_shallow_copy_type.default": _can_take_data,
    "aten.set_.source_Storage": _set_storage,
    "aten.set_.source_Storage_storage_offset": _set_storage,
}
