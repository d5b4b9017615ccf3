"""`__torch_function__`, for the rules whose operator is replaced before dispatch could see it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .. import _torch
from ..errors import DispatchError
from ..operators import Args, Kwargs, Plan, map_tensors, tensors_in
from ..rules import arguments_for, name_of
from ..type_errors import pending, raise_swallowed, record
from . import gradients, transparent
from .calls import SHORTCUTS, is_replaced_early, match
from .recomputing import unrecorded_write, with_dense_gradient
from .ruling import LINEAR, RULES, classes_of, has_rule, run_rule, unshared
from .shells import (
    Shell,
    Spec,
    core_of,
    handles_functions_itself,
    is_encoded,
    is_lazy,
    is_wrapper,
    stack_of,
)
from .watching import report

Tensor = torch.Tensor
_NO_KWARGS: Kwargs = {}
_T = torch.ops.aten.t.default


# After a graph break, dynamo would otherwise compile this frame as if it were the user's.
@_torch.never_compiled(callees=True)
def on_function(
    cls: type[Shell], function: Any, types: Any, args: Any = (), kwargs: Kwargs | None = None
) -> Any:
    if pending.entry:
        raise_swallowed()
    try:
        # A layer that only runs forward takes this path, so it makes no call that can be avoided.
        short = None if kwargs else SHORTCUTS[function, *map(type, args)]
        if short and args[short.position]._sk_base is None and _torch.is_plain_eager(args):
            # As inside dispatch, the rule's own operators skip autograd's bookkeeping.
            with _torch.BelowAutograd():
                out = run_rule(short.rule, short.plan, args + short.defaults, _NO_KWARGS)
        else:
            out = _routed(function, args, kwargs or {})
        if out is not NotImplemented:
            return out
        if len(types) > 1 and any(map(handles_functions_itself, types)):
            return NotImplemented
        return _torch.call_skipping_subclass(function, types, args, kwargs or {})
    except TypeError as error:
        record(name_of(function), error)
        raise


def _routed(function: Any, args: Args, kwargs: Kwargs) -> Any:
    call = match(function, args, kwargs)
    # An exported graph keeps the operator, so its rule fires when the graph runs.
    if call is not None and (call[0] is None or not _torch.is_exporting()):
        out = _by_rule(function, args, kwargs, *call)
        if out is not NotImplemented:
            return out
    if not is_replaced_early(function) or _writes(function, kwargs) or _torch.in_func_transform():
        return NotImplemented
    # Another library's class under ours may know the function but not what it is made of.
    for t in filter(is_wrapper, tensors_in(args, kwargs)):
        if handles_functions_itself(type(core_of(t))) and all(map(_can_be_passed, stack_of(t))):
            return _under(t._sk_spec, function, args, kwargs)
    return NotImplemented


def _writes(function: Any, kwargs: Kwargs) -> bool:
    return function.__name__.endswith("_") or bool(kwargs.get("inplace")) or "out" in kwargs


def _can_be_passed(w: Shell) -> bool:
    """Taking a class off hides the call from its operator rules. A fast path is not worth that."""
    return not w._sk_spec.has_rules and w._sk_run is None


def _by_rule(
    function: Any, given: Args, named: Kwargs, plan: Plan | None, args: Args, kwargs: Kwargs
) -> Any:
    key = function if plan is None else plan.op
    operands = list(tensors_in(args, kwargs))
    if plan is not None and not plan.decompose and not _has_differentiable_rule(key, operands):
        return NotImplemented
    # As in export, the graph keeps the operator, and its rule fires when the graph runs.
    if plan is not None and any(map(_torch.is_traced_whole, filter(is_wrapper, operands))):
        return NotImplemented
    cover = _cover(key, operands)
    if key is LINEAR and _is_better_left_to_dispatch(args, operands, cover):
        return NotImplemented
    if _torch.in_func_transform():
        _refuse_transform(function, key, operands)
        return NotImplemented
    if cover is not None:
        return _under(cover, function, given, named)

    lazy = [t for t in operands if is_lazy(t)]
    # A function may write to any of its arguments, and a write to a dense copy is lost.
    if lazy and (_writes(key, kwargs) if plan is None else plan.written or plan.is_view):
        return NotImplemented
    for rule in RULES.candidates(key, classes_of(operands)):
        call = (args, kwargs) if plan is None else arguments_for(rule, plan, args, kwargs)
        if lazy:
            call = map_tensors(lambda t: gradients.decoded(t) if is_lazy(t) else t, call)
        if not gradients.is_recorded(operands):
            out = run_rule(rule, plan, *call)
        elif rule.differentiable and all(map(gradients.can_go_live, _whole(operands))):
            call = map_tensors(lambda t: gradients.live(t) if isinstance(t, Shell) else t, call)
            out = run_rule(rule, plan, *call)
        else:
            out = with_dense_gradient(rule, plan, call, function, given, named)
        if out is not NotImplemented:
            if lazy and plan is not None:
                report(plan, lazy[0])
            # Elsewhere in torch, a Python function such as `split` may return views.
            if plan is None and type(out) is not Tensor and is_replaced_early(function):
                return unshared(out, list(tensors_in(*call)), may_be_operand=True)
            return out
    return NotImplemented


def _has_differentiable_rule(key: object, operands: Sequence[Tensor]) -> bool:
    """That another class has one must not move these operands' rules above autograd."""
    layers = [layer for t in operands for layer in stack_of(t)]
    rules = [rule for rule in RULES.rules(key) if rule.differentiable]
    return any(isinstance(layer, rule.classes) for rule in rules for layer in layers)


def _refuse_transform(function: Any, key: object, operands: Sequence[Tensor]) -> None:
    """An encoded wrapper's rule is a short cut to its dense result; no other may be left out."""
    for layer in (layer for t in operands for layer in stack_of(t)):
        if layer._sk_spec.transparent and has_rule(layer._sk_spec, key):
            raise DispatchError(
                f"torch.func cannot transform {name_of(function)} through the rule of "
                f"{layer._sk_spec.name}.\nGive the rule to the ATen operators that it is made of."
            )


def _whole(operands: Sequence[Tensor]) -> list[Shell]:
    return [t for t in operands if isinstance(t, Shell) and t._sk_base is None]


def _cover(key: object, operands: Sequence[Tensor]) -> Spec | None:
    """A transparent class that hides a rule for this call, and can be taken off to reach it."""
    for t in operands:
        if isinstance(t, Shell) and t._sk_spec.transparent and not has_rule(t._sk_spec, key):
            for layer in stack_of(t):
                ruled = has_rule(layer._sk_spec, key)
                if ruled and (_can_be_passed(t) or layer._sk_spec.transparent):
                    return t._sk_spec
    return None


def _under(spec: Spec, function: Any, args: Args, kwargs: Kwargs) -> Any:
    found: dict[int, tuple[Tensor, Shell]] = {}

    def peel(t: Tensor) -> Tensor:
        if isinstance(t, Shell) and t._sk_spec is spec:
            inner = gradients.peel(t)
            found[id(inner)] = inner, t
            return inner
        return t

    args, kwargs = map_tensors(peel, (args, kwargs))
    statics = transparent.merged([w for _, w in found.values()], name_of(function))
    statics = {name: statics[name] for name in spec.static_names}
    versions = [(t, _torch.version_of(t)) for t, _ in found.values() if t.grad_fn is not None]
    out = function(*args, **kwargs)
    if any(_torch.version_of(t) != version for t, version in versions):
        raise unrecorded_write(function, spec.name)
    return map_tensors(
        lambda t: found[id(t)][1] if id(t) in found else gradients.within(t, spec, statics), out
    )


def _is_better_left_to_dispatch(args: Args, operands: list[Tensor], cover: Spec | None) -> bool:
    """Dispatch finds `linear` again in `t` and `addmm`, below autograd and after autocast."""
    x, weight = core_of(args[0]), core_of(args[1])
    if not is_encoded(weight) or weight._sk_base is not None or weight.dim() != 2:
        return False
    # A mode must see the same operators whether or not autograd is recording.
    if not _torch.user_modes():
        needed = cover is not None or _torch.autocast_is_on() or gradients.is_recorded(operands)
        if not needed or _torch.below_autograd():
            return False
    if is_encoded(x) or has_rule(weight._sk_spec, _T):
        return False
    outer = [t for t in operands if isinstance(t, Shell) and t._sk_spec.transparent]
    if any(
        has_rule(layer._sk_spec, LINEAR)
        for w in outer
        for layer in stack_of(w)
        if layer is not weight
    ):
        return False
    rules = [rule for rule in RULES.rules(LINEAR) if isinstance(weight, rule.classes)]
    followed = any(rule.differentiable for rule in rules) and gradients.can_go_live(weight)
    return not followed
