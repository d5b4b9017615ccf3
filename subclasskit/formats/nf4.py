"""The 4-bit NormalFloat of the QLoRA paper (arXiv:2305.14314), with a scale for each group."""

from itertools import pairwise
from typing import Self

import torch

import subclasskit as sk

from .groups import groups_of, pack, unpack

# Quantiles of the normal distribution, scaled to [-1, 1], with an exact zero.
LEVELS = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
MIDPOINTS = tuple((a + b) / 2 for a, b in pairwise(LEVELS))


@sk.autokernel(min_numel=2**16, pure=True)
@sk.tensor(name="subclasskit.formats.NF4", rowwise=True)
class NF4(sk.Wrapper):
    """Stands for `LEVELS[code] * scale`, where the scale is a group's largest magnitude."""

    packed: torch.Tensor  # uint8, (..., groups, group_size / 2)
    scale: torch.Tensor  # (..., groups, 1)
    group_size: int = 32

    def materialize(self) -> torch.Tensor:
        # ONNX takes only 64-bit indices.
        index = torch.int64 if torch.compiler.is_exporting() else torch.int32
        levels = self.scale.new_tensor(LEVELS)[unpack(self.packed).to(index)]
        return (levels * self.scale).flatten(-2)

    @classmethod
    def encode(cls, dense: torch.Tensor, group_size: int = 32) -> Self:
        groups = groups_of(cls, dense, group_size)
        scale = groups.abs().amax(-1, keepdim=True)
        codes = torch.bucketize((groups / scale).nan_to_num(), groups.new_tensor(MIDPOINTS))
        return cls(pack(codes), scale.to(dense.dtype), group_size)
