"""The table of wrapper rules, and trying its operator-level ones."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from ... import _compat
from ..._core.op_schema import Args, Kwargs, OpSchema, schema_of
from ..._core.pytree import map_tensors, tensors_in
from ..._core.rules import Rule, RuleTable, arguments_for
from ...errors import DispatchError
from ..encoded.fallback_tracking import report
from ..encoded.meta_inference import stand_in
from ..encoded.structural_ops import UNDECLARED_VIEWS, restrided
from ..encoded.views import is_transposed, transposed, value_of
from ..interop.resharding import leaves
from ..wrapper_base import (
    WrapperBase,
    WrapperSpec,
    as_view_of,
    is_encoded,
    is_lazy_view,
    is_wrapper,
    meta_of,
    rebuilt,
    tensor_fields,
    view_base,
)

Tensor = torch.Tensor
aten = torch.ops.aten

RULES = RuleTable()
LINEAR = aten.linear.default
# What `F.linear` is replaced by before dispatch sees it, with the position of the weight.
PRODUCTS = {id(aten.mm.default): 1, id(aten.addmm.default): 2, id(aten.bmm.default): 1}


def has_rule(spec: WrapperSpec, key: object) -> bool:
    return spec.has_rules and any(issubclass(spec.cls, rule.classes) for rule in RULES.rules(key))


def classes_of(tensors: Iterable[Tensor]) -> tuple[type, ...]:
    """The operands' classes, each at most twice. A lazy view counts as a plain tensor."""
    classes: list[type] = []
    for t in tensors:
        cls: type = type(t)
        if isinstance(t, WrapperBase):
            cls = t._sk_spec.cls if t._sk_base is None else Tensor
        if classes.count(cls) < 2:
            classes.append(cls)
    return tuple(classes)


def apply(schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    """The result of the most specific rule that accepts the call, or NotImplemented."""
    out = _first_accepting(schema, args, kwargs)
    if out is NotImplemented and id(schema.op) in PRODUCTS and RULES.rules(LINEAR):
        return _as_linear(schema, args, kwargs)
    return out


def _first_accepting(schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    if not RULES.rules(schema.op):
        return NotImplemented
    operands = tensors_in(args, kwargs)
    present = classes_of(operands)
    if not RULES.ranked(schema.op, present):
        return NotImplemented
    given, lazy = (args, kwargs), [t for t in operands if is_lazy_view(t)]
    if lazy:
        if any(map(is_lazy_view, schema.targets(args, kwargs))) or (
            schema.is_view and is_lazy_view(args[0])
        ):
            return NotImplemented
        given = map_tensors(lambda t: value_of(t) if is_lazy_view(t) else t, given)

    for rule in RULES.candidates(schema.op, present):
        out = run_rule(rule, schema, *arguments_for(rule, schema, *given))
        if out is NotImplemented:
            continue
        if lazy:
            report(schema, lazy[0])
        return _as_result(schema, args, kwargs, out)
    return NotImplemented


def apply_dispatch(spec: WrapperSpec, schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    """What a transparent class's `dispatch` makes of a call with no rule, or NotImplemented."""
    hook = getattr(spec.cls, "dispatch", None)
    out = NotImplemented if hook is None else hook(schema.op, args, dict(kwargs))
    if out is NotImplemented:
        return out
    return _as_result(schema, args, kwargs, _independent(schema, args, kwargs, out))


def _as_result(schema: OpSchema, args: Args, kwargs: Kwargs, out: Any) -> Any:
    """A rule's value, aliasing the operands as the operator's schema says."""
    if len(schema.returned) == 1 and schema.returned[0]:
        return schema.get(schema.returned[0], args, kwargs)
    if schema.is_view and schema.decompose is None:
        return _as_views(schema, args, kwargs, out)
    return out


def run_rule(rule: Rule, schema: OpSchema | None, args: Args, kwargs: Kwargs) -> Any:
    try:
        out = rule.fn(*args, **kwargs)
    except RecursionError as error:
        if not hasattr(error, "__notes__"):
            error.add_note(f"Does {rule} call its own operator? To decline, return NotImplemented.")
        raise
    if out is None and schema is not None and None in schema.returned:
        raise DispatchError(
            f"{schema.op} got None from {rule}.\nReturn the result, or NotImplemented to decline."
        )
    return out if type(out) is Tensor or schema is None else _independent(schema, args, kwargs, out)


def _independent(schema: OpSchema, args: Args, kwargs: Kwargs, out: Any) -> Any:
    aliases = schema.is_view or schema.written or schema.qualified_name in UNDECLARED_VIEWS
    if aliases or out is NotImplemented:
        return out
    return unshared(out, tensors_in(args, kwargs), may_be_operand=bool(schema.decompose))


def unshared(out: Any, operands: list[Tensor], *, may_be_operand: bool) -> Any:
    """`out` with a copy of each field that is an operand's, so that a write changes only one.

    A function or composite operator, such as dropout in evaluation, may return an operand itself.
    """
    theirs = {_compat.memory_key(leaf) for given in operands for leaf in leaves(given)}

    def apart(t: Tensor) -> Tensor:
        if not isinstance(t, WrapperBase) or (
            may_be_operand and any(t is given for given in operands)
        ):
            return t
        own = _apart(t, theirs)
        return t.clone() if own is not t and t.grad_fn is not None else own

    return map_tensors(apart, out)


def _apart(t: Tensor, theirs: set[int]) -> Tensor:
    if not isinstance(t, WrapperBase):
        return t.clone() if _compat.memory_key(t) in theirs else t
    held = tensor_fields(t)
    fields = {name: _apart(field, theirs) for name, field in held.items()}
    return t if all(fields[name] is held[name] for name in held) else rebuilt(t, fields)


def _as_views(schema: OpSchema, args: Args, kwargs: Kwargs, out: Any) -> Any:
    """Gives the results of a view rule the strides and the base that such a view has."""
    base = args[0]
    if not is_encoded(base):
        return map_tensors(lambda t: as_view_of(rebuilt(t, {}), base) if is_wrapper(t) else t, out)
    metas = iter(tensors_in(schema.call(stand_in(meta_of(base)), *args[1:], **kwargs)))

    def as_view(t: Tensor) -> Tensor:
        meta = next(metas)
        if not isinstance(t, WrapperBase):
            return t
        if is_encoded(t) and not is_lazy_view(t) and t.shape == meta.shape:
            return as_view_of(restrided(t, torch.empty_like(meta).stride()), base)
        return as_view_of(rebuilt(t, {}), base)

    return map_tensors(as_view, out)


def _as_linear(schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    """Takes `x @ w.t()`, in any of its forms, to the rule for `F.linear(x, w)`."""
    position = PRODUCTS[id(schema.op)]
    x, right = args[position - 1 : position + 1]
    bias = args[0] if position == 2 else None
    if not isinstance(right, WrapperBase) or not has_rule(right._sk_spec, LINEAR):
        return NotImplemented
    if any(scale != 1 for scale in kwargs.values()):
        return NotImplemented
    weight = _transposed_from(right)
    if weight is None or (x.dim() == 3 and x.shape[0] != right.shape[0]):
        return NotImplemented
    # `linear` takes one bias for each output; `addmm` takes anything that broadcasts.
    extra = bias is not None and bias.shape != weight.shape[:1]
    out = _first_accepting(schema_of(LINEAR), (x, weight, None if extra else bias), {})
    if extra and out is not NotImplemented:
        return out + bias.expand(out.shape)  # type: ignore[union-attr]
    return out


def _transposed_from(right: WrapperBase) -> WrapperBase | None:
    base, spec = right._sk_base, right._sk_spec
    if base is None:
        # The class has its own transpose, so only the strides can tell that it was taken.
        if right.dim() != 2 or right.stride(0) >= right.stride(1):
            return None
        if not (spec.transparent or has_rule(spec, aten.t.default)):
            return None
        weight: Any = right.t()
        return weight if isinstance(weight, WrapperBase) and not is_lazy_view(weight) else None
    if right.dim() == 3 and len(base.shape) == 2:
        # `matmul` repeats the weight along the batch when the input cannot be folded.
        form = meta_of(right)
        repeated = form.stride[0] == 0 or form.shape[0] == 1
        matrix = form._replace(shape=form.shape[1:], stride=form.stride[1:])
        return view_base(right) if repeated and matrix == transposed(base) else None
    return view_base(right) if is_transposed(right) else None
