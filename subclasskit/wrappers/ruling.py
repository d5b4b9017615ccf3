"""The table of wrapper rules, and trying its operator-level ones."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from .. import _torch
from ..errors import DispatchError
from ..operators import Args, Kwargs, Plan, map_tensors, plan_of, tensors_in
from ..rules import Rule, RuleTable, arguments_for
from .dense import is_transposed, transposed, value_of
from .forms import stand_in
from .pieces import leaves
from .shells import (
    Shell,
    Spec,
    as_view_of,
    form_of,
    is_encoded,
    is_lazy,
    is_wrapper,
    rebuilt,
    tensors_of,
    whole,
)
from .structural import UNDECLARED_VIEWS, restrided
from .watching import report

Tensor = torch.Tensor
aten = torch.ops.aten

RULES = RuleTable()
LINEAR = aten.linear.default
# What `F.linear` is replaced by before dispatch sees it, with the position of the weight.
PRODUCTS = {id(aten.mm.default): 1, id(aten.addmm.default): 2, id(aten.bmm.default): 1}


def has_rule(spec: Spec, key: object) -> bool:
    return spec.has_rules and any(issubclass(spec.cls, rule.classes) for rule in RULES.rules(key))


def classes_of(tensors: Iterable[Tensor]) -> tuple[type, ...]:
    """The operands' classes, each at most twice. A lazy view counts as a plain tensor."""
    classes: list[type] = []
    for t in tensors:
        cls: type = type(t)
        if isinstance(t, Shell):
            cls = t._sk_spec.cls if t._sk_base is None else Tensor
        if classes.count(cls) < 2:
            classes.append(cls)
    return tuple(classes)


def apply(plan: Plan, args: Args, kwargs: Kwargs) -> Any:
    """The result of the most specific rule that accepts the call, or NotImplemented."""
    out = _first_accepting(plan, args, kwargs)
    if out is NotImplemented and id(plan.op) in PRODUCTS and RULES.rules(LINEAR):
        return _as_linear(plan, args, kwargs)
    return out


def _first_accepting(plan: Plan, args: Args, kwargs: Kwargs) -> Any:
    if not RULES.rules(plan.op):
        return NotImplemented
    operands = list(tensors_in(args, kwargs))
    present = classes_of(operands)
    if not RULES.ranked(plan.op, present):
        return NotImplemented
    given, lazy = (args, kwargs), [t for t in operands if is_lazy(t)]
    if lazy:
        if any(map(is_lazy, plan.targets(args, kwargs))) or (plan.is_view and is_lazy(args[0])):
            return NotImplemented
        given = map_tensors(lambda t: value_of(t) if is_lazy(t) else t, given)

    for rule in RULES.candidates(plan.op, present):
        out = run_rule(rule, plan, *arguments_for(rule, plan, *given))
        if out is NotImplemented:
            continue
        if lazy:
            report(plan, lazy[0])
        return _as_result(plan, args, kwargs, out)
    return NotImplemented


def apply_dispatch(spec: Spec, plan: Plan, args: Args, kwargs: Kwargs) -> Any:
    """What a transparent class's `dispatch` makes of a call with no rule, or NotImplemented."""
    hook = getattr(spec.cls, "dispatch", None)
    out = NotImplemented if hook is None else hook(plan.op, args, dict(kwargs))
    if out is NotImplemented:
        return out
    return _as_result(plan, args, kwargs, _independent(plan, args, kwargs, out))


def _as_result(plan: Plan, args: Args, kwargs: Kwargs, out: Any) -> Any:
    """A rule's value, aliasing the operands as the operator's schema says."""
    if len(plan.returned) == 1 and plan.returned[0]:
        return plan.get(plan.returned[0], args, kwargs)
    if plan.is_view and plan.decompose is None:
        return _as_views(plan, args, kwargs, out)
    return out


def run_rule(rule: Rule, plan: Plan | None, args: Args, kwargs: Kwargs) -> Any:
    try:
        out = rule.fn(*args, **kwargs)
    except RecursionError as error:
        if not hasattr(error, "__notes__"):
            error.add_note(f"Does {rule} call its own operator? To decline, return NotImplemented.")
        raise
    if out is None and plan is not None and None in plan.returned:
        raise DispatchError(
            f"{plan.op} got None from {rule}.\nReturn the result, or NotImplemented to decline."
        )
    return out if type(out) is Tensor or plan is None else _independent(plan, args, kwargs, out)


def _independent(plan: Plan, args: Args, kwargs: Kwargs, out: Any) -> Any:
    aliases = plan.is_view or plan.written or plan.qualified_name in UNDECLARED_VIEWS
    if aliases or out is NotImplemented:
        return out
    return unshared(out, list(tensors_in(args, kwargs)), may_be_operand=bool(plan.decompose))


def unshared(out: Any, operands: list[Tensor], *, may_be_operand: bool) -> Any:
    """`out` with a copy of each field that is an operand's, so that a write changes only one.

    A function or composite operator, such as dropout in evaluation, may return an operand itself.
    """
    theirs = {_torch.memory_key(leaf) for given in operands for leaf in leaves(given)}

    def apart(t: Tensor) -> Tensor:
        if not isinstance(t, Shell) or (may_be_operand and any(t is given for given in operands)):
            return t
        own = _apart(t, theirs)
        return t.clone() if own is not t and t.grad_fn is not None else own

    return map_tensors(apart, out)


def _apart(t: Tensor, theirs: set[int]) -> Tensor:
    if not isinstance(t, Shell):
        return t.clone() if _torch.memory_key(t) in theirs else t
    held = tensors_of(t)
    fields = {name: _apart(field, theirs) for name, field in held.items()}
    return t if all(fields[name] is held[name] for name in held) else rebuilt(t, fields)


def _as_views(plan: Plan, args: Args, kwargs: Kwargs, out: Any) -> Any:
    """Gives the results of a view rule the strides and the base that such a view has."""
    base = args[0]
    if not is_encoded(base):
        return map_tensors(lambda t: as_view_of(rebuilt(t, {}), base) if is_wrapper(t) else t, out)
    metas = tensors_in([plan.call(stand_in(form_of(base)), *args[1:], **kwargs)], {})

    def as_view(t: Tensor) -> Tensor:
        meta = next(metas)
        if not isinstance(t, Shell):
            return t
        if is_encoded(t) and not is_lazy(t) and t.shape == meta.shape:
            return as_view_of(restrided(t, torch.empty_like(meta).stride()), base)
        return as_view_of(rebuilt(t, {}), base)

    return map_tensors(as_view, out)


def _as_linear(plan: Plan, args: Args, kwargs: Kwargs) -> Any:
    """Takes `x @ w.t()`, in any of its forms, to the rule for `F.linear(x, w)`."""
    position = PRODUCTS[id(plan.op)]
    x, right = args[position - 1 : position + 1]
    bias = args[0] if position == 2 else None
    if not isinstance(right, Shell) or not has_rule(right._sk_spec, LINEAR):
        return NotImplemented
    if any(scale != 1 for scale in kwargs.values()):
        return NotImplemented
    weight = _transposed_from(right)
    if weight is None or (x.dim() == 3 and x.shape[0] != right.shape[0]):
        return NotImplemented
    # `linear` takes one bias for each output; `addmm` takes anything that broadcasts.
    extra = bias is not None and bias.shape != weight.shape[:1]
    out = _first_accepting(plan_of(LINEAR), (x, weight, None if extra else bias), {})
    if extra and out is not NotImplemented:
        return out + bias.expand(out.shape)  # type: ignore[union-attr]
    return out


def _transposed_from(right: Shell) -> Shell | None:
    base, spec = right._sk_base, right._sk_spec
    if base is None:
        # The class has its own transpose, so only the strides can tell that it was taken.
        if right.dim() != 2 or right.stride(0) >= right.stride(1):
            return None
        if not (spec.transparent or has_rule(spec, aten.t.default)):
            return None
        weight: Any = right.t()
        return weight if isinstance(weight, Shell) and not is_lazy(weight) else None
    if right.dim() == 3 and len(base.shape) == 2:
        # `matmul` repeats the weight along the batch when the input cannot be folded.
        form = form_of(right)
        repeated = form.stride[0] == 0 or form.shape[0] == 1
        matrix = form._replace(shape=form.shape[1:], stride=form.stride[1:])
        return whole(right) if repeated and matrix == transposed(base) else None
    return whole(right) if is_transposed(right) else None
