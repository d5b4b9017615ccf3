"""The steps of the resolution order, less those in `rule_call`, `transparent` and `encoded`.

Those that run above autograd come first. They serve rules whose operator dispatch would never see.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ... import _compat
from ..._core.op_schema import Args, Kwargs, OpSchema
from ..._core.pytree import map_tensors, tensors_in
from ..._core.rules import name_of
from ...errors import DispatchError
from .. import autograd
from ..aliases import mark_alias
from ..encoded import structural_ops
from ..encoded.rowwise_views import row_slice
from ..saved_versions import track_fields
from ..spec import LINEAR, RULES, WrapperSpec
from ..transparent import merged_statics, move_outermost, sort_layers
from ..wrapper_base import (
    WrapperBase,
    has_foreign_torch_function,
    is_encoded,
    is_lazy_view,
    is_wrapper,
    iter_layers,
    static_fields,
    transparent_layers,
    unwrap_transparent,
)
from .dense_gradient import unrecorded_write
from .overload_matching import find_shortcut, match
from .rule_call import call_rule, operator_rule, try_rules

Tensor = torch.Tensor
_T = torch.ops.aten.t.default
Run = Callable[[WrapperSpec, OpSchema, Args, Kwargs], Any]


def cached_rule(function: Any, types: Any, args: Args, kwargs: Kwargs) -> Any:
    """Calls the rules that the types alone select. Inference runs this, so it avoids every call."""
    short = None if kwargs else find_shortcut(function, *map(type, args))
    if short is None:
        return NotImplemented
    schema, position, rules = short
    if args[position]._sk_base is not None or not _compat.is_plain_eager(args):
        return NotImplemented
    for rule, defaults in rules:
        if rule.differentiable:
            out = call_rule(rule, schema, (*args, *defaults), kwargs)
        else:
            # As inside dispatch, the rule's own operators skip autograd's bookkeeping.
            with _compat.AutoDispatchBelowADInplaceOrView():
                out = call_rule(rule, schema, (*args, *defaults), kwargs)
            track_fields(args)
        if out is not NotImplemented:
            return out
    return redispatch(function, types, args, kwargs)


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
    if key is LINEAR:
        with _compat.DisableTorchFunctionSubclass():
            if _is_better_left_to_dispatch(args, operands, outer):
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


def backward(function: Any, types: Any, args: Args, kwargs: Kwargs) -> Any:
    """`Tensor.backward`. Redispatching a method turns function rules off until it returns."""

    def body(
        self: Tensor,
        gradient: Any = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        inputs: Any = None,
    ) -> None:
        torch.autograd.backward(self, gradient, retain_graph, create_graph, inputs=inputs)

    return body(*args, **kwargs)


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
    """Only the operands' classes count: another class's rule must not change how theirs run."""
    layers = [layer for t in operands for layer in iter_layers(t)]
    rules = [rule for rule in RULES.rules(key) if rule.differentiable]
    return any(isinstance(layer, rule.classes) for rule in rules for layer in layers)


def _refuse_transform(function: Any, key: object, operands: Sequence[Tensor]) -> None:
    """An encoded wrapper's rule may be skipped, as it gives the dense result. No other may."""
    for layer in (layer for t in operands for layer in transparent_layers(t)):
        if layer._sk_spec.has_rule(key):
            raise DispatchError(
                f"torch.func cannot transform {name_of(function)} through the rule of "
                f"{layer._sk_spec.name}.\nGive the rule to the ATen operators that it is made of."
            )


def _class_around_rule(key: object, operands: Sequence[Tensor]) -> WrapperSpec | None:
    """A transparent class that hides a rule for this call, and can be unwrapped to reach it."""
    for t in operands:
        if isinstance(t, WrapperBase) and t._sk_spec.transparent and not t._sk_spec.has_rule(key):
            for layer in iter_layers(t):
                ruled = layer._sk_spec.has_rule(key)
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
    statics = merged_statics([w for _, w in found.values()], name_of(function))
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
    if not is_encoded(weight) or weight.dim() != 2:
        return False
    if weight._sk_base is not None and row_slice(weight) is None:
        return False
    # A mode must see the same operators whether or not autograd is recording.
    if not _compat.user_modes():
        needed = outer or _compat.is_any_autocast_enabled() or autograd.is_recorded(operands)
        if not needed or _compat.below_autograd():
            return False
    if is_encoded(x) or weight._sk_spec.has_rule(_T):
        return False
    # Dispatch looks only for a rule of the weight's class.
    layers = [layer for t in operands if not is_encoded(t) for layer in iter_layers(t)]
    if any(layer is not weight and layer._sk_spec.has_rule(LINEAR) for layer in layers):
        return False
    rules = [rule for rule in RULES.rules(LINEAR) if isinstance(weight, rule.classes)]
    differentiable = any(rule.differentiable for rule in rules)
    followed = autograd.can_differentiate_fields(weight) or not _compat.in_forward_ad()
    return not (differentiable and followed)


def _any_layer_has_rule(tensors: Sequence[Tensor], op: object) -> bool:
    return any(layer._sk_spec.has_rule(op) for t in tensors for layer in iter_layers(t))


def is_metadata(spec: WrapperSpec, schema: OpSchema) -> bool:
    names = ("aten::is_same_size", "aten::_has_compatible_shallow_copy_type", "aten::set_")
    return schema.qualified_name in names


def metadata(spec: WrapperSpec, schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    """Answers the operators that read no values, and refuses a wrapper's storage as a source."""
    if schema.name == "is_same_size":
        return args[0].shape == args[1].shape
    if schema.name != "set_":
        # `plain.data = wrapper` asks this, but only below autograd does the question get here.
        return is_wrapper(args[0]) or not is_wrapper(unwrap_transparent(args[1]))
    if "Storage" in schema.types:
        try:
            args[1].data_ptr()
        except RuntimeError as error:
            raise DispatchError(
                f"{schema.op} was given the storage of a wrapper, which holds no data.\n"
                "Pass the wrapper itself, or the storage of one of its fields."
            ) from error
    return NotImplemented


def decompose(spec: WrapperSpec, schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    """Runs a composite operator as the operators that it is made of, as autograd would have."""
    # It stays in one piece for an inner rule, unless the outer class has rules for the parts.
    passes_on = spec.transparent and not (spec.has_rules or schema.is_view)
    if passes_on and _any_layer_has_rule(tensors_in(args, kwargs), schema.op):
        return NotImplemented
    return schema.decompose(*args, **kwargs)  # type: ignore[misc]


def outermost(run: Run) -> Run:
    """`run`, with its class moved outermost on each operand, and the results' layers sorted."""

    def step(spec: WrapperSpec, schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
        operands = tensors_in(args, kwargs)
        if not (schema.changes_metadata or schema.has_out):
            args, kwargs = map_tensors(lambda t: move_outermost(t, spec), (args, kwargs))
        out = run(spec, schema, args, kwargs)
        if out is NotImplemented:
            return out
        if not schema.written:
            return map_tensors(sort_layers, out)
        originals = dict(zip(map(id, tensors_in(args, kwargs)), operands, strict=True))
        return map_tensors(lambda t: originals.get(id(t), t), out)

    return step


def aliasing(run: Run) -> Run:
    """`run` for a view operator, with its result tied to the wrapper that it is a view of."""

    def step(spec: WrapperSpec, schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
        base = args[0]
        if not isinstance(base, WrapperBase):
            return run(spec, schema, args, kwargs)
        own = base._sk_spec
        if own.transparent and type(base.__dict__[own.inner]) is Tensor:
            # The tensor inside the view is to share the version counter of that inside the base.
            with _compat.enable_view_tracking():
                out = run(spec, schema, args, kwargs)
        else:
            out = run(spec, schema, args, kwargs)
        # Any other view of another kind of wrapper is a value with static fields of its own.
        same = own.has_rules and (own.encoded or schema.name in ("t", "detach"))
        if same and isinstance(out, WrapperBase):
            mark_alias(out, base)
        return out

    return step


def is_cast_for_rules(spec: WrapperSpec, schema: OpSchema) -> bool:
    return schema.qualified_name == "aten::_to_copy" and spec.has_rules and spec.encoded


def autocast_copy(spec: WrapperSpec, schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    """The cast that autocast makes of an operand, which a rule then takes for the operand."""
    w = args[0]
    if not _compat.in_autocast_block() or _compat.is_being_traced():
        return NotImplemented
    out = structural_ops.run(spec, schema, args, kwargs)
    if is_wrapper(out) and out.dtype != w.dtype and out.device == w.device:
        mark_alias(out, w, cast=True)
    return out


def foreach_in_place(spec: WrapperSpec, schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    """An optimizer's step, in one pass if its wrappers are all alike and around plain tensors."""
    first, unwrapped = None, []
    for arg in args:
        if isinstance(arg, (list, tuple)):
            arg = list(arg)
            for index, t in enumerate(arg):
                if isinstance(t, WrapperBase):
                    state = t.__dict__
                    first = first or state
                    if t._sk_spec is not spec or type(state[spec.inner]) is not Tensor:
                        return NotImplemented
                    for name in spec.static_names:
                        if state[name] is not first[name]:
                            return NotImplemented
                    arg[index] = state[spec.inner]
        unwrapped.append(arg)
    if any(map(is_wrapper, (*args, *kwargs.values()))):
        return NotImplemented
    with _compat.enable_conj_neg_keys():
        return schema.call(*unwrapped, **kwargs)


def split_foreach(spec: WrapperSpec, schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    """Splits a foreach or fused operator, so that each tensor meets its own rules and fields.

    That also keeps no more than one dense copy alive. NotImplemented leaves it in one piece.
    """
    wrappers = list(filter(is_wrapper, tensors_in(args, kwargs)))
    spec, statics = wrappers[0]._sk_spec, static_fields(wrappers[0])
    if _any_layer_has_rule(wrappers, schema.op):
        out = NotImplemented if spec.transparent else operator_rule(spec, schema, args, kwargs)
        if out is not NotImplemented or spec.transparent:
            return out
    lists = [arg for arg in args if isinstance(arg, (list, tuple)) and arg]
    alike = spec.transparent and not spec.has_rules
    alike = alike and all(
        w._sk_spec is spec and all(w.__dict__[name] is value for name, value in statics.items())
        for w in wrappers
    )
    alike = alike and not any(_compat.lacks_foreach(unwrap_transparent(w)) for w in wrappers)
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
