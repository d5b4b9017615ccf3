"""Seeing, or forbidding, the operators that run on a dense copy."""

from __future__ import annotations

import contextlib
import keyword
from collections import Counter
from collections.abc import Iterator
from typing import Any

from ... import _compat
from ..._core.op_schema import OpSchema
from ...errors import DispatchError
from ..wrapper_base import WrapperBase

# Each watcher is a Counter, or None for `strict`.
_KEY = "subclasskit.fallbacks"


def _watchers() -> tuple[Counter[Any] | None, ...]:
    return _compat.get_obj_in_tls(_KEY, ())


@contextlib.contextmanager
def _watched_by(*watchers: Counter[Any] | None) -> Iterator[None]:
    before = _watchers()
    _compat.stash_obj_in_tls(_KEY, watchers)
    try:
        yield
    finally:
        _compat.stash_obj_in_tls(_KEY, before)


def untracked() -> contextlib.AbstractContextManager[None]:
    return _watched_by()


@contextlib.contextmanager
def strict() -> Iterator[None]:
    """Inside the block, an operator that would run on a wrapper's dense value raises instead."""
    with _watched_by(*_watchers(), None):
        yield


@contextlib.contextmanager
def fallbacks() -> Iterator[Counter[Any]]:
    """Counts, by operator overload, the calls in the block that ran on a wrapper's dense value."""
    seen: Counter[Any] = Counter()
    with _watched_by(*_watchers(), seen):
        yield seen


def report_fallback(schema: OpSchema, w: WrapperBase) -> None:
    """Tells the watchers that `plan`'s operator is about to use the dense value of `w`."""
    watchers = _watchers()
    counters = [seen for seen in watchers if seen is not None]
    if len(counters) < len(watchers):
        raise DispatchError(_missing_rule(schema, w))
    for seen in counters:
        seen[schema.op] += 1


def _missing_rule(schema: OpSchema, w: WrapperBase) -> str:
    name = w._sk_spec.name
    parameters = []
    for argument in schema.names:
        if argument not in schema.positional and "*" not in parameters:
            parameters.append("*")
        default = f"={schema.defaults[argument]!r}" if argument in schema.defaults else ""
        parameters.append(argument + "_" * keyword.iskeyword(argument) + default)
    view = (
        f"The operand is a view of a {name}, so give the view's operator a rule too.\n"
        if w._sk_base is not None
        else ""
    )
    return (
        f"{schema.op} would run on a dense copy of {name}, which sk.strict() forbids.\n{view}"
        "Call sk.materialize on it first, or add a rule:\n\n"
        f"@{name}.implements(torch.ops.{schema.op})\n"
        f"def _({', '.join(parameters)}):\n    ..."
    )
