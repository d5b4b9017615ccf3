"""Rule tables: which function handles an operator for which classes."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from .. import _compat
from ..errors import DefinitionError, DispatchError
from .op_schema import Args, Kwargs, OpSchema, overloads, schema_of


@dataclass(frozen=True, eq=False)
class Rule:
    fn: Callable[..., Any]
    classes: tuple[type, ...]
    # A rule that names one overload is more specific than one for its whole packet.
    exact: bool = True
    # How many leading parameters of `fn` are not the operator's, such as a mode's `self`.
    leading: int = 0
    differentiable: bool = False
    # Each load of a module has a spec of its own.
    module_spec: object = field(init=False)

    def __post_init__(self) -> None:
        scope = getattr(inspect.unwrap(self.fn), "__globals__", {})
        object.__setattr__(self, "module_spec", scope.get("__spec__"))

    def redefines(self, other: Rule) -> bool:
        """Whether this is the same definition run again, in a notebook cell or by a reload."""
        new, old = inspect.unwrap(self.fn), inspect.unwrap(other.fn)
        if not (inspect.isfunction(new) and inspect.isfunction(old)):
            return False
        ours, theirs = new.__code__, old.__code__
        if (new.__module__, new.__qualname__) != (old.__module__, old.__qualname__):
            return False
        # Many rules are named `_`, and those of one run of one file differ in their lines.
        return ours is not theirs and (
            ours.co_filename != theirs.co_filename
            or ours.co_firstlineno == theirs.co_firstlineno
            or self.module_spec is not other.module_spec
        )

    def __str__(self) -> str:
        code = getattr(inspect.unwrap(self.fn), "__code__", None)
        place = f"{code.co_filename}:{code.co_firstlineno}" if code else repr(self.fn)
        return f"the rule of {' and '.join(c.__name__ for c in self.classes)} at {place}"

    def refines(self, other: Rule) -> bool:
        """Whether this rule applies to a strict subset of the calls that `other` applies to."""
        if not _covers(other.classes, self.classes):
            return False
        return not _covers(self.classes, other.classes) or (self.exact and not other.exact)


def _covers(wanted: Sequence[type], present: Sequence[type]) -> bool:
    """Whether each wanted class can be given an operand of its own."""
    choices = itertools.permutations(present, len(wanted))
    return any(all(map(issubclass, choice, wanted)) for choice in choices)


class RuleTable:
    """Rules by operator overload, or by any other callable."""

    def __init__(self) -> None:
        # Keyed by identity, as an overload hashes in Python. The entry keeps its key alive.
        self.entries: dict[int, tuple[Hashable, list[Rule]]] = {}
        self._ranked: dict[tuple[int, tuple[type, ...]], list[list[Rule]]] = {}
        # How often rules have been added or replaced.
        self.changes = 0

    def add(self, pairs: Iterable[tuple[Hashable, Rule]]) -> None:
        """Adds every (operator, rule) pair, or none if one is a duplicate.

        A rule that is defined again takes the place of its earlier self.
        """
        pairs, replaced = list(pairs), []
        for key, rule in pairs:
            for old in self.rules(key):
                same = _covers(old.classes, rule.classes) and _covers(rule.classes, old.classes)
                if same and old.exact == rule.exact and rule.redefines(old):
                    replaced.append(old)
                elif same and old.exact == rule.exact and old.fn is not rule.fn:
                    raise DefinitionError(
                        f"{name_of(key)} has two rules: {old} and {rule}.\n"
                        "Keep one of them, or give the second to a subclass."
                    )
        for _, known in self.entries.values() if replaced else ():
            known[:] = [old for old in known if old not in replaced]
        self.changes += 1
        for key, rule in pairs:
            known = self.entries.setdefault(id(key), (key, []))[1]
            if not any(old.fn is rule.fn and old.classes == rule.classes for old in known):
                known.append(rule)
        self._ranked.clear()

    def rules(self, key: object) -> Sequence[Rule]:
        entry = self.entries.get(id(key))
        return entry[1] if entry else ()

    def rules_of(self, cls: type) -> list[tuple[Any, Rule]]:
        """Every (operator, rule) pair that applies to this one class."""
        every = ((key, rule) for key, rules in self.entries.values() for rule in rules)
        return [(key, rule) for key, rule in every if _covers(rule.classes, (cls,))]

    def ranked(self, key: object, present: tuple[type, ...]) -> list[list[Rule]]:
        """The rules that apply to these operand classes, in groups from most to least specific."""
        groups = self._ranked.get((id(key), present))
        if groups is None:
            groups = []
            left = [rule for rule in self.rules(key) if _covers(rule.classes, present)]
            while left:
                groups.append([a for a in left if not any(b.refines(a) for b in left)])
                left = [rule for rule in left if rule not in groups[-1]]
            self._ranked[id(key), present] = groups
        return groups

    def candidates(self, key: object, present: tuple[type, ...]) -> Iterator[Rule]:
        """The rules to try in turn. Reaching two that are equally specific raises."""
        for first, *rivals in self.ranked(key, present):
            for rival in rivals:
                if rival.fn is not first.fn:
                    a, b = first.classes[0].__name__, rival.classes[0].__name__
                    raise DispatchError(
                        f"{name_of(key)} matches {first} and {rival} equally well.\n"
                        f"Write a rule for the pair with @sk.implements(op, {a}, {b})."
                    )
            yield first


def name_of(key: object) -> str:
    """An operator or function as a user would write it."""
    if isinstance(key, (_compat.OpOverload, _compat.OpOverloadPacket)):
        return str(key)
    return f"{getattr(key, '__module__', None) or 'Tensor'}.{getattr(key, '__name__', key)}"


def is_overridable(target: Any) -> bool:
    """Whether `target` is a Python function that hands its calls to `__torch_function__`."""
    if not inspect.isfunction(target):
        return False
    code = getattr(inspect.unwrap(target), "__code__", None)
    asks = code is not None and any("torch_function" in name for name in code.co_names)
    return asks or target in torch.overrides.get_testing_overrides()


class Signature:
    """The arguments that a rule's function can take."""

    def __init__(self, rule: Rule) -> None:
        parameters = list(inspect.signature(rule.fn).parameters.values())
        by_position = [p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD][rule.leading :]
        kinds = {p.kind for p in parameters}
        self.names = [p.name for p in by_position]
        self.keywords = {*self.names, *(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)}
        self.required = [p.name for p in by_position if p.default is p.empty]
        self.any_positional = inspect.Parameter.VAR_POSITIONAL in kinds
        self.any_keyword = inspect.Parameter.VAR_KEYWORD in kinds

    def fits(self, schema: OpSchema) -> bool:
        """Whether the operator has the arguments that the function needs, and the reverse."""
        needed = sum(name not in schema.defaults for name in schema.positional)
        if not self.any_positional and needed > len(self.names):
            return False
        return all(name in schema.names for name in self.required[len(schema.positional) :])


signature_of = functools.cache(Signature)


def operator_rules(
    target: object, fn: Callable[..., Any], classes: tuple[type, ...], **options: Any
) -> list[tuple[Any, Rule]] | None:
    """The (overload, rule) pairs for `target`, or None if it is not an operator.

    A packet stands for those of its overloads that have no `out=` and that `fn` can be called for.
    """
    found = overloads(target)
    if found is None:
        return None
    rule = Rule(fn, classes, exact=isinstance(target, _compat.OpOverload), **options)
    offered = [op for op in found if len(found) == 1 or not schema_of(op).has_out]
    usable = [op for op in offered if signature_of(rule).fits(schema_of(op))]
    if not usable:
        schemas = "\n".join(f"    {_compat.function_schema(op)}" for op in offered)
        raise DefinitionError(
            f"The signature of {rule} does not fit {name_of(target)}.\n"
            f"Give it the operator's own arguments:\n{schemas}"
        )
    return [(op, rule) for op in usable]


def arguments_for(
    rule: Rule, schema: OpSchema, args: Args, kwargs: Kwargs
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The call with defaults filled in, less the defaults that the rule's function leaves out."""
    signature = signature_of(rule)
    args, kwargs = schema.filled(args, kwargs)
    if not signature.any_positional and len(args) > len(signature.names):
        count = len(signature.names)
        kwargs.update(zip(schema.positional[count:], args[count:], strict=True))
        args = args[:count]
    if kwargs and not signature.any_keyword:
        for name in [name for name in kwargs if name not in signature.keywords]:
            drop_default(kwargs, name, schema.defaults.get(name, ...), schema.op, rule)
    return args, kwargs


def drop_default(kwargs: dict[str, Any], name: str, default: Any, op: object, rule: object) -> None:
    """Removes an argument that a rule does not take, unless ignoring it would change the result."""
    value = kwargs.pop(name)
    if value is not default and (hasattr(value, "shape") or value != default):
        raise DispatchError(
            f"{name_of(op)} was called with {name}={value!r}, which {rule} does not take.\n"
            f"Add `{name}` to the rule, and return NotImplemented where it cannot cope."
        )
