"""No write is dropped, and every alias sees it.

The writes are large, so that a tolerance cannot hide a dropped one, and most of them only scale,
which keeps a structure such as a mask.
"""

from __future__ import annotations

from collections.abc import Callable

import torch

from ..outcomes import Wrong
from .trial import Check, Trial, apply

writes = Check("writes")


def _write(trial: Trial, write: Callable[[torch.Tensor, torch.Tensor], object]) -> None:
    """`write` also gets a plain tensor that the encoding can hold: three times the value."""
    made, plain = trial.pair()
    before = plain.clone()
    write(plain, before * 3)
    write(made, before * 3)
    trial.holds("after the write, the tensor", made, plain, before)


def _half(x: torch.Tensor) -> slice:
    return slice(x.shape[0] // 2, None)


writes.table(
    _write,
    mul=lambda x, p: x.mul_(3),
    add=lambda x, p: x.add_(p, alpha=2),
    zero=lambda x, p: x.zero_(),
    copy_plain=lambda x, p: x.copy_(p),
    setitem=lambda x, p: x.__setitem__(_half(x), p[_half(x)]),
    out=lambda x, p: torch.add(p, p, out=x),
    foreach=lambda x, p: torch.ops.aten._foreach_mul_([x], 3),
    through_slice=lambda x, p: x[_half(x)].mul_(3),
    through_transpose=lambda x, p: x.transpose(0, -1).mul_(3),
    through_view=lambda x, p: x.view(-1).mul_(3),
    through_detach=lambda x, p: x.detach().mul_(3),
    through_data=lambda x, p: x.data.mul_(3),
    inference_mode=lambda x, p: torch.inference_mode()(x.mul_)(3),
)


@writes.case
def _returns_self(trial: Trial) -> None:
    made = trial.pair()[0]
    if made.mul_(3) is not made:
        raise Wrong("mul_ returned another tensor than the one it wrote to")


@writes.case
def _copy_subclass(trial: Trial) -> None:
    made, before = trial.pair()
    source = trial.wrap(before * 3)
    wanted = trial.value(source)
    made.copy_(source)
    trial.holds("after copy_, the target", made, wanted, before)
    trial.same("after copy_, the source", source, wanted, exact=True)


@writes.case
def _copy_into_plain(trial: Trial) -> None:
    made, plain = trial.pair()
    trial.needs_plain_target(made)
    target = trial.random()
    target.copy_(made)
    trial.same("after copy_, the plain target", target, plain, exact=True)


@writes.case
def _assign_data(trial: Trial) -> None:
    made, before = trial.pair()
    source = trial.wrap(before * 3)
    wanted = trial.value(source)
    made.data = source
    trial.holds("after `.data =`, the tensor", made, wanted, before)


@writes.case
def _view_sees_base(trial: Trial) -> None:
    made, before = trial.pair()
    view = made[_half(made)]
    made.copy_(trial.wrap(before * 3))
    wanted = trial.value(made)[_half(made)]
    trial.same("after a write to its base, a view", view, wanted, exact=True)


@writes.case
def _seen_by_autograd(trial: Trial) -> None:
    made, before = trial.pair()
    batch = trial.batch().requires_grad_()
    (wanted,) = torch.autograd.grad(apply(before, batch).sum(), batch)
    out = apply(made, batch).sum()
    made.copy_(trial.wrap(before * 3))
    try:
        (got,) = torch.autograd.grad(out, batch)
    except RuntimeError as error:
        if "modified" not in str(error):
            raise
    else:
        trial.same("after a write that autograd missed, the gradient", got, wanted)
