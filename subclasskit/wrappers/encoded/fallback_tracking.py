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

# The active trackers are in torch's thread-local state, which backward's threads inherit.
# Each is a Counter, or None for `strict`.
_KEY = "subclasskit.fallbacks"


def _trackers() -> tuple[Counter[Any] | None, ...]:
    return _compat.get_obj_in_tls(_KEY, ())


@contextlib.contextmanager
def _tracked_by(*trackers: Counter[Any] | None) -> Iterator[None]:
    before = _trackers()
    _compat.stash_obj_in_tls(_KEY, trackers)
    try:
        yield
    finally:
        _compat.stash_obj_in_tls(_KEY, before)


def is_strict() -> bool:
    return None in _trackers()


def is_tracked() -> bool:
    return bool(_trackers())


def untracked() -> contextlib.AbstractContextManager[None]:
    return _tracked_by()


@contextlib.contextmanager
def strict() -> Iterator[None]:
    """Inside the block, an operator that would run on a wrapper's dense value raises instead."""
    with _tracked_by(*_trackers(), None):
        yield


@contextlib.contextmanager
def fallbacks() -> Iterator[Counter[Any]]:
    """Counts, by operator overload, the calls in the block that ran on a wrapper's dense value."""
    seen: Counter[Any] = Counter()
    with _tracked_by(*_trackers(), seen):
        yield seen


def report_fallback(schema: OpSchema, w: WrapperBase) -> None:
    """Counts, or under `strict` refuses, an operator that is about to use the value of `w`."""
    if not (trackers := _trackers()):
        return
    counters = [seen for seen in trackers if seen is not None]
    if len(counters) < len(trackers):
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
