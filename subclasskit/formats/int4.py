"""4-bit integers with a scale and a zero point for each group."""

from typing import Self

import torch

import subclasskit as sk

from .groups import groups_of, pack, unpack


@sk.autokernel(min_numel=2**16, pure=True)
@sk.tensor(name="subclasskit.formats.Int4", rowwise=True)
class Int4(sk.Wrapper):
    """Stands for `(code - zero_point) * scale`. The 16 codes span a group's values and zero."""

    packed: torch.Tensor  # uint8, (..., groups, group_size / 2)
    scale: torch.Tensor  # (..., groups, 1)
    zero_point: torch.Tensor  # uint8, (..., groups, 1)
    group_size: int = 32

    def materialize(self) -> torch.Tensor:
        dtype = self.scale.dtype
        steps = unpack(self.packed).to(dtype) - self.zero_point.to(dtype)
        return (steps * self.scale).flatten(-2)

    @classmethod
    def encode(cls, dense: torch.Tensor, group_size: int = 32) -> Self:
        groups = groups_of(cls, dense, group_size)
        low = groups.amin(-1, keepdim=True).clamp(max=0)
        high = groups.amax(-1, keepdim=True).clamp(min=0)
        scale = (high / 15 - low / 15).to(dense.dtype)
        zero_point = (-low / scale).nan_to_num().round().clamp(0, 15)
        codes = (groups / scale).nan_to_num_().round_().add_(zero_point).clamp_(0, 15)
        return cls(pack(codes), scale, zero_point.to(torch.uint8), group_size)
