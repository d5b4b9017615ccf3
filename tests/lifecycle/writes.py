"""Every kind of write. Each changes its target once, as an encoding rounds at every write."""

import operator

import torch
from torch import nn


def _rows(w):
    return torch.tensor([2, 0], device=w.device)


WRITES = {
    "mul_": lambda w, source: w.mul_(0.75),
    "add_ a number": lambda w, source: w.add_(0.125),
    "+=": operator.iadd,
    "add_ itself": lambda w, source: w.add_(w, alpha=-0.25),
    "clamp_": lambda w, source: w.clamp_(-0.25, 0.25),
    "lerp_": lambda w, source: w.lerp_(source, 0.5),
    "masked_fill_": lambda w, source: w.masked_fill_(source > 0, 0.5),
    "index_add_": lambda w, source: w.index_add_(0, _rows(w), source[:2]),
    "_foreach_add_": lambda w, source: torch._foreach_add_([w], [source]),
    "copy_": lambda w, source: w.copy_(source),
    "copy_ that broadcasts": lambda w, source: w.copy_(source[0]),
    "copy_ that casts": lambda w, source: w.copy_(source.half()),
    "out=": lambda w, source: torch.mul(source, 0.5, out=w),
    "out= an operand": lambda w, source: torch.sub(w, source, out=w),
    "out= a view": lambda w, source: torch.neg(source[1:3], out=w[1:3]),
    "row": lambda w, source: w[1].mul_(-0.5),
    "transpose": lambda w, source: w.t().add_(source),
    "view of a view": lambda w, source: w.unsqueeze(0)[..., ::2].zero_(),
    "chunk": lambda w, source: w.chunk(2)[1].copy_(source[:2]),
    "detach": lambda w, source: w.detach().sub_(source),
    "setitem": lambda w, source: operator.setitem(w, slice(1, 3), source[:2]),
    "setitem by mask": lambda w, source: operator.setitem(w, source > 0, 0.25),
    "setitem by indices": lambda w, source: operator.setitem(w, _rows(w), source[:2]),
    ".data.add_": lambda w, source: w.data.add_(source),
    ".data[0] =": lambda w, source: operator.setitem(w.data, 0, source[0]),
    ".data =": lambda w, source: setattr(w, "data", source),
    ".data = its own": lambda w, source: setattr(w, "data", w.data * 0.5),
    "init.constant_": lambda w, source: nn.init.constant_(w, 0.25),
    "init.uniform_": lambda w, source: nn.init.uniform_(w, -0.5, 0.5),
    "init.normal_": lambda w, source: nn.init.normal_(w, std=0.5),
}
