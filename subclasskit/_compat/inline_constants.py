"""A constant tensor that `run_decompositions` is the first to meet, such as a decoder's table.

torch lifts it to an input of the graph, but leaves it out of the new program's constants, which
then fails its own check. So the graph builds it from numbers instead.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map

from ..errors import DispatchError

# Each element is a node of the graph.
_MOST_ELEMENTS = 4096
# What each tracer has built, so that all the layers of a model share one table.
_BUILT: weakref.WeakKeyDictionary[Any, dict[str, torch.Tensor]] = weakref.WeakKeyDictionary()


class InlineConstants(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, tracer: Any) -> None:
        super().__init__()
        self.built = _BUILT.setdefault(tracer, {})

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map(self.inlined, (args, kwargs or {}))
        # `torch.tensor` ends with this operator, and its result may be written to.
        return args[0].clone() if op is torch.ops.aten.lift_fresh.default else op(*args, **kwargs)

    def inlined(self, t: Any) -> Any:
        if type(t) not in (torch.Tensor, torch.nn.Parameter) or t.is_meta:
            return t
        if t.numel() > _MOST_ELEMENTS:
            raise DispatchError(
                f"A wrapper's materialize or rule reads a constant of shape {tuple(t.shape)}, and "
                f"an exported program can take only {_MOST_ELEMENTS} elements from there.\n"
                "Make the tensor a field of the wrapper."
            )
        with _disable_current_modes():
            values = t.flatten().tolist()
        key = repr((values, t.shape, t.dtype, t.device))
        if key not in self.built:
            like: dict[str, Any] = {"dtype": t.dtype, "device": t.device}
            elements = [torch.full((1,), value, **like) for value in values]
            self.built[key] = torch.cat(elements or [torch.empty(0, **like)]).view(t.shape)
        return self.built[key]
