"""The private torch names that modes use."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

import torch
from torch.utils import _python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

from ._torch import DispatchKey as DispatchKey
from ._torch import HigherOrderOperator as HigherOrderOperator
from ._torch import OpOverload as OpOverload
from ._torch import schema as schema

_F = TypeVar("_F", bound=Callable[..., Any])

# ----------------------------------------------------------------------------- the mode stack

mode_count = torch._C._len_torch_dispatch_stack
push_mode = torch._C._push_on_torch_dispatch_stack
pop_mode = functools.partial(torch._C._pop_torch_dispatch_stack, None)
set_key_excluded = torch._C._dispatch_tls_set_dispatch_key_excluded


def user_modes() -> list[Any]:
    """This thread's modes, outermost first, less those such as fake mode that always run last."""
    depth = mode_count()
    if not depth:
        return []
    every = map(torch._C._get_dispatch_stack_at, range(depth))
    return [mode for mode in every if not hasattr(mode, "_mode_key")]


def has_own_kernel(op: OpOverload, tensor: torch.Tensor) -> bool:
    """Whether the tensor's backend has a kernel that takes the place of the composite one."""
    backends = torch._C._dispatch_keyset_full_after(DispatchKey.BackendSelect)
    key = (torch._C._dispatch_keys(tensor) & backends).highestPriorityTypeId()
    return tensor.is_nested or torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def eager_kernel(op: HigherOrderOperator) -> Callable[..., Any]:
    return op.py_kernels[DispatchKey.CompositeExplicitAutograd]


def allow_in_flex_attention(cls: type) -> None:
    """Lets tensors of exactly this class be operands, by running the unfused kernel on them."""
    from torch._higher_order_ops import flex_attention, flex_attention_backward

    for op in (flex_attention, flex_attention_backward):
        if cls not in op.python_key_table:
            op.py_impl(cls)(eager_kernel(op))


# The code, by identity, in which torch makes a plain tensor for a copy, a load or a lazy module.
REBUILDING_CODE = frozenset(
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


# ------------------------------------------------------------------------ modes and the compiler

_guards: Any = torch._C._dynamo.guards
_eval_frame: Any = torch._C._dynamo.eval_frame

# Sets this thread's compiler callback and returns the previous one; None turns the compiler off.
set_compiler_callback = _eval_frame.set_eval_frame


def never_compiled(*, callees: bool) -> Callable[[_F], _F]:
    """Marks a function's frames as not for dynamo. Unlike `disable`, that costs nothing a call."""

    def mark(fn: _F) -> _F:
        action = _eval_frame._FrameAction
        below = action.SKIP if callees else action.DEFAULT
        strategy = _eval_frame._FrameExecStrategy(action.SKIP, below)
        _eval_frame.set_code_exec_strategy(fn.__code__, strategy)
        return fn

    return mark


@never_compiled(callees=False)
def pause_compiler() -> Any:
    """Turns the compiler off in this thread, and returns what `set_compiler_callback` restores."""
    if torch.compiler.is_dynamo_compiling():
        torch._dynamo.graph_break(msg="A subclasskit mode cannot be entered inside a graph.")
    return set_compiler_callback(None)


def guard_against_modes(wanted: bool) -> None:
    """Whether code that was compiled with no mode fails its guards under one."""
    foreign = _python_dispatch.is_in_any_mode_without_ignore_compile_internals()
    _guards.set_is_in_mode_without_ignore_compile_internals(wanted or foreign)


def compiler_stance() -> Any:
    import torch._dynamo

    return torch._dynamo.eval_frame._stance


def set_compiler_stance(stance: Any) -> None:
    torch._dynamo.eval_frame._set_stance(stance)


def capturing_higher_order_operator() -> bool:
    """Whether `torch.cond` or its like is calling `torch.compile` to capture its functions."""
    utils = sys.modules.get("torch._higher_order_ops.utils")
    if hasattr(utils, "_in_hop_compile"):
        return utils._in_hop_compile()  # type: ignore[union-attr]
    # Older versions have no flag for it, but turn this setting on for the time of the capture.
    return torch._dynamo.config.allow_empty_graphs


# ----------------------------------------------------------------------- modes and autograd

running_node: Callable[[], Any] = torch._C._current_autograd_node
running_backward_id = torch._C._current_graph_task_id
next_node_number = torch._C._autograd._get_sequence_nr


def node_number(node: Any) -> int:
    return node._sequence_nr()


def recomputed_regions() -> list[Any]:
    """The running forwards that backward will run again.

    Each is the frame of a non-reentrant checkpoint, or the autograd node of a reentrant one or of
    a higher-order operator.
    """
    autograd = torch._C._autograd
    regions: list[Any] = []
    hooks = []
    # Only the top of the stack of hooks can be read.
    while top := autograd._top_saved_tensors_default_hooks(True):
        hooks.append(top)
        autograd._pop_saved_tensors_default_hooks()
    for pack, unpack in reversed(hooks):
        autograd._push_saved_tensors_default_hooks(pack, unpack)
        if getattr(pack, "__qualname__", "").startswith("_checkpoint_hook."):
            cells = dict(zip(pack.__code__.co_freevars, pack.__closure__ or (), strict=True))
            regions.append(cells["frame"].cell_contents)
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
