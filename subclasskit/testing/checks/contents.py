"""What the subclass holds, and whether it describes that truly."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ..outcomes import Skip, Wrong, skip_on_error
from ..values import difference, metadata_difference, precision
from .trial import Check, Trial

value = Check("value")
metadata = Check("metadata")
conversions = Check("conversions")


@value.case
def _round_trip(trial: Trial) -> None:
    sample = trial.random()
    if trial.structured:
        sample = trial.value(trial.wrap(sample))
        if not sample.any() or not sample.isfinite().all():
            raise Wrong("make keeps nothing of a random tensor")
    got = trial.value(trial.wrap(sample))
    if problem := difference(got, sample, precision(trial.dtype), trial.tolerance):
        if got.shape == sample.shape and got.is_floating_point():
            problem += f", {(got - sample).abs().max() / sample.abs().max():.2g} of the largest"
        raise Wrong(f"the value {problem}")


@value.case
def _input_untouched(trial: Trial) -> None:
    sample = trial.random()
    trial.wrap(sample)
    given = sample.clone()
    trial.make(given)
    trial.same("after make, its argument", given, sample, exact=True)


@value.case
def _independent(trial: Trial) -> None:
    first, before = trial.pair()
    trial.pair()
    trial.same("after a second make, the first tensor", first, before, exact=True)


@metadata.case
def _outer(trial: Trial) -> None:
    sample = trial.random()
    made = trial.wrap(sample)
    if problem := metadata_difference(made, sample):
        raise Wrong(f"what make returned {problem}")
    _agrees(trial, made)


def _agrees(trial: Trial, tensor: torch.Tensor) -> None:
    held = trial.value(tensor)
    if problem := metadata_difference(tensor, held):
        raise Wrong(f"going by what it holds, the tensor {problem}")
    try:
        view = tensor.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        again = trial.value(view)
    except Exception:
        # Without as_strided, nothing can be misled by the strides.
        return
    if difference(again, held, precision(trial.dtype, held.dtype)):
        raise Wrong(f"its strides {tensor.stride()} and offset do not describe what it holds")


def _agrees_after(trial: Trial, operation: Callable[[torch.Tensor], torch.Tensor]) -> None:
    made, plain = trial.pair()
    # A missing operator is for other checks to report.
    with skip_on_error("the operator raises"):
        result = operation(made)
    if problem := metadata_difference(result, operation(plain)):
        raise Wrong(f"the result {problem}")
    _agrees(trial, result)


metadata.table(
    _agrees_after,
    transpose=lambda x: x.transpose(0, -1),
    slice=lambda x: x[1:],
    cast=lambda x: x.to(torch.float64),
    transpose_in_place=lambda x: x.transpose_(0, -1),
    unsqueeze_in_place=lambda x: x.unsqueeze_(0),
)


@metadata.case
def _flatten(trial: Trial) -> None:
    made: Any = trial.pair()[0]
    if not hasattr(made, "__tensor_flatten__"):
        raise Skip("the class has no __tensor_flatten__")
    names, context = made.__tensor_flatten__()
    inner = {name: getattr(made, name) for name in names}
    rebuilt = type(made).__tensor_unflatten__(inner, context, made.shape, made.stride())
    trial.same_tensor("the unflattened tensor", rebuilt, made)


conversions.table(
    Trial.compare,
    tolist=lambda x: x.tolist(),
    numpy=lambda x: torch.from_numpy(x.numpy().copy()),
    item=lambda x: x[(0,) * x.dim()].item(),
)


@conversions.case
def _repr(trial: Trial) -> None:
    repr(trial.pair()[0])


@conversions.case
def _data_ptr(trial: Trial) -> None:
    made = trial.pair()[0]
    try:
        address = int(made.data_ptr())
    except Exception:
        # A tensor with no single buffer is right to refuse.
        return
    if address == 0:
        raise Wrong("data_ptr() is 0, which a kernel would read from and a tie check would match")
