"""The steps that run above autograd, for rules whose operator dispatch would never see."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ... import _compat
from ..._core.op_schema import Args, Kwargs
from ..._core.pytree import map_tensors, tensors_in
from ..._core.rules import name_of
from ...errors import DispatchError
from .. import autograd, transparent
from ..spec import WrapperSpec
from ..wrapper_base import (
    WrapperBase,
    has_foreign_torch_function,
    is_encoded,
    is_lazy_view,
    is_wrapper,
    iter_layers,
    transparent_layers,
    unwrap_transparent,
)
from .dense_gradient import unrecorded_write
from .overload_matching import find_shortcut, match
from .rule_call import call_rule, try_rules
from .rule_table import LINEAR, RULES, has_rule

Tensor = torch.Tensor
_T = torch.ops.aten.t.default


def cached_rule(function: Any, types: Any, args: Args, kwargs: Kwargs) -> Any:
    """Calls the rule that the types alone select. Inference runs this, so it avoids every call."""
    short = None if kwargs else find_shortcut(function, *map(type, args))
    if not short or args[short.position]._sk_base is not None or not _compat.is_plain_eager(args):
        return NotImplemented
    # As inside dispatch, the rule's own operators skip autograd's bookkeeping.
    with _compat.AutoDispatchBelowADInplaceOrView():
        out = call_rule(short.rule, short.schema, (*args, *short.defaults), kwargs)
    # It is the only rule, so once it has declined there is none left to try.
    return redispatch(function, types, args, kwargs) if out is NotImplemented else out


def function_rule(function: Any, types: Any, given: Args, named: Kwargs) -> Any:
    """Tries the rules of a Python function or a composite operator, and differentiable ones."""
    call = match(function, given, named)
    if call is None:
        return NotImplemented
    schema, args, kwargs = call
    key = function if schema is None else schema.op
    operands = tensors_in(args, kwargs)
    if schema is not None:
        if not schema.decompose and not _has_differentiable_rule(key, operands):
            return NotImplemented
        # An exported or traced graph keeps the operator, so its rule fires when the graph runs.
        wrappers = filter(is_wrapper, operands)
        if _compat.is_exporting() or any(map(_compat.is_tracked_by_make_fx, wrappers)):
            return NotImplemented
    outer = _class_around_rule(key, operands)
    if key is LINEAR and _is_better_left_to_dispatch(args, operands, outer):
        return NotImplemented
    if _compat.in_func_transform():
        _refuse_transform(function, key, operands)
        return NotImplemented
    if outer is not None:
        return _call_unwrapped(outer, function, given, named)
    # A function may write to any of its arguments, and a write to a dense copy is lost.
    if any(map(is_lazy_view, operands)) and (
        _writes(key, kwargs) if schema is None else schema.written or schema.is_view
    ):
        return NotImplemented
    return try_rules(key, schema, args, kwargs, (function, given, named))


def inner_subclass(function: Any, types: Any, args: Args, kwargs: Kwargs) -> Any:
    """Another library's class under ours may know the function but not what it is made of."""
    if _writes(function, kwargs) or _compat.in_func_transform():
        return NotImplemented
    for t in filter(is_wrapper, tensors_in(args, kwargs)):
        foreign = has_foreign_torch_function(type(unwrap_transparent(t)))
        if foreign and all(map(_can_be_unwrapped, iter_layers(t))):
            return _call_unwrapped(t._sk_spec, function, args, kwargs)
    return NotImplemented


def redispatch(function: Any, types: Any, args: Args, kwargs: Kwargs) -> Any:
    """Runs torch's own implementation, unless another library's operand is still to be asked."""
    if len(types) > 1 and any(map(has_foreign_torch_function, types)):
        return NotImplemented
    return _compat.redispatch_function(function, types, args, kwargs)


def _writes(function: Any, kwargs: Kwargs) -> bool:
    return function.__name__.endswith("_") or bool(kwargs.get("inplace")) or "out" in kwargs


def _can_be_unwrapped(w: WrapperBase) -> bool:
    """Unwrapping a class above autograd would hide the call from its operator rules."""
    return not w._sk_spec.has_rules and not w._sk_spec.runs_operators


def _has_differentiable_rule(key: object, operands: Sequence[Tensor]) -> bool:
    """Whether an operand has one. That of an absent class must not move rules above autograd."""
    layers = [layer for t in operands for layer in iter_layers(t)]
    rules = [rule for rule in RULES.rules(key) if rule.differentiable]
    return any(isinstance(layer, rule.classes) for rule in rules for layer in layers)


def _refuse_transform(function: Any, key: object, operands: Sequence[Tensor]) -> None:
    """An encoded wrapper's rule is a short cut to its dense result; no other may be left out."""
    for layer in (layer for t in operands for layer in transparent_layers(t)):
        if has_rule(layer._sk_spec, key):
            raise DispatchError(
                f"torch.func cannot transform {name_of(function)} through the rule of "
                f"{layer._sk_spec.name}.\nGive the rule to the ATen operators that it is made of."
            )


def _class_around_rule(key: object, operands: Sequence[Tensor]) -> WrapperSpec | None:
    """A transparent class that hides a rule for this call, and can be unwrapped to reach it."""
    for t in operands:
        if isinstance(t, WrapperBase) and t._sk_spec.transparent and not has_rule(t._sk_spec, key):
            for layer in iter_layers(t):
                ruled = has_rule(layer._sk_spec, key)
                if ruled and (_can_be_unwrapped(t) or layer._sk_spec.transparent):
                    return t._sk_spec
    return None


def _call_unwrapped(spec: WrapperSpec, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """Calls `function` on the inner tensors of one class, and wraps its results again."""
    found: dict[int, tuple[Tensor, WrapperBase]] = {}

    def unwrap(t: Tensor) -> Tensor:
        if isinstance(t, WrapperBase) and t._sk_spec is spec:
            inner = autograd.unwrap(t)
            found[id(inner)] = inner, t
            return inner
        return t

    args, kwargs = map_tensors(unwrap, (args, kwargs))
    statics = transparent.merged_statics([w for _, w in found.values()], name_of(function))
    statics = {name: statics[name] for name in spec.static_names}
    versions = [(t, _compat.version_of(t)) for t, _ in found.values() if t.grad_fn is not None]
    out = function(*args, **kwargs)
    if any(_compat.version_of(t) != version for t, version in versions):
        raise unrecorded_write(function, spec.name)
    return map_tensors(
        lambda t: found[id(t)][1] if id(t) in found else autograd.with_layer(t, spec, statics), out
    )


def _is_better_left_to_dispatch(
    args: Args, operands: list[Tensor], outer: WrapperSpec | None
) -> bool:
    """Dispatch finds `linear` again in `t` and `addmm`, below autograd and after autocast."""
    x, weight = unwrap_transparent(args[0]), unwrap_transparent(args[1])
    if not is_encoded(weight) or weight._sk_base is not None or weight.dim() != 2:
        return False
    # A mode must see the same operators whether or not autograd is recording.
    if not _compat.user_modes():
        needed = (
            outer is not None or _compat.is_any_autocast_enabled() or autograd.is_recorded(operands)
        )
        if not needed or _compat.below_autograd():
            return False
    if is_encoded(x) or has_rule(weight._sk_spec, _T):
        return False
    layers = [layer for t in operands if transparent_layers(t) for layer in iter_layers(t)]
    if any(layer is not weight and has_rule(layer._sk_spec, LINEAR) for layer in layers):
        return False
    rules = [rule for rule in RULES.rules(LINEAR) if isinstance(weight, rule.classes)]
    followed = any(rule.differentiable for rule in rules) and autograd.can_differentiate_fields(
        weight
    )
    return not followed
