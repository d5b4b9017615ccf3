"""The resolution order, and the two handlers through which torch enters it.

A call goes down `STEPS` until one returns something other than NotImplemented. The steps that apply
to a class and an operator are found once, and kept in the class's `routes`.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ... import _compat
from ..._core.op_schema import Args, Kwargs, OpSchema, schema_of
from ..._core.pytree import tensors_in
from ..._core.rules import name_of
from ..._core.type_errors import pending, raise_swallowed, record
from ...errors import DispatchError
from .. import transparent
from ..encoded import fallback, structural_ops
from ..spec import WrapperSpec, clear_routes
from ..wrapper_base import WrapperBase, inner_of, is_traced, is_wrapper, tensor_fields
from . import function_steps, operator_steps, rule_call
from .operator_steps import METADATA_OPS, as_outermost
from .overload_matching import is_replaced_early, may_have_rule
from .rule_table import LINEAR, PRODUCTS, RULES, has_rule_for_operator


class Stage(enum.Enum):
    # In `__torch_function__`. A step runs as `run(function, types, args, kwargs)`.
    FUNCTION = enum.auto()
    # The rest are in `__torch_dispatch__`, and run as `run(spec, schema, args, kwargs)`.
    # These are for the class that torch called.
    EARLY = enum.auto()
    # These give what the general steps would, and are skipped if two wrapper classes meet.
    FAST = enum.auto()
    # These are for the class that `_run_general_steps` chooses among the operands.
    GENERAL = enum.auto()


class Step(NamedTuple):
    name: str
    stage: Stage
    # It is asked with a class's spec and the operator's schema, or else the function.
    applies: Callable[[WrapperSpec, Any], object]
    run: Callable[..., Any]


def _is_customized(spec: WrapperSpec, schema: OpSchema) -> bool:
    return has_rule_for_operator(spec, schema.op) or spec.defines("dispatch")


def _only_unwraps(spec: WrapperSpec, schema: OpSchema) -> bool:
    # A differentiable rule may have saved the inner tensor, so a write has to be counted.
    special = schema.decompose or schema.is_foreach or (schema.written and spec.has_torch_function)
    return spec.transparent and not special and not _is_customized(spec, schema)


def _is_plain_update(spec: WrapperSpec, schema: OpSchema) -> bool:
    plain = spec.transparent and not (spec.has_rules or spec.runs_operators)
    return plain and schema.is_foreach and not schema.returned


def _may_find_rule(spec: WrapperSpec, schema: OpSchema, key: object) -> object:
    # Encoded classes are not unwrapped one by one, so the rules of all of them compete at once.
    return RULES.rules(key) and (not spec.transparent or has_rule_for_operator(spec, schema.op))


FUNCTION, EARLY, FAST, GENERAL = Stage
# fmt: off
STEPS: tuple[Step, ...] = (
    Step("cached rule", FUNCTION,
         lambda spec, f: not spec.transparent and may_have_rule(f), function_steps.cached_rule),
    Step("function rule", FUNCTION, lambda _, f: may_have_rule(f), function_steps.rule),
    Step("inner subclass", FUNCTION,
         lambda _, f: is_replaced_early(f), function_steps.inner_subclass),
    Step("redispatch", FUNCTION, lambda *_: True, function_steps.redispatch),

    Step("metadata", EARLY,
         lambda _, schema: schema.qualified_name in METADATA_OPS, operator_steps.metadata),
    Step("optimizer update", FAST, _is_plain_update, operator_steps.foreach_in_place),
    Step("unwrap only", FAST, _only_unwraps, transparent.run),

    Step("split foreach", GENERAL,
         lambda _, schema: schema.is_foreach, operator_steps.split_foreach),
    Step("rule", GENERAL,
         lambda spec, schema: _may_find_rule(spec, schema, schema.op),
         as_outermost(rule_call.operator_rule)),
    Step("linear rule", GENERAL,
         lambda spec, schema: id(schema.op) in PRODUCTS and _may_find_rule(spec, schema, LINEAR),
         as_outermost(rule_call.linear_rule)),
    Step("structural", GENERAL, lambda spec, _: not spec.transparent, structural_ops.run),
    Step("decomposition", GENERAL, lambda _, schema: schema.decompose, operator_steps.decompose),
    Step("dispatch hook", GENERAL,
         lambda spec, _: spec.transparent and spec.defines("dispatch"),
         as_outermost(rule_call.dispatch_hook)),
    Step("unwrap", GENERAL, lambda spec, _: spec.transparent, as_outermost(transparent.run)),
    Step("dense fallback", GENERAL, lambda spec, _: not spec.transparent, fallback.run),
)
# fmt: on


def register_steps(*steps: Step, before: str) -> None:
    """How an `interop` module adds to the table."""
    global STEPS
    index = [step.name for step in STEPS].index(before)
    STEPS = (*STEPS[:index], *steps, *STEPS[index:])
    clear_routes()


def _filtered(spec: WrapperSpec, target: object, *stages: Stage) -> tuple[Any, ...]:
    return tuple(step.run for step in STEPS if step.stage in stages and step.applies(spec, target))


def _new_route(spec: WrapperSpec, op: Any) -> Any:
    """The schema, the first steps for this class alone and among others, and the general steps."""
    if not isinstance(op, _compat.OpOverload):
        raise DispatchError(
            f"{spec.name} cannot be an operand of the higher-order operator {op}.\n"
            "Call sk.materialize on it first."
        )
    schema = schema_of(op)
    stages = (EARLY, FAST), (EARLY,), (GENERAL,)
    route = spec.routes[id(op)] = schema, *(_filtered(spec, schema, *each) for each in stages)
    return route


# After a graph break, dynamo would otherwise compile these two frames as if they were the user's.
@_compat.never_compiled(callees=True)
def torch_function(
    cls: type[WrapperBase], function: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
) -> Any:
    if pending.entry:
        raise_swallowed()
    spec = cls._sk_spec
    steps = spec.function_routes.get(function)
    if steps is None:
        steps = spec.function_routes[function] = _filtered(spec, function, FUNCTION)
    try:
        for run in steps:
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
    spec, kwargs = cls._sk_spec, kwargs or {}
    schema, steps, among_others, _ = spec.routes.get(id(op)) or _new_route(spec, op)
    if len(types) > 1:
        for other in types:
            if getattr(other, "_sk_spec", spec) is not spec:
                steps = among_others
    try:
        for run in steps:
            if (out := run(spec, schema, args, kwargs)) is not NotImplemented:
                return out
        return _run_general_steps(spec, schema, args, kwargs)
    except TypeError as error:
        record(op, error)
        raise


def _run_general_steps(spec: WrapperSpec, schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    # Transparent classes are unwrapped first, one at a time. Those with a rule for this operator
    # are unwrapped last, so that the rule sees every operand of its class.
    if outer := transparent.outer_classes(tensors_in(args, kwargs)):
        spec = min(
            outer, key=lambda each: (_is_customized(each, schema), transparent.order_of(each))
        )
    if schema.written and not schema.changes_metadata:
        _increment_field_versions(schema.targets(args, kwargs))
    # Rules and `materialize` may conjugate, which does nothing while these keys are off.
    with _compat.enable_conj_neg_keys():
        for run in (spec.routes.get(id(schema.op)) or _new_route(spec, schema.op))[-1]:
            if (out := run(spec, schema, args, kwargs)) is not NotImplemented:
                return out
    return NotImplemented


def _increment_field_versions(targets: list[torch.Tensor]) -> None:
    """Autograd counts a write to a wrapper, but a differentiable rule saved the fields."""
    for w in filter(is_wrapper, targets):
        # A transparent wrapper shares its tensor's counter, unless that is another library's.
        shared = w._sk_spec.transparent and (
            type(inner_of(w)) is torch.Tensor or is_wrapper(inner_of(w))
        )
        if not shared and not is_traced(w):
            torch.autograd.graph.increment_version(list(tensor_fields(w).values()))
