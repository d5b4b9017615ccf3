"""The flat parameter that holds the memory of a whole bucket."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import nn

from .. import _compat
from .._compat import callers
from .._core.protocols import ManagedTensor
from .._core.warn import warn_once
from ..errors import ArgumentError
from ..parameters import annotations_of
from .gradients import Gradient
from .layout import Layout
from .unwrapping import Annotations, set_annotated_class
from .versions import ReportsWrites, Versions


class BufferOwner(Protocol):
    """What a buffer and the step hooks know of the `Bucket` that the buffer belongs to."""

    name: str
    unused: str
    flat: FlatParameter
    layout: Layout
    members: list[nn.Parameter]
    member_ids: set[int]
    names: list[list[str]]
    trainable: list[bool]
    resized: bool
    in_step: bool
    versions: Versions

    def repair(self) -> None: ...
    def gradient(self) -> Gradient: ...
    def assign_gradient(self, grad: torch.Tensor | None) -> None: ...
    def begin_step(self) -> None: ...
    def finish_step(self) -> None: ...


def _buffer_of(bucket: BufferOwner) -> FlatParameter:
    return bucket.flat


class FlatParameter(ReportsWrites, nn.Parameter, ManagedTensor):
    """A bucket's memory. Its gradient is its members' gradients, gathered when it is read.

    Once its bucket has retired it, it is an ordinary parameter that no optimizer may step.
    """

    _sk_get_bucket: Callable[[], BufferOwner | None] = staticmethod(lambda: None)
    _sk_retired = False
    _sk_lifetime: object

    def _sk_without_annotations(self) -> torch.Tensor:
        return self.detach()

    def _sk_inherit_annotations(self, shared: Annotations) -> None:
        """Takes the annotations that the members share, in place of those they shared before."""
        inherited = vars(self).get("_sk_inherited", ())
        own = {cls: v for cls, v in annotations_of(self).items() if cls not in inherited}
        set_annotated_class(self, FlatParameter, {**shared, **own})
        self._sk_inherited = shared.keys() - own.keys()

    def _sk_set_bucket(self, bucket: BufferOwner, *, weakly: bool) -> None:
        self._sk_get_bucket = weakref.ref(bucket) if weakly else lambda: bucket

    def _sk_retire(self) -> None:
        vars(self).pop("_sk_get_bucket", None)
        self._sk_retired = True
        self.grad = None

    def _sk_written(self) -> None:
        if (bucket := self._sk_get_bucket()) is not None and not bucket.in_step:
            bucket.versions.buffer_written()

    def __getattr__(self, name: str) -> Any:
        # `getattr(p, "no_decay", False)` would take the default for every member.
        bucket = None if name.startswith("_") else self._sk_get_bucket()
        if bucket is not None and any(name in vars(member) for member in bucket.members):
            warn_once(
                ("attribute of a member", name),
                f"{bucket.name} has no `{name}`, although some of its members have.\nMake it a "
                "field of an annotation and flatten with the default buckets, or use parameters().",
                stacklevel=2,
            )
        return object.__getattribute__(self, name)

    @property
    def grad(self) -> torch.Tensor | None:
        bucket = self._sk_get_bucket()
        # A read looks at every member, and clipping reads four times with nothing in between.
        known = not torch.compiler.is_compiling() and callers.called_by_clip_grad_norm_scaling()
        return _compat.raw_grad.__get__(self) if bucket is None or known else bucket.gradient().flat

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        if (bucket := self._sk_get_bucket()) is None:
            _compat.raw_grad.__set__(self, value)
        else:
            bucket.assign_gradient(value)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    @property
    def data(self) -> torch.Tensor:
        return _compat.get_data(self)

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        # Rebinding would leave the members behind on the old memory.
        if (bucket := self._sk_get_bucket()) is None:
            _compat.set_data(self, value)
            return
        bucket.repair()
        require_like(self, value, f"{bucket.name}.data", "Convert the wrapper with .to() instead.")
        self.detach().copy_(value.detach())
        self._sk_written()

    @property
    def requires_grad(self) -> bool:
        return _compat.raw_requires_grad.__get__(self)

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        if (bucket := self._sk_get_bucket()) is None:
            _compat.raw_requires_grad.__set__(self, value)
            return
        bucket.repair()
        for member in bucket.members:
            member.requires_grad = value
        bucket.repair()

    def requires_grad_(self, requires_grad: bool = True) -> FlatParameter:
        self.requires_grad = requires_grad
        return self

    # The values are the members', so a copy of a buffer is the buffer of a copy of the model.
    # That is also what keeps an optimizer linked when it is copied together with the wrapper.
    def __reduce_ex__(self, protocol: Any) -> Any:
        if (bucket := self._sk_get_bucket()) is None:
            return copy.copy(self).__reduce_ex__(protocol)
        return _buffer_of, (bucket,)

    def __copy__(self) -> nn.Parameter:
        return set_annotated_class(
            nn.Parameter(self.detach(), self.requires_grad), nn.Parameter, annotations_of(self)
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if (bucket := self._sk_get_bucket()) is None:
            return copy.deepcopy(copy.copy(self), memo)
        return copy.deepcopy(bucket, memo).flat


_compat.allow_foreach(FlatParameter, like=nn.Parameter)


def require_like(like: torch.Tensor, value: object, what: str, advice: str = "") -> None:
    """Raises unless `value` can take the place of `like`."""

    def describe(tensor: object) -> str:
        if not isinstance(tensor, torch.Tensor):
            return f"a {type(tensor).__name__}"
        return f"a {tensor.dtype} tensor of shape {tuple(tensor.shape)} on {tensor.device}"

    if describe(value) != describe(like):
        raise ArgumentError(
            f"{what} must be {describe(like)}, and was given {describe(value)}.\n{advice}".strip()
        )
