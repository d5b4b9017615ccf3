"""Turning an ordinary leaf into an output of a flat buffer, and back."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import nn

from .. import _compat
from ..errors import SubclassError
from ..parameters import annotations_of
from .unwrapping import set_annotated_class, unannotated_class

MEMBER_KEYS = ("_sk_bucket", "_sk_index")


def cut_history(param: torch.Tensor) -> None:
    if _compat.raw_grad_fn.__get__(param) is not None:
        with _compat.preserve_hooks_and_versions([param]):
            param.detach_()
    _compat.raw_requires_grad.__set__(param, False)


class LeafState(NamedTuple):
    """What a member has as an ordinary leaf."""

    param: nn.Parameter
    requires_grad: bool
    grad: torch.Tensor | None
    hooks: dict[int, Any]

    @classmethod
    def of(cls, param: nn.Parameter, grad: torch.Tensor | None) -> LeafState:
        return cls(param, param.requires_grad, grad, _compat.backward_hooks(param))

    def restore(self) -> None:
        """Makes the member an ordinary leaf, from any stage of linking or unlinking."""
        param, grad = self.param, self.grad
        cut_history(param)
        _compat.set_hooks(param, self.hooks, _compat.hooks_of(param)[1])
        set_annotated_class(param, unannotated_class(param), annotations_of(param))
        for key in MEMBER_KEYS:
            vars(param).pop(key, None)
        param.requires_grad_(self.requires_grad)
        param.grad = None if grad is None else grad.to(param.device, param.dtype)


def refuse_earlier_graphs(param: nn.Parameter, name: str) -> None:
    """The engine aborts the process at the `AccumulateGrad` of a tensor that has a history."""

    def refuse(grads: object) -> None:
        raise SubclassError(
            f'{name} was linked to a buffer with leaf="flat" between forward and backward.\n'
            "Run forward again."
        )

    if (holders := _compat.use_count(param)) == 1:
        return
    accumulator = torch.autograd.graph.get_gradient_edge(param).node
    # A node that was made just now, because no graph had one, would be one more holder.
    if _compat.use_count(param) == holders:
        accumulator.register_prehook(refuse)
        _compat.swap_tensor_impl(param, torch.Tensor.detach(param))
