"""What a case works with, and how it is run."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from ...errors import ArgumentError
from ..calls import Call, compare_call, plain_equivalent
from ..outcomes import Outcome, Skip, Wrong, attempt
from ..reports import FAILING
from ..subject import Subject, clone_with_storage
from ..values import holds_companions

_SIMPLE = (bool, int, str, bytes, torch.dtype, type(None))


@dataclasses.dataclass(frozen=True)
class Trial(Subject):
    shape: tuple[int, ...] = ()
    structured: bool = False
    backend: str | Callable[..., Any] = "aot_eager"

    def __post_init__(self) -> None:
        super().__post_init__()
        sizes = self.shape
        if not isinstance(sizes, (tuple, list)) or not all(type(n) is int and n > 0 for n in sizes):
            raise ArgumentError(
                f"`shape` must be a tuple of positive sizes, such as (16, 32), not {sizes!r}."
            )
        known = torch.compiler.list_backends(exclude_tags=())
        if not callable(self.backend) and self.backend not in known:
            raise ArgumentError(
                f"torch.compile has no backend {self.backend!r}. Use 'aot_eager' or 'inductor'."
            )

    def random(self, *shape: int) -> torch.Tensor:
        """A plain tensor, by default of the sample's shape."""
        size = shape or self.shape
        if self.dtype.is_complex:
            return torch.randn(size, dtype=self.dtype).to(self.device)
        if self.dtype.is_floating_point:
            return torch.randn(size).to(self.device, self.dtype)
        return torch.randint(2 if self.dtype == torch.bool else 10, size).to(
            self.device, self.dtype
        )

    def pair(self) -> tuple[torch.Tensor, torch.Tensor]:
        """A new tensor of the subclass, and the plain one that it stands for."""
        sample = self.random()
        made = self.wrap(sample)
        return made, plain_equivalent(self, made, sample)

    def compare(self, function: Callable[..., Any], count: int = 1, *, grad: bool = False) -> None:
        """Compares `function` on `count` tensors of the subclass with the same on plain ones."""
        samples = tuple(self.random().requires_grad_(grad) for _ in range(count))
        compare_call(self, Call(function, samples))

    def layer(self, weight: torch.Tensor, *, trainable: bool = False) -> Layer:
        if not isinstance(weight, nn.Parameter):
            weight = nn.Parameter(weight, requires_grad=trainable)
        return Layer(weight.requires_grad_(trainable))

    def batch(self, rows: int = 4) -> torch.Tensor:
        """An input for `apply`."""
        return self.random(rows, *self.shape[1:] if len(self.shape) == 2 else self.shape)

    def needs_plain_target(self, source: torch.Tensor) -> None:
        if holds_companions(source):
            raise Skip("a plain tensor has no room for the companions")

    def same_class(self, what: str, actual: torch.Tensor, original: torch.Tensor) -> None:
        if self.make is not _unwrapped and not isinstance(actual, type(original)):
            raise Wrong(f"{what} is a {type(actual).__name__}, not a {type(original).__name__}")

    def same_tensor(self, what: str, actual: torch.Tensor, original: torch.Tensor) -> None:
        """The class, the value and the simple public attributes all came through."""
        self.same_class(what, actual, original)
        self.same(what, actual, original, exact=True)
        self.same_attributes(what, actual, original)

    def same_attributes(self, what: str, actual: torch.Tensor, original: torch.Tensor) -> None:
        for name, wanted in vars(original).items():
            if not name.startswith("_") and isinstance(wanted, _SIMPLE):
                if not hasattr(actual, name):
                    raise Wrong(f"{what} has lost its attribute {name!r}")
                if (got := getattr(actual, name)) != wanted:
                    raise Wrong(f"{what} has {name}={got!r}, expected {wanted!r}")

    def wrap(self, plain: torch.Tensor) -> torch.Tensor:
        return clone_with_storage(plain) if self.make is _unwrapped else super().wrap(plain)

    def control(self) -> Trial:
        """The same trial with plain tensors in place of the subclass."""
        return dataclasses.replace(self, make=_unwrapped, dense=None)


def _unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def apply(weight: torch.Tensor, batch: torch.Tensor) -> torch.Tensor:
    """The use of a weight that most subclasses support, for checks that are about other things."""
    return F.linear(batch, weight) if weight.dim() == 2 else batch * weight


class Layer(nn.Module):
    def __init__(self, weight: torch.Tensor) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        return apply(self.weight, batch)


Experiment = Callable[[Trial], object]


class Check:
    def __init__(self, name: str) -> None:
        self.name = name
        self.cases: dict[str, Experiment] = {}

    def case(self, function: Experiment) -> Experiment:
        self.cases[function.__name__.removeprefix("_")] = function
        return function

    def table(self, run: Callable[[Trial, Any], object], **rows: Any) -> None:
        """Adds the case `run(trial, row)` for each row."""
        for name, row in rows.items():
            self.cases[name] = lambda trial, row=row: run(trial, row)  # type: ignore[misc]


def run_case(name: str, case: Experiment, trial: Trial) -> Outcome:
    def run(on: Trial) -> Outcome:
        torch.default_generator.manual_seed(1)
        return attempt(name, lambda: case(on))

    outcome = run(trial)
    # The shape or dtype may not suit the case, or the compiler may not work on this machine.
    if outcome.status in FAILING and (control := run(trial.control())).status in FAILING:
        return Outcome(name, "skipped", f"plain torch fails too: {control.detail}")
    return outcome
