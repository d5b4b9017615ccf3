"""The subclass moves between devices, as a tensor and as a parameter."""

from __future__ import annotations

from collections.abc import Callable

import torch

from ..._core.pytree import leaf_tensors
from ..outcomes import NO_OTHER_DEVICE, Skip, Wrong, skip_on_error
from .training import backward, gradient_of
from .trial import Check, Trial, apply

devices = Check("devices")


def _targets(trial: Trial) -> list[torch.device]:
    """The CPU and up to two devices of the accelerator, less the one that the samples are on."""
    here, found = trial.random(1).device, [torch.device("cpu")]
    if kind := torch.accelerator.current_accelerator(check_available=True):
        found += [torch.device(kind.type, i) for i in range(torch.accelerator.device_count())[:2]]
    others = [device for device in found if device != here]
    if not others:
        raise Skip(NO_OTHER_DEVICE)
    return others


def _arrived(trial: Trial, moved: torch.Tensor, made: torch.Tensor, plain: torch.Tensor) -> None:
    """`moved` is `made` on the device of `plain`, which holds its value."""
    what = f"after a move to {plain.device}, the tensor"
    if moved.device != plain.device:
        raise Wrong(f"{what} is on {moved.device}")
    # A class may keep some of its tensors elsewhere on purpose, but then it does so from the start.
    if all(part.device == made.device for part in leaf_tensors(made)):
        for part in leaf_tensors(moved):
            if part.device != plain.device:
                raise Wrong(f"{what} has an inner tensor on {part.device}")
    trial.same(what, moved, plain, exact=True)
    batch = trial.batch().to(plain.device)
    trial.same(f"the result on {plain.device}", apply(moved, batch), apply(plain, batch))


def _tensor(trial: Trial, move: Callable[[torch.Tensor, torch.device], torch.Tensor]) -> None:
    for device in _targets(trial):
        made, plain = trial.pair()
        moved = move(made, device)
        # What an operator makes of a parameter need not keep its class.
        if not isinstance(made, torch.nn.Parameter):
            trial.same_class(f"the tensor on {device}", moved, made)
        _arrived(trial, moved, made, plain.to(device))
        trial.same("after a move, the original", made, plain, exact=True)


def _without_waiting(x: torch.Tensor, device: torch.device) -> torch.Tensor:
    moved = x.to(device, non_blocking=True)
    torch.accelerator.synchronize(device if x.is_cpu else x.device)
    return moved


devices.table(_tensor, to=lambda x, device: x.to(device), non_blocking=_without_waiting)


@devices.case
def _module(trial: Trial) -> None:
    for device in _targets(trial):
        # The module moves its own parameter in place, so another stands for what it was.
        sample = trial.random()
        made, layer = trial.wrap(sample), trial.layer(trial.wrap(sample))
        before = trial.value(layer.weight)
        trial.same_class(f"the parameter on {device}", layer.to(device).weight, made)
        _arrived(trial, layer.weight, made, before.to(device))
        trial.same_attributes("the parameter that came back", layer.to(made.device).weight, made)
        _arrived(trial, layer.weight, made, before)


@devices.case
def _gradient(trial: Trial) -> None:
    for device in _targets(trial):
        (made, plain), batch = trial.pair(), trial.batch().to(device)
        with skip_on_error("it has no gradient without a move either:"):
            unmoved = trial.layer(trial.pair()[0], trainable=True)
            backward(trial, unmoved(trial.batch()))
        weight = trial.layer(made, trainable=True).weight
        weights = backward(trial, apply(plain.requires_grad_().to(device), batch).to(plain.device))
        (apply(weight.to(device), batch).to(plain.device) * weights).sum().backward()
        trial.holds("the gradient", gradient_of(weight), gradient_of(plain), plain)


@devices.case
def _load(trial: Trial) -> None:
    for device in _targets(trial):
        (made, before), source = trial.pair(), trial.pair()[0]
        with skip_on_error("it cannot be loaded without a move either:"):
            trial.layer(trial.pair()[0]).load_state_dict({"weight": source})
        layer, value = trial.layer(made), trial.value(source)
        layer.load_state_dict(trial.layer(source).to(device).state_dict())
        trial.holds(f"the parameter loaded from {device}", layer.weight, value, before)
