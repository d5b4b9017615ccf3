"""Every look at a stack frame or at bytecode. Each stands where torch or a library has no hook.

A `called_by_` function asks about the caller of the function that calls it, and an `in_` function
about the whole stack. `tests/compat/test_callers.py` fails when torch changes what they rely on.
"""

from __future__ import annotations

import dis
import itertools
import sys
from collections.abc import Collection, Iterator, Mapping
from types import FrameType, FunctionType, TracebackType
from typing import Any, NamedTuple, NewType, cast

import torch
from torch import nn
from torch.autograd.function import BackwardCFunction
from torch.utils.checkpoint import CheckpointFunction

from .binding import bind

# A frame that other modules only hand back to the functions here.
Caller = NewType("Caller", object)


def _frames(depth: int = 0) -> Iterator[FrameType]:
    """The stack from the function that iterates, or from `depth` frames further out."""
    frame: FrameType | None = sys._getframe(depth + 1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _module_name(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def calling_package() -> str:
    """The top-level package of the caller of the function that asks."""
    return _module_name(sys._getframe(2)).partition(".")[0]


def called_by_method_of(cls: type) -> bool:
    """Whether the caller is defined in the body of `cls` or of one of its bases."""
    frame = sys._getframe(2)
    path = f"{_module_name(frame)}.{frame.f_code.co_qualname}"
    return any(path.startswith(f"{base.__module__}.{base.__qualname__}.") for base in cls.__mro__)


def called_by_parameter_constructor() -> bool:
    return sys._getframe(2).f_code is nn.Parameter.__new__.__code__


def called_by_functional_call() -> bool:
    """Whether `functional_call` or `export` is putting a tensor in a module, or taking it out."""
    return sys._getframe(2).f_code is nn.utils._named_member_accessor.swap_tensor.__code__


def called_by_clip_grad_norm_scaling() -> bool:
    """Whether `clip_grad_norm_` is scaling the gradients whose norm it has just taken."""
    clipping, scaling = vars(nn.utils.clip_grad), False
    for frame in _frames(2):
        if frame.f_globals is not clipping:
            break
        if frame.f_code.co_name == "clip_grad_norm_":
            return scaling
        scaling |= frame.f_code.co_name == "_clip_grads_with_norm_"
    return False


def in_to_empty() -> bool:
    return any(frame.f_code is nn.Module.to_empty.__code__ for frame in _frames())


_REBUILDING_CODE = bind(
    lambda: frozenset(
        id(fn.__code__)
        for fn in (
            torch.Tensor.__deepcopy__,
            torch._utils._rebuild_tensor,
            torch._utils._rebuild_tensor_v3,
            torch._utils._rebuild_meta_tensor_no_storage,
            nn.UninitializedParameter.__new__,
            nn.UninitializedBuffer.__new__,
            nn.UninitializedParameter.materialize,
        )
    )
)


def in_tensor_rebuild() -> bool:
    """Whether torch is making a plain tensor for a deep copy, a load or a lazy module."""
    return any(id(frame.f_code) in _REBUILDING_CODE for frame in _frames())


def was_caught_by_torch(error: BaseException, raised_with: TracebackType | None) -> bool:
    """Whether `error`, which left a handler with this traceback, never reached torch's caller."""
    # A traceback begins at the outermost Python function that the error has reached.
    reached = error.__traceback__
    if reached is raised_with or reached is None:
        return reached is raised_with
    code = reached.tb_frame.f_code
    # The symbols that torch writes in Python share one decorator, which catches the error.
    in_symbol = code is torch.Tensor.__rsub__.__code__
    return in_symbol or code.co_name in ("__torch_function__", "__torch_dispatch__")


def calls_type(function: FunctionType) -> bool:
    """Whether the body of `function` uses the builtin `type`."""
    steps = dis.get_instructions(function)
    return any(step.opname == "LOAD_GLOBAL" and step.argval == "type" for step in steps)


def names_beside_super(function: FunctionType) -> tuple[str, ...]:
    """The names that `function` may look up on `super()`; empty if it does not use `super`."""
    names = function.__code__.co_names
    return names if "super" in names else ()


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


def outside_recomputable_code() -> bool:
    """A quick test that no checkpoint, `autograd.Function` or backward pass is running."""
    return (
        torch._C._is_fwd_grad_enabled()
        and torch._C._current_autograd_node() is None
        and torch._C._autograd._top_saved_tensors_default_hooks(True) is None
    )


def checkpoints_in_forward() -> list[Any]:
    """torch's state for each non-reentrant checkpoint that is running for the first time."""
    return _closed_over_by_pack_hooks("_checkpoint_hook.", "frame")


def checkpoint_in_recomputation() -> Any:
    """The checkpoint that backward is running again: torch's state for it, its node, or None."""
    node = torch._C._current_autograd_node()
    if node is None:
        return None
    if references := _closed_over_by_pack_hooks("_recomputation_hook.", "target_frame_ref"):
        return references[-1]()
    # The node also adds up gradients when it is done, but that is no forward of either kind.
    in_forward = torch.is_grad_enabled() or not torch._C._is_fwd_grad_enabled()
    return node if in_forward and issubclass(function_of(node), CheckpointFunction) else None


def function_of(node: Any) -> type:
    """The `autograd.Function` that made this node, or `object` for the node of an operator."""
    return getattr(node, "_forward_cls", object)


def always_recomputes(node: Any) -> bool:
    """Whether this is the node of a reentrant checkpoint or of a higher-order operator."""
    is_higher_order = function_of(node).__module__.startswith("torch._higher_order_ops.")
    return is_higher_order or issubclass(function_of(node), CheckpointFunction)


def autograd_functions_in_forward() -> list[Any]:
    """The `ctx` of each `autograd.Function` whose forward is running."""
    # A Function turns forward-mode gradients off, which is cheaper to see than frames.
    if torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled():
        return []
    first_arguments = (
        frame.f_locals.get(name)
        for frame in _frames()
        if frame.f_code.co_name == "forward"
        for name in frame.f_code.co_varnames[:1]
        # Reading the variables of a module's forward would keep its activations alive.
        if name != "self"
    )
    return [ctx for ctx in first_arguments if isinstance(ctx, BackwardCFunction)]


# FSDP2, DDP and `distribute_module` offer a tensor subclass no hook while they set a module up.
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


def fsdp_caller() -> Caller | None:
    """The caller of the function that asks, if it is FSDP2's code for one parameter."""
    frame = sys._getframe(2)
    return Caller(frame) if _module_name(frame) == _FSDP else None


def fsdp_shard_request(caller: Caller) -> ShardRequest | None:
    """None if the parameter is sharded already, and FSDP2 is only padding its shard again."""
    frame = cast(FrameType, caller)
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


def fsdp_owner(caller: Caller) -> Any:
    return cast(FrameType, caller).f_locals.get("self")


def _distributed_locals(names: Collection[str]) -> Mapping[str, Any] | None:
    """The variables of the innermost running function of torch that has one of these names."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        for frame in itertools.islice(_frames(2), _DEEPEST):
            if frame.f_code.co_name in names and _module_name(frame).startswith("torch."):
                return frame.f_locals
    return None


def ddp_broadcast() -> tuple[Any, int] | None:
    """The group and its source rank, if DDP is now copying one rank's module state to the rest."""
    local = _distributed_locals(_DDP_BROADCASTS)
    if local is None:
        return None
    if "src" in local:
        return local["process_group"], local["src"]
    return local["self"].process_group, local["authoritative_rank"]


def in_distribute_module() -> bool:
    return _distributed_locals(("distribute_module",)) is not None


def in_distribute_tensor() -> bool:
    return _distributed_locals(("distribute_tensor",)) is not None
