"""Wrappers that many tests share."""

import torch

import subclasskit as sk


@sk.tensor
class Tagged(torch.Tensor):
    elem: torch.Tensor
    label: str = ""


@sk.tensor
class Traced(torch.Tensor):
    elem: torch.Tensor


@sk.tensor
class Flipped(torch.Tensor):
    """Lossless for every dtype: stores the elements in reverse order."""

    backwards: torch.Tensor

    def materialize(self):
        return self.backwards.flip(tuple(range(self.backwards.dim())))

    @classmethod
    def encode(cls, dense):
        return cls(dense.flip(tuple(range(dense.dim()))))


@sk.tensor
class Int8(torch.Tensor):
    codes: torch.Tensor
    scale: torch.Tensor

    def materialize(self):
        return self.codes.to(self.scale.dtype) * self.scale

    @classmethod
    def encode(cls, dense):
        scale = dense.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 127
        return cls((dense / scale).round().clamp(-127, 127).to(torch.int8), scale)


@sk.tensor
class LowRank(torch.Tensor):
    """Has no `encode`, so it cannot be written to."""

    left: torch.Tensor
    right: torch.Tensor

    def materialize(self):
        return self.left @ self.right


@sk.tensor
class Ruled(Flipped):
    """Has a function-level rule, so every call on it passes through `__torch_function__`."""


@Ruled.implements(torch.nn.functional.linear)
def _(input, weight, bias=None):
    if not isinstance(weight, Ruled):
        return NotImplemented
    return torch.nn.functional.linear(input, weight.materialize(), bias)
