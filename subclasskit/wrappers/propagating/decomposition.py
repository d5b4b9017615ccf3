"""Running an operator as the operators that it is made of, and the error if that cannot be done."""

from __future__ import annotations

import functools
import keyword
import threading
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from ... import _compat
from ..._core.op_schema import Args, Kwargs, OpSchema, overloads, schema_of
from ..._core.pytree import tensors_in
from ...errors import DispatchError
from ..companions import inner_classes, nested_specs, propagating_spec, would_drop
from ..encoded.views import value_alone
from ..spec import WrapperSpec
from ..wrapper_base import is_propagating
from .per_field import NUMBER, is_of, require_room, selectors


class _Decomposing(threading.local):
    # The operators whose decompositions are running, outermost first.
    schemas: tuple[OpSchema, ...] = ()


_decomposing = _Decomposing()


def number_source(t: torch.Tensor) -> torch.Tensor:
    """What `item()` and `float()` read: the user has asked for a number, so that is the value's.

    Where torch itself turns an operand into a number, the companions would be lost unnoticed.
    """
    if propagating_spec(t) is None or _decomposing.schemas:
        return t
    return t if any(spec.has_rule(NUMBER) for spec in nested_specs(t)) else value_alone(t)


def decompose(spec: WrapperSpec, schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    """A write becomes the operator that returns its result, and `copy_`. Any other is split."""
    outer = _decomposing.schemas
    if schema in outer or schema.changes_metadata:
        return NotImplemented
    require_room(spec, schema, schema.targets(args, kwargs))
    functional = _functional_form(schema)
    parts: Callable[..., Any] | None
    if functional is not None:
        parts = functools.partial(_compute_and_copy, schema, functional)
    elif (parts := _compat.core_aten_decomposition(schema.op)) is None:
        return NotImplemented
    _decomposing.schemas = (*outer, schema)
    try:
        return parts(*args, **kwargs)
    finally:
        _decomposing.schemas = outer


@functools.cache
def _functional_form(schema: OpSchema) -> OpSchema | None:
    """`add.Tensor` for `add_.Tensor` and `add.out`."""
    in_place = schema.written == schema.names[:1] and schema.name.endswith("_")
    only_out = schema.has_out and set(schema.written).isdisjoint(schema.positional)
    if not (in_place or only_out) or None in schema.returned or not schema.returned:
        return None
    namespace = getattr(torch.ops, schema.op.namespace)
    packet = getattr(namespace, schema.name.removesuffix("_"), None)
    wanted = _signature(schema, () if in_place else schema.written)
    for other in map(schema_of, overloads(packet) or ()):
        if not (other.written or other.is_view) and _signature(other, ()) == wanted:
            return other
    return None


def _signature(schema: OpSchema, without: tuple[str, ...]) -> list[tuple[str | None, str]]:
    """The type of each argument, and the name of one that is passed by name."""
    arguments = zip(schema.names, schema.types, strict=True)
    return [(None if n in schema.positional else n, t) for n, t in arguments if n not in without]


def _compute_and_copy(schema: OpSchema, functional: OpSchema, /, *args: Any, **kwargs: Any) -> Any:
    targets = tensors_in([schema.get(name, args, kwargs) for name in schema.written])
    options = {name: value for name, value in kwargs.items() if name not in schema.written}
    results = tensors_in(functional.call(*args, **options))
    for target, result in zip(targets, results, strict=True):
        fits = schema.has_out or result.shape == target.shape
        if not fits or not torch.can_cast(result.dtype, target.dtype):
            raise DispatchError(
                f"{schema.op} cannot write {result.dtype} of shape {tuple(result.shape)} to "
                f"{target.dtype} of shape {tuple(target.shape)}.\nUse {functional.op} instead."
            )
    for target, result in zip(targets, results, strict=True):
        if result.shape != target.shape:
            target.resize_(result.shape)
        target.copy_(result)
    return targets[0] if len(targets) == 1 else tuple(targets)


def refuse_other_class(spec: WrapperSpec, schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    """Nothing says which of two propagating classes is to hold the other in the result."""
    operands = tensors_in(args, kwargs)
    for other in (t._sk_spec for t in operands if is_propagating(t) and not is_of(t, spec)):
        if other not in inner_classes(operands):
            raise would_drop(
                other,
                f"{schema.op} mixes {spec.name} with {other.name}, and a {spec.name} as its result",
                f"Put the {other.name} in the fields of a {spec.name}, or write a rule for the "
                f"pair with @sk.implements(op, {spec.name}, {other.name}).",
            )
    return NotImplemented


def refuse(spec: WrapperSpec, schema: OpSchema, args: Args, kwargs: Kwargs) -> NoReturn:
    outer = _decomposing.schemas
    op = f"{schema.op}, which is a part of {outer[0].op}," if outer else f"{schema.op},"
    if schema.op is NUMBER:
        raise would_drop(
            spec,
            f"A {spec.name} is used as a number in {outer[0].op if outer else 'a call'}, which",
            "Use an operator that takes a tensor there, or pass `.item()` to keep only the value.",
        )
    hint = "Call sk.materialize first to keep only the value"
    if any(map(propagating_spec, selectors(schema, args, kwargs))):
        hint = "Call sk.materialize on the index or condition first"
    raise would_drop(
        spec,
        f"There is no rule for {op} and running it on the value alone",
        f"{hint}, or write the rule:\n\n{_stub(spec, schema)}",
    )


def _stub(spec: WrapperSpec, schema: OpSchema) -> str:
    names = [f"{name}_" if keyword.iskeyword(name) else name for name in schema.names]
    if names[0] == "self" and "input" not in names:
        names[0] = "input"
    if len(schema.positional) < len(names):
        names.insert(len(schema.positional), "*")
    fields = ", ".join(f"{name}=..." for name in spec.tensor_names)
    return (
        f"@{spec.name}.implements(torch.ops.{schema.op})\n"
        f"def _({', '.join(names)}):\n"
        f"    return {spec.name}({fields})"
    )
