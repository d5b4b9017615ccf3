"""Every look at a stack frame. Each stands where torch or a library offers no hook."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Collection
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

from .autograd import current_autograd_node
from .binding import bind


def caller_frame(depth: int = 0) -> FrameType:
    """The frame that called the function which asks, or one `depth` further out."""
    return sys._getframe(depth + 2)


def in_to_empty() -> bool:
    return any(
        frame.f_code.co_name == "to_empty"
        and frame.f_globals.get("__name__") == "torch.nn.modules.module"
        for frame, _ in traceback.walk_stack(sys._getframe())
    )


def is_parameter_constructor(frame: FrameType) -> bool:
    return frame.f_code is nn.Parameter.__new__.__code__


def is_lending(frame: FrameType) -> bool:
    """Whether this is `functional_call` or `export` putting a tensor in a module or taking it."""
    return frame.f_code is nn.utils._named_member_accessor.swap_tensor.__code__


def called_by_functional_call() -> bool:
    """Whether `functional_call` or `export` is putting a tensor in a module, or taking it out."""
    return is_lending(sys._getframe(2))


# The code, by identity, in which torch makes a plain tensor for a copy, a load or a lazy module.
REBUILDING_CODE = bind(
    lambda: frozenset(
        id(fn.__code__)
        for fn in (
            torch.Tensor.__deepcopy__,
            torch._utils._rebuild_tensor,
            torch._utils._rebuild_tensor_v3,
            torch._utils._rebuild_meta_tensor_no_storage,
            torch.nn.UninitializedParameter.__new__,
            torch.nn.UninitializedBuffer.__new__,
            torch.nn.UninitializedParameter.materialize,
        )
    )
)


def _closed_over_by_pack_hooks(owner: str, name: str) -> list[Any]:
    """The variable `name` of each active saved-tensor hook of the class `owner`, innermost last."""
    autograd = torch._C._autograd
    hooks = []
    found: list[Any] = []
    # Only the top of the stack of hooks can be read.
    while top := autograd._top_saved_tensors_default_hooks(True):
        hooks.append(top)
        autograd._pop_saved_tensors_default_hooks()
    for pack, unpack in reversed(hooks):
        autograd._push_saved_tensors_default_hooks(pack, unpack)
        if getattr(pack, "__qualname__", "").startswith(owner):
            pack = getattr(pack, "__wrapped__", pack)
            found.append(pack.__closure__[pack.__code__.co_freevars.index(name)].cell_contents)
    return found


def running_recomputation() -> Any:
    """The checkpoint that backward is running again, as `recomputed_regions` gave it, or None."""
    node = current_autograd_node()
    if node is None:
        return None
    if frames := _closed_over_by_pack_hooks("_recomputation_hook.", "target_frame_ref"):
        return frames[-1]()
    # The node also adds up gradients when it is done, but that is no forward of either kind.
    in_forward = torch.is_grad_enabled() or not torch._C._is_fwd_grad_enabled()
    is_custom = isinstance(node, torch.autograd.function.BackwardCFunction)
    return node if in_forward and is_custom and "Checkpoint" in type(node).__name__ else None


def recomputed_regions() -> list[Any]:
    """The running forwards that backward will run again.

    Each is the frame of a non-reentrant checkpoint, or the autograd node of a reentrant one or of
    a higher-order operator.
    """
    regions = _closed_over_by_pack_hooks("_checkpoint_hook.", "frame")
    # An autograd.Function turns forward-mode gradients off, which is cheaper to see than frames.
    if not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled():
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            code = frame.f_code
            if code.co_name == "forward" and (
                "Checkpoint" in code.co_qualname or "_higher_order_ops" in code.co_filename
            ):
                node = frame.f_locals.get("ctx")
                if isinstance(node, torch.autograd.function.BackwardCFunction):
                    regions.append(node)
            frame = frame.f_back
    return regions


def before_recomputation(region: Any, check: Callable[[], None]) -> None:
    """Has `check` called before backward runs one of `recomputed_regions()` again."""
    if isinstance(region, torch.autograd.function.BackwardCFunction):
        region.register_prehook(lambda gradients: check())
        return
    recompute = region.recompute_fn

    def checked(*args: Any) -> Any:
        check()
        return recompute(*args)

    region.recompute_fn = checked


# FSDP2, DDP and `distribute_module` offer a tensor subclass no hook while they set a module up, so
# they are recognized by their frames.
_FSDP = "torch.distributed.fsdp._fully_shard._fsdp_param"
_DDP_BROADCASTS = ("_sync_params_and_buffers", "_distributed_broadcast_coalesced")
# Deep enough for a few layers of wrappers and modes between torch's call and ours.
_DEEPEST = 48


class ShardRequest(NamedTuple):
    """What `fully_shard` is doing to one parameter."""

    # FSDP's record of the parameter, which lives as long as the module is sharded.
    owner: Any
    name: str
    dim: int
    rank: int
    world: int
    trainable: bool
    device: torch.device
    group: Any


def fsdp_caller() -> FrameType | None:
    """The frame that called the caller, if it is FSDP2's code for one parameter."""
    frame = sys._getframe(2)
    return frame if frame.f_globals.get("__name__") == _FSDP else None


def fsdp_shard_request(frame: FrameType) -> ShardRequest | None:
    """None if the parameter is sharded already, and FSDP2 is only padding its shard again."""
    if frame.f_code.co_name == "reset_sharded_param":
        return None
    local = frame.f_locals
    owner, info = local["self"], local["self"]._module_info
    return ShardRequest(
        owner,
        f"{type(info.module).__name__}.{info.param_name}",
        local["shard_dim"],
        local["shard_rank"],
        local["shard_world_size"],
        local["param"].requires_grad,
        owner.device,
        getattr(owner.mesh_info, "shard_process_group", None),
    )


def fsdp_owner(frame: FrameType) -> Any:
    return frame.f_locals.get("self")


def _distributed_frame(names: Collection[str]) -> FrameType | None:
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return None
    frame: FrameType | None = sys._getframe(2)
    for _ in range(_DEEPEST):
        if frame is None:
            break
        if frame.f_code.co_name in names and frame.f_globals["__name__"].startswith("torch."):
            return frame
        frame = frame.f_back
    return None


def ddp_broadcast() -> tuple[Any, int] | None:
    """The group and its source rank, if DDP is now copying one rank's module state to the rest."""
    frame = _distributed_frame(_DDP_BROADCASTS)
    if frame is None:
        return None
    local = frame.f_locals
    if "src" in local:
        return local["process_group"], local["src"]
    return local["self"].process_group, local["authoritative_rank"]


def in_distribute_module() -> bool:
    return _distributed_frame(("distribute_module",)) is not None


def in_distribute_tensor() -> bool:
    return _distributed_frame(("distribute_tensor",)) is not None


_CLIPPING = vars(torch.nn.utils.clip_grad)


def has_just_read_gradients(frame: FrameType | None) -> bool:
    """Whether this is `clip_grad_norm_` scaling the gradients whose norm it has taken."""
    scaling = False
    while frame is not None and frame.f_globals is _CLIPPING:
        if frame.f_code.co_name == "clip_grad_norm_":
            return scaling
        scaling |= frame.f_code.co_name == "_clip_grads_with_norm_"
        frame = frame.f_back
    return False


def called_by_clip_grad_norm_scaling() -> bool:
    """Whether `clip_grad_norm_` is scaling the gradients whose norm it has just taken."""
    return has_just_read_gradients(sys._getframe(2))
