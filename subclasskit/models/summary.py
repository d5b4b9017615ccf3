"""A table of what a model's parameters and buffers are, and of the memory they take."""

from __future__ import annotations

import dataclasses
import html
import reprlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from .._core.memory import MemoryIndex, byte_range
from .._core.module_tree import named_modules, named_slots, unique_tensors
from .._core.pytree import inner_tensors, leaf_tensors
from ..parameters.annotations import annotations_of, unannotated_class
from ..wrappers import is_wrapper, wrapper_state
from .select import require_module

_HEADINGS = ("name", "shape", "dtype", "layers", "annotations", "ties", "stored", "dense")
_SIZES = ("stored", "dense")


class Row(NamedTuple):
    name: str
    # None for a lazy module's tensor, whose sizes are 0.
    shape: tuple[int | str, ...] | None
    dtype: torch.dtype
    layers: tuple[type, ...]
    annotations: dict[type, dict[str, Any]]
    ties: tuple[str, ...]
    stored_bytes: int
    dense_bytes: int
    is_buffer: bool


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Summary:
    """What `sk.summary` returns. It shows as text in a terminal and as HTML in a notebook."""

    rows: tuple[Row, ...]
    stored_bytes: int
    dense_bytes: int

    def _table(self) -> list[dict[str, str]]:
        """The headings, the rows and the total, without the columns that are empty."""
        body = [dict(zip(_HEADINGS, _cells(row), strict=True)) for row in self.rows]
        total = dict.fromkeys(_HEADINGS, "")
        total.update(name="total", stored=_size(self.stored_bytes), dense=_size(self.dense_bytes))
        used = [key for key in _HEADINGS if total[key] or any(line[key] for line in body)]
        return [{key: line[key] for key in used} for line in [{k: k for k in used}, *body, total]]

    def __repr__(self) -> str:
        table = self._table()
        widths = {key: max(len(line[key]) for line in table) for key in table[0]}
        rule = {key: "-" * width for key, width in widths.items()}
        return "\n".join(
            "  ".join(
                text.rjust(widths[key]) if key in _SIZES else text.ljust(widths[key])
                for key, text in line.items()
            )
            for line in [table[0], rule, *table[1:-1], rule, table[-1]]
        )

    def _repr_html_(self) -> str:
        def row(line: dict[str, str], tag: str) -> str:
            cells = (
                f'<{tag} style="text-align: {"right" if key in _SIZES else "left"}">'
                f"{html.escape(text)}</{tag}>"
                for key, text in line.items()
            )
            return f"<tr>{''.join(cells)}</tr>\n"

        head, *body, total = self._table()
        return (
            f"<table>\n<thead>{row(head, 'th')}</thead>\n"
            f"<tbody>{''.join(row(line, 'td') for line in body)}</tbody>\n"
            f"<tfoot>{row(total, 'th')}</tfoot>\n</table>"
        )


def summary(model: nn.Module) -> Summary:
    """A printable table with a row for each distinct parameter and buffer.

    "stored" is the bytes that a tensor holds, and "dense" what a plain one would. The stored
    total counts shared memory once. No wrapper is materialized, and a meta model works.
    """
    require_module(model, "sk.summary")
    rows = []
    held: dict[int, torch.Tensor] = {}
    for entry in unique_tensors(named_slots(named_modules(model))):
        tensor, lazy = entry.tensor, nn.parameter.is_lazy(entry.tensor)
        plain = [] if lazy else [part for leaf in leaf_tensors(tensor) for part in _strided(leaf)]
        held.update((id(part), part) for part in plain)
        row = Row(
            name=entry.names[0],
            shape=None if lazy else _shape(tensor),
            dtype=tensor.dtype,
            layers=() if lazy else tuple(dict.fromkeys(_subclasses(tensor))),
            annotations=annotations_of(tensor),
            ties=tuple(entry.names[1:]),
            stored_bytes=sum(map(_dense_bytes, plain)),
            dense_bytes=0 if lazy else _dense_bytes(tensor),
            is_buffer=not entry.is_parameter,
        )
        rows.append(row)
    return Summary(tuple(rows), _distinct_bytes(held), sum(row.dense_bytes for row in rows))


def _subclasses(tensor: torch.Tensor) -> Iterator[type]:
    """The tensor subclasses that `tensor` is made of, outermost first."""
    cls = wrapper_state(tensor).cls if is_wrapper(tensor) else unannotated_class(tensor)
    if cls is not torch.Tensor:
        yield cls
    for inner in inner_tensors(tensor).values():
        yield from _subclasses(inner)


def _strided(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The indices and values of a sparse tensor, or else the tensor itself."""
    if tensor.layout is torch.sparse_coo:
        merged = tensor.detach().coalesce()
        return [merged.indices(), merged.values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return [tensor]


def _shape(tensor: torch.Tensor) -> tuple[int | str, ...]:
    if not tensor.is_nested:
        return tuple(tensor.shape)
    return (tensor.size(0), *"*" * (tensor.dim() - 1))


def _dense_bytes(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.dtype.itemsize


def _distinct_bytes(tensors: dict[int, torch.Tensor]) -> int:
    total = sum(map(_dense_bytes, tensors.values()))
    for group in MemoryIndex(tensors.items()).groups():
        ranges = [found for key in group if (found := byte_range(tensors[key]))]
        span = max(found.end for found in ranges) - ranges[0].start
        total -= max(0, sum(_dense_bytes(tensors[key]) for key in group) - span)
    return total


def _cells(row: Row) -> tuple[str, ...]:
    shape = "lazy" if row.shape is None else " x ".join(map(str, row.shape)) or "scalar"
    return (
        row.name + " (buffer)" * row.is_buffer,
        shape,
        str(row.dtype).removeprefix("torch."),
        " > ".join(cls.__name__ for cls in row.layers),
        ", ".join(_format_annotation(cls, fields) for cls, fields in row.annotations.items()),
        ", ".join(row.ties[:2]) + f" and {len(row.ties) - 2} more" * (len(row.ties) > 2),
        _size(row.stored_bytes),
        _size(row.dense_bytes),
    )


def _size(count: int) -> str:
    units = ("B", "KiB", "MiB", "GiB", "TiB")
    power = min(max(count.bit_length() - 1, 0) // 10, len(units) - 1)
    return f"{count / 1024**power:.1f} {units[power]}" if power else f"{count} B"


def _format_annotation(cls: type, fields: dict[str, Any]) -> str:
    # A registered class may hold a dozen attributes.
    first = [f"{name}={short_repr(value)}" for name, value in list(fields.items())[:3]]
    shown = ", ".join(first + ["..."] * (len(fields) > 3))
    return f"{cls.__name__}({shown})" if shown else cls.__name__


class _ShapeRepr(reprlib.Repr):
    """Shows a tensor by its shape, inside a container too, so that none is read or decoded."""

    def repr1(self, x: Any, level: int) -> str:
        if isinstance(x, torch.Tensor):
            return "tensor" if nn.parameter.is_lazy(x) else f"tensor{list(_shape(x))}"
        return super().repr1(x, level)

    def repr_instance(self, x: Any, level: int) -> str:
        return type(x).__name__ if isinstance(x, nn.Module) else repr(x)


def short_repr(value: Any) -> str:
    """The `repr` of a field's value, cut to one short line."""
    text = " ".join(_ShapeRepr().repr(value).split())
    return text if len(text) <= 32 else text[:29] + "..."
