"""The private torch names that the training tools use."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree

flatten_pytree = _pytree.tree_flatten
unflatten_pytree = _pytree.tree_unflatten
current_backward_id = torch._C._current_graph_task_id
# Unlike torch.compiler.disable, this imports dynamo at the first call and not at definition.
never_compiled = torch._disable_dynamo


def tensor_containers(module: nn.Module) -> tuple[Any, Any]:
    """The live mappings that hold the module's own parameters and buffers."""
    return module._parameters, module._buffers


def write_count(tensor: torch.Tensor) -> int:
    return tensor._version


def sharing_a_write_count(tensors: list[torch.Tensor]) -> set[int]:
    """The ids of those that autograd counts writes to together, such as slices of one tensor."""
    counted = tuple(tensor for tensor in tensors if not tensor.is_inference())
    before = [tensor._version for tensor in counted]
    with torch.autograd._unsafe_preserve_version_counter(counted):
        torch.autograd.graph.increment_version(counted)
        return {id(t) for t, old in zip(counted, before, strict=True) if t._version > old + 1}


def detach_in_place(tensor: torch.Tensor) -> None:
    """`detach_()` for views too. Graphs that saved the view keep it as it was."""
    if tensor._is_view():
        torch._C._swap_tensor_impl(tensor, tensor.detach())
    else:
        tensor.detach_()


@functools.lru_cache(maxsize=1024)
def _saved_names(node_type: type) -> tuple[str, ...]:
    return tuple(name for name in dir(node_type) if name.startswith("_raw_saved_"))


def saved_by_node(node: Any) -> list[tuple[Any, bool]]:
    """What a backward node has saved, not unpacked, and whether hooks have packed it."""
    found = []
    for name in _saved_names(type(node)):  # type: ignore[arg-type]
        try:
            saved = getattr(node, name)
        except RuntimeError:
            continue  # A custom function that has run before. If it saved anything, it will raise.
        for one in saved if isinstance(saved, tuple | list) else (saved,):
            if one is not None:
                found.append((one.data, one.unpack_hook is not None))
    return found


def grad_scaler_factor(scaler: Any) -> torch.Tensor | None:
    return getattr(scaler, "_scale", None)


def is_fsdp1_parameter(param: torch.Tensor) -> bool:
    return getattr(param, "_fsdp_flattened", False)


def ddp_parameters(ddp: nn.Module) -> list[nn.Parameter]:
    """The parameters that a DistributedDataParallel reduces."""
    return getattr(ddp, "_module_parameters", [])


def ddp_is_reducing(ddp: Any) -> bool:
    """Whether it has begun to reduce and still waits for some gradient."""
    try:
        ddp._check_reducer_finalized()
    except RuntimeError:
        return True
    return False


def optimizer_hooks(optimizer: torch.optim.Optimizer, kind: str) -> list[Callable[..., Any]]:
    """The hooks of one kind, such as "step_pre" or "load_state_dict_post"."""
    return list(getattr(optimizer, f"_optimizer_{kind}_hooks", {}).values())
