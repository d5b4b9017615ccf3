"""The network, and what can be put on it. Each stack says in plain torch what it stands for."""

import contextlib
import dataclasses
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import subclasskit as sk
from tests.device import DEVICE

WIDTH = 4
GRID = 2.0**-8
SHIFT = 0.25

MATRICES = ("embed.weight", "inner.weight", "outer.weight", "head.weight")
NAMES = (*MATRICES, "inner.bias", "norm.weight", "head.bias")
TIES = {
    "untied": {},
    "head to embedding": {"head.weight": "embed.weight"},
    "two layers": {"outer.weight": "inner.weight", "outer.bias": "inner.bias"},
}


class Net(nn.Module):
    def __init__(self, attends, device=DEVICE):
        super().__init__()
        self.attends = attends
        self.embed = nn.Embedding(WIDTH, WIDTH, device=device)
        self.inner = nn.Linear(WIDTH, WIDTH, device=device)
        self.norm = nn.LayerNorm(WIDTH, eps=0.25, device=device)
        self.outer = nn.Linear(WIDTH, WIDTH, device=device)
        self.head = nn.Linear(WIDTH, WIDTH, device=device)

    def block(self, x):
        return self.outer(self.norm(self.inner(x)).tanh()).sin()

    def forward(self, tokens, x, reentrant=None):
        x = x + self.embed(tokens)
        if self.attends:
            # Attention chooses its kernel by the strides of its operands.
            keys = self.inner.weight[None, None]
            x = x + F.scaled_dot_product_attention(x[None, None], keys, keys)[0, 0]
        if reentrant is None:
            return self.head(x + self.block(x))
        return self.head(x + checkpoint(self.block, x, use_reentrant=reentrant))


@sk.parameter(name="lifecycle.Sharded")
class Sharded(nn.Parameter):
    shard_dim: int = 0


@sk.parameter(name="lifecycle.NoDecay")
class NoDecay(nn.Parameter):
    pass


@sk.parameter(name="lifecycle.Averaged")
class Averaged(nn.Parameter):
    ema: torch.Tensor = sk.field(init=False, follows=True)
    main_grad: torch.Tensor = sk.field(init=False, follows=True, keep_dtype=True)

    def __post_init__(self):
        self.ema, self.main_grad = following_fields(self).values()


def following_fields(param):
    """What `Averaged` must hold, wherever its parameter has gone."""
    return {
        "ema": torch.full((2,), 0.5, dtype=param.dtype, device=param.device),
        "main_grad": torch.full((2,), 1 / 3, dtype=torch.float32, device=param.device),
    }


ANNOTATIONS = {
    "bare": {},
    "one annotation": {NoDecay: {}},
    "two annotations": {Sharded: {"shard_dim": 1}, NoDecay: {}},
    "following fields": {Averaged: {}},
}


@sk.tensor(name="lifecycle.Tagged")
class Tagged:
    elem: torch.Tensor
    label: str = "tag"


@sk.tensor(name="lifecycle.Audited")
class Audited:
    elem: torch.Tensor


@sk.tensor(name="lifecycle.Shifted")
class Shifted:
    """Has a function rule that changes the result, so that skipping the rule shows."""

    elem: torch.Tensor


@Shifted.implements(F.layer_norm)
def _(input, normalized_shape, weight=None, bias=None, eps=1e-5):
    if not isinstance(weight, Shifted):
        return NotImplemented
    return F.layer_norm(input, normalized_shape, weight.elem, bias, eps) + SHIFT


@sk.tensor(name="lifecycle.Scaled")
class Scaled:
    """Loses nothing, as its scale is a power of two."""

    unit: torch.Tensor
    scale: torch.Tensor

    def materialize(self):
        return self.unit * self.scale

    @classmethod
    def encode(cls, dense):
        return cls(**scaled_fields(dense))


def scaled_fields(dense):
    return {"unit": dense / 2, "scale": dense.new_full((*dense.shape[:-1], 1), 2.0)}


@sk.tensor(name="lifecycle.ScaledRows", rowwise=True)
class ScaledRows(Scaled):
    """Is sliced, looked up and written through its fields."""


@sk.tensor(name="lifecycle.Signed")
class Signed:
    """Has a field that is not floating, and a rule that agrees with the dense value."""

    signs: torch.Tensor
    magnitude: torch.Tensor

    def materialize(self):
        return self.magnitude * self.signs

    @classmethod
    def encode(cls, dense):
        return cls(dense.sign().to(torch.int8), dense.abs())


@Signed.implements(F.linear)
def _(input, weight, bias=None):
    if not isinstance(weight, Signed):
        return NotImplemented
    return F.linear(input, weight.magnitude * weight.signs, bias)


@sk.tensor(name="lifecycle.Columns")
class Columns:
    """Stands for a tensor that is not contiguous."""

    columns: torch.Tensor

    def materialize(self):
        return self.columns.neg().t()

    @classmethod
    def encode(cls, dense):
        return cls(dense.t().neg().contiguous())


@sk.tensor(name="lifecycle.Spaced")
class Spaced:
    """Stands for a tensor with gaps in its memory."""

    doubled: torch.Tensor

    def materialize(self):
        return self.doubled[..., ::2]

    @classmethod
    def encode(cls, dense):
        return cls(dense.repeat_interleave(2, -1))


@sk.tensor(name="lifecycle.Rounded")
class Rounded:
    codes: torch.Tensor
    grid: torch.Tensor

    def materialize(self):
        return self.codes.to(self.grid.dtype) * self.grid

    @classmethod
    def encode(cls, dense):
        return cls((dense / GRID).round().to(torch.int32), dense.new_full((1,), GRID))


@sk.tensor(name="lifecycle.Factored")
class Factored:
    """Holds its tensors in a list."""

    factors: list[torch.Tensor]

    def materialize(self):
        return self.factors[0] * self.factors[1]

    @classmethod
    def encode(cls, dense):
        return cls(list(scaled_fields(dense).values()))


@sk.tensor(name="lifecycle.ReadOnly")
class ReadOnly:
    negated: torch.Tensor

    def materialize(self):
        return -self.negated


IN_BLOCKS = torch.block_diag(*torch.ones(2, 2, 2, device=DEVICE)).bool()


def blocks_of(dense):
    return torch.stack([dense[:2, :2], dense[2:, 2:]])


def to_blocks(dense):
    return sk.BlockDiagonal.from_dense(dense, 2)


def keep_blocks(dense):
    """What is outside the blocks stays only if it is all one value."""
    rest = dense[~IN_BLOCKS]
    return dense if (rest == rest[0]).all() else dense * IN_BLOCKS


@dataclasses.dataclass(frozen=True)
class Exposure:
    """The fields that `sk.expose` trains, by path, and the value that they give."""

    encode: Callable
    decode: Callable  # Takes the fields, and the value that was last written.


def scaled_exposure(prefix=""):
    return Exposure(
        lambda dense: {prefix + key: field for key, field in scaled_fields(dense).items()},
        lambda fields, written: fields[prefix + "unit"] * fields[prefix + "scale"],
    )


@dataclasses.dataclass(frozen=True)
class Stack:
    wrap: Callable | None = None
    encoded: bool = False
    writable: bool = True
    names: tuple = NAMES  # The parameters that it can be put on.
    exposure: Exposure | None = None
    stores: Callable = lambda dense: dense  # What is left of a value that is written.
    rounding: float = 0.0  # How far a write may move an element besides.
    trained: torch.Tensor | None = None  # The elements that get a gradient, if not all.
    shift: float = 0.0  # What a layer with this weight adds to its result.


def encoded(wrap, exposure=None, **options):
    return Stack(wrap, encoded=True, exposure=exposure, **options)


def block_diagonal(wrap, exposure=None):
    return encoded(wrap, exposure, names=MATRICES, stores=keep_blocks, trained=IN_BLOCKS)


def scaled_around(inner):
    def wrap(dense):
        fields = scaled_fields(dense)
        return Scaled(inner(fields["unit"]), fields["scale"])

    return wrap


STACKS = {
    "plain": Stack(),
    "transparent": Stack(Tagged),
    "two transparent": Stack(lambda dense: Tagged(Audited(dense))),
    "function rule": Stack(Shifted, names=("norm.weight",), shift=SHIFT),
    "encoded": encoded(Scaled.encode, scaled_exposure()),
    "row-wise": encoded(ScaledRows.encode, scaled_exposure()),
    "encoded with a rule": encoded(Signed.encode, names=MATRICES),
    "transposed": encoded(
        Columns.encode,
        Exposure(
            lambda dense: {"columns": -dense.t().contiguous()},
            lambda fields, written: -fields["columns"].t(),
        ),
        names=MATRICES,
    ),
    "with gaps": encoded(Spaced.encode, names=("inner.weight", "head.weight")),
    "container field": encoded(
        Factored.encode,
        Exposure(
            lambda dense: {f"factors.{i}": t for i, t in enumerate(scaled_fields(dense).values())},
            lambda fields, written: fields["factors.0"] * fields["factors.1"],
        ),
    ),
    "lossy": encoded(Rounded.encode, rounding=GRID / 2),
    "read-only": encoded(lambda dense: ReadOnly(-dense), writable=False),
    "transparent around encoded": encoded(
        lambda dense: Tagged(Scaled.encode(dense)), scaled_exposure("elem.")
    ),
    "encoded around transparent": encoded(scaled_around(Tagged)),
    "encoded around encoded": encoded(scaled_around(Signed.encode)),
    "block-diagonal": block_diagonal(
        to_blocks,
        Exposure(
            lambda dense: {"blocks": blocks_of(dense)},
            lambda fields, written: torch.block_diag(*fields["blocks"]) + written * ~IN_BLOCKS,
        ),
    ),
    "encoded blocks": block_diagonal(
        lambda dense: sk.BlockDiagonal(Scaled.encode(blocks_of(dense)))
    ),
}


# What one parameter can be given. Each kind of stack comes equally often.
PLACED = [
    (stack.names[i % len(stack.names)], kind)
    for i in range(len(NAMES) * len(MATRICES))
    for kind, stack in STACKS.items()
]


@sk.observer
def watch(op, args, kwargs, out):
    pass


@sk.mode(ops=[torch.ops.aten.tanh])
def damp(op, args, kwargs):
    return op(*args, **kwargs) * 0.5


class PlainDamp(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **(kwargs or {}))
        return out * 0.5 if op is torch.ops.aten.tanh.default else out


# Each mode beside the plain torch context that gives the same numbers.
MODES = {
    "no mode": (contextlib.nullcontext, contextlib.nullcontext),
    "observer": (watch, contextlib.nullcontext),
    "mode": (damp, PlainDamp),
    "fused modes": (lambda: sk.fuse(damp(), watch()), PlainDamp),
    "wrapping": (lambda: sk.wrapping(Tagged), contextlib.nullcontext),
}

# A large eps keeps a rounding error in a gradient near zero from becoming a whole step.
_ADAM = {"lr": 0.05, "eps": 0.01}
_SGD = {"lr": 0.05, "momentum": 0.5, "weight_decay": 0.1}
OPTIMIZERS = {
    "SGD": (torch.optim.SGD, _SGD),
    "foreach SGD": (torch.optim.SGD, {**_SGD, "foreach": True}),
    "fused SGD": (torch.optim.SGD, {**_SGD, "fused": True}),
    "AdamW": (torch.optim.AdamW, {**_ADAM, "weight_decay": 0.5}),
    "foreach AdamW": (torch.optim.AdamW, {**_ADAM, "weight_decay": 0.5, "foreach": True}),
    "fused AdamW": (torch.optim.AdamW, {**_ADAM, "weight_decay": 0.5, "fused": True}),
    "amsgrad": (torch.optim.Adam, {**_ADAM, "amsgrad": True}),
    "RMSprop": (torch.optim.RMSprop, _ADAM),
}
