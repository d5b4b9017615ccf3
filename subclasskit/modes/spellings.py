"""The ways to call one function: `torch.matmul`, `Tensor.matmul`, `@` and `aten.matmul`."""

from __future__ import annotations

import collections
import functools
import inspect
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from .. import _compat
from .._core.op_schema import OpSchema, overloads, packet_of_builtin, schema_of
from .._core.rules import is_overridable
from ..errors import DefinitionError

# torch has an operator for each of its aliases, and no table of them outside its tests.
_ALIASES = """
    abs,absolute acos,arccos acosh,arccosh asin,arcsin asinh,arcsinh atan,arctan atan2,arctan2
    atanh,arctanh cat,concat,concatenate clamp,clip div,divide,true_divide,__truediv__ trunc,fix
    mul,multiply,__mul__ add,__add__ sub,subtract,__sub__ neg,negative,__neg__ pow,__pow__
    matmul,linalg_matmul,__matmul__ remainder,__mod__ floor_divide,__floordiv__ outer,ger
    eq,__eq__ ne,not_equal,__ne__ ge,greater_equal,__ge__ gt,greater,__gt__ le,less_equal,__le__
    lt,less,__lt__ bitwise_and,__and__ bitwise_or,__or__ bitwise_xor,__xor__ bitwise_not,__invert__
    movedim,moveaxis transpose,swapaxes,swapdims vstack,row_stack det,linalg_det inverse,linalg_inv
    softmax,special_softmax log_softmax,special_log_softmax sigmoid,special_expit erf,special_erf
    logsumexp,special_logsumexp logit,special_logit log1p,special_log1p expm1,special_expm1
"""
_SYNONYMS = {name: group.split(",") for group in _ALIASES.split() for name in group.split(",")}
# The methods whose own tensor is the second argument of the function.
_SWAPPING = {"where": "where", "polygamma": "polygamma", "remainder": "__rmod__"}
_SWAPPING |= {"floor_divide": "__rfloordiv__"}
_SWAPPING |= {name: f"__r{name}__" for name in ("sub", "div", "pow", "matmul")}


class Spelling(NamedTuple):
    # Its leading arguments that have no default, which a mode always gets by position.
    required: tuple[str, ...] = ()
    returns_tensors: bool = False
    # The function of torch that the mode gets in its place, with the first two arguments swapped.
    swapped: str | None = None


def spellings(owner: str, targets: Iterable[Any]) -> dict[Any, Spelling]:
    """Every spelling of the functions that the mode `owner` has named."""
    return {f: spelling for one in targets for f, spelling in _of_function(owner, one).items()}


def _of_function(owner: str, target: Any) -> dict[Any, Spelling]:
    """The callables that reach a function mode for the same work as `target`, on like arguments."""
    name = getattr(target, "__name__", "")
    is_method = getattr(torch.Tensor, name, None) is target or target is torch.Tensor.__pow__
    if found := overloads(target):
        return _of_operator(schema_of(found[0]).qualified_name)
    if is_method and name in _SYNONYMS:
        return _of_operator(f"aten::{_SYNONYMS[name][0]}")
    # These are thin layers over the operators of their names, as `torch.einsum` is.
    if (is_method or vars(torch.functional).get(name) is target) and hasattr(torch.ops.aten, name):
        return _of_operator(f"aten::{name}") | {target: Spelling()}
    if is_method and not inspect.isfunction(target):
        return {target: Spelling()}
    if not is_overridable(target) and target not in _compat.PYTHON_ALIASES:
        raise DefinitionError(
            f"{owner} names {target!r}, which torch does not show to function modes.\n"
            "Name a function of torch, such as F.linear, a method of Tensor or a custom operator."
        )
    every = inspect.signature(target).parameters.values()
    required = tuple(p.name for p in every if p.kind < p.VAR_POSITIONAL and p.default is p.empty)
    builtins = _of_operator(f"aten::{name}") if hasattr(torch.ops.aten, name) else {}
    # `torch.embedding` and `torch.batch_norm` order their arguments otherwise than `F` does.
    names = ["input" if one == "self" else one for one in required]
    alike = names and any(
        _positional(schema_of(op))[: len(names)] == names
        for op in builtins
        if isinstance(op, _compat.OpOverload)
    )
    return (builtins if alike else {}) | {target: Spelling(required)}


def _positional(schema: OpSchema) -> list[str]:
    return ["input" if name == "self" else name for name in schema.positional]


@functools.cache
def _builtins_by_name() -> dict[str, list[Any]]:
    found = collections.defaultdict(list)
    for namespace in (*_compat.BUILTIN_NAMESPACES, torch.fft):
        for value in list(vars(namespace).values()):
            if inspect.isbuiltin(value) and packet_of_builtin(value) is not None:
                found[value.__name__].append(value)
    return found


def _of_operator(qualified_name: str) -> dict[Any, Spelling]:
    namespace, _, name = qualified_name.partition("::")
    names = _SYNONYMS.get(name, [name]) if namespace == "aten" else [name]
    packets = [getattr(getattr(torch.ops, namespace), one, None) for one in names]
    packets = [packet for packet in packets if isinstance(packet, _compat.OpOverloadPacket)]
    schemas = [schema_of(op) for packet in packets for op in overloads(packet) or ()]
    # As many leading arguments as all overloads need, and call by the same name.
    needed = [_positional(s)[: sum(n not in s.defaults for n in s.positional)] for s in schemas]
    required: tuple[str, ...] = ()
    for alternatives in zip(*needed, strict=False):
        if len(set(alternatives)) > 1:
            break
        required += alternatives[:1]
    spelling = Spelling(required, all(schema.returns_tensors for schema in schemas))
    found = dict.fromkeys([*packets, *(schema.op for schema in schemas)], spelling)
    for one in names if namespace == "aten" else ():
        found |= dict.fromkeys(_builtins_by_name().get(one, ()), spelling)
        if callable(method := getattr(torch.Tensor, one, None)):
            found[method] = spelling
        if one in _SWAPPING:
            found[getattr(torch.Tensor, _SWAPPING[one])] = spelling._replace(swapped=one)
        if inspect.isfunction(function := vars(torch.functional).get(one)):
            found[function] = spelling
    return found
