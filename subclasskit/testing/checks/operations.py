"""A spread of operators and views, each against plain torch."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F

from .trial import Check, Trial

operators = Check("operators")
views = Check("views")

operators.table(
    Trial.compare,
    neg=lambda x: -x,
    abs=lambda x: x.abs(),
    exp=lambda x: x.exp(),
    relu=lambda x: F.relu(x),
    add_scalar=lambda x: x + 2,
    mul_scalar=lambda x: x * -3,
    div_scalar=lambda x: x / 4,
    pow=lambda x: x**2,
    clamp=lambda x: x.clamp(-0.5, 0.5),
    sum=lambda x: x.sum(),
    mean=lambda x: x.mean(0, keepdim=True),
    max=lambda x: x.max(-1),
    norm=lambda x: torch.linalg.vector_norm(x),
    cumsum=lambda x: x.cumsum(0),
    softmax=lambda x: x.softmax(-1),
    sort=lambda x: x.sort(stable=True),
    index=lambda x: x[torch.tensor([-1, 0, 0])],
    embedding=lambda x: F.embedding(torch.tensor([[1, 0], [0, 0]], device=x.device), x),
    zeros_like=lambda x: torch.zeros_like(x),
    ones_like=lambda x: torch.ones_like(x),
    to_float64=lambda x: x.to(torch.float64),
    to_bfloat16=lambda x: x.to(torch.bfloat16),
)

operators.table(
    lambda trial, function: trial.compare(function, 2),
    add=lambda x, y: torch.add(x, y, alpha=2),
    mul=lambda x, y: x * y,
    greater=lambda x, y: x > y,
    cat=lambda x, y: torch.cat([x, y]),
    stack=lambda x, y: torch.stack([x, y], -1),
    matmul=lambda x, y: x @ y.mT,
    equal=lambda x, y: (torch.equal(x, x), torch.equal(x, y)),
)


def _with_plain(trial: Trial, function: Callable[[torch.Tensor, torch.Tensor], object]) -> None:
    other = trial.random()
    trial.compare(lambda x: function(x, other))


operators.table(
    _with_plain,
    add_plain=lambda x, p: x + p,
    plain_sub=lambda x, p: p - x,
    mul_broadcast=lambda x, p: x * p[0],
    where=lambda x, p: torch.where(p > 0, x, p),
    matmul_plain=lambda x, p: x @ p.mT,
    plain_matmul=lambda x, p: p.mT @ x,
    linear=lambda x, p: F.linear(p[:3], x),
    linear_bias=lambda x, p: F.linear(p[:3].unsqueeze(0), x, p[:, 0].contiguous()),
    linear_input=lambda x, p: F.linear(x, p[:3]),
    addmm=lambda x, p: torch.addmm(p[:, 0], p, x.t(), beta=2, alpha=3),
)


def _view(trial: Trial, function: Callable[[torch.Tensor], object]) -> None:
    made, plain = trial.pair()
    trial.same("the view", function(made), function(plain), exact=True)


views.table(
    _view,
    view=lambda x: x.view(x.shape[::-1]),
    flatten=lambda x: x.flatten(),
    transpose=lambda x: x.transpose(0, -1),
    t=lambda x: x.t(),
    select=lambda x: x[-1],
    rows=lambda x: x[1:],
    columns=lambda x: x[..., 1::2],
    unsqueeze=lambda x: x.unsqueeze(1),
    expand=lambda x: x.expand(2, *x.shape),
    chunk=lambda x: x.chunk(2),
    diagonal=lambda x: x.diagonal(),
    chain=lambda x: x[1:].transpose(0, -1)[1:],
    reshape_transposed=lambda x: x.transpose(0, -1).reshape(-1),
    contiguous=lambda x: x.transpose(0, -1).contiguous().view(-1),
)
