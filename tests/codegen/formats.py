"""Encodings that the package does not ship, each written in the way that comes first to mind."""

import torch
import torch.nn.functional as F

import subclasskit as sk
from subclasskit.formats import Int4

CODEBOOK = torch.linspace(-1, 1, 16) ** 3


def kernels(cls):
    return sk.autokernel(sk.tensor(cls))


def random_bytes(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


@kernels
class TwoBits:
    packed: torch.Tensor
    scale: torch.Tensor

    def materialize(self):
        codes = torch.stack([self.packed >> shift & 3 for shift in (0, 2, 4, 6)], -1)
        return (codes.flatten(-2) - 1.5) * self.scale

    @classmethod
    def random(cls, rows, columns):
        return cls(random_bytes(rows, columns // 4), torch.rand(rows, 1))


@kernels
class ShiftedWords:
    """Eight codes to an int32, along the rows, as GPTQ has them."""

    words: torch.Tensor
    scale: torch.Tensor

    def materialize(self):
        codes = self.words[:, None] >> 4 * torch.arange(8, dtype=torch.int32)[:, None] & 15
        return (codes.flatten(0, 1) - 8) * self.scale

    @classmethod
    def random(cls, rows, columns):
        return cls(random_bytes(rows // 8, 4 * columns).view(torch.int32), torch.rand(columns))


@kernels
class ShiftedBytes:
    packed: torch.Tensor
    scale: torch.Tensor

    def materialize(self):
        codes = self.packed[..., None] >> torch.arange(0, 8, 2) & 3
        return (codes.flatten(-2) - 2) * self.scale

    random = classmethod(TwoBits.random.__func__)


@kernels
class ZeroPoints:
    """Neighbours share a byte, and the groups are made after the codes have been put in order."""

    packed: torch.Tensor
    scale: torch.Tensor
    zero: torch.Tensor

    def materialize(self):
        codes = torch.stack([self.packed % 16, self.packed // 16], -1).view(-1, 32)
        steps = codes.to(torch.int8) - self.zero
        return (steps * self.scale).view(len(self.packed), -1)

    @classmethod
    def random(cls, rows, columns):
        groups = rows * columns // 32
        zero = torch.randint(16, (groups, 1), dtype=torch.int8)
        return cls(random_bytes(rows, columns // 2), torch.rand(groups, 1), zero)


@kernels
class ByColumn:
    codes: torch.Tensor
    scale: torch.Tensor

    def materialize(self):
        return self.codes * self.scale

    @classmethod
    def random(cls, rows, columns):
        return cls(random_bytes(rows, columns).view(torch.int8), torch.rand(columns))


@kernels
class Halves:
    """The two halves of a row share bytes, and each group has a scale and a minimum."""

    packed: torch.Tensor
    scale: torch.Tensor
    low: torch.Tensor

    def materialize(self):
        codes = torch.cat([self.packed >> 4, self.packed & 15], -1)
        return codes * self.scale.repeat_interleave(32, -1) + self.low.repeat_interleave(32, -1)

    @classmethod
    def random(cls, rows, columns):
        return cls(random_bytes(rows, columns // 2), *torch.randn(2, rows, columns // 32))


@kernels
class Assigned:
    """Signed nibbles, written into an empty tensor."""

    packed: torch.Tensor
    scale: torch.Tensor

    def materialize(self):
        codes = self.packed.new_empty(len(self.packed), 2 * self.packed.shape[1], dtype=torch.int8)
        codes[:, ::2] = (self.packed << 4).to(torch.int8) >> 4
        codes[:, 1::2] = self.packed.view(torch.int8) >> 4
        return codes * self.scale

    @classmethod
    def random(cls, rows, columns):
        return cls(random_bytes(rows, columns // 2), torch.rand(rows, 1))


@kernels
class Float8:
    codes: torch.Tensor
    scale: torch.Tensor

    def materialize(self):
        return self.codes.to(self.scale.dtype) * self.scale

    @classmethod
    def random(cls, rows, columns):
        return cls(torch.randn(rows, columns).to(torch.float8_e4m3fn), torch.rand(()))


@kernels
class TwoLevels:
    """A table of 16 values, and group scales that are themselves bytes with a scale."""

    packed: torch.Tensor
    scale_codes: torch.Tensor
    scale: torch.Tensor

    def materialize(self):
        codes = torch.stack([self.packed >> 4, self.packed & 15], -1).flatten(-2)
        scales = self.scale_codes * self.scale
        return (CODEBOOK.to(scales.dtype)[codes.long()] * scales).flatten(1)

    @classmethod
    def random(cls, rows, columns):
        shape = rows, columns // 64, 2
        scale = torch.rand(*shape[:2], 1, 1) / 255
        return cls(random_bytes(*shape, 16), random_bytes(*shape, 1), scale)


@kernels
class Pruned:
    codes: torch.Tensor
    mask: torch.Tensor
    scale: torch.Tensor

    def materialize(self):
        return self.codes * self.scale * self.mask

    @classmethod
    def random(cls, rows, columns):
        codes = random_bytes(rows, columns).view(torch.int8)
        return cls(codes, torch.rand(rows, columns) < 0.5, torch.rand(rows, 1))


@kernels
class LowRank:
    base: torch.Tensor
    left: torch.Tensor
    right: torch.Tensor
    alpha: float = 0.5

    def materialize(self):
        return self.base + self.alpha * self.left @ self.right

    @classmethod
    def random(cls, rows, columns):
        base = Int4.encode(torch.randn(rows, columns))
        return cls(base, torch.randn(rows, 8), torch.randn(8, columns))


@kernels
class Vectors:
    """Each byte names four values in a codebook, which may be shorter than 256."""

    codes: torch.Tensor
    book: torch.Tensor

    def materialize(self):
        return F.embedding(self.codes.long(), self.book).flatten(-2)

    @classmethod
    def random(cls, rows, columns):
        return cls(random_bytes(rows, columns // 4) // 2, torch.randn(128, 4))


UNSEEN = [
    *(TwoBits, ShiftedWords, ShiftedBytes, ZeroPoints, ByColumn, Halves, Assigned),
    *(Float8, TwoLevels, Pruned, LowRank, Vectors),
]
