"""A built kernel, and how it is called."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from .._compat import inductor

Tensor = torch.Tensor


class Record(NamedTuple):
    """All that a later process needs."""

    # The source of `products.one_row` and `products.decoded`, and the `orders` of the second.
    one_row: str
    decoded: str
    orders: list[list[int] | None]
    # Up to so many rows are multiplied one at a time.
    few_rows: int = 0
    # Whether the second is quicker than `materialize`.
    decodes_faster: bool = True


class Kernel:
    def __init__(self, record: Record, dim: int, device: torch.device) -> None:
        self.record, self.dim = record, dim
        self.one_row, self.decoded = inductor.load(record.one_row), inductor.load(record.decoded)
        orders = [order and torch.tensor(order, device=device) for order in record.orders]
        summed, kept = orders[dim], orders[1 - dim]
        self.gather = summed if isinstance(summed, Tensor) else None
        self.scatter = kept.argsort() if isinstance(kept, Tensor) else None

    def by_row(self, x: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        *batch, width = x.shape
        x = x.contiguous()
        if x.numel() == width:
            return _shaped(self.one_row([_aligned(x), *inputs])[0], batch)
        rows = [self.one_row([_aligned(row), *inputs])[0] for row in x.view(-1, width)]
        return _shaped(torch.stack(rows), batch)

    def at_once(self, x: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        (matrix,) = self.decoded([*inputs])
        rows = x.reshape(-1, x.shape[-1])
        if self.gather is not None:
            rows = rows.index_select(1, self.gather)
        out = rows @ (matrix.t() if self.dim else matrix)
        if self.scatter is not None:
            out = out.index_select(1, self.scatter)
        return _shaped(out, x.shape[:-1])


def _shaped(rows: Tensor, batch: Sequence[int]) -> Tensor:
    """Like torch's own result it is no view, as autograd restricts writes to those."""
    return inductor.unsafe_view(rows, (*batch, rows.shape[-1]))


def _aligned(t: Tensor) -> Tensor:
    """Off the CPU, inductor's code takes it for granted that an input starts at 16 bytes."""
    return t if t.is_cpu or t.data_ptr() % 16 == 0 else t.clone()
