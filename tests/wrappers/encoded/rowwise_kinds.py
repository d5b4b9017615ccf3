"""Row-wise classes, each beside the same class undeclared."""

import torch

import subclasskit as sk
from tests.device import DEVICE


@sk.tensor(name="rowwise.Label")
class Label:
    elem: torch.Tensor


class _Int8:
    codes: torch.Tensor
    scale: torch.Tensor

    def materialize(self):
        return self.codes.to(self.scale.dtype) * self.scale

    @classmethod
    def encode(cls, dense):
        scale = dense.abs().amax(-1, keepdim=True).clamp(min=1e-6) / 127
        return cls((dense / scale).round().clamp(-127, 127).to(torch.int8), scale)


class _Binary:
    """Rounds to a power of two times an int8, so encoding a decoded row again changes no value."""

    codes: torch.Tensor
    scale: torch.Tensor

    def materialize(self):
        return self.codes * self.scale.unsqueeze(-1)

    @classmethod
    def encode(cls, dense):
        scale = (dense.abs().amax(-1).clamp(min=2.0**-10) / 127).log2().ceil().exp2()
        return cls((dense / scale.unsqueeze(-1)).round().to(torch.int8), scale)


class _Grouped:
    """Has a static field, an optional one, and one with more dimensions than the value."""

    groups: torch.Tensor
    zero: torch.Tensor | None = None
    factor: float = 2.0

    def materialize(self):
        dense = self.groups.flatten(-2) * self.factor
        return dense if self.zero is None else dense + self.zero

    @classmethod
    def encode(cls, dense, factor=2.0):
        return cls((dense / factor).unsqueeze(-2), None, factor)


class _Nested:
    held: torch.Tensor
    signs: torch.Tensor

    def materialize(self):
        return self.held * sk.materialize(self.signs)

    @classmethod
    def encode(cls, dense):
        return cls(cls.Inner.encode(-dense), Label(-torch.ones_like(dense[..., :1])))


class _Codebook:
    codes: torch.Tensor
    table: torch.Tensor

    def materialize(self):
        return self.table[self.codes]

    @classmethod
    def encode(cls, dense, table=None):
        if table is None:
            table = torch.arange(-32.0, 32.0, dtype=dense.dtype, device=dense.device) / 4
        return cls((dense.unsqueeze(-1) - table).abs().argmin(-1), table)


class _Matrix:
    """Is written for two dimensions only."""

    unit: torch.Tensor
    scale: torch.Tensor

    def materialize(self):
        return self.unit * self.scale[:, None]

    @classmethod
    def encode(cls, dense):
        rows, _ = dense.shape
        return cls(dense / 2, dense.new_full((rows,), 2.0))


def pair(body, shared=(), **members):
    name = body.__name__.strip("_")
    options = {field: sk.field(shared=True) for field in shared}
    options["__annotations__"] = dict.fromkeys(shared, torch.Tensor)
    declared = type(name, (body,), options | {key: both[0] for key, both in members.items()})
    undeclared = type(f"Undeclared{name}", (body,), {key: both[1] for key, both in members.items()})
    return (
        sk.tensor(declared, name=f"rowwise.{name}", rowwise=True),
        sk.tensor(undeclared, name=f"rowwise.Undeclared{name}"),
    )


Int8, UndeclaredInt8 = pair(_Int8)
Binary, UndeclaredBinary = pair(_Binary)
Grouped, UndeclaredGrouped = pair(_Grouped)
Nested, UndeclaredNested = pair(_Nested, Inner=(Binary, UndeclaredBinary))
Codebook, UndeclaredCodebook = pair(_Codebook, shared=["table"])
Matrix, UndeclaredMatrix = pair(_Matrix)


def randn(*shape):
    return torch.randn(shape).to(DEVICE)


def tensor(values):
    return torch.tensor(values, device=DEVICE)


def assert_same(actual, expected):
    torch.testing.assert_close(sk.materialize(actual), sk.materialize(expected), rtol=0, atol=0)
