"""Rewriting a graph to compute on int32, the one integer type that vectorizes well beside floats.

Each integer gets a twin in int32 with bounds on its value. Where the bounds leave the range of its
own type, the twin wraps round as that type would. Any other operator runs as it was traced.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.node import map_arg

from .._compat import inductor
from .nodes import BITCAST, CAST, MOVES, is_tensor, lookup_of, meta, name_of

Tensor = torch.Tensor
# The bits of the mantissa, and the bias of the exponent.
_FLOAT8 = {torch.float8_e4m3fn: (3, 7), torch.float8_e5m2: (2, 15), torch.float8_e8m0fnu: (0, 127)}
# A kernel takes these as bytes, since inductor loads them one at a time.
AS_BYTES = (torch.bool, *_FLOAT8)
_RANGES = {
    dtype: (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    for dtype in (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
} | dict.fromkeys(_FLOAT8, (0, 255))
_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    **dict.fromkeys(["__lshift__", "bitwise_left_shift"], operator.lshift),
    **dict.fromkeys(["__rshift__", "bitwise_right_shift"], operator.rshift),
}
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


class _Twin(NamedTuple):
    value: Any
    low: int
    high: int

    def fits(self, dtype: torch.dtype) -> bool:
        low, high = _RANGES[dtype]
        return low <= self.low and self.high <= high


def widen(graph: GraphModule, inputs: Sequence[Tensor]) -> GraphModule:
    """The same function of `as_bytes(inputs)`."""
    return inductor.trace(_Widening(graph).run, as_bytes(inputs), decompose=True)


def as_bytes(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [t.view(torch.uint8) if t.dtype in AS_BYTES else t for t in tensors]


class _Widening(Interpreter):
    """Computes each value in its own type too. Those that nothing reads are then removed."""

    def __init__(self, graph: GraphModule) -> None:
        super().__init__(graph, garbage_collect_values=False)
        self.twins: dict[Any, _Twin] = {}
        # A twin does not lie in memory as its value does.
        self.reads_memory = any("as_strided" in name_of(node) for node in self.graph.nodes)

    def run_node(self, n: Node) -> Any:
        if not is_tensor(n):
            return super().run_node(n)
        dtype = meta(n).dtype
        if n.op == "placeholder":
            given = super().run_node(n)
            if dtype is torch.bool and not self.reads_memory:
                return given.int() != 0
            if dtype in _RANGES and dtype is not torch.int64:
                self.twins[n] = _Twin(given.int(), *_RANGES[dtype])
            return given.view(dtype) if dtype in AS_BYTES else given
        if self.reads_memory:
            return super().run_node(n)
        if dtype in _RANGES and (twin := self.twin_of(n)) is not None:
            self.twins[n] = twin
            bits = twin.value.to(torch.uint8 if dtype in _FLOAT8 else dtype)
            return bits.view(dtype) if dtype in _FLOAT8 else bits
        if (out := self.from_twins(n)) is None:
            out = self.call(n, self.env.__getitem__)
        if dtype in _RANGES and dtype not in (torch.int64, *_FLOAT8):
            self.twins[n] = _Twin(out.int(), *_RANGES[dtype])
        return out

    def call(self, n: Node, value: Callable[[Node], Any]) -> Any:
        target: Any = torch.reshape if name_of(n) in ("view", "_unsafe_view") else n.target
        return target(*map_arg(n.args, value), **map_arg(n.kwargs, value))

    def operand(self, arg: Any, dtype: torch.dtype) -> _Twin | None:
        """An argument, after the cast to `dtype` with which an operator begins."""
        twin = _Twin(arg, arg, arg) if type(arg) is int else self.twins.get(arg)
        return twin and _wrapped(twin, dtype)

    def twin_of(self, n: Any) -> _Twin | None:
        name, dtype = name_of(n), meta(n).dtype
        if name in MOVES:
            parts = [self.twins.get(arg) for arg in n.all_input_nodes]
            if None in parts or any(meta(arg).dtype != dtype for arg in n.all_input_nodes):
                return None
            return _union(self.call(n, lambda arg: self.twins[arg].value), parts)
        if name == BITCAST:
            same_size = meta(n).shape == meta(n.args[0]).shape
            return self.operand(n.args[0], dtype) if same_size else None
        if dtype in _FLOAT8 or any(meta(a).dtype in _FLOAT8 for a in n.all_input_nodes):
            return None
        if name == CAST:
            return self.operand(n.args[0], dtype)
        if name == "iota" and n.kwargs["start"] == 0 and n.kwargs["step"] == 1:
            count = n.args[0]
            return _Twin(
                torch.arange(count, dtype=torch.int32, device=meta(n).device), 0, count - 1
            )
        floor = name == "floor_divide" or n.kwargs == {"rounding_mode": "floor"}
        if len(n.args) != 2 or (n.kwargs and not floor) or not is_tensor(n.args[0]):
            return None
        if not (floor or name in _OPERATORS or name == "remainder"):
            return None
        a, b = (self.operand(arg, dtype) for arg in n.args)
        if a is None or b is None:
            return None
        if name in _OPERATORS:
            return _applied(_OPERATORS[name], a, b, dtype)
        if type(b.value) is not int or b.value < 1:
            return None
        if b.value & (b.value - 1):
            return _divided(a, b.value, floor)
        op, k = (
            (operator.rshift, b.value.bit_length() - 1) if floor else (operator.and_, b.value - 1)
        )
        return _applied(op, a, _Twin(k, k, k), dtype)

    def from_twins(self, n: Any) -> Tensor | None:
        """The value of a node that is not an integer, but reads some."""
        name, dtype = name_of(n), meta(n).dtype
        twins = {a: self.twins[a] for a in n.all_input_nodes if a in self.twins}
        if not twins:
            return None
        if (source := meta(next(iter(twins))).dtype) in _FLOAT8:
            decodes = name == CAST and dtype.is_floating_point
            return _float8(twins[n.args[0]].value, source).to(dtype) if decodes else None
        if found := lookup_of(n):
            table, index = self.env[found[0]], twins.get(found[1])
            if index and 0 <= index.low < index.high < min(len(table), inductor.TABLE_SIZE):
                return _look_up(table[: index.high + 1], index.value)
            return None
        if name == CAST and dtype is torch.bool:
            return twins[n.args[0]].value != 0
        if name in _COMPARISONS:
            # How torch compares with a number that the type cannot hold depends on the operator.
            a, b = n.args
            alike = b in twins and meta(b).dtype == source
            if a not in twins or not (alike or (type(b) is int and _Twin(b, b, b).fits(source))):
                return None
        elif name not in (CAST, "add", "sub", "mul", "div") or not dtype.is_floating_point:
            return None
        return self.call(n, lambda arg: twins[arg].value if arg in twins else self.env[arg])


def _union(value: Tensor, parts: Sequence[Any]) -> _Twin:
    return _Twin(value, min(part.low for part in parts), max(part.high for part in parts))


def _wrapped(twin: _Twin, dtype: torch.dtype) -> _Twin | None:
    """What `twin` becomes in `dtype`, or None if int32 could not hold it on the way."""
    if not twin.fits(torch.int32):
        return None
    if twin.fits(dtype):
        return twin
    low, high = _RANGES[dtype]
    value = twin.value & (high - low)
    if low:
        value = (value ^ -low) + low
    return _Twin(value, *((value, value) if type(value) is int else (low, high)))


def _applied(op: Callable[..., Any], a: _Twin, b: _Twin, dtype: torch.dtype) -> _Twin | None:
    natural = [x.high for x in (a, b) if x.low >= 0]
    if op is operator.and_ and natural:
        ends = [0, min(natural)]
    elif op in (operator.and_, operator.or_, operator.xor):
        bound = 1 << max(max(x.high, ~x.low).bit_length() for x in (a, b))
        ends = [0 if len(natural) == 2 else -bound, bound - 1]
    elif op in (operator.lshift, operator.rshift) and not 0 <= b.low <= b.high < 31:
        # torch shifts every bit out if the count is negative or too large.
        if op is operator.lshift or dtype is torch.int64:
            return None
        ends = [min(a.low, 0), max(a.high, 0)]
    else:
        ends = [op(*pair) for pair in itertools.product((a.low, a.high), (b.low, b.high))]
    return _wrapped(_Twin(op(a.value, b.value), min(ends), max(ends)), dtype)


def _divided(a: _Twin, divisor: int, floor: bool) -> _Twin | None:
    """The quotient or the remainder by a product and a shift, as no vector unit divides."""
    shift = (a.high * divisor).bit_length()
    # The factor is too large by under 1, so a quotient is too large by under 1 / divisor.
    factor = (1 << shift) // divisor + 1
    if a.low < 0 or max(a.high, 1) * factor >= 2**31 or shift > 30:
        return None
    quotient = a.value * factor >> shift
    if floor:
        return _Twin(quotient, a.low // divisor, a.high // divisor)
    return _Twin(a.value - quotient * divisor, 0, min(a.high, divisor - 1))


def _look_up(table: Tensor, index: Tensor) -> Tensor:
    permutes = table.is_cpu and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    if permutes and len(table) > 4 and table.dtype in (torch.float32, torch.bfloat16, torch.half):
        return inductor.look_up(table, index)
    return _tree(table, index)


def _tree(table: Tensor, index: Tensor) -> Tensor:
    """`table[index]` as a choice for each bit, since inductor gathers one element at a time."""
    if len(table) == 1:
        return table[0]
    half = 1 << (len(table) - 1).bit_length() - 1
    return torch.where(index & half == 0, _tree(table[:half], index), _tree(table[half:], index))


def _float8(bits: Tensor, dtype: torch.dtype) -> Tensor:
    mantissa, bias = _FLOAT8[dtype]
    if dtype is torch.float8_e8m0fnu:
        value = torch.where(bits == 0, 2.0**-127, (bits << 23).view(torch.float32))
        return torch.where(bits == 255, torch.nan, value)
    size = bits & 127
    normal = (size << 23 - mantissa) + (127 - bias << 23)
    # A subnormal number has no leading one. This is the smaller of the two exactly for those.
    subnormal = 2 * normal.view(torch.float32) - 2.0 ** (1 - bias)
    value = torch.minimum(normal, subnormal.view(torch.int32)) | bits << 24 & -(2**31)
    if dtype is torch.float8_e5m2:
        return torch.where(size > 123, value | 0x7F800000, value).view(torch.float32)
    return torch.where(size == 127, torch.nan, value.view(torch.float32))
