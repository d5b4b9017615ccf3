"""The two functions that inductor compiles for a matrix: one row times it, and all of it."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from .nodes import CAST, MOVES, RESHAPES, is_tensor, meta, name_of, result_of
from .pieces import (
    Choice,
    Pieces,
    choices,
    digits_of,
    factors,
    flat,
    interleave,
    operands,
    take,
)

Tensor = torch.Tensor
# So many rows are summed at a time where they lie far apart, and their cache lines are all in use.
_ROWS_IN_A_BLOCK = 16
# So many neighbours fill a vector.
_LONG_RUN = 16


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
    full = torch.broadcast_shapes(*(pieces(*each).shape for each in factors(matrix, every[0])))
    outer = [shape[0] // len(choices(rows))]
    if _in_order(rows, columns):
        outer.append(math.prod(full) // shape[0] // columns[-1].stride)
    inner = _loops(full, math.prod(outer))[1:]
    # With a dimension of one element, inductor may take the parts for channels-last images.
    outer, inner = ([n for n in sizes if n > 1] or [1] for sizes in (outer, inner))
    parts = [pieces(matrix, choice).reshape(outer + inner) for choice in every]
    return (torch.cat(parts, len(outer)).view(shape),)


def orders(graph: GraphModule) -> list[list[int] | None]:
    """For the rows and the columns of `decoded`, where each is in the matrix; None if in place."""
    matrix, found = result_of(graph), []
    if _in_order(*digits_of(matrix)):
        return [None, None]
    for dim, digits in enumerate(digits_of(matrix)):
        positions = torch.arange(meta(matrix).shape[dim])
        parts = [take(positions, choice) for choice in choices(digits)]
        found.append(torch.stack(parts, 1 - dim).view(-1).tolist() if digits else None)
    return found


def _in_order(rows: Choice, columns: Choice) -> bool:
    """Whether the pieces take turns along a row, in runs that are long enough to write in place."""
    adjacent = all(a.stride == b.stride * b.base for a, b in itertools.pairwise(columns))
    return bool(columns) and not rows and adjacent and columns[-1].stride >= _LONG_RUN


def _loops(full: Sequence[int], height: int) -> list[int]:
    """A shape for a piece that keeps its groups apart, so that a scale is read once for each."""
    shape = list(full)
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


def _row_sums(t: Tensor) -> Tensor:
    """Adds neighbouring vectors first, since each addition to a running sum waits for the last."""
    height, *inner = t.shape
    run = _LONG_RUN if inner[-1] % _LONG_RUN == 0 and math.prod(inner[:-1]) == 1 else inner[-1]
    count = math.prod(inner) // run
    parts = next(n for n in (4, 2, 3, 1) if count % n == 0) if run == _LONG_RUN else 1
    if parts > 1:
        t = functools.reduce(operator.add, t.reshape(height, -1, parts, run).unbind(2))
    return t.sum(list(range(1, t.dim())))


def _is_byte(node: Any) -> bool:
    """Whether the node holds integers that a byte could hold."""
    name = name_of(node)
    if node.op == "placeholder":
        return meta(node).dtype in (torch.uint8, torch.int8)
    if name == "bitwise_and" and node.args[1] in range(256):
        return True
    if name in MOVES:
        return all(map(_is_byte, node.all_input_nodes))
    return name in (CAST, "__rshift__", "bitwise_right_shift") and _is_byte(node.args[0])


class _Terms(NamedTuple):
    """Pieces that are each `(value - zero) * scale`. All have one shape."""

    values: list[Tensor]
    scale: Tensor | None = None
    # Whether the scale, and the zero point if there is one, stay the same along the last dimension.
    grouped: bool = False
    zero: Tensor | None = None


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
        shape, digits = meta(matrix).shape, digits_of(matrix)
        summed = choices(digits[dim])
        xs = [take(x, choice) for choice in summed]
        if dim == 1 and digits[1] and digits[1][-1].stride < _LONG_RUN:
            # This writes each piece of `x` out once, so that the loop reads them contiguously.
            xs = list(torch.stack(xs))
        height = shape[0] // len(choices(digits[0]))

        def piece(kept: Choice) -> Tensor:
            every = [flat(shape, (kept, s) if dim else (s, kept)) for s in summed]
            return self.sum_of(self.split(matrix, every, height), dim, xs)

        return interleave(piece, digits[1 - dim])

    def split(self, matrix: Node, every: Sequence[Choice], height: int) -> _Terms:
        """The pieces, less a scale and a zero point that they all share."""
        pairs = [factors(matrix, choice) for choice in every]
        full = torch.broadcast_shapes(*(self.pieces(*each).shape for each in pairs[0]))
        loops = _loops(full, height)

        def shaped(piece: tuple[Node, Choice]) -> Tensor:
            return self.pieces(*piece).expand(full).reshape(loops)

        def is_short(piece: tuple[Node, Choice]) -> bool:
            return math.prod(self.pieces(*piece).shape[-1:]) == 1 < full[-1]

        shared = [one for one in pairs[0] if is_short(one) or len(every) > 1]
        shared = [one for one in shared if all(one in pair for pair in pairs)]
        if self.exact or len(shared) != 1 or len(pairs[0]) != 2:
            return _Terms([self.pieces(matrix, choice).reshape(loops) for choice in every])
        (scale,) = shared
        values = [pair[pair[0] == scale] for pair in pairs]
        steps: Any = [operands(*value, "sub") for value in values]
        grouped = is_short(scale) and loops[-1] == full[-1]
        terms = _Terms(list(map(shaped, values)), shaped(scale), grouped)
        if not (grouped and all(step and step[1] == steps[0][1] for step in steps)):
            return terms
        # Subtracting after the sum loses as many digits as the codes have, so they must be bytes.
        if not (is_short(steps[0][1]) and _is_byte(steps[0][0][0])):
            return terms
        return terms._replace(values=[shaped(s[0]) for s in steps], zero=shaped(steps[0][1]))

    def sum_of(self, terms: _Terms, dim: int, xs: list[Tensor]) -> Tensor:
        height, *inner = terms.values[0].shape
        xs, dtype = (
            [x.reshape(inner if dim else [height] + [1] * len(inner)) for x in xs],
            xs[0].dtype,
        )
        products = (value.to(dtype) * x for value, x in zip(terms.values, xs, strict=True))
        total = functools.reduce(operator.add, products)

        def summed(t: Tensor) -> Tensor:
            if dim == 1:
                return _row_sums(t)
            return t.unflatten(0, (-1, math.gcd(height, _ROWS_IN_A_BLOCK))).sum(1).sum(0)

        if terms.scale is None:
            return summed(total)
        scale = terms.scale.to(dtype)
        if dim == 1 and terms.grouped and math.prod(inner[:-1]) == 1:
            out = summed(total) * scale[..., 0].reshape(height)
        else:
            out = summed(total * scale)
        if terms.zero is not None:
            offsets = scale[..., :1] * terms.zero[..., :1].to(dtype)
            sums = functools.reduce(operator.add, xs).sum(-1, keepdim=True)
            corrections = offsets * sums
            out = out - (corrections.flatten(1).sum(1) if dim else summed(corrections))
        return out
