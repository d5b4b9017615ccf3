"""Matching a call of a torch function to the operator or function that has rules for it."""

from __future__ import annotations

import functools
import inspect
from typing import Any, NamedTuple

import torch

from ..._core.op_schema import Args, Kwargs, OpSchema, overloads, schema_of
from ..._core.rules import Rule, arguments_for
from ...errors import DispatchError
from ..spec import RULES, clear_routes
from ..wrapper_base import WrapperBase, has_foreign_torch_function

Tensor = torch.Tensor
Call = tuple[OpSchema | None, Args, Kwargs]


class Shortcut(NamedTuple):
    schema: OpSchema
    # Where the call's one wrapper is. It may be a lazy view, which a rule must not get.
    position: int
    # The rules to try in turn, each with the defaults that it takes after the call's arguments.
    rules: tuple[tuple[Rule, Args], ...]


# Python's operators, with whether the operands are swapped.
_OPERATORS = {
    f"__{prefix}{symbol}__": (name, prefix == "r")
    for symbol, name in {
        "matmul": "matmul",
        "add": "add",
        "sub": "sub",
        "mul": "mul",
        "truediv": "div",
        "pow": "pow",
    }.items()
    for prefix in ("", "r")
}
_ANY_TENSOR = torch.empty(0, device="meta")
_SPELLINGS = {"input": "self", "axis": "dim", "keepdims": "keepdim"}


def is_above_autograd(op: Any, rule: Rule) -> bool:
    """Whether the rule needs `__torch_function__`, as dispatch is too late for it."""
    return rule.differentiable or inspect.isfunction(op) or schema_of(op).decompose is not None


def clear_caches() -> None:
    """Drops all that was worked out from the rules."""
    _candidates.cache_clear()
    find_shortcut.cache_clear()
    clear_routes()


@functools.cache
def find_shortcut(function: Any, *types: type) -> Shortcut | None:
    """The rules for a call with arguments of these types, if the types decide that."""
    ours = [(i, cls._sk_spec) for i, cls in enumerate(types) if issubclass(cls, WrapperBase)]
    if len(ours) != 1 or not all(issubclass(cls, Tensor | None) for cls in types):
        return None
    # Another library's class is asked after the rule declines, which only the general steps allow.
    if any(has_foreign_torch_function(cls) for cls in types if cls is not type(None)):
        return None
    ((position, spec),) = ours
    args = [None if cls is type(None) else _ANY_TENSOR for cls in types]
    schema, bound, named = match(function, args, {}) or (None, (), {})
    if schema is None or spec.transparent or _candidates(function)[1]:
        return None
    if schema.is_view or schema.written:
        return None
    classes = tuple(spec.cls if i == position else cls for i, cls in enumerate(types))
    rules = []
    for rule, *rivals in RULES.ranked(schema.op, classes):
        if rivals or not is_above_autograd(schema.op, rule):
            return None
        try:
            given, by_name = arguments_for(rule, schema, bound, named)
        except DispatchError:
            # It does not take one of the arguments, which `try_rules` reports with its value.
            return None
        if by_name or len(given) < len(args):
            return None
        rules.append((rule, given[len(args) :]))
    return Shortcut(schema, position, tuple(rules)) if rules else None


@functools.cache
def is_composite(function: Any) -> bool:
    """Whether a function computes something, and reaches dispatch only as other operators."""
    if inspect.isfunction(function):
        return function.__module__ == "torch.nn.functional"
    schemas = [schema_of(op) for op in overloads(packet_of_operator(function)) or ()]
    computes = not any(schema.is_view for schema in schemas)
    return computes and any(schema.decompose and schema.returns_tensors for schema in schemas)


def packet_of_operator(function: object) -> Any:
    """`aten.matmul` for `Tensor.__matmul__`; anything else as it is."""
    name = getattr(function, "__name__", "")
    if name in _OPERATORS and getattr(Tensor, name) is function:
        return getattr(torch.ops.aten, _OPERATORS[name][0])
    return function


@functools.cache
def _candidates(function: Any) -> tuple[tuple[OpSchema, ...], bool]:
    """The overloads with rules that `function` may stand for, and whether it swaps its operands."""
    # A Python function that names its operator calls that operator itself.
    if inspect.isfunction(function) and hasattr(function, "operator"):
        return (), False
    found = overloads(packet_of_operator(function)) or ()
    ruled = [op for op in found if any(is_above_autograd(op, rule) for rule in RULES.rules(op))]
    swapped = _OPERATORS.get(getattr(function, "__name__", ""), ("", False))[1]
    return tuple(map(schema_of, ruled)), swapped


def may_have_rule(function: Any) -> bool:
    return bool(_candidates(function)[0] or RULES.rules(function))


def match(function: Any, args: Args, kwargs: Kwargs) -> Call | None:
    """The call in the terms that its rules are written in, or None if it can have none."""
    schemas, swapped = _candidates(function)
    for schema in schemas:
        bound = _bound(schema, args[::-1] if swapped else args, kwargs)
        if bound is not None:
            return schema, *bound
    if id(function) in RULES.entries and inspect.isfunction(function):
        return _with_defaults(function, args, kwargs)
    return None


def _bound(schema: OpSchema, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
    """The call as dispatch would give it for this overload, or None if it is for another."""
    count = len(schema.positional)
    if count == 2 and schema.types[1] == "List[int]" and len(args) > 1 and _is_int(args[1]):
        args = (args[0], list(args[1:]))
    if len(args) > count:
        return None
    values = dict(zip(schema.names, args, strict=False))
    for name, value in kwargs.items():
        name = name if name in schema.names else _SPELLINGS.get(name, name)
        if name in schema.names and name not in values:
            values[name] = value
        elif not (name == "out" and value is None):
            return None
    for name, kind, size in zip(schema.names, schema.types, schema.list_sizes, strict=True):
        if name not in values:
            if name not in schema.defaults:
                return None
            values[name] = schema.defaults[name]
        elif kind == "Tensor" and isinstance(values[name], Tensor):
            continue
        elif "List[int]" in kind and _is_int(values[name]):
            values[name] = [values[name]] * (size or 1)
        elif not _has_type(values[name], kind):
            return None
    return tuple([values.pop(name) for name in schema.positional]), values


def _is_int(value: object) -> bool:
    return isinstance(value, (int, torch.SymInt)) and not isinstance(value, bool)


def _has_type(value: object, kind: str) -> bool:
    """Enough of a check to tell the overloads of one packet apart."""
    if kind.startswith("Optional["):
        return value is None or _has_type(value, kind[9:-1])
    if kind.startswith("List["):
        return isinstance(value, (list, tuple)) and all(_has_type(v, kind[5:-1]) for v in value)
    if kind in ("Tensor", "str", "bool"):
        return isinstance(value, {"Tensor": Tensor, "str": str, "bool": bool}[kind])
    return kind == "Device" or not isinstance(value, Tensor | list | tuple | str | bool | None)


def _with_defaults(function: Any, args: Args, kwargs: Kwargs) -> Call:
    """A Python function passes all its arguments on, but not always by position."""
    try:
        bound = inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return None, args, kwargs
    bound.apply_defaults()
    return None, bound.args, bound.kwargs
