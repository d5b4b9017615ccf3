"""Computing a matrix in pieces, each of which is a plain function of neighbouring bytes.

Packed formats end in a `stack` or `cat` of what each byte holds, which inductor would write out.
Write an element's row-major position in mixed radix. Fixing one digit of it picks a piece, and that
choice can be passed up the graph, through reshapes and pointwise operators, to the `cat`, where it
picks an operand. At any other operator the piece is sliced out, so each choice is right.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from .nodes import RESHAPES, inputs_of, is_pointwise, is_tensor, lookup_of, meta, name_of

Tensor = torch.Tensor
_MOST_PIECES = 16
# A dimension that is no longer than this does not fill a vector.
_SHORT = 15


class Digit(NamedTuple):
    """The elements whose position `p` has `p // stride % base == value`."""

    stride: int
    base: int
    value: int = 0


# From the largest stride to the smallest.
Choice = tuple[Digit, ...]


class _Step(NamedTuple):
    """How a piece of a node is made from pieces of its operands."""

    operands: dict[Node, Choice]
    # The operands to concatenate, where those are not the node's own.
    parts: Sequence[Node] | None = None
    # Whether the choice has done away with a `cat` or a short dimension.
    gains: bool = False


def choices(digits: Choice) -> list[Choice]:
    every = ([digit._replace(value=value) for value in range(digit.base)] for digit in digits)
    return list(itertools.product(*every))


def take(t: Tensor, choice: Choice) -> Tensor:
    """The chosen elements of `t`, in one dimension."""
    for stride, base, value in choice:
        t = t.reshape(-1, base, stride)[:, value]
    return t.reshape(-1)


def interleave(piece: Callable[[Choice], Tensor], digits: Choice, chosen: Choice = ()) -> Tensor:
    """The inverse of `take`: the vector that has these pieces."""
    if not digits:
        return piece(chosen).reshape(-1)
    parts = [interleave(piece, digits[1:], chosen + first) for first in choices(digits[:1])]
    return torch.stack([part.view(-1, digits[0].stride) for part in parts], 1).view(-1)


def _along(shape: Sequence[int], choice: Choice) -> list[Choice] | None:
    """For each dimension, the digits of its own index. None if one lies across two dimensions."""
    found = []
    for dim, size in enumerate(shape):
        inner = math.prod(shape[dim + 1 :])
        inside = [d for d in choice if d.stride % inner == 0 == size * inner % (d.stride * d.base)]
        found.append(tuple(d._replace(stride=d.stride // inner) for d in inside))
    return found if sum(map(len, found)) == len(choice) else None


def flat(shape: Sequence[int], along: Sequence[Choice]) -> Choice:
    """The inverse of `_along`, in which a dimension that is broadcast takes no part."""
    return tuple(
        digit._replace(stride=digit.stride * math.prod(shape[dim + 1 :]))
        for dim, digits in enumerate(along[len(along) - len(shape) :])
        for digit in digits
        if shape[dim] > 1
    )


def _piece_shape(node: Node, choice: Choice) -> list[int]:
    shape = meta(node).shape
    along = _along(shape, choice)
    if along is None:
        return [-1]
    return [n // math.prod(d.base for d in digits) for n, digits in zip(shape, along, strict=True)]


def _step(node: Any, choice: Choice) -> _Step | None:
    name, shape = name_of(node), meta(node).shape
    if name in RESHAPES:
        return _Step({node.args[0]: choice})
    along = _along(shape, choice)
    if along is None or not all(map(is_tensor, node.all_input_nodes)):
        return None
    if found := lookup_of(node):
        return _Step({found[1]: choice}) if found[0] is not found[1] else None
    if name == "expand" or is_pointwise(node):
        operands = {arg: flat(meta(arg).shape, along) for arg in node.all_input_nodes}
        # As in `packed[..., None] >> shifts`, where no large operand has the last dimension.
        short = bool(along and along[-1]) and shape[-1] <= _SHORT
        small = all(not own or meta(a).numel() == shape[-1] for a, own in operands.items())
        return _Step(operands, gains=short and small and meta(node).numel() > _SHORT**2)
    if name == "permute":
        order = [dim % len(shape) for dim in node.args[1]]
        before = [along[order.index(dim)] for dim in range(len(shape))]
        return _Step({node.args[0]: flat(meta(node.args[0]).shape, before)})
    if name == "cat":
        return _through_cat(node, along)
    return _through_assignment(node, along) if name == "slice_scatter" else None


def _dim_of(cat: Any) -> int:
    return cat.args[1] if len(cat.args) > 1 else 0


def _through_cat(node: Any, along: list[Choice]) -> _Step | None:
    parts, dim = node.args[0], _dim_of(node)
    shape = meta(parts[0]).shape
    if any((meta(part).shape, meta(part).dtype) != (shape, meta(node).dtype) for part in parts):
        return None
    size = shape[dim]
    among = [d for d in along[dim] if d.stride % size == 0]
    within = tuple(d for d in along[dim] if size % (d.stride * d.base) == 0)
    if len(among) + len(within) != len(along[dim]):
        return None
    parts = [p for i, p in enumerate(parts) if all(_has(i * size, d) for d in among)]
    along[dim] = within
    return _Step(dict.fromkeys(parts, flat(shape, along)), parts, gains=bool(among))


def _has(position: int, digit: Digit) -> bool:
    return position // digit.stride % digit.base == digit.value


def _through_assignment(node: Any, along: list[Choice]) -> _Step | None:
    """`out[..., 1::2] = part`, if the piece lies outside the slice or is all of it."""
    defaults: list[Any] = [None, None, 0, None, None, 1]
    args: list[Any] = [*node.args, *defaults[len(node.args) :]]
    before, part, dim, start, end, step = args
    shape = meta(node).shape
    written = set(range(shape[dim])[start:end:step])
    chosen = {i for i in range(shape[dim]) if all(_has(i, d) for d in along[dim])}
    if chosen.isdisjoint(written):
        return _Step({before: flat(shape, along)}, [before], gains=True)
    if chosen != written or meta(part).dtype != meta(node).dtype:
        return None
    along[dim] = ()
    return _Step({part: flat(meta(part).shape, along)}, [part], gains=True)


def digits_of(matrix: Node) -> tuple[Choice, Choice]:
    """The digits of the row and of the column by which it pays to split a matrix."""
    known: dict[tuple[Node, Choice], bool] = {}

    def gains(node: Node, choice: Choice) -> bool:
        if (node, choice) not in known:
            step = _step(node, choice) if choice else None
            found = step and (step.gains or any(itertools.starmap(gains, step.operands.items())))
            known[node, choice] = bool(found)
        return known[node, choice]

    shape = meta(matrix).shape
    found: list[Digit] = []
    for digit in _prime_digits(*shape):
        few = digit.base * math.prod(d.base for d in found) <= _MOST_PIECES
        apart = not found or digit.stride % (found[0].stride * found[0].base) == 0
        if few and apart and gains(matrix, (digit,)):
            found.insert(0, digit)
    rows, columns = _along(shape, tuple(found)) or ((), ())
    return rows, columns


def _prime_digits(rows: int, columns: int) -> Iterator[Digit]:
    for size, inner in ((columns, 1), (rows, columns)):
        for stride in (n for n in range(1, size) if size % n == 0):
            yield from (Digit(stride * inner, b) for b in (2, 3, 5, 7) if size // stride % b == 0)


class Pieces:
    """Computes pieces of a graph's nodes from its inputs, each once."""

    def __init__(self, graph: GraphModule, inputs: Sequence[Tensor]) -> None:
        given = zip(inputs_of(graph), inputs, strict=True)
        self.known: dict[tuple[Node, Choice], Any] = {(node, ()): t for node, t in given}

    def __call__(self, node: Node, choice: Choice = ()) -> Tensor:
        if (node, choice) not in self.known:
            self.known[node, choice] = self.compute(node, choice)
        return self.known[node, choice]

    def compute(self, node: Any, choice: Choice) -> Tensor:
        if not choice:
            return node.target(*map_arg(node.args, self), **map_arg(node.kwargs, self))
        name, shape, step = name_of(node), _piece_shape(node, choice), _step(node, choice)
        if step is None:
            return take(self(node), choice).reshape(shape)

        def operand(arg: Node) -> Tensor:
            return self(arg, step.operands.get(arg, ()))

        if step.parts is not None:
            parts = list(map(operand, step.parts))
            return parts[0] if len(parts) == 1 else torch.cat(parts, _dim_of(node))
        if name in RESHAPES or name == "expand":
            source = operand(node.args[0])
            return source.expand(shape) if name == "expand" else source.reshape(shape)
        return node.target(*map_arg(node.args, operand), **map_arg(node.kwargs, operand))


def operands(node: Any, choice: Choice, name: str) -> list[tuple[Node, Choice]] | None:
    """The pieces of two tensors, if this piece is that operator applied to them."""
    step = _step(node, choice) if name_of(node) == name and not node.kwargs else None
    return list(step.operands.items()) if step and len(step.operands) == 2 else None


def factors(node: Any, choice: Choice) -> list[tuple[Node, Choice]]:
    """One piece or two, whose product has the elements of this one in some shape."""
    while name_of(node) in RESHAPES:
        node = node.args[0]
    return operands(node, choice, "mul") or [(node, choice)]
