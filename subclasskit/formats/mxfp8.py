"""The Open Compute Project's MXFP8: 8-bit floats, and a power of two for each 32 of them."""

from typing import Self

import torch

import subclasskit as sk

from .groups import groups_of


def as_floats(codes: torch.Tensor) -> torch.Tensor:
    if not torch.compiler.is_exporting():
        return codes.view(torch.float8_e4m3fn).float()
    # ONNX has no way to reinterpret bits: a sign, four of exponent and three of mantissa.
    bits = (codes & 127).float()
    exponent = (bits / 8).floor().clamp(min=1)
    size = (bits - 8 * exponent + 8) * torch.exp2(exponent - 10)
    return torch.where(codes > 127, -size, size).masked_fill(bits == 127, float("nan"))


def power_of_two(exponent: torch.Tensor) -> torch.Tensor:
    """`2 ** (exponent - 127)`, made by putting it in the exponent bits of a float32."""
    if torch.compiler.is_exporting():
        return torch.exp2(exponent.float() - 127)
    return (exponent.int() << 23).view(torch.float32)


@sk.autokernel(min_numel=2**16, pure=True)
@sk.tensor(name="subclasskit.formats.MXFP8", rowwise=True)
class MXFP8(sk.Wrapper):
    """Stands for `codes * 2 ** (exponent - 127)`, in `value_dtype`."""

    # Both are bytes, because pickle and gloo cannot carry torch's 8-bit floats.
    codes: torch.Tensor  # the bits of float8_e4m3fn, (..., groups, 32)
    exponent: torch.Tensor  # the bits of float8_e8m0fnu, (..., groups, 1)
    value_dtype: torch.dtype = torch.float32

    def materialize(self) -> torch.Tensor:
        values = as_floats(self.codes) * power_of_two(self.exponent)
        return values.flatten(-2).to(self.value_dtype)

    @classmethod
    def encode(cls, dense: torch.Tensor, value_dtype: torch.dtype | None = None) -> Self:
        groups = groups_of(cls, dense, 32).detach().float()
        peak = groups.abs().amax(-1, keepdim=True)
        # The largest code is 448, or 1.75 * 2 ** 8.
        exponent = ((peak.view(torch.int32) >> 23 & 255) - 8).clamp(min=1).to(torch.uint8)
        codes = (groups / power_of_two(exponent)).clamp(-448, 448).to(torch.float8_e4m3fn)
        return cls(codes.view(torch.uint8), exponent, value_dtype or dense.dtype)
