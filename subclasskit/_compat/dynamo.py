"""`torch.compile` and `torch.export`."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from .binding import bind

_F = TypeVar("_F", bound=Callable[..., Any])


_guards: Any = bind(lambda: torch._C._dynamo.guards)
_eval_frame: Any = bind(lambda: torch._C._dynamo.eval_frame)

# Sets this thread's compiler callback and returns the previous one; None turns the compiler off.
set_eval_frame = _eval_frame.set_eval_frame
# Unlike torch.compiler.disable, this imports dynamo at the first call and not at definition.
disable_dynamo = bind(lambda: torch._disable_dynamo)


def never_compiled(*, callees: bool) -> Callable[[_F], _F]:
    """Marks a function's frames as not for dynamo. Unlike `disable`, that costs nothing a call."""

    def mark(fn: _F) -> _F:
        action = _eval_frame._FrameAction
        below = action.SKIP if callees else action.DEFAULT
        strategy = _eval_frame._FrameExecStrategy(action.SKIP, below)
        _eval_frame.set_code_exec_strategy(fn.__code__, strategy)
        return fn

    return mark


def guard_against_modes(wanted: bool) -> None:
    """Whether code that was compiled with no mode fails its guards under one."""
    foreign = torch.utils._python_dispatch.is_in_any_mode_without_ignore_compile_internals()
    _guards.set_is_in_mode_without_ignore_compile_internals(wanted or foreign)


def compiler_stance() -> Any:
    # torch imports its compiler when this attribute is first read.
    return torch._dynamo.eval_frame._stance


def set_compiler_stance(stance: Any) -> None:
    torch._dynamo.eval_frame._stance = stance


def capturing_higher_order_operator() -> bool:
    """Whether `torch.cond` or its like is calling `torch.compile` to capture its functions."""
    utils = sys.modules.get("torch._higher_order_ops.utils")
    if hasattr(utils, "_in_hop_compile"):
        return utils._in_hop_compile()  # type: ignore[union-attr]
    # Older versions have no flag for it, but turn this setting on for the time of the capture.
    return torch._dynamo.config.allow_empty_graphs


def import_compiler() -> None:
    importlib.import_module("torch._dynamo")


def unwraps_subclass(module: object) -> bool:
    """Whether this is the parametrization by which export takes a subclass apart."""
    home = sys.modules.get("torch._functorch._aot_autograd.subclass_parametrization")
    return home is not None and type(module) is getattr(home, "UnwrapTensorSubclass", None)


def reinterpret_tensor(t: torch.Tensor, shape: Any, stride: Any) -> torch.Tensor:
    """`as_strided` in a third of the time, with a result that autograd does not take for a view."""
    return _guards._reinterpret_tensor(t, shape, stride, 0)


def tensor_guards(tensors: list[torch.Tensor]) -> Callable[..., bool]:
    """Tells, in one pass in C++, whether its arguments differ from `tensors` only in values.

    It also says no under other modes than the present ones.
    """
    return _guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
