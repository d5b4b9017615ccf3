"""One flat gradient, with each member's gradient as a view of it."""

from __future__ import annotations

import operator
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from .. import _compat
from ..wrappers import Wrapper
from .contexts import without_modes
from .layout import Layout
from .unwrapping import LocationReader, dense, location, location_reader, wrap_like

Grads = Sequence[torch.Tensor | None]

_is_sparse = operator.attrgetter("is_sparse")


class _Split(torch.autograd.Function):
    """Gives aliases of `flat` a history, in one node whose backward builds one buffer."""

    @staticmethod
    def forward(ctx: Any, layout: Layout, flat: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.layout = layout
        ctx.set_materialize_grads(False)
        # Tracked views of a node with several outputs could be neither written nor detached.
        return tuple(view.data for view in layout.views(flat))

    @staticmethod
    @without_modes
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[None, torch.Tensor]:
        return None, ctx.layout.pack(grads)


class Gradient:
    """A flat gradient and the `parts` that were handed to the members; None where one has none."""

    def __init__(
        self,
        flat: torch.Tensor | None,
        parts: Grads,
        locate: LocationReader = list,
        locations: list[Any] | None = None,
    ) -> None:
        """`locations` are those of the parts, if none is missing and the caller knows them."""
        self.flat, self.parts, self._locate = flat, parts, locate
        self._given = parts if locations else [part for part in parts if part is not None]
        self._locations = locations or locate(self._given)
        self._start = None if flat is None else location(flat)

    def present(self) -> list[bool]:
        return [part is not None for part in self.parts]

    def is_complete(self) -> bool:
        return len(self._given) == len(self.parts)

    def has_parts(self, grads: Iterable[torch.Tensor | None]) -> bool:
        """Whether `grads` are still the parts. `grad.data = x` keeps the object, not the memory."""
        same_objects = all(map(operator.is_, grads, self.parts))
        return same_objects and self._locate(self._given) == self._locations

    def was_rebound(self) -> bool:
        return self.flat is not None and location(self.flat) != self._start


class GradientPacker:
    """Makes the flat gradients of one bucket.

    Fresh memory costs a page fault for each page and a view for each member, so the last
    gradient's is used again. That is only done if nobody holds it: in plain torch, a gradient
    that was kept from an earlier step never changes.
    """

    def __init__(self, layout: Layout, members: Sequence[torch.Tensor]) -> None:
        self._layout = layout
        self._wrapped = {
            i: member for i, member in enumerate(members) if isinstance(member, Wrapper)
        }
        self._locate = location_reader(members)
        self._memory: torch.Tensor | None = None
        self._views: list[torch.Tensor] = []
        self._locations: list[Any] = []
        self._idle_counts: object = None

    @without_modes
    def refill(self, grads: Grads) -> Gradient | None:
        """`pack` and `split` for the usual step: ordinary gradients, and memory that is free."""
        if self._memory is None or self._wrapped:
            return None
        if not (self._matches_views(*grads) and self._is_free()):
            return None
        self._layout.zero_gaps(self._memory)
        _compat.foreach_copy_(self._views, grads)
        return Gradient(self._memory.detach(), self._views, self._locate, self._locations)

    @without_modes
    def pack(self, grads: Grads) -> torch.Tensor:
        """One tensor with these gradients, and zeros for None. It is differentiable."""
        given: list[Any] = [grad for grad in grads if grad is not None]
        if set(map(type, given)) != {torch.Tensor} or any(map(_is_sparse, given)):
            given = list(map(dense, given))
        if (
            not given
            or any(map(_compat.raw_requires_grad.__get__, given))
            or _compat.is_batched(given[0])
        ):
            return self._layout.pack(grads)

        if self._memory is None or not self._is_free():
            self._memory = self._layout.empty()
            self._views = self._layout.views(self._memory)
            self._matches_views = _compat.tensor_guards(self._views)
            self._locations = self._locate(self._views)
            self._idle_counts = self._reference_counts()
        views = self._views
        if len(given) < len(grads):
            views = [view for view, grad in zip(views, grads, strict=True) if grad is not None]
            self._memory.zero_()
        else:
            self._layout.zero_gaps(self._memory)
        _compat.foreach_copy_(views, given)
        return self._memory.detach()

    def _reference_counts(self) -> tuple[int, int]:
        return sum(map(sys.getrefcount, self._views)), _compat.storage_use_count(self._memory)

    def _is_free(self) -> bool:
        """Whether nobody else holds the memory, and no view was bound to other memory."""
        unheld = self._reference_counts() == self._idle_counts
        return unheld and self._locate(self._views) == self._locations

    def split(self, flat: torch.Tensor, present: Sequence[bool]) -> Gradient:
        """Takes `flat` as the gradient, with parts for the members that are `present`."""
        if flat.requires_grad:
            views = _Split.apply(self._layout, flat)
        elif self._memory is not None and location(self._memory) == location(flat):
            views = self._views
        else:
            views = self._layout.views(flat)
        parts = [view if has else None for view, has in zip(views, present, strict=True)]
        for index, member in self._wrapped.items():
            if present[index] and not flat.requires_grad:
                parts[index] = wrap_like(member, views[index])
        return Gradient(flat, parts, self._locate)
