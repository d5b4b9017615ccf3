"""A backend for `torch.compile` that compiles modes into the graphs."""

from __future__ import annotations

import contextlib
import functools
import inspect
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from .. import _compat
from .._core.op_schema import overloads, schema_of
from .._core.pytree import tree_leaves_with_path
from .._core.warn import warn_once
from ..errors import ArgumentError, DispatchError, SubclassError, SubclassWarning
from .compose import merge_observers, require_mode, unfused
from .mode import Mode
from .probes import Probe
from .stack import function_modes_in, tracing
from .traced_graph import TracedGraph, named_operators, take_records
from .traced_modules import COMPILED_MODULE_HOOK, module_names

BACKENDS: weakref.WeakSet[Backend] = weakref.WeakSet()


class Backend:
    """dynamo keeps a graph for each backend object, so two never share one."""

    def __init__(self, modes: Sequence[Mode], compiler: Any) -> None:
        self.modes, self.compiler = modes, compiler
        if any(mode._sk_modules for mode in modes):
            COMPILED_MODULE_HOOK.keep_while_alive(self)
        BACKENDS.add(self)
        _compat.call_after_each_compilation(_warn_if_abandoned)

    def __repr__(self) -> str:
        return f"compile_backend({', '.join(map(repr, self.modes))})"

    def __call__(self, graph: fx.GraphModule, inputs: Sequence[Any], **options: Any) -> Any:
        _compat.call_after_each_compilation(_warn_if_abandoned)
        if self.modes and (reason := _compat.graph_break_reason(graph)):
            warn_once(
                ("graph break", repr(self)),
                f"{self!r} has met a graph break ({reason}). Operators that dynamo leaves out of "
                "its graphs run without the modes.\nRemove the break, or call the function in a "
                "`with` block of the modes.",
            )
        if self.modes and _compat.is_last_recompilation():
            warn_once(
                ("recompile limit", repr(self)),
                f"A function that is being compiled with {self!r} has reached dynamo's limit of "
                "recompilations. A call that needs one more will run without the modes.\nPass "
                "fullgraph=True to make that an error, or call torch.compiler.reset().",
            )
        try:
            return self._compile(graph, inputs, options)
        except SubclassError as error:
            # From here, dynamo would give it another type, or fall back to eager without the modes.
            return functools.partial(_raise, error)

    def _compile(self, graph: fx.GraphModule, inputs: Sequence[Any], options: Any) -> Any:
        # In a block of the same function mode, dynamo has traced it into the graph already.
        applied = function_modes_in(_compat.function_modes_of_trace())
        on_functions = [
            mode
            for mode in self.modes
            if mode._sk_on_functions and not any(map(mode._sk_equals, applied))
        ]
        on_operators = [mode for mode in self.modes if not mode._sk_on_functions]
        traced = TracedGraph(merge_observers(on_operators), on_functions)
        traced.rewrite(graph, self._module_names(graph))
        states = [(mode, _state_of(mode)) for mode in self.modes]
        try:
            with _tracing(traced):
                compiled = self._build(graph, inputs, traced.around_backward, options)
        except AssertionError as error:
            if not _compat.writes_to_a_constant(error):
                raise
            raise DispatchError(
                f"A mode of {self!r} keeps state in a tensor, which a graph cannot write to.\n"
                "Collect values with @sk.probe, or use the mode in a `with` block."
            ) from error
        _require_same(states, "keeps state, which would be updated once, while it is traced")
        places = traced.forward

        def run(*args: Any) -> Any:
            _require_same(states, "has changed since it was compiled")
            return take_records(places, compiled(*args))

        return run

    def _build(self, graph: fx.GraphModule, inputs: Any, around: Any, options: Any) -> Any:
        if self.compiler == "inductor":
            changes = not all(isinstance(mode, Probe) for mode in self.modes)
            settings = _compat.inductor_settings(
                options.get("mode"), options.get("options"), keep_casts=changes
            )
            return _compat.compile_with_inductor(graph, inputs, around, settings)
        if self.compiler in ("eager", "aot_eager"):
            return _compat.compile_with_aot_autograd(graph, inputs, around, lambda g, _: g.forward)
        compiler = functools.partial(_compat.lookup_backend(self.compiler), **options)
        return _compat.compile_with_aot_autograd(graph, inputs, around, compiler)

    def _module_names(self, graph: fx.GraphModule) -> dict[fx.Node, str]:
        """Each call in the graph and its subgraphs, with the name that eager gives its module."""
        graphs = [module.graph for module in graph.modules() if isinstance(module, fx.GraphModule)]
        calls = [n for g in graphs for n in g.nodes if n.op in ("call_function", "call_method")]
        tracking = [mode for mode in self.modes if mode._sk_modules]
        if not tracking:
            return dict.fromkeys(calls, "")
        names, as_in_eager = module_names(self, calls)
        if not as_in_eager:
            changing = [mode for mode in tracking if not isinstance(mode, Probe)]
            message = (
                f"dynamo is compiling {_compat.compiled_code().co_qualname} apart from the model, "
                f"so {(changing or tracking)[0]!r} would not get the module names that it gets in "
                "eager.\nPass the whole model to torch.compile, in place of calling its compile(), "
                "and remove any graph break from what its forward calls."
            )
            if changing:
                raise DispatchError(message)
            warn_once(("module names", repr(self)), message)
        return names


# dynamo is on when a compiled function compiles its own backward, and would deadlock here.
@_compat.never_compiled(callees=True)
def _warn_if_abandoned(_: object) -> None:
    """dynamo does not call the backend for a function that it gives up on."""
    backend, function, reason = _compat.abandoned_compilation() or (None, "", "")
    if not isinstance(backend, Backend) or not backend.modes:
        return
    try:
        warn_once(
            ("abandoned", repr(backend), function),
            f"dynamo has given up on {function} ({reason}). Without fullgraph=True, its operators "
            f"run without the modes of {backend!r}.\nChange the function until it compiles, or "
            "call it in a `with` block of the modes.",
        )
    except SubclassWarning as warning:
        # A filter has made it an error, after which dynamo would run no callback ever again.
        warnings.showwarning(warning, SubclassWarning, __file__, 0)


def _raise(error: SubclassError, *args: Any) -> None:
    raise error


@contextlib.contextmanager
def _tracing(graph: TracedGraph) -> Iterator[None]:
    before, tracing.graph = tracing.graph, graph
    try:
        with _compat.real_tensors_as_constants():
            yield
    finally:
        tracing.graph = before


def _state_of(mode: Mode) -> list[tuple[Any, ...]]:
    """What a graph depends on: the mode's attributes and options, and its functions' variables."""
    own = {name: value for name, value in vars(mode).items() if not name.startswith("_sk_")}
    if isinstance(mode, Probe):
        del own["records"]
    handlers = [getattr(mode, "_sk_function", type(mode).dispatch)]
    handlers += [rule.fn for _, rule in mode._sk_rules()] if mode._sk_has_rules else ()
    roots = [own, *(_variables_of(fn)() for fn in handlers)]
    return [(path, leaf, _contents(leaf)) for path, leaf in tree_leaves_with_path(roots)]


@functools.lru_cache(maxsize=256)
def _variables_of(fn: Any) -> Callable[[], Any]:
    while isinstance(fn, functools.partial):
        fn = fn.func
    if not inspect.isfunction(fn := getattr(fn, "__func__", fn)):
        return tuple
    names = list(inspect.getclosurevars(fn).globals)
    return lambda: (
        {name: fn.__globals__.get(name) for name in names},
        [cell.cell_contents for cell in fn.__closure__ or ()],
    )


def _contents(leaf: Any) -> Any:
    """What changes when an object that is not a container of others is written to."""
    if isinstance(leaf, torch.Tensor):
        return None if leaf.is_inference() else _compat.version_of(leaf)
    if isinstance(leaf, set):
        return len(leaf)
    if callable(leaf) or inspect.ismodule(leaf):
        return None
    return [_plain(value) for value in getattr(leaf, "__dict__", {}).values()]


def _plain(value: Any) -> Any:
    if isinstance(value, int | float | str):
        return repr(value)
    return len(value) if isinstance(value, list | dict | set) else id(value)


def _require_same(states: Sequence[tuple[Mode, Any]], otherwise: str) -> None:
    for mode, before in states:
        now = _state_of(mode)
        if len(now) != len(before) or not all(
            a[0] == b[0] and (a[1] is b[1] or _plain(a[1]) == _plain(b[1])) and a[2] == b[2]
            for a, b in zip(now, before, strict=True)
        ):
            raise DispatchError(
                f"{mode!r} {otherwise}.\nCollect values with @sk.probe, make a new backend for "
                "new options, or use the mode in a `with` block."
            )


def _require_traceable(mode: Mode) -> None:
    if mode._sk_observes and not isinstance(mode, Probe):
        reason = "only observes, so it keeps state, which would be updated once, while it is traced"
        way_out = "Return a tensor from an @sk.probe"
    elif type(mode).__enter__ is not Mode.__enter__ or type(mode).__exit__ is not Mode.__exit__:
        reason, way_out = "has its own __enter__ or __exit__, which would never run", "Remove those"
    elif mode._sk_keeps_values:
        reason, way_out = (
            "changes the classes of results, which dynamo has fixed",
            "Wrap the inputs",
        )
    elif written := [op for op in named_operators(mode) if _writes(op)]:
        reason = f"names the in-place operator {written[0]}, which the compiler may rewrite"
        way_out = "Name operators that return new tensors"
    elif replaced := [op for op in named_operators(mode) if _is_replaced(op)]:
        reason = f"names {replaced[0]}, which the compiler replaces before a mode sees it"
        way_out = "Name torch's function for it in an @sk.function_mode"
    else:
        return
    raise ArgumentError(
        f"sk.compile_backend cannot trace {mode!r}: it {reason}.\n"
        f"{way_out}, or use the mode in a `with` block."
    )


def _writes(op: Any) -> bool:
    # A packet stands for its `out=` overloads too.
    return bool(schema_of(op).written) and not schema_of(op).has_out


def _is_replaced(op: Any) -> bool:
    # The derivative of an operator that has been replaced does not run either.
    forward = getattr(torch.ops.aten, schema_of(op).name.removesuffix("_backward"), None)
    return any(map(_compat.is_replaced_while_tracing, [op, *(overloads(forward) or ())]))


def compile_backend(*modes: Mode, compiler: str | Callable[..., Any] = "inductor") -> Backend:
    """A `backend` for `torch.compile` that applies `modes` while it traces forward and backward.

    They are stacked as by `sk.fuse`. `compiler` is the backend that gets the resulting graphs.
    """
    for mode in modes:
        require_mode(mode, "sk.compile_backend")
    every = [one for mode in modes for one in unfused(mode)]
    for mode in every:
        _require_traceable(mode)
    if not callable(_compat.lookup_backend(compiler)):
        raise ArgumentError(
            f"sk.compile_backend was given compiler={compiler!r}, which is not a backend.\n"
            "Pass one of torch.compiler.list_backends(None), or a function."
        )
    return Backend(every, compiler)
