"""The modules in which an exposed wrapper's tensors are parameters and buffers."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from .. import _compat
from ..errors import DispatchError


class Holder(nn.Module):
    """Holds tensors, or the modules that build them, and is called to build one value."""

    # The modules for the names of a tied wrapper, this one included. They hold the same tensors.
    _sk_tied: list[Holder] | None = None
    _sk_tensors: Collection[str] = ()
    # Those of them whose dtype no cast changes.
    _sk_keep_dtype: Collection[str] = ()
    # That of the weight, once tensor parallelism has made DTensors of its tensors.
    _sk_placement: Any = None

    def _sk_tie_to(self, first: Holder) -> None:
        self._sk_tied = first._sk_tied = first._sk_tied or [first]
        self._sk_tied.append(self)

    def _sk_value(self, key: str) -> Any:
        held = getattr(self, key)
        if isinstance(held, Holder):
            return held()
        return held if self._sk_placement is None else self._sk_local(key, held)

    def _sk_local(self, key: str, held: Any) -> torch.Tensor:
        from torch.distributed.tensor import Partial

        if held.device_mesh.ndim != 1:
            raise DispatchError(
                f"An exposed weight was read while fully_shard holds only a part of its `{key}`.\n"
                "Read it in forward or after unshard(), or read the fields themselves."
            )
        if not (held.placements[0].is_replicate() and self._sk_placement.is_shard()):
            return held.to_local()
        # Each rank's shard gives a part of the gradient, and backward adds those up here.
        return held.redistribute(placements=held.placements).to_local(grad_placements=[Partial()])

    @contextlib.contextmanager
    def _sk_keeping_ties(self) -> Iterator[None]:
        """Hands each tensor that the block replaces to the modules that held the same one."""
        # A shallow copy, such as a replica of `DataParallel`, has the list but is not in it.
        tied = self._sk_tied if self in (self._sk_tied or ()) else None
        before = {key: getattr(self, key) for key in self._sk_tensors} if tied else {}
        yield
        for key, old in before.items():
            for other in tied or ():
                if isinstance(old, torch.Tensor) and getattr(other, key) is old:
                    table = _compat.tensor_table(other, key in _compat.tensor_table(other, True))
                    table[key] = getattr(self, key)

    def __setattr__(self, name: str, value: Any) -> None:
        is_tied = self._sk_tied and name in self._sk_tensors
        with self._sk_keeping_ties() if is_tied else contextlib.nullcontext():
            super().__setattr__(name, value)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        held = [getattr(self, key) for key in self._sk_keep_dtype]
        kept = [t for t in held if isinstance(t, torch.Tensor)]
        kept += [t.grad for t in kept if t.is_leaf and t.grad is not None]

        def convert(t: torch.Tensor) -> torch.Tensor:
            out = fn(t)
            is_kept = out.dtype != t.dtype and any(t is each for each in kept)
            return t.to(out.device) if is_kept else out

        # torch gives each module a buffer of its own when it moves or casts a shared one.
        with self._sk_keeping_ties():
            return super()._apply(convert if kept else fn, recurse)


class Items(Holder):
    """The items of a container field, under their indices or keys."""

    def __init__(self, kind: type, keys: Sequence[Any]) -> None:
        super().__init__()
        self._sk_kind, self._sk_keys = kind, tuple(keys)
        self._sk_tensors = [str(key) for key in keys]

    def forward(self) -> Any:
        return self._sk_container([self._sk_value(key) for key in self._sk_tensors])

    def _sk_container(self, items: list[Any]) -> Any:
        if self._sk_kind is dict:
            return dict(zip(self._sk_keys, items, strict=True))
        return self._sk_kind(items)
