"""8-bit integers with a scale for each row."""

from typing import Self

import torch

import subclasskit as sk

from .groups import rows_of


@sk.autokernel(min_numel=2**16, pure=True)
@sk.tensor(name="subclasskit.formats.Int8", rowwise=True)
class Int8(sk.Wrapper):
    """Stands for `codes * scale`. Each row's largest magnitude has the code 127."""

    codes: torch.Tensor  # int8, (..., width)
    scale: torch.Tensor  # (..., 1)

    def materialize(self) -> torch.Tensor:
        return self.codes.to(self.scale.dtype) * self.scale

    @classmethod
    def encode(cls, dense: torch.Tensor) -> Self:
        rows = rows_of(cls, dense)
        # `amax` refuses rows with no elements.
        peak = rows.abs().amax(-1, keepdim=True) if rows.shape[-1] else rows.sum(-1, keepdim=True)
        scale = (peak / 127).to(dense.dtype)
        codes = (rows / scale).nan_to_num_().round_().clamp_(-127, 127)
        return cls(codes.to(torch.int8), scale)
