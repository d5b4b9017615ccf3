"""Encoding a row-wise class a band of rows at a time, which keeps `encode`'s temporaries small."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .rowwise_check import encodes_at
from .rowwise_fields import (
    is_rowwise,
    require_leading_dims,
    row_fields,
    same_encoding,
    with_rows,
)

# Elements in a band. An accelerator pays for each kernel launch, and so takes more at once.
_CPU_BAND, _BAND = 2**17, 2**22
# The temporaries of a full band would outweigh a tensor of a few megabytes.
_SMALL_BAND = 2**15


def encode_in_bands(encode: Callable[[torch.Tensor], Any], dense: torch.Tensor) -> Any:
    """`encode(dense)`, for a class that is declared row-wise and has no shared field."""
    band = _CPU_BAND if dense.is_cpu else _BAND
    if dense.is_meta or dense.dim() < 2 or dense.numel() <= band:
        return encode(dense)
    if dense.is_cpu:
        band = min(band, max(_SMALL_BAND, dense.numel() // 32))
    step = max(1, band * len(dense) // dense.numel())
    first, rank = encode(dense[:step]), dense.dim() - 1
    if not _holds(first, dense[:step]):
        return encode(dense)
    encodes_at(first, rank, lambda old, rows: encode(rows))
    fields = {k: t.new_empty((len(dense), *t.shape[1:])) for k, t in row_fields(first).items()}
    for start in range(0, len(dense), step):
        rows = dense[start : start + step]
        part = encode(rows) if start else first
        # `encode` may choose a static field, or the width of a tensor field, from the values.
        if not (_holds(part, rows) and same_encoding(part, first)):
            return encode(dense)
        for name, field in row_fields(part).items():
            fields[name][start : start + step] = field
    return with_rows(first, fields, rank)


def _holds(part: Any, rows: torch.Tensor) -> bool:
    """Whether `part` stands for these rows, in plain fields that can be copied side by side."""
    if not is_rowwise(part) or part._sk_base is not None or part._sk_spec.shared_names:
        return False
    require_leading_dims(part)
    plain = (type(t) is torch.Tensor and t.is_contiguous() for t in row_fields(part).values())
    return part.shape == rows.shape and all(plain)
