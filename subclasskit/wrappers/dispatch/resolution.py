"""The resolution order, and the two handlers through which torch enters it.

A call goes down `STEPS` until one returns something other than NotImplemented. The steps that apply
to a class and an operator are found once, and kept in the class's `routes`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ... import _compat
from ..._core.op_schema import Args, Kwargs, OpSchema, schema_of
from ..._core.pytree import tensors_in
from ..._core.rules import name_of
from ..._core.type_errors import pending, raise_swallowed, record
from ...errors import DispatchError
from ..companions import carrier, inner_classes
from ..encoded import fallback, rowwise_ops, rowwise_writes, structural_ops, views
from ..encoded.locking import Claim
from ..propagating import moves
from ..propagating.decomposition import refuse, refuse_other_class
from ..saved_versions import track_fields
from ..spec import LINEAR, PRODUCTS, RULES, WrapperSpec, clear_routes
from ..transparent import order_of, takes_plain, unwrap_and_run, unwrap_plain
from ..wrapper_base import WrapperBase, inner_of, is_encoded, is_traced, is_wrapper, tensor_fields
from . import dense_linear, steps
from .overload_matching import is_composite, may_have_rule
from .rule_call import core_decomposition, dispatch_hook, linear_rule, operator_rule
from .steps import Run

# This stage is `__torch_function__`, where a step runs as `run(function, types, args, kwargs)`.
ABOVE = "above autograd"
# The rest are `__torch_dispatch__`, where a step runs as `run(spec, schema, args, kwargs)`. Early
# steps are asked of the class that torch called. So are fast ones, which give what the general
# steps would, and are skipped where two wrapper classes meet.
EARLY, FAST = "early", "fast"
# These are asked of the class that `_choose_class` picks among the operands.
GENERAL = "general"
# What `applies` gives for a step that only has a use where the class meets another.
IF_MIXED = "if mixed"
_BACKWARD = torch.Tensor.backward


class Step(NamedTuple):
    name: str
    stage: str
    # It is asked with a class's spec and the operator's schema, or else the function.
    applies: Callable[[WrapperSpec, Any], object]
    run: Callable[..., Any]
    # Whether it needs its class outermost on each operand, where transparent classes meet.
    reorders: bool = False


@dataclasses.dataclass(frozen=True, slots=True)
class Route:
    """The `run` of each step that applies to one class and one operator."""

    schema: OpSchema
    early_and_fast: tuple[Run, ...]
    early: tuple[Run, ...]
    general: tuple[Run, ...]
    # The general steps again, for where classes meet, and where two transparent ones do.
    general_mixed: tuple[Run, ...]
    general_outermost: tuple[Run, ...]


def _is_customized(spec: WrapperSpec, schema: OpSchema) -> bool:
    return spec.has_rule_or_linear(schema.op) or spec.defines("dispatch")


def _only_unwraps(spec: WrapperSpec, schema: OpSchema) -> bool:
    # A differentiable rule may have saved the inner tensor, so a write has to be counted.
    special = schema.decompose or schema.is_foreach or (schema.written and spec.has_torch_function)
    return spec.transparent and not special and not _is_customized(spec, schema)


def _may_be_plain(spec: WrapperSpec, schema: OpSchema) -> bool:
    special = spec.runs_operators or (schema.is_view and spec.has_rules)
    return _only_unwraps(spec, schema) and takes_plain(schema) and not special


def _is_plain_update(spec: WrapperSpec, schema: OpSchema) -> bool:
    plain = spec.transparent and not (spec.has_rules or spec.runs_operators)
    return plain and schema.is_foreach and not schema.returned


def _only_aliases(spec: WrapperSpec, schema: OpSchema) -> bool:
    return spec.encoded and schema.op in views.ALIASES and not spec.has_rule(schema.op)


def _tries_rules(spec: WrapperSpec, schema: OpSchema, key: object) -> object:
    if spec.transparent:
        return RULES.rules(key) and spec.has_rule_or_linear(schema.op)
    # Encoded classes are not unwrapped one by one, so the rules of all of them compete at once.
    return spec.has_rule(key) or (RULES.rules(key) and IF_MIXED)


def _may_find_rule(spec: WrapperSpec, schema: OpSchema) -> object:
    return _tries_rules(spec, schema, schema.op)


def _may_be_linear(spec: WrapperSpec, schema: OpSchema) -> object:
    return id(schema.op) in PRODUCTS and _tries_rules(spec, schema, LINEAR)


def _has_hook(spec: WrapperSpec, schema: OpSchema) -> bool:
    return not spec.encoded and spec.defines("dispatch")


def _only_moves(spec: WrapperSpec, schema: OpSchema) -> object:
    return spec.companions and moves.handler_of(schema)


# fmt: off
STEPS: tuple[Step, ...] = (
    # Name                 Stage    For the class `c` and the operator or function `op`
    Step("cached rule",    ABOVE,   lambda c, op: may_have_rule(op),     steps.cached_rule),
    Step("function rule",  ABOVE,   lambda c, op: may_have_rule(op),     steps.function_rule),
    Step("inner subclass", ABOVE,   lambda c, op: is_composite(op),      steps.inner_subclass),
    Step("backward",       ABOVE,   lambda c, op: op is _BACKWARD,       steps.backward),
    Step("redispatch",     ABOVE,   lambda c, op: True,                  steps.redispatch),
    Step("metadata",       EARLY,   steps.is_metadata,                   steps.metadata),
    Step("fast foreach",   FAST,    _is_plain_update,                    steps.foreach_in_place),
    Step("plain unwrap",   FAST,    _may_be_plain,                       unwrap_plain),
    Step("fast unwrap",    FAST,    _only_unwraps,                       unwrap_and_run),
    Step("fast view",      FAST,    _only_aliases,                       views.lazy_view),
    Step("split foreach",  GENERAL, lambda c, op: op.is_foreach,         steps.split_foreach),
    Step("rule",           GENERAL, _may_find_rule,                      operator_rule, True),
    Step("linear rule",    GENERAL, _may_be_linear,                      linear_rule, True),
    Step("autocast copy",  GENERAL, steps.is_cast_for_rules,             steps.autocast_copy),
    Step("row operator",   GENERAL, rowwise_ops.applies,                 rowwise_ops.run),
    Step("row write",      GENERAL, rowwise_writes.applies,              rowwise_writes.run),
    Step("structural",     GENERAL, structural_ops.applies,              structural_ops.run),
    Step("dense linear",   GENERAL, dense_linear.applies,                dense_linear.prepare),
    Step("decomposition",  GENERAL, lambda c, op: op.decompose,          steps.decompose),
    Step("other class",    GENERAL, lambda c, op: c.companions,          refuse_other_class),
    Step("dispatch hook",  GENERAL, _has_hook,                           dispatch_hook, True),
    Step("unwrap",         GENERAL, lambda c, op: c.transparent,         unwrap_and_run, True),
    Step("dense fallback", GENERAL, lambda c, op: c.encoded,             fallback.run),
    Step("move",           GENERAL, _only_moves,                         moves.run),
    Step("core ATen",      GENERAL, lambda c, op: c.companions,          core_decomposition),
    Step("no rule",        GENERAL, lambda c, op: c.companions,          refuse),
)
# fmt: on


def register_steps(*new: Step, before: str) -> None:
    """How an `interop` module adds to the table."""
    global STEPS
    index = [step.name for step in STEPS].index(before)
    STEPS = (*STEPS[:index], *new, *STEPS[index:])
    clear_routes()


def _filtered(spec: WrapperSpec, target: object, stage: str) -> list[Step]:
    return [step for step in STEPS if step.stage == stage and step.applies(spec, target)]


def _new_route(spec: WrapperSpec, op: Any) -> Route:
    if not isinstance(op, _compat.OpOverload):
        raise DispatchError(
            f"{spec.name} cannot be an operand of the higher-order operator {op}.\n"
            "Call sk.materialize on it first."
        )
    schema = schema_of(op)
    early, fast, general = (_filtered(spec, schema, stage) for stage in (EARLY, FAST, GENERAL))
    if schema.is_view and not schema.decompose and (spec.transparent or spec.has_rules):
        fast, general = (
            [s if s.run is unwrap_plain else s._replace(run=steps.aliasing(s.run)) for s in stage]
            for stage in (fast, general)
        )
    route = spec.routes[id(op)] = Route(
        schema,
        tuple(step.run for step in early + fast),
        tuple(step.run for step in early),
        tuple(step.run for step in general if step.applies(spec, schema) is not IF_MIXED),
        tuple(step.run for step in general),
        tuple(steps.outermost(step.run) if step.reorders else step.run for step in general),
    )
    return route


# After a graph break, dynamo would otherwise compile these two frames as if they were the user's.
@_compat.never_compiled(callees=True)
def torch_function(
    cls: type[WrapperBase], function: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
) -> Any:
    if pending.entry:
        raise_swallowed()
    spec = cls._sk_spec
    runs = spec.function_routes.get(function)
    if runs is None:
        runs = spec.function_routes[function] = [s.run for s in _filtered(spec, function, ABOVE)]
    try:
        for run in runs:
            if (out := run(function, types, args, kwargs or {})) is not NotImplemented:
                return out
        return NotImplemented
    except TypeError as error:
        record(name_of(function), error)
        raise


@_compat.never_compiled(callees=True)
def torch_dispatch(
    cls: type[WrapperBase], op: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
) -> Any:
    if pending.entry:
        raise_swallowed()
    spec, kwargs, alone = cls._sk_spec, kwargs or {}, True
    route = spec.routes.get(id(op)) or _new_route(spec, op)
    schema = route.schema
    if len(types) > 1:
        for other in types:
            if getattr(other, "_sk_spec", spec) is not spec:
                alone = False
    try:
        for run in route.early_and_fast if alone else route.early:
            if (out := run(spec, schema, args, kwargs)) is not NotImplemented:
                break
        else:
            spec, runs = (
                (spec, route.general) if alone else _choose_class(spec, schema, args, kwargs)
            )
            if schema.written and not schema.changes_metadata:
                out = _write(runs, spec, schema, args, kwargs)
            else:
                out = _first_result(runs, spec, schema, args, kwargs)
    except TypeError as error:
        record(op, error)
        raise
    if schema.is_foreach and schema.written and not _compat.is_being_traced():
        # These kernels count their own writes, which they cannot do from inside dispatch.
        torch.autograd.graph.increment_version(schema.targets(args, kwargs))
    track_fields(args, not schema.written)
    return out


def _first_result(
    runs: tuple[Run, ...], spec: WrapperSpec, schema: OpSchema, args: Args, kwargs: Kwargs
) -> Any:
    # Rules and `materialize` may conjugate, which does nothing while these keys are off.
    with _compat.enable_conj_neg_keys():
        for run in runs:
            if (out := run(spec, schema, args, kwargs)) is not NotImplemented:
                return out
    return NotImplemented


def _write(
    runs: tuple[Run, ...], spec: WrapperSpec, schema: OpSchema, args: Args, kwargs: Kwargs
) -> Any:
    targets = schema.targets(args, kwargs)
    _increment_field_versions(targets)
    # The fallback takes turns with other threads by itself, but a rule does not.
    if ruled := [t for t in targets if is_encoded(t) and t._sk_spec.has_rule(schema.op)]:
        return Claim(writes=ruled).run(_first_result, runs, spec, schema, args, kwargs)
    return _first_result(runs, spec, schema, args, kwargs)


def _choose_class(
    spec: WrapperSpec, schema: OpSchema, args: Args, kwargs: Kwargs
) -> tuple[WrapperSpec, tuple[Run, ...]]:
    """The class that takes a call in which several meet, and its general steps.

    Transparent classes come first, and are unwrapped one at a time. Those with a rule for this
    operator are unwrapped last, so that the rule sees every operand of its class. Then comes a
    class with companions, to which an encoded operand is a plain one.
    """
    operands = tensors_in(args, kwargs)
    inner = inner_classes(operands)
    wrappers = [w for w in operands if is_wrapper(w) and w._sk_spec not in inner]
    outer = {w._sk_spec for w in wrappers if w._sk_spec.transparent}
    if outer:
        spec = min(outer, key=lambda c: (_is_customized(c, schema), order_of(c)))
    else:
        spec = carrier(wrappers) or spec
    route = spec.routes.get(id(schema.op)) or _new_route(spec, schema.op)
    reorders = len(outer) > 1 and not schema.is_view
    return spec, route.general_outermost if reorders else route.general_mixed


def _increment_field_versions(targets: list[torch.Tensor]) -> None:
    """Autograd counts a write to a wrapper, but a differentiable rule saved the fields."""
    for w in filter(is_wrapper, targets):
        # A transparent wrapper shares its tensor's counter, unless that is another library's.
        inner = inner_of(w) if w._sk_spec.transparent else None
        if type(inner) is not torch.Tensor and not is_wrapper(inner) and not is_traced(w):
            torch.autograd.graph.increment_version(list(tensor_fields(w).values()))
