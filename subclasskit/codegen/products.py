"""The two functions that inductor compiles for a matrix: one row times it, and all of it."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from .nodes import RESHAPES, is_tensor, meta, name_of, result_of
from .pieces import Choice, Digit, Pieces, choices, digits_of, flat, interleave, take

Tensor = torch.Tensor
# So many rows are summed at a time where they lie far apart, and their cache lines are all in use.
_ROWS_IN_A_BLOCK = 16


def one_row(graph: GraphModule, dim: int, exact: bool, x: Tensor, *inputs: Tensor) -> tuple[Tensor]:
    """The sum over `dim` of the matrix times the vector `x`."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return (_Product(Pieces(graph, inputs), exact).of(result_of(graph), dim, wide).to(x.dtype),)


def decoded(graph: GraphModule, *inputs: Tensor) -> tuple[Tensor]:
    """The matrix with its rows and columns in the `orders` that are quickest to write."""
    pieces, matrix = Pieces(graph, inputs), result_of(graph)
    shape, (rows, columns) = meta(matrix).shape, digits_of(matrix)
    if not rows and not columns:
        return (pieces(matrix),)
    every = [flat(shape, (row, column)) for row in choices(rows) for column in choices(columns)]
    loops = _loops(pieces.factors(matrix, every[0]), shape[0] // len(choices(rows)))
    parts = [pieces(matrix, choice).reshape(loops) for choice in every]
    return (torch.cat(parts, 1).view(shape),)


def orders(graph: GraphModule) -> list[list[int] | None]:
    """For the rows and the columns of `decoded`, where each is in the matrix; None if in place."""
    matrix, found = result_of(graph), []
    for dim, digits in enumerate(digits_of(matrix)):
        positions = torch.arange(meta(matrix).shape[dim])
        parts = [take(positions, choice) for choice in choices(digits)]
        found.append(torch.stack(parts, 1 - dim).view(-1).tolist() if digits else None)
    return found


def _loops(factors: Sequence[Tensor], height: int) -> list[int]:
    """A shape for a piece that keeps its groups apart, so that a scale is read once for each."""
    shape = list(torch.broadcast_shapes(*(t.shape for t in factors)))
    width = math.prod(shape) // height
    while width % math.prod(shape):
        shape.pop(0)
    return [height, width // math.prod(shape), *shape]


def _has_product(node: Any) -> bool:
    if not is_tensor(node) or meta(node).dim() != 2:
        return False
    if name_of(node) in ("mm", "addmm"):
        return True
    return name_of(node) in ("add", "sub", "mul", "permute") and any(map(_has_product, node.args))


class _Product:
    def __init__(self, pieces: Pieces, exact: bool) -> None:
        self.pieces, self.exact = pieces, exact

    def of(self, node: Any, dim: int, x: Tensor) -> Tensor:
        """Takes `x` through a product of factors one at a time, so that none is formed."""
        name, args, shape = name_of(node), node.args, meta(node).shape
        if name in RESHAPES and meta(args[0]).shape == shape:
            return self.of(args[0], dim, x)
        if name == "permute" and [d % 2 for d in args[1]] == [1, 0]:
            return self.of(args[0], 1 - dim, x)
        alike = all(meta(arg).dtype == meta(node).dtype for arg in node.all_input_nodes)
        if not (_has_product(node) and alike):
            return self.in_pieces(node, dim, x)
        whole = [is_tensor(arg) and meta(arg).shape == shape for arg in args]
        alpha, beta = node.kwargs.get("alpha", 1), node.kwargs.get("beta", 1)
        if name == "mm":
            return self.of_two(args, dim, x)
        if name == "addmm" and whole[0] and beta:
            return beta * self.of(args[0], dim, x) + alpha * self.of_two(args[1:], dim, x)
        if name in ("add", "sub") and all(whole):
            sign = 1 if name == "add" else -1
            return self.of(args[0], dim, x) + sign * alpha * self.of(args[1], dim, x)
        if name == "mul" and sum(whole) == 1:
            matrix, scale = args if whole[0] else args[::-1]
            if not isinstance(scale, Node):
                return self.of(matrix, dim, x) * scale
            vector = self.pieces(scale).reshape(-1)
            if (1, 1, *meta(scale).shape)[dim - 2] == 1:
                return self.of(matrix, dim, x) * vector
            return self.of(matrix, dim, x * vector)
        return self.in_pieces(node, dim, x)

    def of_two(self, pair: Sequence[Node], dim: int, x: Tensor) -> Tensor:
        return self.of(pair[1 - dim], dim, self.of(pair[dim], dim, x))

    def in_pieces(self, matrix: Node, dim: int, x: Tensor) -> Tensor:
        shape, digits = meta(matrix).shape, list(digits_of(matrix))
        if dim == 1 and not digits[0] and shape[0] % 2 == 0:
            # One sum alone waits for each addition to finish.
            digits[0] = (Digit(shape[0] // 2, 2),)
        summed = choices(digits[dim])
        # This writes each piece of `x` out once, so that the loop reads them contiguously.
        xs = torch.stack([take(x, choice) for choice in summed])
        height = shape[0] // len(choices(digits[0]))

        def piece(kept: Choice) -> Tensor:
            every = [flat(shape, (kept, s) if dim else (s, kept)) for s in summed]
            factors = [self.pieces.factors(matrix, choice) for choice in every]
            loops = _loops(factors[0], height)
            full = torch.broadcast_shapes(*(t.shape for t in factors[0]))
            # A scale that all the pieces share multiplies their sum.
            shared = [t for t in factors[0] if all(any(t is u for u in f) for f in factors)]
            if len(shared) == 1 and len(factors[0]) == 2 and not self.exact:
                values = [next(t for t in f if t is not shared[0]).expand(full) for f in factors]
            else:
                values, shared = [self.pieces(matrix, choice) for choice in every], []
            along = loops[1:] if dim else [height] + [1] * (len(loops) - 1)
            terms = (v.to(x.dtype).reshape(loops) * xs[i].view(along) for i, v in enumerate(values))
            total = functools.reduce(operator.add, terms)
            for scale in shared:
                total = total * scale.to(x.dtype).expand(full).reshape(loops)
            if dim == 1:
                return total.sum(list(range(1, len(loops))))
            block = math.gcd(height, _ROWS_IN_A_BLOCK)
            return total.unflatten(0, (-1, block)).sum(1).sum(0)

        return interleave(piece, digits[1 - dim])
