"""The class that every mode is an instance of."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable, Iterable, Sequence
from types import TracebackType
from typing import Any, ClassVar, Self, TypeVar, cast

import torch

from .. import _compat
from .._core.op_schema import OpSchema, overloads, schema_of
from .._core.rules import Rule, RuleTable, arguments_for, name_of, operator_rules
from .._core.type_errors import HiddenTypeError, pending, raise_swallowed, record
from ..errors import ArgumentError, DefinitionError
from .decomposition import DIRECT_CALLS, HIDDEN, counts_its_own_writes, decomposition_of
from .operator_set import OperatorSet
from .recomputation import note_result
from .results import checked_result
from .stack import BLOCK_HOOKS, Block, StackEntry, innermost, tracing

F = TypeVar("F", bound=Callable[..., Any])

DISPATCH = ("op", "args", "kwargs")
OBSERVE = (*DISPATCH, "out")

_RULES = RuleTable()
_CLASSES_WITH_RULES: weakref.WeakSet[type] = weakref.WeakSet()
_CONJUGATE, _NEGATIVE = _compat.DispatchKey.Conjugate, _compat.DispatchKey.Negative
_set_excluded = _compat.set_dispatch_key_excluded


class Mode(StackEntry):
    """Behaviour for every operator in a `with` block. Override `dispatch`, `observe` or both.

    `ops` limits those two methods to some operators, and `modules=True` lets them call
    `sk.current_module()`. Give either as a class keyword, or to `__init__`.
    """

    supports_higher_order_operators = True

    # None stands for every operator.
    _sk_ops: OperatorSet | None = None
    _sk_modules = False
    # False for an observer of every operator, which takes the fast path in `__torch_dispatch__`.
    _sk_selects = False
    # For fused observers, the functions that the fast path calls in place of `observe`.
    _sk_observers: tuple[Callable[..., Any], ...] = ()
    _sk_dispatches: ClassVar[bool] = False
    _sk_observes: ClassVar[bool] = False
    _sk_has_rules: ClassVar[bool] = False
    # True if `dispatch` changes only the class of a result, so that a recomputation may lack it.
    _sk_keeps_values: ClassVar[bool] = False

    def __init_subclass__(cls, *, ops: Any = None, modules: bool | None = None, **rest: Any):
        super().__init_subclass__(**rest)
        if "__torch_dispatch__" in vars(cls):
            raise DefinitionError(
                f"{cls.__name__} defines __torch_dispatch__, which sk.Mode provides.\n"
                "Override dispatch(self, op, args, kwargs) instead."
            )
        _configure(cls, cls.__name__, ops, modules)
        cls._sk_dispatches = cls.dispatch is not Mode.dispatch
        if cls._sk_dispatches:
            cls._sk_selects = True
        cls._sk_observes = cls.observe is not Mode.observe
        for name, wanted in (("dispatch", DISPATCH), ("observe", OBSERVE)):
            if inspect.isfunction(vars(cls).get(name)):
                require_arguments(vars(cls)[name], ("self", *wanted))

    def __init__(self, *, ops: Any = None, modules: bool | None = None) -> None:
        _configure(self, type(self).__name__, ops, modules)

    def dispatch(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Returns the operator's result. `NotImplemented` runs the operator unchanged."""
        return op(*args, **kwargs)

    def observe(self, op: Any, args: Any, kwargs: Any, out: Any) -> None:
        """Looks at an operator after it ran."""

    @classmethod
    def implements(cls, *ops: Any) -> Callable[[F], F]:
        """Registers a rule that takes the mode and then the operator's own arguments.

        It is tried before `dispatch`, and declines by returning `NotImplemented`.
        """
        if cls is Mode or not ops:
            raise DefinitionError(
                "A rule needs a mode of your own and at least one operator.\n"
                "Write @MyMode.implements(torch.ops.aten.mm)."
            )
        add = cls._sk_rule_adder(ops)

        def register(fn: F) -> F:
            add(fn)
            _CLASSES_WITH_RULES.add(cls)
            cls._sk_has_rules = cls._sk_selects = True
            return fn

        return register

    @classmethod
    def _sk_rule_adder(cls, ops: Sequence[Any]) -> Callable[[Callable[..., Any]], None]:
        for target in ops:
            _visible_overloads(cls.__name__, target)

        def add(fn: Callable[..., Any]) -> None:
            found = [operator_rules(target, fn, (cls,), leading=1) or [] for target in ops]
            _RULES.add(pair for pairs in found for pair in pairs)

        return add

    def _sk_rules(self) -> list[tuple[Any, Rule]]:
        return _RULES.rules_of(type(self))

    @staticmethod
    def _sk_limit(target: Any, name: str, ops: Sequence[Any]) -> None:
        """Limits `target`, which is a mode or its class, to `ops`."""
        target._sk_ops = OperatorSet(op for one in ops for op in _visible_overloads(name, one))
        target._sk_selects = True

    def __call__(self, fn: F) -> F:
        """Decorates `fn` so that each call runs under this mode."""
        require_plain_function(fn, f"{self!r} as a decorator")

        def decorated(*args: Any, **kwargs: Any) -> Any:
            # On one line, for the reason that `ForkSafeLock.run` gives.
            with self: return fn(*args, **kwargs)  # fmt: skip  # noqa: E701

        return update_wrapper(fn, decorated)

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    @_compat.never_compiled(callees=False)
    def __enter__(self) -> Self:
        block = Block(self)
        try:
            _compat.set_eval_frame(None)
            self._sk_open(block)
            return self
        except BaseException:
            block.close()
            raise

    def _sk_open(self, block: Block) -> None:
        require_behaviour(self)
        block.open([*_compat.user_modes(), self], [self])

    def __exit__(
        self,
        kind: type[BaseException] | None = None,
        error: BaseException | None = None,
        traceback: TracebackType | None = None,
    ) -> bool | None:
        # A `try` on a line of its own would be a place to be interrupted that nothing covers.
        # fmt: off
        try: return _leave(block := innermost(self, error), kind, error, traceback)  # noqa: E701
        except BaseException as raised:
            # The block may be closed already, and the innermost one then another of this mode.
            if "block" in locals():
                _finish_leaving(block, raised)
            elif not isinstance(raised, Exception):
                _finish_leaving(innermost(self, raised), raised)
            raise
        # fmt: on

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # `never_compiled` does the same without a wrapper around every call.
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        # `torch.cond` runs the graph that it captures eagerly, so the mode sees every operator.
        return _compat.capturing_higher_order_operator()

    @_compat.never_compiled(callees=True)
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # torch excludes these keys here, so kernels would ignore the conjugate and negative bits.
        # It restores its own setting when this method returns.
        _set_excluded(_CONJUGATE, False)
        _set_excluded(_NEGATIVE, False)
        if pending.entry:
            raise_swallowed()
        try:
            call = DIRECT_CALLS.get(id(op))
            if call is None or self._sk_selects:
                return self._sk_handle(op, args, kwargs or {})
            if kwargs:
                out = schema_of(op).call(*args, **kwargs)
            else:
                out, kwargs = call(*args), {}
            for observe in self._sk_observers or (self.observe,):
                observe(op, args, kwargs, out)
            return out
        except Exception as error:
            if tracing.graph is not None:
                tracing.graph.refuse(self, op, error)
            if not isinstance(error, TypeError):
                raise
            source = f"{op} under {self!r}"
            # After `x == 1`, no other operator would run before Python answers False.
            if str(op) in ("aten.eq.Scalar", "aten.ne.Scalar"):
                raise HiddenTypeError(source, error) from error
            record(source, error)
            raise

    def _sk_handle(self, op: Any, args: Any, kwargs: Any) -> Any:
        if id(op) not in DIRECT_CALLS and (decomposed := decomposition_of(self, op, args, kwargs)):
            return decomposed(*args, **kwargs)
        schema = schema_of(op)
        if schema.written and counts_its_own_writes(schema):
            torch.autograd.graph.increment_version(schema.targets(args, kwargs))
        wanted = self._sk_ops is None or id(op) in self._sk_ops
        if self._sk_has_rules or (wanted and self._sk_dispatches):
            out = self._sk_result(schema, args, kwargs, wanted)
        else:
            out = schema.call(*args, **kwargs)
        if wanted and self._sk_observes:
            self.observe(op, args, kwargs, out)
        return out

    def _sk_result(self, schema: OpSchema, args: Any, kwargs: Any, wanted: bool) -> Any:
        out = NotImplemented
        if self._sk_has_rules and _RULES.rules(schema.op):
            for rule in _RULES.candidates(schema.op, (type(self),)):
                rule_args, rule_kwargs = arguments_for(rule, schema, args, kwargs)
                out = rule.fn(self, *rule_args, **rule_kwargs)
                if out is not NotImplemented:
                    break
        if out is NotImplemented and wanted and self._sk_dispatches:
            out = self.dispatch(schema.op, args, kwargs)
        if out is NotImplemented:
            return schema.call(*args, **kwargs)
        if self._sk_keeps_values:
            return out
        note_result(self)
        return checked_result(self, schema, args, kwargs, out)


@_compat.never_compiled(callees=False)
def _leave(block: Block, kind: Any, error: BaseException | None, traceback: Any) -> bool | None:
    if block.base is None:
        block.leave(error)
        return None
    suppressed = block.exits.__exit__(kind, error, traceback)
    block.base.close()
    return suppressed


@_compat.never_compiled(callees=False)
def _finish_leaving(block: Block, raised: BaseException) -> None:
    try:
        if block.base is not None and block.base.outer_stack is not None:
            block.exits.__exit__(type(raised), raised, raised.__traceback__)
    finally:
        (block.base or block).close()


def _refuse_incomplete_pickles(block: Block) -> None:
    for mode in block.modes:
        if type(mode._sk_ops) is frozenset:
            raise DefinitionError(
                f"{mode!r} comes from a pickle that holds its `ops` as addresses in another "
                "process, so it would do nothing.\nMake the mode again, and pickle that."
            )
        for cls in type(mode).__mro__ if mode._sk_has_rules else ():
            if vars(cls).get("_sk_has_rules") and cls not in _CLASSES_WITH_RULES:
                raise DefinitionError(
                    f"{cls.__name__} was pickled by value, which leaves its rules behind.\n"
                    "Define it in a module that this process can import."
                )


BLOCK_HOOKS.append(_refuse_incomplete_pickles)


def require_behaviour(mode: Mode) -> None:
    if not (mode._sk_dispatches or mode._sk_observes or mode._sk_has_rules):
        raise DefinitionError(
            f"{type(mode).__name__} has no dispatch, no observe and no rule, so it would do "
            "nothing.\nDefine one of those methods in the class, spelled exactly so."
        )


def _configure(target: Any, name: str, ops: Any, modules: bool | None) -> None:
    if ops is not None:
        several = isinstance(ops, Iterable) and not callable(ops) and not isinstance(ops, str)
        target._sk_limit(target, name, list(ops) if several else [ops])
    if modules is not None:
        target._sk_modules = bool(modules)


def _visible_overloads(name: str, target: Any) -> Sequence[_compat.OpOverload]:
    found = overloads(target)
    if found is None:
        raise DefinitionError(
            f"{name} names {target!r}, which is not an operator.\n"
            "Name one such as torch.ops.aten.mm, torch.mm or a custom operator. For a function "
            "such as F.softmax, use @sk.function_mode."
        )
    schemas = [schema for schema in map(schema_of, found) if len(found) == 1 or not schema.has_out]
    if schemas and all(s.decompose or s.qualified_name in HIDDEN for s in schemas):
        raise DefinitionError(
            f"{name} names {name_of(target)}, which torch replaces before any mode sees it.\n"
            "Use @sk.function_mode, or name the operators that it runs, such as aten.mm and "
            "aten.addmm for a linear layer; an observer without ops= shows them."
        )
    return found


def require_arguments(fn: Callable[..., Any], names: Sequence[str]) -> None:
    try:
        inspect.signature(fn).bind_partial(*names)
        left = list(inspect.signature(fn).parameters.values())[len(names) :]
        fits = not any(p.kind <= p.POSITIONAL_OR_KEYWORD for p in left)
    except (TypeError, ValueError):
        fits = False
    if not fits:
        raise DefinitionError(
            f"{getattr(fn, '__qualname__', fn)} does not take ({', '.join(names)}).\n"
            "Give it exactly these arguments by position, and put any options after a `*`."
        )


def update_wrapper(fn: F, wrapper: Callable[..., Any]) -> F:
    """`wrapper` with the name and public attributes of `fn`.

    The private attributes of a compiled function would lead the compiler straight past the wrapper.
    """
    attributes = getattr(fn, "__dict__", {})
    vars(wrapper).update({k: v for k, v in attributes.items() if not k.startswith("_")})
    return cast(F, functools.update_wrapper(wrapper, fn, updated=()))


def require_plain_function(fn: Any, user: str) -> None:
    if not callable(fn):
        raise ArgumentError(f"{user} was given a {type(fn).__name__}.\nPass a function.")
    tests = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
    if any(test(fn) for test in tests):
        raise ArgumentError(
            f"{user} cannot cover {getattr(fn, '__name__', fn)}, whose body runs after the call "
            "has returned.\nApply it to an ordinary function that the body calls."
        )
