"""Encodings with several fields, or with little precision, for the tests of writes."""

import torch

import subclasskit as sk


@sk.tensor
class Halves:
    """Lossless, and wrong unless both fields come from the same write."""

    left: torch.Tensor
    right: torch.Tensor

    def materialize(self):
        return self.left + self.right

    @classmethod
    def encode(cls, dense):
        return cls(dense / 2, dense / 2)


@sk.tensor
class Rounded:
    codes: torch.Tensor
    scale: torch.Tensor
    levels: int

    def materialize(self):
        return self.codes.to(self.scale.dtype) * self.scale

    @classmethod
    def encode(cls, dense, levels=127):
        scale = dense.abs().amax(-1, keepdim=True).clamp(min=1e-12) / levels
        return cls((dense / scale).round().to(torch.int8), scale, levels)


@sk.tensor
class Grid:
    """Multiples of 1/64, whatever the values are."""

    steps: torch.Tensor

    def materialize(self):
        return self.steps / 64

    @classmethod
    def encode(cls, dense):
        return cls((dense * 64).round())
