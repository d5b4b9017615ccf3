"""What a parameter becomes while it hangs from a buffer that is the leaf."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from .. import _compat
from ..parameters import annotations_of
from .buffer import require_like
from .classes import dress
from .indirect import IndirectParameter
from .payloads import outermost

if TYPE_CHECKING:
    from .flat_leaf import FlatLeafBucket


class Member(torch.Tensor):
    """Autograd sees an output of the buffer. Optimizers and modules see a leaf."""

    _sk_bucket: FlatLeafBucket
    _sk_index: int

    # Named again, so that they come before a wrapper's.
    __copy__ = IndirectParameter.__copy__
    __deepcopy__ = IndirectParameter.__deepcopy__
    __reduce_ex__ = IndirectParameter.__reduce_ex__

    @property
    def is_leaf(self) -> bool:  # type: ignore[override]
        return True

    @property
    def grad_fn(self) -> None:  # type: ignore[override]
        return None

    @property
    def grad_dtype(self) -> torch.dtype:  # type: ignore[override]
        return self.dtype

    @property
    def grad(self) -> torch.Tensor | None:
        return self._sk_bucket.grads[self._sk_index]

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        bucket, index = self._sk_bucket, self._sk_index
        if value is not None:
            require_like(self, value, f"{bucket.names[index][0]}.grad")
        bucket.grads[index] = value

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    @property
    def requires_grad(self) -> bool:
        return _compat.raw_requires_grad.__get__(self)

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        if value and not self.requires_grad:
            self._sk_bucket.hang([self._sk_index])
        elif not value:
            _cut_history(self)

    def requires_grad_(self, requires_grad: bool = True) -> Member:
        self.requires_grad = requires_grad
        return self

    def retain_grad(self) -> None:
        """Does nothing, as on any leaf."""

    def register_post_accumulate_grad_hook(self, hook: Callable[..., None]) -> RemovableHandle:
        hooks = _compat.post_accumulate_grad_hooks(self)
        handle = RemovableHandle(hooks)
        hooks[handle.id] = hook
        return handle

    def _sk_without_annotations(self) -> torch.Tensor:
        return torch.Tensor.detach(self)

    def _sk_ordinary(self) -> nn.Parameter:
        param = nn.Parameter(self._sk_without_annotations(), self.requires_grad)
        for key, value in vars(self).items():
            if key not in _PLACE:
                vars(param).setdefault(key, value)
        return dress(param, outermost(self), annotations_of(self))


class FlatMember(Member, IndirectParameter):
    """An indirect parameter that is resolved once, since its value never moves."""

    _sk_holds_plain_data = True
    __torch_function__ = nn.Parameter.__torch_function__
    __torch_dispatch__ = torch.Tensor.__torch_dispatch__  # type: ignore[assignment]

    def __new__(cls, data: Any = None, requires_grad: bool = True, **state: Any) -> Any:
        # Libraries remake a parameter by calling its type; the bucket links the new one.
        return nn.Parameter(data, requires_grad)


_compat.allow_foreach(FlatMember, like=nn.Parameter)

_PLACE = ("_sk_bucket", "_sk_index")


@functools.cache
def _member_class(host: type) -> type:
    if host is nn.Parameter:
        return FlatMember
    # The wrapper comes before IndirectParameter, so operators stay its business.
    body = {"__module__": __name__, "__new__": lambda cls, *args, **kwargs: host(*args, **kwargs)}
    return type(f"Flat{host.__name__}", (Member, host, IndirectParameter), body)


def _cut_history(param: torch.Tensor) -> None:
    if _compat.raw_grad_fn.__get__(param) is not None:
        with _compat.preserve_hooks_and_versions([param]):
            param.detach_()
    _compat.raw_requires_grad.__set__(param, False)


def enlist(param: nn.Parameter, bucket: FlatLeafBucket, index: int) -> None:
    vars(param).update(zip(_PLACE, (bucket, index), strict=True))
    _compat.backward_hooks(param)
    dress(param, _member_class(outermost(param)), annotations_of(param))


def release(param: nn.Parameter, grad: torch.Tensor | None) -> None:
    """Makes a member an ordinary leaf again, with this gradient."""
    if not isinstance(param, Member):
        return  # Released already, or swapped for an ordinary one by `Module.to`.
    trains = param.requires_grad
    _cut_history(param)
    dress(param, outermost(param), annotations_of(param))
    for key in _PLACE:
        del vars(param)[key]
    param.requires_grad_(trains)
    param.grad = None if grad is None else grad.to(param.device, param.dtype)
