"""`materialize` as a graph, and whether a kernel may round less often than it does."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from .._compat import inductor
from .._core.protocols import Decoder
from .nodes import CAST, MOVES, inputs_of, is_tensor, meta, name_of, result_of

Tensor = torch.Tensor
_HALVES = (torch.bfloat16, torch.float16)
# A rounding error that passes through these keeps its size relative to the result.
_SCALING = MOVES | {"mul", "div", "neg"}
# Through these it keeps its size relative to the operands, which is small only in single precision.
_SUMMING = _SCALING | {"add", "sub", "mm", "addmm", "where", "index", "slice_scatter"}


class NoKernel(Exception):
    """Says why there can be no kernel."""


class Traced(NamedTuple):
    # It takes the leaves, and then the constants.
    graph: GraphModule
    # The other tensors that `materialize` read. They are inputs, so that a write to one is seen.
    constants: list[Tensor]


def trace(decoder: Decoder, leaves: Sequence[Tensor]) -> Traced:
    graph = inductor.trace(decoder, leaves)
    constants: list[Tensor] = []
    last = inputs_of(graph)[-1]
    for node in list(graph.graph.nodes):
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            raise NoKernel(f"its materialize draws random numbers with {node.target}")
        if is_tensor(node) and meta(node).is_complex():
            raise NoKernel("its materialize computes with complex numbers")
        if node.op == "get_attr":
            constant = getattr(graph, node.target)
            if type(constant) not in (Tensor, torch.nn.Parameter):
                raise NoKernel(f"its materialize reads a {type(constant).__name__} in no field")
            with graph.graph.inserting_after(last):
                last = graph.graph.placeholder(f"constant_{len(constants)}")
            constants.append(constant)
            node.replace_all_uses_with(last)
            graph.graph.erase_node(node)
        elif name_of(node) == "lift_fresh_copy":
            node.target = torch.ops.aten.clone.default
    graph.recompile()
    return Traced(graph, constants)


def functional(graph: GraphModule, inputs: Sequence[Tensor]) -> GraphModule:
    """The graph in the operators that inductor knows, with none that writes."""
    result = inductor.trace(torch.func.functionalize(graph), inputs, decompose=True)
    if any(name_of(node) == "copy_" for node in result.graph.nodes):
        raise NoKernel("its materialize writes to a tensor that it did not make")
    return result


def needs_exact_rounding(graph: GraphModule) -> bool:
    """Whether one rounding more or less could change an element by more than such a rounding.

    Inductor computes halves in single precision, and the C++ compiler fuses a product with a sum.
    """
    dtype = meta(result_of(graph)).dtype

    @functools.cache
    def reaches_only(node: Node, names: frozenset[str]) -> bool:
        return all(
            user.op == "output"
            or (
                (name_of(user) in names or name_of(user) == CAST)
                and meta(user).is_floating_point()
                and reaches_only(user, names)
            )
            for user in node.users
        )

    def is_harmless(node: Node) -> bool:
        if meta(node).dtype in _HALVES:
            return meta(node).dtype == dtype and reaches_only(node, _SCALING)
        return name_of(node) == CAST or reaches_only(node, _SUMMING)

    return not all(map(is_harmless, filter(_rounds, graph.graph.nodes)))


def _rounds(node: Any) -> bool:
    if node.op != "call_function" or not is_tensor(node) or not meta(node).is_floating_point():
        return False
    if name_of(node) == CAST:
        return meta(node.args[0]).element_size() > 1
    return name_of(node) not in MOVES | {"index", "bitcast", "where", "slice_scatter"}
