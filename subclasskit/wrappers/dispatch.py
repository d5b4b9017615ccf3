"""`__torch_dispatch__` for every wrapper.

The order is: the most specific rule; a transparent wrapper's own `dispatch`, then its inner
tensors; the structural operators; decomposition; the dense fallback.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .. import _torch
from ..errors import DispatchError
from ..operators import Args, Kwargs, Plan, map_tensors, plan_of, tensors_in
from ..type_errors import pending, raise_swallowed, record
from . import collectives, fallback, ruling, structural, transparent
from .ruling import has_rule
from .shells import (
    Shell,
    Spec,
    core_of,
    inner_of,
    is_encoded,
    is_traced,
    is_wrapper,
    stack_of,
    statics_of,
    tensors_of,
)

Tensor = torch.Tensor
Route = Callable[[Spec, Plan, Args, Kwargs], Any]
_NO_KWARGS: Kwargs = {}


# After a graph break, dynamo would otherwise compile this frame as if it were the user's.
@_torch.never_compiled(callees=True)
def dispatch(
    cls: type[Shell], op: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
) -> Any:
    if pending.entry:
        raise_swallowed()
    spec = cls._sk_spec
    route, plan = spec.routes.get(id(op)) or _route(spec, op)
    if len(types) > 1 and route is transparent.run:
        for other in types:
            if getattr(other, "_sk_spec", spec) is not spec:
                route = _resolve
    try:
        return route(spec, plan, args, kwargs or _NO_KWARGS)
    except TypeError as error:
        record(op, error)
        raise


def _route(spec: Spec, op: Any) -> tuple[Route, Plan]:
    if not isinstance(op, _torch.OpOverload):
        raise DispatchError(
            f"{spec.name} cannot be an operand of the higher-order operator {op}.\n"
            "Call sk.materialize on it first."
        )
    plan = plan_of(op)
    ruled = has_rule(spec, op) or (id(op) in ruling.PRODUCTS and has_rule(spec, ruling.LINEAR))
    ruled = ruled or hasattr(spec.cls, "dispatch")
    direct = spec.transparent and not (ruled or plan.decompose or plan.is_batch)
    direct = direct and not (spec.sees_functions and plan.written)
    route = _ON_METADATA.get(str(op)) or (transparent.run if direct else _resolve)
    if spec.transparent and plan.is_batch and not plan.returned and not spec.has_rules:
        route = _update_batch
    route = collectives.route_for(spec, plan, _resolve) or route
    spec.routes[id(op)] = route, plan
    return route, plan


def _resolve(spec: Spec, plan: Plan, args: Args, kwargs: Kwargs) -> Any:
    wrappers = [t for t in tensors_in(args, kwargs) if isinstance(t, Shell)]
    outer = {w._sk_spec for w in wrappers if w._sk_spec.transparent}
    if plan.written and not plan.changes_metadata:
        _count_writes(plan.targets(args, kwargs))
    # Rules and `materialize` may conjugate, which does nothing while these keys are off.
    with _torch.lazy_bits_honoured():
        if plan.is_batch:
            out = _batch(plan, args, kwargs, wrappers)
            if out is not NotImplemented:
                return out
        if outer:
            return _through_layers(outer, plan, args, kwargs, wrappers)
        out = ruling.apply(plan, args, kwargs)
        if out is NotImplemented:
            out = structural.run(plan, args, kwargs)
        if out is not NotImplemented:
            return out
        if plan.decompose:
            return plan.decompose(*args, **kwargs)
        return fallback.run(plan, args, kwargs)


def _count_writes(targets: list[Tensor]) -> None:
    """Autograd counts a write to a wrapper, but a differentiable rule saved the fields."""
    for w in targets:
        if not isinstance(w, Shell) or is_traced(w):
            continue
        # A transparent wrapper has one count with its tensor, unless that is another library's.
        if not w._sk_spec.transparent or not (
            type(inner_of(w)) is Tensor or is_wrapper(inner_of(w))
        ):
            torch.autograd.graph.increment_version(list(tensors_of(w).values()))


def _through_layers(
    outer: set[Spec], plan: Plan, args: Args, kwargs: Kwargs, wrappers: list[Shell]
) -> Any:
    """Takes off one transparent class. One with a rule goes last, so that it sees all its own."""

    def is_ruled(spec: Spec) -> bool:
        as_linear = id(plan.op) in ruling.PRODUCTS and has_rule(spec, ruling.LINEAR)
        return as_linear or has_rule(spec, plan.op)

    def turn(spec: Spec) -> tuple[bool, tuple[str, int]]:
        return is_ruled(spec) or hasattr(spec.cls, "dispatch"), transparent.order_of(spec)

    spec = min(outer, key=turn)
    given = args, kwargs
    if len(outer) > 1 and not (plan.changes_metadata or plan.has_out or plan.is_view):
        given = map_tensors(lambda t: transparent.raised(t, spec), given)

    out = ruling.apply(plan, *given) if is_ruled(spec) else NotImplemented
    if out is NotImplemented:
        # A class with rules must see the operators that this one is made of, as in training.
        if plan.decompose and (spec.has_rules or plan.is_view or not _ruled_inside(plan, wrappers)):
            return plan.decompose(*args, **kwargs)
        out = ruling.apply_dispatch(spec, plan, *given)
    if out is NotImplemented:
        out = transparent.run(spec, plan, *given)
    if len(outer) == 1 or plan.is_view:
        return out
    if plan.written:
        originals = dict(zip(map(id, tensors_in(*given)), tensors_in(args, kwargs), strict=True))
        return map_tensors(lambda t: originals.get(id(t), t), out)
    return map_tensors(transparent.in_order, out)


def _ruled_inside(plan: Plan, wrappers: list[Shell]) -> bool:
    return any(has_rule(layer._sk_spec, plan.op) for w in wrappers for layer in stack_of(w))


def _update_batch(spec: Spec, plan: Plan, args: Args, kwargs: Kwargs) -> Any:
    """An optimizer's step, in one pass if its wrappers are all alike and around plain tensors."""
    first, peeled = None, []
    for arg in args:
        if isinstance(arg, (list, tuple)):
            arg = list(arg)
            for index, t in enumerate(arg):
                if isinstance(t, Shell):
                    state = t.__dict__
                    first = first or state
                    if t._sk_spec is not spec or type(state[spec.inner]) is not Tensor:
                        return _resolve(spec, plan, args, kwargs)
                    for name in spec.static_names:
                        if state[name] is not first[name]:
                            return _resolve(spec, plan, args, kwargs)
                    arg[index] = state[spec.inner]
        peeled.append(arg)
    if spec.cls._sk_run is not None or any(map(is_wrapper, (*args, *kwargs.values()))):
        return _resolve(spec, plan, args, kwargs)
    with _torch.lazy_bits_honoured():
        return plan.call(*peeled, **kwargs)


def _batch(plan: Plan, args: Args, kwargs: Kwargs, wrappers: list[Shell]) -> Any:
    """Splits a foreach or fused operator, so that each tensor meets its own rules and fields.

    That also keeps no more than one dense copy alive. NotImplemented leaves it in one piece.
    """
    spec, statics = wrappers[0]._sk_spec, statics_of(wrappers[0])
    if _ruled_inside(plan, wrappers):
        out = ruling.apply(plan, args, kwargs) if not spec.transparent else NotImplemented
        if out is not NotImplemented or spec.transparent:
            return out
    lists = [arg for arg in args if isinstance(arg, (list, tuple)) and arg]
    alike = spec.transparent and not spec.has_rules
    alike = alike and all(
        w._sk_spec is spec and all(w.__dict__[name] is value for name, value in statics.items())
        for w in wrappers
    )
    # A result for a plain tensor in the list must stay plain.
    if alike and (plan.written or all(isinstance(t, Shell) for t in lists[0])):
        return NotImplemented
    if plan.loop is not None:
        return plan.loop(*args, **kwargs)
    if len(lists[0]) == 1 or plan.returned:
        return NotImplemented
    for index in range(len(lists[0])):
        one = [arg[index : index + 1] if isinstance(arg, (list, tuple)) else arg for arg in args]
        plan.call(*one, **kwargs)
    return None


def _same_size(spec: Spec, plan: Plan, args: Args, kwargs: Kwargs) -> Any:
    return args[0].shape == args[1].shape


def _can_take_data(spec: Spec, plan: Plan, args: Args, kwargs: Kwargs) -> Any:
    # `plain.data = wrapper` asks this, but only below autograd does the question get here.
    return isinstance(args[0], Shell) or not is_encoded(core_of(args[1]))


def _set_storage(spec: Spec, plan: Plan, args: Args, kwargs: Kwargs) -> Any:
    storage = args[1]
    try:
        storage.data_ptr()
    except RuntimeError as error:
        raise DispatchError(
            f"{plan.op} was given the storage of a wrapper, which holds no data.\n"
            "Pass the wrapper itself, or the storage of one of its fields."
        ) from error
    return _resolve(spec, plan, args, kwargs)


_ON_METADATA: dict[str, Route] = {
    "aten.is_same_size.default": _same_size,
    "aten._has_compatible_shallow_copy_type.default": _can_take_data,
    "aten.set_.source_Storage": _set_storage,
    "aten.set_.source_Storage_storage_offset": _set_storage,
}
