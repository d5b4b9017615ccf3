"""Gradients, and the optimizers that apply them."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from ..outcomes import Skip, Wrong
from .trial import Check, Trial, apply

autograd = Check("autograd")
optimizers = Check("optimizers")


def gradient_of(tensor: torch.Tensor, what: str = "the tensor") -> torch.Tensor:
    if tensor.grad is None:
        raise Wrong(f"backward ran and left {what} without a gradient")
    return tensor.grad


def backward(trial: Trial, out: torch.Tensor, weights: torch.Tensor | None = None) -> torch.Tensor:
    """Backward from a random weighting of `out`, which is returned for the other side to use."""
    weights = trial.random(*out.shape) if weights is None else weights
    (out * weights).sum().backward()
    return weights


autograd.table(
    lambda trial, function: trial.compare(function, grad=True),
    elementwise=lambda x: x * x,
    reduction=lambda x: x.sum(0),
    view=lambda x: x.transpose(0, -1)[1:],
    # Its backward uses a lazy conjugate, which a wrapper easily loses.
    conjugate=lambda x: torch.fft.ifft(x),
)


@autograd.case
def _leaf(trial: Trial) -> None:
    made, plain = (t.requires_grad_() for t in trial.pair())
    # Twice, as accumulating takes another path than setting the first gradient.
    for _ in range(2):
        batch = trial.batch()
        backward(trial, apply(made, batch), backward(trial, apply(plain, batch)))
        trial.holds("the gradient", gradient_of(made), gradient_of(plain), plain)


@autograd.case
def _frozen(trial: Trial) -> None:
    made, plain = trial.pair()
    first = trial.batch().requires_grad_()
    second = first.detach().requires_grad_()
    backward(trial, apply(made, second), backward(trial, apply(plain, first)))
    trial.same("the input's gradient", gradient_of(second, "the input"), first.grad)


@autograd.case
def _double_backward(trial: Trial) -> None:
    made, plain = (t.requires_grad_() for t in trial.pair())
    batch = trial.batch().requires_grad_()
    for weight in (plain, made):
        out = apply(weight, batch)
        (slope,) = torch.autograd.grad((out * out).sum(), batch, create_graph=True)
        (slope * slope).sum().backward()
        # A gradient with companions could not be added to a plain one.
        batch.grad = None
    trial.holds("the second-order gradient", gradient_of(made), gradient_of(plain), plain)


@autograd.case
def _through_make(trial: Trial) -> None:
    source, batch = trial.random(), trial.batch()
    lossless = torch.equal(trial.value(trial.wrap(source)), source)
    plain = source.clone().requires_grad_()
    try:
        made = trial.make(source.requires_grad_())
    except Exception as error:
        raise Skip("make refused a tensor that requires grad") from error
    if not made.requires_grad or isinstance(made, torch.nn.Parameter):
        raise Skip("make detaches its argument")
    backward(trial, apply(made, batch), backward(trial, apply(plain, batch)))
    got = gradient_of(source, "the argument of make")
    # The derivative of a lossy encoding is its own affair.
    if lossless:
        trial.same("the gradient of make's argument", got, plain.grad)


def _steps(trial: Trial, build: Callable[..., torch.optim.Optimizer]) -> None:
    made, plain = trial.pair()
    layer, reference = trial.layer(made, trainable=True), torch.nn.Parameter(plain)
    ours, theirs = build(layer.parameters()), build([reference])
    for step in (1, 2):
        ours.zero_grad()
        backward(trial, layer(trial.batch()))
        # Both sides start each step level, so that rounding does not add up.
        before = trial.value(layer.weight)
        reference.detach().copy_(before)
        reference.grad = trial.value(gradient_of(layer.weight))
        ours.step()
        theirs.step()
        trial.same_class("the parameter", layer.weight, made)
        trial.holds(f"after step {step}, the parameter", layer.weight, reference.detach(), before)
        for name, wanted in theirs.state[reference].items():
            got = ours.state[layer.weight][name]
            trial.same(f"after step {step}, the optimizer's {name}", got, wanted, exact=True)


# Steps as large as the weights, so that neither rounding nor a tolerance hides a lost one.
_sgd = functools.partial(torch.optim.SGD, lr=1.0, momentum=0.9)
_adam = functools.partial(torch.optim.Adam, lr=2.0)

optimizers.table(
    _steps,
    sgd=functools.partial(_sgd, foreach=False),
    sgd_foreach=functools.partial(_sgd, foreach=True),
    adam=functools.partial(_adam, foreach=False),
    adam_foreach=functools.partial(_adam, foreach=True),
    adamw_fused=functools.partial(torch.optim.AdamW, lr=2.0, fused=True),
)


@optimizers.case
def _clipping(trial: Trial) -> None:
    made, plain = trial.pair()
    layer, reference = trial.layer(made, trainable=True), torch.nn.Parameter(plain)
    backward(trial, layer(trial.batch()))
    reference.grad = trial.value(gradient_of(layer.weight))
    wanted = torch.nn.utils.clip_grad_norm_([reference], 0.5)
    trial.same("the norm", torch.nn.utils.clip_grad_norm_(layer.parameters(), 0.5), wanted)
    trial.same("the clipped gradient", layer.weight.grad, reference.grad)
