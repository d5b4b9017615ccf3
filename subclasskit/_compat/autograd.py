"""The autograd graph, tensor hooks, and kernels for the Autograd key."""

from __future__ import annotations

import collections
import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from .binding import bind
from .dispatcher import DispatchKey, in_transform
from .dynamo import never_compiled
from .tensor import raw_grad_fn


def hooks_of(tensor: torch.Tensor) -> tuple[Any, Any]:
    """The dicts of gradient hooks and of post-accumulate hooks; each may be None."""
    return tensor._backward_hooks, tensor._post_accumulate_grad_hooks


def set_hooks(tensor: torch.Tensor, on_gradient: Any, after_accumulation: Any) -> None:
    if on_gradient is not None:
        tensor._backward_hooks = on_gradient
    if after_accumulation is not None:
        tensor._post_accumulate_grad_hooks = after_accumulation


def set_first_hook(tensor: torch.Tensor, key: int, hook: Callable[..., Any]) -> None:
    put_first(backward_hooks(tensor), key, hook)


def put_first(hooks: Any, key: int, hook: Callable[..., Any]) -> None:
    # Autograd reads the dict in the order of insertion, whatever `move_to_end` has done.
    others = [(k, v) for k, v in hooks.items() if k != key]
    hooks.clear()
    hooks.update([(key, hook), *others])


def in_backward() -> bool:
    return current_graph_task_id() != -1


current_autograd_node: Callable[[], Any] = bind(lambda: torch._C._current_autograd_node)
current_graph_task_id = bind(lambda: torch._C._current_graph_task_id)
next_sequence_nr = bind(lambda: torch._C._autograd._get_sequence_nr)


_any_requires_grad = bind(lambda: torch._C._any_requires_grad)
_is_fwd_grad_enabled = bind(lambda: torch._C._is_fwd_grad_enabled)


def is_building_node(args: Sequence[Any]) -> bool:
    """Inside an operator: whether the newest node is its own, or a custom function's around it."""
    if torch.is_grad_enabled():
        return _any_requires_grad(*args)
    # Unlike `no_grad`, the forward of a custom function also turns forward mode off.
    return not _is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def in_autocast_block() -> bool:
    """True also inside dispatch, where autocast reads as turned off."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0


# A block that, inside dispatch, lets a view share the version counter of its base again.
enable_view_tracking: Callable[[], Any] = bind(
    lambda: functools.partial(
        torch._C._SetExcludeDispatchKeyGuard, DispatchKey.ADInplaceOrView, False
    )
)


def sequence_nr(node: Any) -> int:
    return node._sequence_nr()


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


# An autograd.Function that records for the current torch.func transform alone, as the autograd
# kernel of a built-in operator does. The public class cannot be applied inside the dispatcher.
SingleLevelFunction = torch.autograd.function._SingleLevelFunction


def autograd_kernel(op: Any, value: Any, function: type[SingleLevelFunction]) -> Callable[..., Any]:
    """A kernel for the Autograd key that differentiates `op`, whose backend kernel is `value`.

    `function.forward(ctx, run, *args)` gets the result from `run()`. Unlike the kernel that
    `torch.library.register_autograd` makes, this one serves forward mode and `torch.func` too.
    """
    apply = function.apply  # type: ignore[attr-defined]
    backends = (DispatchKey.CPU, DispatchKey.CUDA)
    # By the bits of a key set: the keys left after autograd, or None if only the backend is.
    remaining: dict[int, torch.DispatchKeySet | None] = {}

    @never_compiled(callees=True)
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

        with torch._functorch.utils.enable_single_level_autograd_function():
            return apply(run_for_outer_transforms, *args)

    return kernel


@contextlib.contextmanager
def saved_primals(ctx: Any) -> Iterator[list[torch.Tensor]]:
    """For a `jvp` method: the saved tensors without their tangents, with forward mode on.

    torch turns it off around `jvp`, so that a `torch.func.jvp` further out would silently get zero.
    """
    with torch.autograd.forward_ad._set_fwd_grad_enabled(True):
        yield [torch._unpack_dual(t, 0)[0] for t in ctx.saved_tensors]


def backward_hooks(tensor: torch.Tensor) -> dict[int, Callable[..., Any]]:
    """The live table behind `register_hook`."""
    if tensor._backward_hooks is None:
        tensor._backward_hooks = collections.OrderedDict()
    return tensor._backward_hooks


def post_accumulate_grad_hooks(tensor: torch.Tensor) -> dict[int, Callable[..., Any]]:
    """The live table behind `register_post_accumulate_grad_hook`."""
    if tensor._post_accumulate_grad_hooks is None:
        tensor._post_accumulate_grad_hooks = collections.OrderedDict()
    return tensor._post_accumulate_grad_hooks


@contextlib.contextmanager
def preserve_hooks_and_versions(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """Keeps hooks and write counts, which torch resets when a tensor gets another `grad_fn`."""
    hooks = [backward_hooks(tensor) for tensor in tensors]
    with torch.autograd._unsafe_preserve_version_counter(tuple(tensors)):
        yield
    for tensor, table in zip(tensors, hooks, strict=True):
        if (node := raw_grad_fn.__get__(tensor)) is not None:
            tensor._backward_hooks = {0: functools.partial(_run_as_on_leaf, weakref.ref(table))}
            node._register_hook_dict(tensor)
        # `register_hook` adds to a table that exists without telling the node.
        tensor._backward_hooks = table


def _run_as_on_leaf(find_hooks: Callable[[], Any], grad: torch.Tensor | None) -> Any:
    """A node also calls the hooks of its outputs that got no gradient, with None."""
    if grad is not None and (hooks := find_hooks()):
        for hook in tuple(hooks.values()):
            if (changed := hook(grad)) is not None:
                grad = changed
    return grad


def will_engine_execute_node(node: Any) -> bool:
    """Whether the running backward pass goes as far as this node."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:
        return True  # It refuses to answer for a leaf whose gradient `autograd.grad` returns.


def is_compiled(node: Any) -> bool:
    """Whether this node runs the backward of a compiled graph."""
    return type(node).__name__ == "CompiledFunctionBackward"
