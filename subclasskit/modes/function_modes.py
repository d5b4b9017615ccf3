"""Modes that get calls of torch's functions, above autograd."""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from .. import _compat
from .._core.pytree import tensors_in
from .._core.rules import Rule, RuleTable, name_of
from .._core.type_errors import pending, raise_swallowed, record
from .._core.warn import warn_once
from ..errors import DispatchError
from ..wrappers.spec import RULES as WRAPPER_RULES
from ..wrappers.wrapper_base import WrapperBase
from .mode import Mode
from .recomputation import note_result
from .spellings import Spelling, spellings
from .stack import Block, FunctionEntry, tracing, without_function_entries

_RULES = RuleTable()
# Every function that has rules, and every rule. dynamo guards what it reads from a list.
_RULED: dict[Any, Spelling] = {}
_RULE_FUNCTIONS: list[Callable[..., Any]] = []
# For each class of mode, the functions that it is known to have no plan for.
_PASSING: weakref.WeakKeyDictionary[type, set[Any]] = weakref.WeakKeyDictionary()
# Their Python functions print, copy, run backward or only call the operator of the same name.
_WITHOUT_BODIES = (_compat.TENSOR_MODULE, "torch.autograd", "torch.functional")
# A library may make a new function for each call.
_MOST_PLANS = 4096
_is_dynamo_compiling = torch.compiler.is_dynamo_compiling


class _Plan(NamedTuple):
    """What one class of mode does with one function, in constants that dynamo can take as such."""

    name: str
    # Whether the mode is to see the calls that the function makes.
    has_body: bool
    wanted: bool
    # Indices into `_RULE_FUNCTIONS`, a subclass's rule first.
    rules: tuple[int, ...]
    # The fields of its `Spelling`.
    required: tuple[str, ...]
    returns_tensors: bool
    swapped: str | None


class FunctionMode(Mode):
    """A mode whose `dispatch` and rules get functions. It is not itself on either of the stacks."""

    _sk_on_functions = True
    # None stands for every function.
    _sk_functions: ClassVar[dict[Any, Spelling] | None] = None

    @staticmethod
    def _sk_limit(target: Any, name: str, ops: Sequence[Any]) -> None:
        target._sk_functions = spellings(name, ops)

    @classmethod
    def _sk_rule_adder(cls, ops: Sequence[Any]) -> Callable[[Callable[..., Any]], None]:
        functions = spellings(cls.__name__, ops)

        def add(fn: Callable[..., Any]) -> None:
            _RULES.add((function, Rule(fn, (cls,))) for function in functions)
            _RULED.update(functions)
            _RULE_FUNCTIONS.append(fn)
            _cached_plan.cache_clear()
            for passing in _PASSING.values():
                passing.clear()

        return add

    def _sk_rules(self) -> list[tuple[Any, Rule]]:
        return _RULES.rules_of(type(self))

    def _sk_open(self, block: Block) -> None:
        block.open(_compat.user_modes(), [self])

    def _sk_entry(self) -> FunctionEntry:
        return _Entry(self)

    def _sk_call_function(self, plan: _Plan, func: Any, args: Any, kwargs: Any) -> Any:
        as_called = func, args, kwargs
        if kwargs or plan.swapped:
            func, args, kwargs = _by_position(plan, func, args, kwargs)
        out = NotImplemented
        for index in plan.rules:
            if out is NotImplemented:
                out = _RULE_FUNCTIONS[index](self, *args, **kwargs)
        if out is NotImplemented and plan.wanted:
            out = self.dispatch(func, args, kwargs)
        if out is NotImplemented:
            return as_called[0](*as_called[1], **as_called[2])
        if out is None and plan.returns_tensors:
            raise DispatchError(
                f"{self!r} returned None for {plan.name}.\n"
                "Return the function's result, or NotImplemented to leave the call as it is."
            )
        if not _is_dynamo_compiling():
            note_result(self)
        return out


def _plan(cls: type[FunctionMode], func: Any, traced: bool = False) -> _Plan | None:
    """None if a call of `func` passes the mode by."""
    name, functions = getattr(func, "__name__", ""), cls._sk_functions
    # dynamo shows no attribute to a mode, so neither does eager.
    wanted = name not in ("__get__", "__set__") if functions is None else func in functions
    rules = tuple(_RULE_FUNCTIONS.index(rule.fn) for rule in _RULES.candidates(func, (cls,)))
    has_body = type(func) is FunctionType and func.__module__ not in _WITHOUT_BODIES
    if isinstance(func, _compat.HigherOrderOperator):
        # dynamo would trace the function of a checkpoint, for one, with this mode taken off.
        wanted, has_body = False, traced
    if not (wanted or rules or has_body):
        return None
    spelling = (functions or {}).get(func) or (_RULED[func] if rules else Spelling())
    return _Plan(name, has_body, wanted, rules, *spelling)


_cached_plan: Any = functools.lru_cache(maxsize=_MOST_PLANS)(_plan)


def _plan_as_constants(cls: type[FunctionMode], func: Any, rule_count: int) -> Any:
    plan = _plan(cls, func, traced=True)
    return plan and tuple(plan)


def _by_position(plan: _Plan, func: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
    kwargs = dict(kwargs)
    if plan.swapped:
        first = args[1] if len(args) > 1 else kwargs.pop(plan.required[0])
        func, args = getattr(torch, plan.swapped), (first, args[0], *args[2:])
    for name in plan.required[len(args) :]:
        if name not in kwargs:
            break
        args = (*args, kwargs.pop(name))
    return func, args, kwargs


class _Entry(FunctionEntry):
    """`inside` names a Python function that the mode has had, and must not get again from its body.

    dynamo traces these methods, which is why they keep to plain Python.
    """

    def __init__(self, mode: FunctionMode, inside: str | None = None) -> None:
        self.mode, self.inside = mode, inside
        self.passing = set() if _is_dynamo_compiling() else _PASSING.setdefault(type(mode), set())

    @_compat.never_compiled(callees=True)
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _is_dynamo_compiling() and func in self.passing and not pending.entry:
            return func(*args, **kwargs) if kwargs else func(*args)
        mode = self.mode
        if _is_dynamo_compiling():
            _compat.around_this_graph(_with_modes_traced)
            # Under a mode dynamo traces this method's body, and fails at its call to `super()`.
            if func is torch.Tensor.unflatten:
                func = torch.unflatten
            found = _compat.untraced(_plan_as_constants, type(mode), func, len(_RULE_FUNCTIONS))
            plan = None if found is None else _Plan(*found)
        else:
            if pending.entry:
                raise_swallowed()
            if (plan := _cached_plan(type(mode), func)) is None and len(self.passing) < _MOST_PLANS:
                self.passing.add(func)
        if plan is None:
            return func(*args, **kwargs) if kwargs else func(*args)
        return self.follow(plan, func, types, args, kwargs or {})

    def follow(self, plan: _Plan, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        mode = self.mode
        if not (plan.wanted or plan.rules) or plan.name == self.inside:
            if not plan.has_body:
                return func(*args, **kwargs)
            if _is_dynamo_compiling() or _compat.function_modes():
                return _with_body_under(self, func, lambda: func(*args, **kwargs))
            # No other mode is left to pass the call on.
            return _Body(func, [self]).__torch_function__(func, types, args, kwargs)
        try:
            if plan.has_body:
                call = functools.partial(mode._sk_call_function, plan, func, args, kwargs)
                return _with_body_under(_Entry(mode, plan.name), func, call)
            return mode._sk_call_function(plan, func, args, kwargs)
        except Exception as error:
            if tracing.graph is not None:
                tracing.graph.refuse(mode, plan.name, error)
            if isinstance(error, TypeError):
                record(f"{plan.name} under {mode!r}", error)
            raise


class _Body(TorchFunctionMode):
    """Enters modes again for the body of `func`, once every other mode has passed the call on.

    torch takes a mode off the stack while it has a call, so it would see nothing inside.
    """

    def __init__(self, func: Any, entries: list[_Entry]) -> None:
        self.func, self.entries = func, entries

    @_compat.never_compiled(callees=True)
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not self.func:
            return func(*args, **kwargs)
        # dynamo leaves a wrapper's rules to the graph, where `func` would no longer be.
        if (
            _is_dynamo_compiling()
            and _compat.untraced(_has_wrapper_rule, func)
            and any(isinstance(t, WrapperBase) for t in tensors_in(args, kwargs))
        ):
            _compat.graph_break("A wrapper has a rule for a function whose body a mode is to see.")
        stack = _compat.function_modes()
        try:
            _compat.set_function_modes(stack + self.entries)
            overriding = [cls for cls in types if cls is not torch.Tensor]
            if not overriding:
                return _compat.run_body(func, args, kwargs)
            for cls in overriding:
                out = cls.__torch_function__(func, types, args, kwargs)
                if out is not NotImplemented:
                    return out
        finally:
            _compat.set_function_modes(stack)
        # All have declined, for which torch has an error.
        return func(*args, **kwargs)


def _has_wrapper_rule(func: Any) -> bool:
    return bool(WRAPPER_RULES.rules(func))


def _with_body_under(entry: _Entry, func: Any, call: Callable[[], Any]) -> Any:
    stack = _compat.function_modes()
    try:
        if stack and isinstance(stack[0], _Body) and stack[0].func is func:
            _compat.set_function_modes([_Body(func, [entry, *stack[0].entries]), *stack[1:]])
        else:
            _compat.set_function_modes([_Body(func, [entry]), *stack])
        return call()
    finally:
        _compat.set_function_modes(stack)


def _with_modes_traced(graph: Any, stack: Sequence[Any], compile_graph: Callable[[], Any]) -> Any:
    """The callable for a graph that has the function modes traced into it.

    dynamo leaves them on while the graph runs, so that they would be applied a second time.
    """
    error = None
    is_fused = any(_name_of_call(node) in _compat.FUSED_LAYERS for node in _nodes_of(graph))
    for entry in (entry for entry in stack if isinstance(entry, _Entry)):
        if is_fused:
            error = fused_layer_message(entry.mode)
        elif missed := _missed_by_dynamo(graph, entry.mode):
            error = (
                f"torch.compile does not show {name_of(missed)} to function modes, so "
                f"{entry.mode!r} would miss it.\nCall it by another spelling, such as the tensor's "
                "method, or give the mode to sk.compile_backend."
            )
            if entry.mode._sk_functions is not None:
                break
            warn_once(("missed by dynamo", missed), error)
            error = None
    compiled = None if error else compile_graph()

    def run(*args: Any) -> Any:
        if compiled is None:
            raise DispatchError(error)
        stack = _compat.function_modes()
        try:
            _compat.set_function_modes(without_function_entries(stack))
            return compiled(*args)
        finally:
            _compat.set_function_modes(stack)

    return run


def fused_layer_message(mode: Mode) -> str:
    return (
        f"torch has fused a compiled transformer layer, so {mode!r} would miss its calls.\n"
        "Call torch.backends.mha.set_fastpath_enabled(False) first."
    )


def _nodes_of(graph: Any) -> list[Any]:
    graphs = [one.graph for one in graph.modules() if isinstance(one, torch.fx.GraphModule)]
    return [node for one in graphs for node in one.nodes]


def _name_of_call(node: Any) -> str:
    return getattr(node.target, "__name__", "_")


def _missed_by_dynamo(graph: Any, mode: FunctionMode) -> Any:
    """A function that `mode` gets in eager, and that dynamo has passed over, or None."""
    named = {function for function, _ in mode._sk_rules()} | set(mode._sk_functions or ())
    names = {function.__name__ for function in named}
    # The body of such a function is traced in its place, which serves if that calls a spelling.
    missed = [
        function
        for function in named
        if type(function) is FunctionType
        and sum(other.__name__ == function.__name__ for other in named) == 1
    ]
    for node in _nodes_of(graph):
        name = _name_of_call(node)
        wanted = name in names or (mode._sk_functions is None and not name.startswith("_"))
        if wanted and isinstance(node.meta.get("example_value"), torch.Tensor):
            missed += _public_spelling(node.target, name)
    return next((f for f in missed if not _compat.dynamo_shows_to_modes(f)), None)


def _public_spelling(target: Any, name: str) -> list[Any]:
    """The function that a program calls for `target` to appear in a graph, if there is one."""
    if target is operator.abs or vars(torch).get(name) is target:
        return [target]
    if any(vars(space).get(name) is target for space in (*_compat.BUILTIN_NAMESPACES, F)):
        return [vars(F).get(name, target)]
    return []
