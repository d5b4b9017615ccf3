"""The other ways in which torch runs the same code: inference mode and the compiler."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any

import torch

from .training import backward, gradient_of
from .trial import Check, Trial, apply

inference_mode = Check("inference_mode")
compiled = Check("compile")


def _inside(trial: Trial, function: Callable[[torch.Tensor, torch.Tensor], object]) -> None:
    (made, plain), batch = trial.pair(), trial.batch()
    with torch.inference_mode():
        got = function(made, batch)
    trial.same("the result", got, function(plain, batch))


inference_mode.table(
    _inside,
    forward=apply,
    view=lambda x, batch: x.transpose(0, -1),
    reshape=lambda x, batch: x.reshape(-1),
    detach=lambda x, batch: x.detach(),
    cast=lambda x, batch: x.to(torch.float64),
)


@inference_mode.case
def _made_inside(trial: Trial) -> None:
    sample, batch = trial.random(), trial.batch()
    plain = trial.value(trial.wrap(sample))
    with torch.inference_mode():
        made = trial.make(sample.clone())
        trial.same("the result", apply(made, batch), apply(trial.value(made), batch))
    trial.same("afterwards, the tensor", made, plain)


@inference_mode.case
def _state_dict(trial: Trial) -> None:
    made, plain = trial.pair()
    layer = trial.layer(made)
    with torch.inference_mode():
        entry = layer.state_dict()["weight"]
    trial.same("the entry", entry, plain, exact=True)


def compiled_anew(trial: Trial, function: Any, **options: Any) -> Any:
    # The compiler caches by code object. A new one owes nothing to the subclasses checked before,
    # and leaves the caller's cache alone, which `torch.compiler.reset` would not.
    fresh = types.FunctionType(function.__code__.replace(), function.__globals__)
    return torch.compile(fresh, backend=trial.backend, fullgraph=True, **options)


@compiled.case
def _forward(trial: Trial) -> None:
    function = compiled_anew(trial, apply, dynamic=False)
    # The second tensor shows whether the first was baked into the graph.
    for which in ("first", "second"):
        (made, plain), batch = trial.pair(), trial.batch()
        trial.same(f"the {which} result", function(made, batch), apply(plain, batch))


@compiled.case
def _dynamic(trial: Trial) -> None:
    function, (made, plain) = compiled_anew(trial, apply, dynamic=True), trial.pair()
    for rows in (3, 5):
        batch = trial.batch(rows)
        trial.same(f"the result for {rows} rows", function(made, batch), apply(plain, batch))


def _loss(weight: torch.Tensor, batch: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return (apply(weight, batch) * weights).sum()


@compiled.case
def _backward(trial: Trial) -> None:
    (made, plain), batch = trial.pair(), trial.batch()
    weight = trial.layer(made, trainable=True).weight
    weights = backward(trial, apply(plain.requires_grad_(), batch))
    compiled_anew(trial, _loss, dynamic=False)(weight, batch, weights).backward()
    trial.holds("the gradient", gradient_of(weight), gradient_of(plain), plain)


@compiled.case
def _write(trial: Trial) -> None:
    made, before = trial.pair()
    compiled_anew(trial, lambda x: x.mul_(3), dynamic=False)(made)
    trial.holds("after a compiled write, the tensor", made, before * 3, before)
