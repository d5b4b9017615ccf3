"""Private torch names that an operator with its own autograd kernel needs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch._C._dynamo import eval_frame as _eval_frame
from torch._functorch.utils import enable_single_level_autograd_function
from torch._subclasses import fake_tensor

_F = TypeVar("_F", bound=Callable[..., Any])

# An autograd.Function that records for the current torch.func transform alone, as the autograd
# kernel of a built-in operator does. The public class cannot be applied inside the dispatcher.
KernelFunction = torch.autograd.function._SingleLevelFunction


def autograd_kernel(op: Any, value: Any, function: type[KernelFunction]) -> Callable[..., Any]:
    """A kernel for the Autograd key that differentiates `op`, whose backend kernel is `value`.

    `function.forward(ctx, run, *args)` gets the result from `run()`. Unlike the kernel that
    `torch.library.register_autograd` makes, this one serves forward mode and `torch.func` too.
    """
    apply = function.apply  # type: ignore[attr-defined]
    backends = (torch._C.DispatchKey.CPU, torch._C.DispatchKey.CUDA)
    # By the bits of a key set: the keys left after autograd, or None if only the backend is.
    remaining: dict[int, torch.DispatchKeySet | None] = {}

    @never_compiled
    def kernel(keys: torch.DispatchKeySet, *args: Any) -> Any:
        bits = keys.raw_repr()
        if bits not in remaining:
            below = keys & torch._C._after_autograd_keyset
            remaining[bits] = None if below.highestPriorityTypeId() in backends else below
        rest = remaining[bits]
        # Applying the function costs as much as a small product, so only when it has a use.
        recorded = torch.is_grad_enabled() and torch._C._any_requires_grad(*args)
        if rest is None and not recorded and not in_transform():
            return value(*args)

        def run() -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                # A second trip from Python through the dispatcher costs more than a small product.
                return value(*args) if rest is None else op.redispatch(rest, *args)

        if not torch._C._are_functorch_transforms_active():
            return apply(run, *args)

        # `apply` turns both kinds of gradient off, which would hide `op` from outer transforms.
        reverse, forward = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()

        def run_for_outer_transforms() -> Any:
            with (
                torch.set_grad_enabled(reverse),
                torch.autograd.forward_ad._set_fwd_grad_enabled(forward),
            ):
                return run()

        with enable_single_level_autograd_function():
            return apply(run_for_outer_transforms, *args)

    return kernel


@contextlib.contextmanager
def saved_primals(ctx: Any) -> Iterator[list[torch.Tensor]]:
    """For a `jvp` method: the saved tensors without their tangents, with forward mode on.

    torch turns it off around `jvp`, so that a `torch.func.jvp` further out would silently get zero.
    """
    with torch.autograd.forward_ad._set_fwd_grad_enabled(True):
        yield [torch._unpack_dual(t, 0)[0] for t in ctx.saved_tensors]


def never_compiled(fn: _F) -> _F:
    """Keeps dynamo out of `fn` and all it calls. `torch.compiler.disable` would import dynamo."""
    skip = _eval_frame._FrameAction.SKIP
    _eval_frame.set_code_exec_strategy(fn.__code__, _eval_frame._FrameExecStrategy(skip, skip))
    return fn


def in_transform() -> bool:
    """Whether forward mode or a `torch.func` transform is on."""
    forward = torch.autograd.forward_ad._current_level >= 0
    return forward or torch._C._are_functorch_transforms_active()


def is_unobserved(*tensors: torch.Tensor) -> bool:
    """Whether no compiler, subclass, mode or transform would see an operator on `tensors`."""
    return not (
        torch.compiler.is_compiling()
        or torch.overrides.has_torch_function(tensors)
        or any(torch._C._dispatch_keys(t).has(torch._C.DispatchKey.Python) for t in tensors)
        or torch._C._len_torch_dispatch_stack()
        or in_transform()
    )


def has_values(tensor: torch.Tensor) -> bool:
    """Whether Python may branch on the tensor: it holds data, and no tracer would bake that in."""
    tracers = (torch._C._TorchDispatchModeKey.FAKE, torch._C._TorchDispatchModeKey.PROXY)
    return not (
        torch.compiler.is_compiling()
        or tensor.is_meta
        or torch.jit.is_tracing()
        or any(torch._C._get_dispatch_mode(key) is not None for key in tracers)
        or (type(tensor) is not torch.Tensor and fake_tensor.is_fake(tensor))
    )
