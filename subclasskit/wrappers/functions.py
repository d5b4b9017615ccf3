"""`__torch_function__`, for the rules whose operator is replaced before dispatch could see it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import _torch
from ..errors import DispatchError
from ..operators import Args, Kwargs, Plan, map_tensors, tensors_in
from ..rules import Rule, arguments_for, name_of
from . import gradients, transparent
from .calls import match
from .ruling import LINEAR, RULES, classes_of, has_rule
from .shells import Shell, Spec, core_of, is_encoded, is_lazy, stack_of
from .watching import report

Tensor = torch.Tensor
_T = torch.ops.aten.t.default


def on_function(
    cls: type[Shell], function: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
) -> Any:
    kwargs = kwargs or {}
    call = match(function, args, kwargs)
    # An exported graph keeps the operator, so its rule fires when the graph runs.
    if call is not None and (call[0] is None or not _torch.is_exporting()):
        out = _by_rule(function, args, kwargs, *call)
        if out is not NotImplemented:
            return out
    if len(types) > 1 and any(map(_handles_functions_itself, types)):
        return NotImplemented
    return _torch.call_skipping_subclass(function, types, args, kwargs)


def _handles_functions_itself(cls: Any) -> bool:
    default = Tensor.__torch_function__.__func__  # type: ignore[attr-defined]
    own = getattr(cls.__torch_function__, "__func__", None) is not default
    return (
        own
        and not issubclass(cls, Shell)
        and cls.__torch_function__ is not _torch.no_torch_function
    )


def _by_rule(
    function: Any, given: Args, named: Kwargs, plan: Plan | None, args: Args, kwargs: Kwargs
) -> Any:
    key = function if plan is None else plan.op
    operands = list(tensors_in(args, kwargs))
    cover = _cover(key, operands)
    if key is LINEAR and _is_better_left_to_dispatch(args, operands, cover):
        return NotImplemented
    if _torch.in_func_transform():
        _refuse_transform(function, key, operands)
        return NotImplemented
    if cover is not None:
        return _under(cover, function, given, named)

    lazy = [t for t in operands if is_lazy(t)]
    if lazy and (plan is None or plan.written or plan.is_view):
        # A function may write to any of its arguments, and a write to a dense copy is lost.
        if plan is not None or key.__name__.endswith("_") or kwargs.get("inplace"):
            return NotImplemented
    for rule in RULES.candidates(key, classes_of(operands)):
        call = (args, kwargs) if plan is None else arguments_for(rule, plan, args, kwargs)
        if lazy:
            call = map_tensors(lambda t: gradients.decoded(t) if is_lazy(t) else t, call)
        if not gradients.is_recorded(operands):
            out = rule.fn(*call[0], **call[1])
        elif rule.differentiable and all(map(gradients.can_go_live, _whole(operands))):
            call = map_tensors(lambda t: gradients.live(t) if isinstance(t, Shell) else t, call)
            out = rule.fn(*call[0], **call[1])
        else:
            out = _with_dense_gradient(rule, call, function, given, named)
        if out is not NotImplemented:
            if lazy and plan is not None:
                report(plan, lazy[0])
            return out
    return NotImplemented


def _refuse_transform(function: Any, key: object, operands: Sequence[Tensor]) -> None:
    """An encoded wrapper's rule is a short cut to its dense result; any other cannot be left out."""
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
            spec = t._sk_spec
            # Taking it off hides the call from its own operator rules. A fast path is not worth that.
            plain = not spec.has_rules and t._sk_run is None
            for layer in stack_of(t):
                if has_rule(layer._sk_spec, key) and (plain or layer._sk_spec.transparent):
                    return spec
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
        raise _unrecorded_write(function, spec.name)
    return map_tensors(
        lambda t: found[id(t)][1] if id(t) in found else gradients.within(t, spec, statics), out
    )


def _unrecorded_write(function: Any, culprit: object) -> DispatchError:
    return DispatchError(
        f"{name_of(function)} wrote to its argument through {culprit}, where autograd cannot "
        "record it.\nUse the form that is not in place, or give the rule to the ATen operator."
    )


def _is_better_left_to_dispatch(args: Args, operands: list[Tensor], cover: Spec | None) -> bool:
    """Dispatch finds `linear` again in `t` and `addmm`, below autograd and after autocast."""
    x, weight = core_of(args[0]), core_of(args[1])
    if not is_encoded(weight) or weight._sk_base is not None or weight.dim() != 2:
        return False
    if cover is None and not _torch.autocast_is_on() and not gradients.is_recorded(operands):
        return False
    if is_encoded(x) or has_rule(weight._sk_spec, _T) or _torch.below_autograd():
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


def _with_dense_gradient(rule: Rule, call: Any, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """The rule's value, with the gradient that the function has without the rule."""
    operands = list(tensors_in(args, kwargs))
    versions = [_torch.version_of(t) for t in operands]
    random_state = _random_state(operands)
    with torch.no_grad():
        out = rule.fn(*call[0], **call[1])
    if out is NotImplemented:
        return out
    written = [t for t, old in zip(operands, versions, strict=True) if _torch.version_of(t) != old]
    if any(t.grad_fn is not None or not t.requires_grad for t in written):
        raise _unrecorded_write(function, rule)
    if written:
        # Only a function that turns autograd off, as `nn.init` does, may write to a leaf.
        return out
    if not all(map(torch.equal, random_state, _random_state(operands))):
        raise DispatchError(
            f"{name_of(function)} drew random numbers in {rule}, so its gradient cannot be found "
            "by running the function again.\nPass differentiable=True, or decline such calls."
        )
    values = list(tensors_in([out], {}))
    blanks = map_tensors(lambda _: _OPERAND, (args, kwargs))
    again = functools.partial(_call_again, function, blanks, _autocast_like_now(operands[0]))
    results = iter(_Value.apply(again, values, *operands))
    return map_tensors(lambda _: next(results), out)


def _random_state(operands: Sequence[Tensor]) -> list[Tensor]:
    if any(map(_torch.is_fake, operands)):
        return []
    with _torch.without_modes():
        devices = {t.device for t in operands if t.device.type not in ("cpu", "meta")}
        others = [torch.get_device_module(d).get_rng_state(d) for d in devices]
        return [torch.get_rng_state(), *others]


def _autocast_like_now(t: Tensor) -> Callable[[], Any]:
    kind = t.device.type
    if not torch.amp.is_autocast_available(kind):
        return contextlib.nullcontext
    dtype, enabled = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
    return functools.partial(torch.autocast, kind, dtype, enabled, False)


# Marks where the tensors were, so that only `save_for_backward` keeps them.
_OPERAND = torch.empty(0, device="meta")


def _call_again(function: Any, blanks: Any, autocast: Any, operands: Sequence[Tensor]) -> Any:
    left = iter(operands)
    args, kwargs = map_tensors(lambda _: next(left), blanks)
    with autocast(), _torch.NoSubclassFunctions():
        return function(*args, **kwargs)


class _Value(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, again: Any, values: list[Tensor], *operands: Tensor) -> Any:
        ctx.again = again
        ctx.save_for_backward(*operands)
        ctx.set_materialize_grads(False)
        return tuple(torch.ops.aten.detach.default(t) for t in values)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        inputs = gradients.recomputable(ctx.saved_tensors, ctx.needs_input_grad[2:])
        with torch.enable_grad():
            outputs = list(tensors_in([ctx.again(inputs)], {}))
        return None, None, *gradients.pull_back(outputs, grads, inputs)
