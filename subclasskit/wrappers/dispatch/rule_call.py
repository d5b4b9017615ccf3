"""Trying the rules for a call, from `__torch_function__` and from `__torch_dispatch__`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from ... import _compat
from ..._core.op_schema import Args, Kwargs, OpSchema, schema_of
from ..._core.pytree import leaf_tensors, map_tensors, tensors_in
from ..._core.rules import Rule, arguments_for, name_of
from ...errors import DispatchError
from .. import autograd
from ..aliases import mark_alias, running, writing_through_casts
from ..companions import aligned, inner_classes
from ..encoded.fallback_tracking import report_fallback
from ..encoded.meta_inference import infer, meta_tensor
from ..encoded.rowwise_views import narrowed
from ..encoded.structural_ops import UNDECLARED_VIEWS
from ..encoded.views import is_transposed, transposed, value_of
from ..propagating import decomposition
from ..spec import LINEAR, PRODUCTS, RULES, WrapperSpec
from ..wrapper_base import (
    WrapperBase,
    as_view_of,
    field_values,
    inner_of,
    is_encoded,
    is_lazy_view,
    is_wrapper,
    make_wrapper,
    meta_of,
    set_data_from,
    tensor_fields,
    view_base,
    with_fields,
    with_meta,
)
from .dense_gradient import FunctionCall, warn_not_followed, with_dense_gradient
from .overload_matching import is_composite
from .row_operands import with_row_slices

Tensor = torch.Tensor


def try_rules(
    key: Any,
    schema: OpSchema | None,
    args: Args,
    kwargs: Kwargs,
    above: FunctionCall | None = None,
    dispatched: Args = (),
) -> Any:
    """The result of the most specific rule for `key` that accepts the call, or NotImplemented.

    `schema` is None if `key` is a Python function. `above` is the call as `__torch_function__`
    received it, and None below autograd, where there is no gradient to provide.
    `dispatched` holds the arguments of the operator that the call was recovered from, if any.
    """
    operands = tensors_in(args, kwargs)
    if any(map(is_lazy_view, operands)):
        args, kwargs = with_row_slices(key, schema, args, kwargs)
        operands = tensors_in(args, kwargs)
    present = _classes_of(operands)
    if not RULES.ranked(key, present):
        return NotImplemented
    # A rule reads fields, and those of a lazy view are its base's. So it gets the view's value.
    lazy = [t for t in operands if is_lazy_view(t)]
    if lazy:
        # No copy can replace an operand that the call writes to or returns a view of.
        aliased = schema and (args[:1] if schema.is_view else schema.targets(args, kwargs))
        if any(map(is_lazy_view, aliased or ())):
            return NotImplemented
        dense = autograd.decoded if above else value_of
        args, kwargs = map_tensors(lambda t: dense(t) if is_lazy_view(t) else t, (args, kwargs))

    for rule in RULES.candidates(key, present):
        call = (args, kwargs) if schema is None else arguments_for(rule, schema, args, kwargs)
        if above is None or not autograd.is_recorded(operands):
            out = call_rule(rule, schema, *call)
        else:
            out = _call_recorded(rule, schema, call, above)
        if out is NotImplemented:
            continue
        if rule.differentiable and above is None and _is_missed(tensors_in(dispatched) or operands):
            warn_not_followed(
                rule,
                f"{name_of(key)} was reached below autograd, as a part of another call",
                "Call that operator itself, or give the rule to the function that is called.",
            )
        if lazy and schema is not None:
            report_fallback(schema, lazy[0])
        # Outside `torch.nn.functional`, a Python function such as `split` may return views.
        if schema is None and type(out) is not Tensor and is_composite(key):
            return _unshared(out, tensors_in(*call), may_be_operand=True)
        return out
    return NotImplemented


def _is_missed(operands: list[Tensor]) -> bool:
    """Inside dispatch: whether autograd has recorded the call, in a forward pass."""
    recorded = torch.is_grad_enabled() and any(t.requires_grad for t in operands)
    return recorded and not (_compat.in_backward() or _compat.in_transform())


def _call_recorded(rule: Rule, schema: OpSchema | None, call: Any, above: FunctionCall) -> Any:
    opaque = []

    def differentiable(t: Tensor) -> Tensor:
        if autograd.can_differentiate_fields(t):
            return autograd.with_differentiable_fields(t)
        opaque.append(t)
        return t

    if rule.differentiable:
        call = map_tensors(differentiable, call)
        if not opaque:
            return call_rule(rule, schema, *call)
    run = functools.partial(call_rule, rule, schema, *call)
    return with_dense_gradient(rule, run, above, opaque)


def _classes_of(tensors: list[Tensor]) -> tuple[type, ...]:
    """The operands' classes, each at most twice. A lazy view counts as a plain tensor."""
    classes: list[type] = []
    inner = inner_classes(tensors)
    for t in tensors:
        cls: type = type(t)
        if isinstance(t, WrapperBase):
            cls = t._sk_spec.cls if t._sk_base is None and t._sk_spec not in inner else Tensor
        if classes.count(cls) < 2:
            classes.append(cls)
    return tuple(classes)


def call_rule(rule: Rule, schema: OpSchema | None, args: Args, kwargs: Kwargs) -> Any:
    try:
        out = _run_rule(rule.fn, args, kwargs, schema, args, kwargs)
    except RecursionError as error:
        if not hasattr(error, "__notes__"):
            error.add_note(f"Does {rule} call its own operator? To decline, return NotImplemented.")
        raise
    if type(out) is Tensor or schema is None:
        return out
    if out is None and None in schema.returned:
        raise DispatchError(
            f"{schema.op} got None from {rule}.\nReturn the result, or NotImplemented to decline."
        )
    return _independent(schema, args, kwargs, out)


def _run_rule(
    fn: Any, given: Args, named: Kwargs, schema: OpSchema | None, args: Args, kwargs: Kwargs
) -> Any:
    """`fn(*given, **named)`, which is the user's code for the call with `args` and `kwargs`."""
    if _compat.len_torch_dispatch_stack() and _compat.is_being_traced():
        fn = _compat.real_tensors_as_constants()(fn)
    elif _compat.in_autocast_block():
        fn = writing_through_casts(fn)
    outer, running.call = running.call, (args, kwargs)
    try:
        if schema is not None and schema.written:
            return _run_write(schema, args, kwargs, functools.partial(fn, *given, **named))
        return fn(*given, **named) if named else fn(*given)
    finally:
        running.call = outer


def _run_write(schema: OpSchema, args: Args, kwargs: Kwargs, run: Callable[[], Any]) -> Any:
    """`run()` for an operator that writes, after which a target shows what its fields hold."""
    w = args[0] if schema.changes_metadata else None
    if not isinstance(w, WrapperBase):
        out = run()
        for t in filter(is_wrapper, schema.targets(args, kwargs) if schema.has_out else ()):
            if not t._sk_spec.encoded and meta_of(t) != meta_of(inner_of(t)):
                set_data_from(t, with_fields(t, {}))
        return out

    spec, held, out = w._sk_spec, tensor_fields(w), NotImplemented
    # Views of the wrapper, and the user, may hold the same tensors, and are to keep their shapes.
    w.__dict__.update({name: torch.ops.aten.alias.default(t) for name, t in held.items()})
    try:
        out = run()
    finally:
        if out is NotImplemented:
            w.__dict__.update(held)
    if out is NotImplemented:
        return out
    source = out if is_wrapper(out) and out._sk_spec is spec else w
    if not spec.encoded or source is not w or is_lazy_view(w):
        new = with_fields(source, {})
    else:
        new = make_wrapper(spec, infer(spec, field_values(w)), field_values(w))
        new = with_meta(new, dtype=w.dtype)
    # The change is to this wrapper alone, and not to one that it is a view of.
    call, running.call = running.call, None
    set_data_from(w, new if schema.name in ("set_", "resize_") else as_view_of(new, w))
    running.call = call
    return w


def _independent(schema: OpSchema, args: Args, kwargs: Kwargs, out: Any) -> Any:
    aliases = schema.is_view or schema.written or schema.qualified_name in UNDECLARED_VIEWS
    if aliases or out is NotImplemented:
        return out
    return _unshared(out, tensors_in(args, kwargs), may_be_operand=bool(schema.decompose))


def _unshared(out: Any, operands: list[Tensor], *, may_be_operand: bool) -> Any:
    """`out` with a copy of each field that is an operand's, so that a write changes only one.

    A function or composite operator, such as dropout in evaluation, may return an operand itself.
    """
    theirs = {_compat.memory_key(leaf) for t in operands for leaf in leaf_tensors(t, WrapperBase)}

    def unshare(t: Tensor) -> Tensor:
        if not is_wrapper(t) or (may_be_operand and any(t is given for given in operands)):
            return t
        own = _cloning_shared(t, theirs)
        return autograd.cloned(t) if own is not t and t.grad_fn is not None else own

    return map_tensors(unshare, out)


def _cloning_shared(t: Tensor, theirs: set[int]) -> Tensor:
    if not isinstance(t, WrapperBase):
        return t.clone() if _compat.memory_key(t) in theirs else t
    held = tensor_fields(t)
    fields = {name: _cloning_shared(field, theirs) for name, field in held.items()}
    if all(fields[name] is held[name] for name in held):
        return t
    return with_fields(t, aligned(t._sk_spec, fields) if t._sk_spec.companions else fields)


def operator_rule(spec: WrapperSpec, schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    return _as_result(schema, args, kwargs, try_rules(schema.op, schema, args, kwargs))


def dispatch_hook(spec: WrapperSpec, schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    out = _run_rule(spec.cls.dispatch, (schema.op, args, dict(kwargs)), {}, schema, args, kwargs)
    return _as_result(schema, args, kwargs, _independent(schema, args, kwargs, out))


def core_decomposition(spec: WrapperSpec, schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    # Where there is nothing to compute, a decomposition may return its operand.
    return _independent(schema, args, kwargs, decomposition.decompose(spec, schema, args, kwargs))


def _as_result(schema: OpSchema, args: Args, kwargs: Kwargs, out: Any) -> Any:
    """A rule's value, aliasing the operands as the operator's schema says."""
    if out is NotImplemented:
        return out
    if len(schema.returned) == 1 and schema.returned[0]:
        return schema.get(schema.returned[0], args, kwargs)
    if schema.is_view and schema.decompose is None:
        return _as_views(schema, args, kwargs, out)
    return out


def _as_views(schema: OpSchema, args: Args, kwargs: Kwargs, out: Any) -> Any:
    """Gives the results of a view rule the strides and the base that such a view has."""
    base = args[0]
    on_meta = is_encoded(base) and schema.call(meta_tensor(meta_of(base)), *args[1:], **kwargs)
    metas = iter(tensors_in(on_meta))

    def as_view(t: Tensor) -> Tensor:
        meta = next(metas, None)
        if not isinstance(t, WrapperBase):
            return t
        if meta is not None and is_encoded(t) and not is_lazy_view(t) and t.shape == meta.shape:
            return as_view_of(with_meta(t, stride=torch.empty_like(meta).stride()), base)
        return as_view_of(with_fields(t, {}), base)

    return map_tensors(as_view, out)


def linear_rule(spec: WrapperSpec, schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    """Takes `x @ w.t()`, in any of its forms, to the rule for `F.linear(x, w)`."""
    position = PRODUCTS[id(schema.op)]
    x, right = args[position - 1 : position + 1]
    bias = args[0] if position == 2 else None
    if not isinstance(right, WrapperBase) or not right._sk_spec.has_rule(LINEAR):
        return NotImplemented
    if any(scale != 1 for scale in kwargs.values()):
        return NotImplemented
    part = narrowed(right)
    weight = _transposed_from(part)
    if weight is None or (x.dim() == 3 and x.shape[0] != right.shape[0]):
        return NotImplemented
    mark_alias(weight, right, temporary=part is right and right._sk_base is not None)
    # `linear` takes one bias for each output; `addmm` takes anything that broadcasts.
    extra = bias is not None and bias.shape != weight.shape[:1]
    out = try_rules(LINEAR, schema_of(LINEAR), (x, weight, None if extra else bias), {}, None, args)
    if extra and out is not NotImplemented:
        return out + bias.expand(out.shape)  # type: ignore[union-attr]
    return out


def _transposed_from(right: WrapperBase) -> WrapperBase | None:
    base, spec = right._sk_base, right._sk_spec
    if base is None:
        # The class has its own transpose, so only the strides can tell that it was taken.
        if right.dim() != 2 or right.stride(0) >= right.stride(1):
            return None
        if spec.encoded and not spec.has_rule(torch.ops.aten.t.default):
            return None
        weight: Any = right.t()
        return weight if isinstance(weight, WrapperBase) and not is_lazy_view(weight) else None
    if right.dim() == 3 and len(base.shape) == 2:
        # `matmul` repeats the weight along the batch when the input cannot be folded.
        meta = meta_of(right)
        repeated = meta.stride[0] == 0 or meta.shape[0] == 1
        matrix = meta._replace(shape=meta.shape[1:], stride=meta.stride[1:])
        return view_base(right) if repeated and matrix == transposed(base) else None
    return view_base(right) if is_transposed(right) else None
