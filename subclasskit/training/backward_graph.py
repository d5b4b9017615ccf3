"""What a backward graph will do to the parameters, read before it runs."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node, get_gradient_edge
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from .. import _compat
from .._compat import callers
from .._core import pytree
from .._core.memory import MemoryIndex
from ..errors import SubclassError

_CODE = (types.FunctionType, types.MethodType, functools.partial)
_OWN_MODULES = __name__.partition(".")[0] + "."


def _ids_sharing_memory(tensor: torch.Tensor, memory: MemoryIndex[int]) -> set[int]:
    """Memory shows the uses that the graph does not: `w.detach()`, `w.data`, a wrapper's field."""
    return {key for leaf in pytree.leaf_tensors(tensor) for key in memory.overlapping(leaf)}


@dataclass
class BackwardGraph:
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
    #: The nodes that multiply by a constant float32 scalar, as `GradScaler.scale` does.
    factors: dict[Node, torch.Tensor] = field(default_factory=dict)


def read_graph(losses: Sequence[torch.Tensor], memory: MemoryIndex[int]) -> BackwardGraph:
    found = BackwardGraph([get_gradient_edge(loss).node for loss in losses])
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


def _inspect(node: Any, memory: MemoryIndex[int], found: BackwardGraph) -> None:
    kind = type(node).__name__
    if kind == "AccumulateGrad":
        found.accumulators[id(node.variable)] = node
        return
    any_packed = False
    for saved, packed in _compat.saved_by_node(node):
        any_packed |= packed
        for tensor in pytree.tensors_in(saved):
            if owners := _ids_sharing_memory(tensor, memory):
                found.readers.setdefault(node, set()).update(owners)
            elif kind == "MulBackward0" and tensor.dim() == 0 and tensor.dtype == torch.float32:
                found.factors |= {} if tensor.requires_grad else {node: tensor}
    if kind == "CompiledFunctionBackward":
        # Recomputing under a mode would compile the function again, perhaps to another graph.
        if any_packed:
            found.barriers.add(node)
    elif isinstance(node, BackwardCFunction):
        _inspect_custom_function(node, found)
    elif any_packed or kind == "CopySlices":
        found.watched.append(node)  # CopySlices does not show what it has saved.


def _inspect_custom_function(node: Any, found: BackwardGraph) -> None:
    """It may be a reentrant checkpoint, whose own graph does not exist until it runs.

    Other libraries' checkpoints derive from no common class, but keep a function or a module on
    their `ctx`. A false positive only delays updates. After a false negative, `StaleReads` raises.
    """
    function = callers.function_of(node)
    kept = [item for _, item in pytree.tree_leaves_with_path(vars(node))]
    keeps_code = "run_function" in vars(node) or any(isinstance(item, _CODE) for item in kept)
    is_ours = function.__module__.startswith(_OWN_MODULES)
    if issubclass(function, CheckpointFunction) or (keeps_code and not is_ours):
        found.barriers.add(node)
        return
    found.watched.append(node)
    for module in (item for item in kept if isinstance(item, torch.nn.Module)):
        found.readers.setdefault(node, set()).update(map(id, module.parameters()))


class StaleReads(TorchFunctionMode):
    """Raises when code that runs inside backward depends on a weight that is already updated.

    A differentiable read is harmless by itself: had its result led to the loss, the update would
    have waited for it. That is how a checkpoint recomputes an unused output. So such results are
    only followed, and the error comes when one of them leaves autograd's sight.
    """

    _GIVE_VALUES = frozenset(
        {"item", "tolist", "numpy", "equal", "allclose", "__bool__", "__float__", "__int__"}
    )

    def __init__(self, updated: MemoryIndex[int], name_of: Callable[[int], str]) -> None:
        super().__init__()
        self.updated, self.name_of = updated, name_of
        self.derived: dict[int, tuple[torch.Tensor, int]] = {}

    def __torch_function__(
        self, func: Any, _: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        out = func(*args, **(kwargs or {}))
        if not torch.compiler.is_compiling():
            self._follow(getattr(func, "__name__", ""), (args, kwargs), out)
        return out

    def _follow(self, name: str, arguments: Any, out: Any) -> None:
        results = pytree.tensors_in(arguments[0][0] if name == "__setitem__" else out)
        reads_values = results or name in self._GIVE_VALUES
        if not reads_values or name.endswith("_like") or name.startswith("new_"):
            return
        for tensor in pytree.tensors_in(arguments):
            known = self.derived.get(id(tensor))
            source = (
                known[1] if known else min(_ids_sharing_memory(tensor, self.updated), default=None)
            )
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
