"""Modes that are written as one function."""

from __future__ import annotations

import functools
import inspect
import reprlib
import types
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, overload

from .._core import fields
from ..errors import ArgumentError, DefinitionError
from .function_modes import FunctionMode
from .mode import DISPATCH, OBSERVE, Mode, require_arguments
from .probes import Probe

Handler = Callable[..., Any]


class DecoratedMode(Mode):
    """A mode made from a function. Its keyword-only parameters are kept in `options`."""

    _sk_function: ClassVar[Handler]
    _sk_method: ClassVar[str]
    _sk_options: ClassVar[inspect.Signature]

    def __init__(self, /, *args: Any, **options: Any) -> None:
        cls = type(self)
        try:
            # Alone, `bind` would call a misspelt option missing and not name the misspelling.
            cls._sk_options.bind_partial(*args, **options)
            cls._sk_options.bind(*args, **options)
        except TypeError as error:
            raise ArgumentError(
                f"{cls.__name__}: {error}.\nCall it as {cls.__name__}{cls._sk_options}; "
                f"as a decorator it needs the parentheses too."
            ) from None
        every = cls._sk_options.parameters.values()
        defaults = {p.name: p.default for p in every if p.default is not p.empty}
        self.options: Mapping[str, Any] = types.MappingProxyType(defaults | options)
        # This saves a Python frame for every operator, but would hide a subclass's override.
        if "_sk_function" in vars(cls):
            fn = cls._sk_function
            setattr(self, cls._sk_method, functools.partial(fn, **options) if options else fn)

    def _sk_call(self, *args: Any) -> Any:
        return type(self)._sk_function(*args, **self.options)

    def _sk_equals(self, other: Mode) -> bool:
        return type(other) is type(self) and fields.equal(
            self.options, other.options, exact=True, tensors_by_identity=True
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(type(self), **self.options), ()

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={reprlib.repr(v)}" for name, v in self.options.items())
        return f"{type(self).__name__}({options})"


class DecoratedFunctionMode(DecoratedMode, FunctionMode):
    """A function mode made from a function."""


class DecoratedProbe(DecoratedMode, Probe):
    """A probe made from a function."""

    def __init__(self, /, *args: Any, **options: Any) -> None:
        Probe.__init__(self)
        DecoratedMode.__init__(self, *args, **options)


def _define(base: type, method: str, fn: Handler | None, ops: Any, modules: bool) -> Any:
    if fn is None:
        return lambda fn: _define(base, method, fn, ops, modules)
    if not (inspect.isfunction(fn) or inspect.ismethod(fn) or isinstance(fn, functools.partial)):
        raise DefinitionError(
            f"A mode is made from a function, but was given {fn!r}.\n"
            "Pass operators as ops=[...], and make a class a subclass of sk.Mode."
        )
    require_arguments(fn, DISPATCH if method == "dispatch" else OBSERVE)
    options = [p for p in inspect.signature(fn).parameters.values() if p.kind >= p.KEYWORD_ONLY]
    name = getattr(fn, "__name__", "mode")
    namespace = {
        "__module__": getattr(fn, "__module__", __name__),
        "__qualname__": getattr(fn, "__qualname__", name),
        "__doc__": fn.__doc__,
        "_sk_function": staticmethod(fn),
        "_sk_method": method,
        "_sk_options": inspect.Signature(options),
        method: functools.partialmethod(DecoratedMode._sk_call),
    }
    return type(name, (base,), namespace, ops=ops, modules=modules)


@overload
def mode(fn: Handler, /, *, ops: Any = None, modules: bool = False) -> type[DecoratedMode]: ...
@overload
def mode(*, ops: Any = None, modules: bool = False) -> Callable[[Handler], type[DecoratedMode]]: ...
def mode(fn: Handler | None = None, /, *, ops: Any = None, modules: bool = False) -> Any:
    """Makes a mode from `fn(op, args, kwargs, *, options...)`, which returns each result.

    `ops` limits it to some operators. `modules=True` lets it call `sk.current_module()`.
    """
    return _define(DecoratedMode, "dispatch", fn, ops, modules)


@overload
def observer(fn: Handler, /, *, ops: Any = None, modules: bool = False) -> type[DecoratedMode]: ...
@overload
def observer(
    *, ops: Any = None, modules: bool = False
) -> Callable[[Handler], type[DecoratedMode]]: ...
def observer(fn: Handler | None = None, /, *, ops: Any = None, modules: bool = False) -> Any:
    """Makes a mode from `fn(op, args, kwargs, out, *, options...)`, which only looks.

    `ops` limits it to some operators. `modules=True` lets it call `sk.current_module()`.
    """
    return _define(DecoratedMode, "observe", fn, ops, modules)


@overload
def function_mode(
    fn: Handler, /, *, ops: Any = None, modules: bool = False
) -> type[DecoratedMode]: ...
@overload
def function_mode(
    *, ops: Any = None, modules: bool = False
) -> Callable[[Handler], type[DecoratedMode]]: ...
def function_mode(fn: Handler | None = None, /, *, ops: Any = None, modules: bool = False) -> Any:
    """Makes a mode from `fn(func, args, kwargs, *, options...)`, which gets torch's functions.

    It runs above autograd, so what it calls is differentiated. `ops` limits it to some functions,
    in all their spellings. `modules=True` lets it call `sk.current_module()`.
    """
    return _define(DecoratedFunctionMode, "dispatch", fn, ops, modules)


@overload
def probe(fn: Handler, /, *, ops: Any = None, modules: bool = False) -> type[DecoratedProbe]: ...
@overload
def probe(
    *, ops: Any = None, modules: bool = False
) -> Callable[[Handler], type[DecoratedProbe]]: ...
def probe(fn: Handler | None = None, /, *, ops: Any = None, modules: bool = False) -> Any:
    """Makes a mode from `fn(op, args, kwargs, out, *, options...)`, which returns a tensor or None.

    The mode's `records` get `(op, module, value)` for each tensor. `fn` must not read a value.
    """
    return _define(DecoratedProbe, "_sk_measure", fn, ops, modules)
