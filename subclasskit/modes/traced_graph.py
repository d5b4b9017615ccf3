"""Rewrites a graph of dynamo's so that modes apply while AOTAutograd traces it.

The modes are then above functionalization, decompositions and wrappers, as they are in eager.
"""

from __future__ import annotations

import bisect
import functools
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from .. import _compat
from .._compat import callers
from .._core.pytree import tensors_in
from .._core.warn import warn_once
from ..errors import DispatchError, SubclassError
from .function_modes import fused_layer_message
from .mode import Mode
from .module_tracker import CurrentModule
from .probes import Probe, Record
from .stack import modes_in

# These only call their functions. Any other traces them apart, where no mode would reach.
_INLINED = ("tag_activation_checkpoint", "autograd_function_apply")
# Tracing gives these functions other operators than eager runs, unless it is told not to.
_DECOMPOSED = re.compile(
    r"dropout|interpolate|upsample.*|scaled_dot_product_attention|multi_head_attention_forward"
)
# Those operators include no product, so a mode on products can keep the faster graph.
_PRODUCTS = frozenset({"mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward"})
# These cannot be traced otherwise. A normalization is one operator either way, but not the same.
_NORMS, _RECURRENT = ("batch_norm", "instance_norm"), ("lstm", "gru", "rnn_tanh", "rnn_relu")


@functools.cache
def _record_operator() -> tuple[Any, Any]:
    """Marks a value in the traced backward, until it is made an output. It never runs."""
    library = torch.library.Library("subclasskit_tracing", "FRAGMENT")
    library.define("record(Tensor value, int index) -> ()")
    library.impl("record", lambda value, index: None, "CompositeExplicitAutograd")
    return fx.node.has_side_effect(torch.ops.subclasskit_tracing.record.default), library


def _mark(value: torch.Tensor, index: int) -> None:
    _record_operator()[0](value, index)
    _compat.keep_last_node_in_backward()


class TracedGraph:
    """One graph. AOTAutograd runs it more than once, and the last run is the one compiled."""

    def __init__(self, on_operators: Sequence[Any], on_functions: Sequence[Any]) -> None:
        self.on_operators, self.on_functions = list(on_operators), on_functions
        self.tracks_modules = any(m._sk_modules for m in modes_in([*on_operators, *on_functions]))
        self.changing = [mode for mode in modes_in(on_operators) if not isinstance(mode, Probe)]
        self.module = CurrentModule("", False)
        # The forward's records are its last outputs. Those of the backward are found by index.
        self.forward: list[tuple[Probe, Record]] = []
        self.backward: list[tuple[Probe, Record]] = []
        # The first autograd sequence number of each call in the forward, and its module.
        self.calls: list[tuple[int, str]] = []
        self.end: Any = None

    def rewrite(self, graph: fx.GraphModule, names: Mapping[fx.Node, str]) -> None:
        """Changes `graph` to run under the modes, and to return the probes' values last."""
        modules: set[Any] = {node.graph.owning_module for node in names}
        as_in_eager = not all(map(_changes_only_products, self.changing))
        for module in modules:
            for node in [node for node in module.graph.nodes if node in names]:
                self._require_traceable(node.target)
                call = node.target if node.op == "call_function" else _method(node.target)
                if as_in_eager and _DECOMPOSED.fullmatch(_name_of(node.target)):
                    call = functools.partial(_compat.without_python_decompositions, call)
                node.op, node.target = "call_function", self._under_modes(call, names[node])
            module.recompile()
        body = graph.graph
        inputs, output = body.find_nodes(op="placeholder"), body.output_node()
        with body.inserting_before(next(n for n in body.nodes if n.op != "placeholder")):
            body.call_function(_named(self._begin))
        with body.inserting_before(output):
            self.end = body.call_function(_named(self._end), (output.args[0], list(inputs)))
        graph.recompile()

    def _return_records(self) -> None:
        """Gives the graph an output for each record. Only a run tells how many there are.

        AOTAutograd interprets the graph node by node, so the run in progress has them too.
        """
        body, known = self.end.graph, len(self.end.users)
        output = body.output_node()
        with body.inserting_before(output):
            indices = range(known, len(self.forward))
            added = [body.call_function(operator.getitem, (self.end, i)) for i in indices]
        output.args = ((*output.args[0], *added),)

    def _require_traceable(self, target: Any) -> None:
        name = _name_of(target)
        if isinstance(target, _compat.HigherOrderOperator) and name not in _INLINED:
            raise DispatchError(
                f"sk.compile_backend cannot apply modes inside {name}.\n"
                "Call the function in a `with` block of the modes instead."
            )
        for mode in self.changing:
            if name in _RECURRENT or (name in _NORMS and _changes_every_operator(mode)):
                way_out = (
                    "Limit the mode with ops=[...]" if name in _NORMS else "Use a `with` block"
                )
                warn_once(
                    ("rewritten", repr(mode), name),
                    f"The compiler traces {name} as other operators than eager runs, so {mode!r} "
                    f"may give other results.\n{way_out}.",
                )
        if self.on_functions and name in _compat.FUSED_LAYERS:
            raise DispatchError(fused_layer_message(self.on_functions[0]))

    def _under_modes(self, call: Callable[..., Any], name: str) -> Callable[..., Any]:
        def under_modes(*args: Any, **kwargs: Any) -> Any:
            backward = _compat.in_backward()
            if not backward:
                self.calls.append((_compat.next_sequence_nr(), name))
            if isinstance(call, _compat.HigherOrderOperator):
                return call(*args, **kwargs)
            stack, functions = _compat.user_modes(), _compat.function_modes()
            before, self.module = self.module, CurrentModule(name, backward)
            try:
                # On top of a checkpoint's own mode, both in its forward and in its recomputation.
                others = [mode for mode in stack if mode not in self.on_operators]
                _compat.set_user_modes(others + self.on_operators)
                if not backward or callers.checkpoint_in_recomputation() is not None:
                    entries = [mode._sk_entry() for mode in self.on_functions]
                    _compat.set_function_modes(functions + entries)
                return call(*args, **kwargs)
            finally:
                self.module = before
                _compat.set_user_modes(stack)
                _compat.set_function_modes(functions)

        return under_modes

    def _begin(self) -> None:
        self.forward, self.backward, self.calls = [], [], [(_compat.next_sequence_nr(), "")]

    def _end(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> tuple[Any, ...]:
        # An input that was written to has a history too.
        nodes, seen = [t.grad_fn for t in tensors_in(outputs, inputs)], set()
        while nodes:
            node = nodes.pop()
            if node is None or node in seen or hasattr(node, "variable"):
                continue
            seen.add(node)
            at = bisect.bisect(self.calls, _compat.sequence_nr(node), key=operator.itemgetter(0))
            if at:
                node.register_prehook(functools.partial(self._before_node, self.calls[at - 1][1]))
                nodes.extend(following for following, _ in node.next_functions)
        self._return_records()
        return tuple(record.value for _, record in self.forward)

    def _before_node(self, name: str, gradients: Any) -> None:
        # Autograd puts the stack back when it has run the node and added up its results.
        self.module = CurrentModule(name, True)
        _compat.set_user_modes(_compat.user_modes() + self.on_operators)

    def refuse(self, mode: object, op: object, error: Exception) -> None:
        """Reports an error that `mode` raised, which dynamo might answer by running eagerly."""
        if isinstance(error, SubclassError) or _compat.restarts_tracing(error):
            return
        first_line = str(error).partition("\n")[0]
        cause = "it reads a value" if _compat.reads_a_value(error) else f"it raised: {first_line}"
        raise DispatchError(
            f"sk.compile_backend cannot trace {mode!r} at {op}: {cause}.\nA traced tensor has no "
            "values and a mode no state; use torch.where and @sk.probe, or a `with` block."
        ) from error

    def keep(self, probe: Probe, record: Record) -> None:
        if not _compat.in_backward():
            self.forward.append((probe, record))
            return
        # The partitioner drops a mark that comes before the first use of a gradient.
        _compat.after_backward(functools.partial(_mark, record.value, len(self.backward)))
        self.backward.append((probe, record))

    def around_backward(self, graph: fx.GraphModule, build: Callable[[], Any]) -> Any:
        """Compiles the backward with each marked value as one more output."""
        marks = graph.graph.find_nodes(op="call_function", target=_record_operator()[0])
        if len(marks) != len(self.backward):
            raise DispatchError(
                f"The compiler has kept {len(marks)} of the {len(self.backward)} values that "
                "probes took in backward.\nUse the probes in a `with` block instead."
            )
        if not marks:
            return build()
        marks = sorted(marks, key=lambda node: node.args[1])
        output: Any = graph.graph.output_node()
        places = [self.backward[node.args[1]] for node in marks]
        output.args = ((*output.args[0], *(node.args[0] for node in marks)),)
        for node in marks:
            graph.graph.erase_node(node)
        graph.recompile()
        compiled = build()
        return _compat.boxed(lambda args: take_records(places, compiled(args)))


def take_records(places: Sequence[tuple[Probe, Record]], outputs: Sequence[Any]) -> Sequence[Any]:
    """Gives the probes the last of a compiled graph's `outputs`, and returns the rest."""
    count = len(outputs) - len(places)
    for (probe, record), value in zip(places, outputs[count:], strict=True):
        probe._sk_keep(Record(record.op, record.module, value))
    return outputs[:count]


def named_operators(mode: Mode) -> list[Any]:
    named = [*getattr(mode._sk_ops, "overloads", ()), *(op for op, _ in mode._sk_rules())]
    return [] if mode._sk_on_functions else named


def _changes_every_operator(mode: Mode) -> bool:
    return mode._sk_dispatches and mode._sk_ops is None


def _changes_only_products(mode: Mode) -> bool:
    names = map(_name_of, named_operators(mode))
    return not _changes_every_operator(mode) and _PRODUCTS.issuperset(names)


def _name_of(target: Any) -> str:
    """An overload has the name of its function."""
    return getattr(target, "__name__", "").partition(".")[0]


def _method(name: Any) -> Callable[..., Any]:
    return lambda self, /, *args, **kwargs: getattr(self, name)(*args, **kwargs)


def _named(method: Callable[..., Any]) -> Callable[..., Any]:
    """A plain function, since fx writes a call of anything else by its qualified name."""

    def call(*args: Any) -> Any:
        return method(*args)

    return call
