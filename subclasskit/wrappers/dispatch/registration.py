"""Registering rules."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from ..._core.rules import Rule, drop_default, is_overridable, name_of, operator_rules
from ...errors import DefinitionError
from ..spec import RULES, SPECS, enable_torch_function
from ..wrapper_base import WrapperBase
from .overload_matching import clear_caches, is_above_autograd, packet_of_operator

F = TypeVar("F", bound=Callable[..., Any])


def implements(op: Any, *classes: type, differentiable: bool = False) -> Callable[[F], F]:
    """Makes a function the rule for `op` (or a list of them) where these classes meet.

    The operands may come in any order. One of the two classes may be any tensor class.
    """
    tensors = all(isinstance(cls, type) and issubclass(cls, torch.Tensor) for cls in classes)
    if not tensors or len(classes) > 2 or not any(issubclass(c, WrapperBase) for c in classes):
        raise DefinitionError(
            f"sk.implements({name_of(op)}, ...) was given the classes {classes!r}.\n"
            "Pass one or two tensor classes, at least one of them defined with @sk.tensor."
        )
    return rule_decorator(op if isinstance(op, (list, tuple)) else [op], classes, differentiable)


def rule_decorator(
    targets: Sequence[Any], classes: tuple[type, ...], differentiable: bool
) -> Callable[[F], F]:
    owner = classes[0].__name__
    if not targets:
        raise DefinitionError(f"{owner}.implements needs an operator.\nPass one, such as F.linear.")
    targets = [packet_of_operator(target) for target in targets]
    for target in targets:
        if operator_rules(target, lambda *args, **kwargs: None, classes) is None:
            _require_overridable(target, owner)

    def register(fn: F) -> F:
        if not callable(fn):
            raise DefinitionError(f"A rule of {owner} is {fn!r}.\nDecorate a function.")
        _refuse_handler(fn, owner)
        pairs: list[tuple[Any, Rule]] = []
        for target in targets:
            found = operator_rules(target, fn, classes, differentiable=differentiable)
            if found is None:
                fitted = _taking_all_arguments(fn, target)
                found = [(target, Rule(fitted, classes, differentiable=differentiable))]
            pairs += found
        RULES.add(pairs)
        clear_caches()
        for spec in SPECS:
            if any(issubclass(cls, WrapperBase) and issubclass(spec.cls, cls) for cls in classes):
                spec.has_rules = True
                if any(is_above_autograd(op, rule) for op, rule in pairs):
                    enable_torch_function(spec)
        return fn

    return register


def _refuse_handler(fn: Callable[..., Any], owner: str) -> None:
    """A function of `(func, types, args, kwargs)` may fit an overload, but not the right one."""
    parameters = inspect.signature(fn).parameters.values()
    if {"args", "kwargs"} <= {p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD}:
        raise DefinitionError(
            f"A rule of {owner} takes `args` and `kwargs` as two values.\n"
            "Give it the operator's own arguments, such as `(input, weight, bias=None)`."
        )


def _require_overridable(target: Any, owner: str) -> None:
    """A rule for a function that never asks its arguments would silently never fire."""
    if not is_overridable(target):
        raise DefinitionError(
            f"{owner} cannot have a rule for {target!r}, which tensors cannot override.\n"
            "Write @Cls.implements(op) with an ATen or custom operator, or a function of torch."
        )


def _taking_all_arguments(fn: Callable[..., Any], function: Any) -> Callable[..., Any]:
    """`fn`, made to take every argument of the Python function that it is a rule for."""
    ours, theirs = inspect.signature(fn).parameters, inspect.signature(function).parameters
    open_ended = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    if any(p.kind is p.VAR_POSITIONAL for p in ours.values()) or any(
        p.kind in open_ended for p in theirs.values()
    ):
        return fn
    count = sum(p.kind <= p.POSITIONAL_OR_KEYWORD for p in ours.values())
    any_keyword = any(p.kind is p.VAR_KEYWORD for p in ours.values())

    @functools.wraps(fn)
    def rule(*args: Any, **kwargs: Any) -> Any:
        kwargs.update(zip(list(theirs)[count:], args[count:], strict=False))
        for name in [name for name in kwargs if name not in ours and not any_keyword]:
            drop_default(kwargs, name, theirs[name].default, function, fn.__qualname__)
        return fn(*args[:count], **kwargs)

    return rule
