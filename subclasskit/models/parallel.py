"""Exposed weights under `parallelize_module`, whose styles take no parametrized layer.

While a style works on the layer, it is shown each weight as an ordinary parameter. The fields of
the shard that it makes then become DTensors.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from .. import _compat
from .._compat import callers
from .._core import parallel_linear
from ..errors import DispatchError
from ..parameters import annotations_of, apply_annotations, following
from ..wrappers.wrapper_base import field_values
from .fields import Fields
from .held import Holder

# In the `__dict__` of a field: the DTensor that has replaced it, for other layers that share it.
_REPLACEMENT = "_sk_replacement"


class FromLocal(nn.Module):
    """A parametrization that makes a DTensor of the wrapper that this rank's fields give."""

    def __init__(self, like: Any) -> None:
        super().__init__()
        self.mesh, self.placements = like.device_mesh, like.placements
        self.layout = {"shape": like.shape, "stride": like.stride()}

    def forward(self, local: torch.Tensor) -> torch.Tensor:
        from torch.distributed.tensor import DTensor

        return DTensor.from_local(local, self.mesh, self.placements, **self.layout)

    def right_inverse(self, value: Any) -> torch.Tensor:
        from torch.distributed.tensor import DTensor, distribute_tensor

        if not isinstance(value, DTensor):
            value = distribute_tensor(value, self.mesh, self.placements, src_data_rank=None)
        return value.redistribute(placements=self.placements).to_local()


def named_modules(self: nn.Module, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
    """A method of an exposed layer. `distribute_module` calls the style on all that it yields."""
    own = next(cls for cls in type(self).__mro__ if vars(cls).get("named_modules") is named_modules)
    base = own.__bases__[0]
    found = base.named_modules(self, *args, **kwargs)  # type: ignore[attr-defined]
    if torch.compiler.is_compiling() or not callers.in_distribute_module():
        return found
    lists: Any = self.parametrizations
    is_done = any(isinstance(each[-1], FromLocal) for each in lists.values())
    return found if is_done else _with_plain_weights(self, base, found)


def _with_plain_weights(module: Any, base: type, found: Iterator[Any]) -> Iterator[Any]:
    lists, cls = module.parametrizations, type(module)
    table, children = _compat.tensor_table(module, True), _compat.child_table(module)
    for key, each in lists.items():
        if [type(parametrization) for parametrization in each] != [Fields]:
            raise _refusal(f"{base.__name__}.{key} has a parametrization besides sk.expose")
    with torch.no_grad():
        shown = {key: nn.Parameter(each().detach(), False) for key, each in lists.items()}
    for param in shown.values():
        vars(param)[parallel_linear.EXPOSED] = True
    try:
        del children["parametrizations"]
        module.__class__ = base
        table.update(shown)
        yield from found
    finally:
        made = {key: table.pop(key) for key in shown}
        module.__class__, children["parametrizations"] = cls, lists
    for key, weight in made.items():
        if weight is not shown[key]:
            _distribute(lists[key][0], weight.detach().to_local(), weight, f"{base.__name__}.{key}")
            lists[key].append(FromLocal(weight))
            if key == "weight" and parallel_linear.suits(module):
                parallel_linear.replace_forward(module, _forward)


def _refusal(cause: str) -> DispatchError:
    return DispatchError(
        f"parallelize_module cannot split a layer: {cause}.\nThe model must be built again, since "
        "the layers before this one are parallel already. Then leave the layer out of the plan."
    )


def _distribute(fields: Fields, local: Any, weight: Any, name: str) -> None:
    """Replaces the tensors of `fields` by DTensors over those of the wrapper `local`."""
    if weight.device_mesh.ndim != 1:
        raise _refusal(f"{name} is exposed, and so takes only a mesh of one dimension")
    values = field_values(local)
    fields._sk_statics = {k: getattr(local, k) for k in fields._sk_statics}
    for path, held in fields._sk_held().items():
        if isinstance(held, Fields):
            _distribute(held, values[path], weight, name)
            continue
        container, _, key = path.rpartition(".")
        holder: Holder = getattr(fields, container) if container else fields
        holder._sk_tied, holder._sk_placement = None, weight.placements[0]
        setattr(holder, key, _as_dtensor(held, values[path], weight.device_mesh, name))


def _as_dtensor(whole: torch.Tensor, local: torch.Tensor, mesh: Any, name: str) -> torch.Tensor:
    from torch.distributed.tensor import DTensor, Replicate, Shard

    cut: list[Any] = [
        Shard(dim) for dim, size in enumerate(whole.shape) if size != local.shape[dim]
    ]
    cut, stride = cut or [Replicate()], torch.empty(whole.shape, device="meta").stride()
    new: Any = DTensor.from_local(local.contiguous(), mesh, cut, shape=whole.shape, stride=stride)
    if not isinstance(whole, nn.Parameter):
        return new
    new = vars(whole).setdefault(_REPLACEMENT, nn.Parameter(new, whole.requires_grad))
    if list(new.placements) != cut:
        raise _refusal(f"{name} shares a field with a layer that splits it in another way")
    apply_annotations(new, annotations_of(new) or annotations_of(whole))
    following.place(new)
    return new


def _forward(self: nn.Module, input: torch.Tensor) -> torch.Tensor:
    fields, layout = self.parametrizations.weight  # type: ignore[union-attr, misc]
    return parallel_linear.run(self, input, fields(), layout.mesh, layout.placements)
