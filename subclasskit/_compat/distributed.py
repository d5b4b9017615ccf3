"""DDP, FSDP, DTensor and c10d."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

# What the first FSDP reads to tell whether a tensor is its flat parameter, and the name of that.
FLAT_PARAMETER_FLAG, FLAT_PARAMETER_KEY = "_is_flat_param", "_flat_param"


def is_fsdp1_parameter(param: torch.Tensor) -> bool:
    return getattr(param, "_fsdp_flattened", False)


def is_fsdp1_flat_parameter(param: torch.Tensor) -> bool:
    return FLAT_PARAMETER_FLAG in vars(param)


def local_of(dtensor: Any) -> torch.Tensor:
    """The shard itself, where `to_local` may give a view of it."""
    return dtensor._local_tensor


def set_local(dtensor: Any, local: torch.Tensor) -> torch.Tensor:
    """Gives a DTensor another shard of the same shape and dtype. Returns the one that it had."""
    before, dtensor._local_tensor = dtensor._local_tensor, local
    return before


def ddp_parameters(ddp: nn.Module) -> list[nn.Parameter]:
    """The parameters that a DistributedDataParallel reduces."""
    return getattr(ddp, "_module_parameters", [])


def may_be_in_a_reducer(param: Any) -> bool:
    """DDP's reducer holds a parameter from C++, as a graph or a view does. It takes no DTensor."""
    return param.requires_grad and param._use_count() > 1 and not hasattr(param, "device_mesh")


def active_ddp() -> nn.parallel.DistributedDataParallel | None:
    """The innermost one whose forward is running."""
    return nn.parallel.DistributedDataParallel._get_active_ddp_module()


def run_while_tracing(fn: Callable[[], bool]) -> Callable[[], bool]:
    """As `torch.compiler.assume_constant_result`, which would import dynamo."""
    fn._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return fn


def ddp_is_reducing(ddp: Any) -> bool:
    """Whether it has begun to reduce and still waits for some gradient."""
    try:
        ddp._check_reducer_finalized()
    except RuntimeError:
        return True
    return False


def fsdp_compute_dtype(owner: Any) -> torch.dtype | None:
    return owner.mp_policy.param_dtype


def fsdp_module(owner: Any) -> nn.Module:
    return owner._module_info.module


def fsdp_unsharded(owner: Any) -> nn.Parameter | None:
    return getattr(owner, "_unsharded_param", None)


def fsdp_replicate_group(owner: Any) -> Any:
    return getattr(owner.mesh_info, "replicate_process_group", None)


class Reduction(NamedTuple):
    shard_group: Any
    replicate_group: Any
    dtype: torch.dtype | None
    divisor: float


def fsdp_reduction(owner: Any) -> Reduction | None:
    """How FSDP2 reduces this gradient. None if not yet, or if the user has a hand in it."""
    from torch.distributed._composable_state import _module_state_mapping
    from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultReduceScatter

    if not hasattr(owner, "_sk_group"):
        states = [vars(state) for ref in list(_module_state_mapping.values()) if (state := ref())]
        lists = (s.get("_fsdp_param_groups", [s.get("_fsdp_param_group")]) for s in states)
        groups = (group for of_state in lists for group in of_state if group is not None)
        owner._sk_group = next(group for group in groups if owner in group.fsdp_params)
    group = owner._sk_group
    is_default = type(group._reduce_scatter_comm) is DefaultReduceScatter
    if not group.reduce_grads or group._all_reduce_hook is not None or not is_default:
        return None
    shards = getattr(owner.mesh_info, "shard_process_group", None)
    divisor = group.gradient_divide_factor or owner.mesh_info.mesh.size()
    return Reduction(shards, fsdp_replicate_group(owner), owner.reduce_dtype, divisor)


def reduce_scatter(output: torch.Tensor, input: torch.Tensor, group: Any) -> None:
    """torch 2.13 has renamed it."""
    dist = torch.distributed
    getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)(output, input, group=group)


def group_and_root(op: Any, args: Sequence[Any]) -> tuple[Any, int]:
    """The process group of a call to c10d's `broadcast_` or `scatter_`, and its rank that sends."""
    given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False))
    return torch.distributed.ProcessGroup.unbox(given["process_group"]), given["root_rank"]


def wait_for_collective(result: Any, written: Sequence[torch.Tensor]) -> None:
    """Waits for a c10d operator, which returns its work last, or for a functional collective."""
    work = result[-1] if isinstance(result, tuple) else result
    if isinstance(work, torch.ScriptObject):
        # NCCL returns no work for a call that is not asynchronous.
        unboxed = torch.distributed.Work.unbox(work)
        if unboxed is not None:
            unboxed.wait()
    else:
        for tensor in written:
            torch.ops._c10d_functional.wait_tensor(tensor)


def register_dtensor_rule(
    op: Any, choices: Callable[..., list[list[Any]]], is_valid: Callable[..., bool]
) -> None:
    """As `register_sharding`, which cannot reject a combination over several mesh dimensions.

    `choices(*args)` lists, for one mesh dimension, the placement of the result and then of each
    tensor argument. `is_valid(*args)` judges a whole combination. Both get specs for tensors.
    """
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._op_schema import OpStrategy, RuntimeSchemaInfo
    from torch.distributed.tensor._ops.utils import expand_to_full_mesh_op_strategy

    def strategy(schema: Any) -> Any:
        given = schema.args_schema
        places = [i for i, arg in enumerate(given) if isinstance(arg, OpStrategy)]

        def with_specs(specs: Sequence[Any]) -> list[Any]:
            by_place = dict(zip(places, specs, strict=True))
            return [by_place.get(i, arg) for i, arg in enumerate(given)]

        now = [given[i].strategies[0].output_spec for i in places]
        every = expand_to_full_mesh_op_strategy(now[0].mesh, schema, choices(*with_specs(now)))
        valid = [s for s in every.strategies if is_valid(*with_specs(s.input_specs or ()))]
        return OpStrategy(valid)

    # From 0 on, every argument that is not a tensor is part of the key of DTensor's cache.
    propagator = DTensor._op_dispatcher.sharding_propagator
    propagator.register_op_strategy(op, strategy, RuntimeSchemaInfo(static_argnum=0))


def undo_start_of_sharding(module: nn.Module) -> bool:
    """Whether `fully_shard` has marked the module, as it does before all else. Unmarks it."""
    marks = {k: v for k, v in vars(module).items() if k.startswith("__composable_api_state_key")}
    if not any("fully_shard" in mark for mark in marks.values()):
        return False
    for key in marks:
        del vars(module)[key]
    return True
