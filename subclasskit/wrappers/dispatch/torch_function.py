"""`__torch_function__`, for the rules whose operator is replaced before dispatch could see it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ... import _compat
from ..._core.op_schema import Args, Kwargs, OpSchema
from ..._core.protocols import OperatorRunner
from ..._core.pytree import map_tensors, tensors_in
from ..._core.rules import arguments_for, name_of
from ..._core.type_errors import pending, raise_swallowed, record
from ...errors import DispatchError
from .. import autograd, transparent
from ..encoded.fallback_tracking import report
from ..wrapper_base import (
    WrapperBase,
    WrapperSpec,
    handles_functions_itself,
    is_encoded,
    is_lazy_view,
    is_wrapper,
    iter_layers,
    unwrap_transparent,
)
from .dense_gradient import unrecorded_write, with_dense_gradient
from .overload_matching import SHORTCUTS, is_replaced_early, match
from .rule_call import LINEAR, RULES, classes_of, has_rule, run_rule, unshared

Tensor = torch.Tensor
_NO_KWARGS: Kwargs = {}
_T = torch.ops.aten.t.default


# After a graph break, dynamo would otherwise compile this frame as if it were the user's.
@_compat.never_compiled(callees=True)
def on_function(
    cls: type[WrapperBase], function: Any, types: Any, args: Any = (), kwargs: Kwargs | None = None
) -> Any:
    if pending.entry:
        raise_swallowed()
    try:
        # A layer that only runs forward takes this path, so it makes no call that can be avoided.
        short = None if kwargs else SHORTCUTS[function, *map(type, args)]
        if short and args[short.position]._sk_base is None and _compat.is_plain_eager(args):
            # As inside dispatch, the rule's own operators skip autograd's bookkeeping.
            with _compat.AutoDispatchBelowADInplaceOrView():
                out = run_rule(short.rule, short.schema, args + short.defaults, _NO_KWARGS)
        else:
            out = _routed(function, args, kwargs or {})
        if out is not NotImplemented:
            return out
        if len(types) > 1 and any(map(handles_functions_itself, types)):
            return NotImplemented
        return _compat.redispatch_function(function, types, args, kwargs or {})
    except TypeError as error:
        record(name_of(function), error)
        raise


def _routed(function: Any, args: Args, kwargs: Kwargs) -> Any:
    call = match(function, args, kwargs)
    # An exported graph keeps the operator, so its rule fires when the graph runs.
    if call is not None and (call[0] is None or not _compat.is_exporting()):
        out = _by_rule(function, args, kwargs, *call)
        if out is not NotImplemented:
            return out
    if not is_replaced_early(function) or _writes(function, kwargs) or _compat.in_func_transform():
        return NotImplemented
    # Another library's class under ours may know the function but not what it is made of.
    for t in filter(is_wrapper, tensors_in(args, kwargs)):
        if handles_functions_itself(type(unwrap_transparent(t))) and all(
            map(_can_be_passed, iter_layers(t))
        ):
            return _under(t._sk_spec, function, args, kwargs)
    return NotImplemented


def _writes(function: Any, kwargs: Kwargs) -> bool:
    return function.__name__.endswith("_") or bool(kwargs.get("inplace")) or "out" in kwargs


def _can_be_passed(w: WrapperBase) -> bool:
    """Taking a class off hides the call from its operator rules. A fast path is not worth that."""
    return not w._sk_spec.has_rules and not isinstance(w, OperatorRunner)


def _by_rule(
    function: Any, given: Args, named: Kwargs, schema: OpSchema | None, args: Args, kwargs: Kwargs
) -> Any:
    key = function if schema is None else schema.op
    operands = tensors_in(args, kwargs)
    if schema is not None and not schema.decompose and not _has_differentiable_rule(key, operands):
        return NotImplemented
    # As in export, the graph keeps the operator, and its rule fires when the graph runs.
    if schema is not None and any(map(_compat.is_tracked_by_make_fx, filter(is_wrapper, operands))):
        return NotImplemented
    cover = _cover(key, operands)
    if key is LINEAR and _is_better_left_to_dispatch(args, operands, cover):
        return NotImplemented
    if _compat.in_func_transform():
        _refuse_transform(function, key, operands)
        return NotImplemented
    if cover is not None:
        return _under(cover, function, given, named)

    lazy = [t for t in operands if is_lazy_view(t)]
    # A function may write to any of its arguments, and a write to a dense copy is lost.
    if lazy and (_writes(key, kwargs) if schema is None else schema.written or schema.is_view):
        return NotImplemented
    for rule in RULES.candidates(key, classes_of(operands)):
        call = (args, kwargs) if schema is None else arguments_for(rule, schema, args, kwargs)
        if lazy:
            call = map_tensors(lambda t: autograd.decoded(t) if is_lazy_view(t) else t, call)
        if not autograd.is_recorded(operands):
            out = run_rule(rule, schema, *call)
        elif rule.differentiable and all(map(autograd.can_go_live, _whole(operands))):
            call = map_tensors(
                lambda t: autograd.live(t) if isinstance(t, WrapperBase) else t, call
            )
            out = run_rule(rule, schema, *call)
        else:
            out = with_dense_gradient(rule, schema, call, function, given, named)
        if out is not NotImplemented:
            if lazy and schema is not None:
                report(schema, lazy[0])
            # Elsewhere in torch, a Python function such as `split` may return views.
            if schema is None and type(out) is not Tensor and is_replaced_early(function):
                return unshared(out, tensors_in(*call), may_be_operand=True)
            return out
    return NotImplemented


def _has_differentiable_rule(key: object, operands: Sequence[Tensor]) -> bool:
    """That another class has one must not move these operands' rules above autograd."""
    layers = [layer for t in operands for layer in iter_layers(t)]
    rules = [rule for rule in RULES.rules(key) if rule.differentiable]
    return any(isinstance(layer, rule.classes) for rule in rules for layer in layers)


def _refuse_transform(function: Any, key: object, operands: Sequence[Tensor]) -> None:
    """An encoded wrapper's rule is a short cut to its dense result; no other may be left out."""
    for layer in (layer for t in operands for layer in iter_layers(t)):
        if layer._sk_spec.transparent and has_rule(layer._sk_spec, key):
            raise DispatchError(
                f"torch.func cannot transform {name_of(function)} through the rule of "
                f"{layer._sk_spec.name}.\nGive the rule to the ATen operators that it is made of."
            )


def _whole(operands: Sequence[Tensor]) -> list[WrapperBase]:
    return [t for t in operands if isinstance(t, WrapperBase) and t._sk_base is None]


def _cover(key: object, operands: Sequence[Tensor]) -> WrapperSpec | None:
    """A transparent class that hides a rule for this call, and can be taken off to reach it."""
    for t in operands:
        if isinstance(t, WrapperBase) and t._sk_spec.transparent and not has_rule(t._sk_spec, key):
            for layer in iter_layers(t):
                ruled = has_rule(layer._sk_spec, key)
                if ruled and (_can_be_passed(t) or layer._sk_spec.transparent):
                    return t._sk_spec
    return None


def _under(spec: WrapperSpec, function: Any, args: Args, kwargs: Kwargs) -> Any:
    found: dict[int, tuple[Tensor, WrapperBase]] = {}

    def peel(t: Tensor) -> Tensor:
        if isinstance(t, WrapperBase) and t._sk_spec is spec:
            inner = autograd.peel(t)
            found[id(inner)] = inner, t
            return inner
        return t

    args, kwargs = map_tensors(peel, (args, kwargs))
    statics = transparent.merged([w for _, w in found.values()], name_of(function))
    statics = {name: statics[name] for name in spec.static_names}
    versions = [(t, _compat.version_of(t)) for t, _ in found.values() if t.grad_fn is not None]
    out = function(*args, **kwargs)
    if any(_compat.version_of(t) != version for t, version in versions):
        raise unrecorded_write(function, spec.name)
    return map_tensors(
        lambda t: found[id(t)][1] if id(t) in found else autograd.within(t, spec, statics), out
    )


def _is_better_left_to_dispatch(
    args: Args, operands: list[Tensor], cover: WrapperSpec | None
) -> bool:
    """Dispatch finds `linear` again in `t` and `addmm`, below autograd and after autocast."""
    x, weight = unwrap_transparent(args[0]), unwrap_transparent(args[1])
    if not is_encoded(weight) or weight._sk_base is not None or weight.dim() != 2:
        return False
    # A mode must see the same operators whether or not autograd is recording.
    if not _compat.user_modes():
        needed = (
            cover is not None or _compat.is_any_autocast_enabled() or autograd.is_recorded(operands)
        )
        if not needed or _compat.below_autograd():
            return False
    if is_encoded(x) or has_rule(weight._sk_spec, _T):
        return False
    outer = [t for t in operands if isinstance(t, WrapperBase) and t._sk_spec.transparent]
    if any(
        has_rule(layer._sk_spec, LINEAR)
        for w in outer
        for layer in iter_layers(w)
        if layer is not weight
    ):
        return False
    rules = [rule for rule in RULES.rules(LINEAR) if isinstance(weight, rule.classes)]
    followed = any(rule.differentiable for rule in rules) and autograd.can_go_live(weight)
    return not followed
