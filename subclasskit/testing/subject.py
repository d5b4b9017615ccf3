"""The subclass under test, and what counts as a right answer from it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..errors import ArgumentError
from . import values
from .outcomes import Skip, Wrong, skip_on_error

Make = Callable[[torch.Tensor], torch.Tensor]

REFUSED = "make refused"
_MAX_LAYERS = 32


def clone_with_storage(tensor: torch.Tensor) -> torch.Tensor:
    """A copy of a plain tensor that keeps its strides, offset and the memory around it."""
    if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
        return tensor.detach().clone()
    memory = tensor.untyped_storage().clone()
    empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return empty.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def checked_device(given: Any) -> torch.device:
    """The device that `given` names. Starting it here would keep a fork from using it."""
    try:
        device = torch.device(given)
        count = 1 if device.type == "cpu" else torch.get_device_module(device).device_count()
    except (RuntimeError, TypeError) as error:
        raise ArgumentError(
            f"`device` is {given!r}, which is no device that holds values.\n"
            "Pass one such as 'cpu' or 'cuda:0'."
        ) from error
    if (device.index or 0) >= count:
        raise ArgumentError(
            f"`device` is {device}, and this machine has {count} of that kind.\nPass another."
        )
    return device


@dataclasses.dataclass(frozen=True)
class Subject:
    make: Make
    dense: Make | None = None
    tolerance: float = 0.0
    compute_tolerance: float = 0.0
    dtype: torch.dtype = torch.float32
    device: torch.device = dataclasses.field(default=torch.device("cpu"), kw_only=True)

    def __post_init__(self) -> None:
        for name in ("make",) if self.dense is None else ("make", "dense"):
            given = getattr(self, name)
            if not callable(given):
                raise ArgumentError(
                    f"`{name}` must be a function from one tensor to another, not a "
                    f"{type(given).__name__}.\nPass a function, such as `lambda t: MyTensor(t)`."
                )
        for name in ("tolerance", "compute_tolerance"):
            given = getattr(self, name)
            if not isinstance(given, (int, float)) or not 0 <= given < math.inf:
                raise ArgumentError(
                    f"`{name}` must be a finite number that is not negative, not {given!r}.\n"
                    "It is a fraction of the largest element: 0.01 suits 8 bits."
                )
        if not isinstance(self.dtype, torch.dtype):
            raise ArgumentError(f"`dtype` must be a torch.dtype, not {self.dtype!r}.")

    def wrap(self, plain: torch.Tensor) -> torch.Tensor:
        """`make` on a copy of `plain`. Raises `Skip` if `make` does not take such a tensor."""
        refused = f"{REFUSED} a {plain.dtype} tensor of shape {tuple(plain.shape)}"
        with skip_on_error(f"{refused}:"):
            made = self.make(clone_with_storage(plain))
        if not isinstance(made, torch.Tensor) or type(made) is torch.Tensor:
            raise Skip(f"{refused}: it returned a {type(made).__name__}, not a tensor subclass")
        # A parameter requires grad from the start, and each case decides that for itself.
        return made.requires_grad_(False) if made.requires_grad and made.is_leaf else made

    def value(self, tensor: torch.Tensor) -> torch.Tensor:
        """A plain, dense copy of what `tensor` stands for now."""
        with torch.no_grad():
            if self.dense is not None and not values.is_plain(tensor):
                tensor = self.dense(tensor)
            for _ in range(_MAX_LAYERS):
                if values.is_plain(tensor):
                    return tensor.detach().to_dense().resolve_conj().resolve_neg().clone()
                tensor = values.unwrap_outermost(tensor)
        raise values.unreadable(tensor)

    def same(self, what: str, actual: Any, expected: Any, *, exact: bool = False) -> None:
        """Raises `Wrong` unless a result equals plain torch's.

        A result that is a subclass may have been encoded anew, so it gets `tolerance`, unless
        `exact` says that nothing was computed.
        """
        got, wanted = values.tree_leaves(actual), values.tree_leaves(expected)
        if len(got) != len(wanted):
            raise Wrong(f"{what} has {len(got)} parts, expected {len(wanted)}")
        for index, (one, other) in enumerate(zip(got, wanted, strict=True)):
            if (problem := self._difference(one, other, exact)) is not None:
                raise Wrong(f"{what}{f'[{index}]' if len(got) > 1 else ''} {problem}")

    def _difference(self, actual: Any, expected: Any, exact: bool) -> str | None:
        if not isinstance(expected, torch.Tensor):
            equal = values.same_scalar(actual, expected, values.precision(self.dtype))
            return None if equal else f"is {actual!r}, expected {expected!r}"
        if not isinstance(actual, torch.Tensor):
            return f"is a {type(actual).__name__}, expected a tensor"
        tolerance = max(self.compute_tolerance, 0 if values.is_plain(actual) else self.tolerance)
        rounding = values.precision(self.dtype, expected.dtype)
        return values.metadata_difference(actual, expected) or values.difference(
            self.value(actual), self.value(expected), rounding, 0.0 if exact else tolerance
        )

    def holds(
        self, what: str, actual: torch.Tensor, expected: torch.Tensor, before: torch.Tensor
    ) -> None:
        """Raises `Wrong` unless `actual`, made from `before`, holds `expected` or its encoding."""
        problem = self._difference(actual, expected, exact=False)
        if problem is None:
            return
        stored = () if values.is_plain(actual) else self._stored(self.value(expected), before)
        if all(self._difference(actual, form, exact=False) is not None for form in stored):
            raise Wrong(f"{what} {problem}")

    def _stored(self, expected: torch.Tensor, before: torch.Tensor) -> Iterator[torch.Tensor]:
        """What a lossy or structured encoding may turn `expected` into."""
        # A form that cannot be computed excuses nothing, and the caller reports the difference.
        try:
            encoded = self.value(self.wrap(expected))
        except Exception:
            return
        if not values.difference(encoded, expected, values.precision(self.dtype), self.tolerance):
            # It can hold this value, so there is no excuse for holding another.
            return
        yield encoded
        # An encoding may keep part of its old state, such as a mask or a scale, on a write.
        try:
            target = self.wrap(before)
            old = self.value(target)
            with torch.no_grad():
                target.copy_(expected)
            new = self.value(target)
        except Exception:
            return
        if not torch.equal(new, old):
            yield new
