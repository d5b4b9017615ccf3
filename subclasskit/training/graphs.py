"""What a backward graph will do to the parameters, read before it runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node, get_gradient_edge
from torch.overrides import TorchFunctionMode

from .. import _compat
from .._core import pytree
from ..errors import SubclassError
from .footprints import Footprints


@dataclass
class Survey:
    """The nodes that matter for stepping early. Parameters are known by their ids."""

    roots: list[Node]
    #: The node that stores each leaf's gradient.
    accumulators: dict[int, Node] = field(default_factory=dict)
    #: The parameters that a node has saved, and so needs unchanged.
    readers: dict[Node, set[int]] = field(default_factory=dict)
    #: Nodes that run Python code which may read any parameter: a recomputation, a custom backward.
    watched: list[Node] = field(default_factory=list)
    #: Nodes that may read any parameter where `StaleReads` cannot see it.
    barriers: set[Node] = field(default_factory=set)
    #: Constant float32 scalars that something was multiplied by, as `GradScaler.scale` does.
    factors: list[torch.Tensor] = field(default_factory=list)


def survey(losses: Sequence[torch.Tensor], memory: Footprints) -> Survey:
    found = Survey([get_gradient_edge(loss).node for loss in losses])
    seen = set(found.roots)
    stack = list(seen)
    while stack:
        node = stack.pop()
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                stack.append(following)
        _inspect(node, memory, found)
    return found


def _inspect(node: Any, memory: Footprints, found: Survey) -> None:
    kind = type(node).__name__
    if kind == "AccumulateGrad":
        found.accumulators[id(node.variable)] = node
        return
    any_packed = False
    for saved, packed in _compat.saved_by_node(node):
        any_packed |= packed
        for tensor in pytree.tensors_by_path(saved).values() if packed else [saved]:
            if tensor is None:
                continue
            if owners := memory.owners(tensor):
                found.readers.setdefault(node, set()).update(owners)
            elif kind == "MulBackward0" and tensor.dim() == 0 and tensor.dtype == torch.float32:
                found.factors += [] if tensor.requires_grad else [tensor]
    if kind == "CompiledFunctionBackward":
        # Recomputing under a mode would compile the function again, perhaps to another graph.
        if any_packed:
            found.barriers.add(node)
    elif "checkpoint" in kind.lower():
        # The reentrant kind, whose own graph does not exist until it runs.
        found.barriers.add(node)
    elif any_packed or isinstance(node, BackwardCFunction) or kind == "CopySlices":
        found.watched.append(node)  # CopySlices does not show what it has saved


class StaleReads(TorchFunctionMode):
    """Raises when code that runs inside backward depends on a weight that is already updated.

    A differentiable read is harmless by itself: had its result led to the loss, the update would
    have waited for it. That is how a checkpoint recomputes an unused output. So such results are
    only followed, and the error comes when one of them leaves autograd's sight.
    """

    _GIVE_VALUES = frozenset(
        {"item", "tolist", "numpy", "equal", "allclose", "__bool__", "__float__", "__int__"}
    )

    def __init__(self, updated: Footprints, name_of: Callable[[int], str]) -> None:
        super().__init__()
        self.updated, self.name_of = updated, name_of
        self.derived: dict[int, tuple[torch.Tensor, int]] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        out = func(*args, **(kwargs or {}))
        if not torch.compiler.is_compiling():
            self._follow(getattr(func, "__name__", ""), (args, kwargs), out)
        return out

    def _follow(self, name: str, arguments: Any, out: Any) -> None:
        results = list(
            pytree.tensors_by_path(arguments[0][0] if name == "__setitem__" else out).values()
        )
        reads_values = results or name in self._GIVE_VALUES
        if not reads_values or name.endswith("_like") or name.startswith("new_"):
            return
        for tensor in pytree.tensors_by_path(arguments).values():
            known = self.derived.get(id(tensor))
            source = known[1] if known else min(self.updated.owners(tensor), default=None)
            if source is None:
                continue
            if not (results and all(result.requires_grad for result in results)):
                raise SubclassError(
                    f"{self.name_of(source)} was read again after its update, by a checkpoint or a "
                    "custom backward that uses it detached.\n"
                    "Use loss.backward() and then optimizer.step() for this model."
                )
            self.derived.update({id(result): (result, source) for result in results})
            return
