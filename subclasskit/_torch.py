"""Every private torch name that the package uses, and every difference between torch versions."""

from __future__ import annotations

import collections
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses import fake_tensor
from torch.utils import _python_dispatch

DispatchKey = torch._C.DispatchKey

# ---------------------------------------------------------------------------------- operators

OpOverload = torch._ops.OpOverload
OpOverloadPacket = torch._ops.OpOverloadPacket
HigherOrderOperator = torch._ops.HigherOrderOperator


def schema(op: OpOverload) -> Any:
    return op._schema


def raw_call(op: OpOverload) -> Callable[..., Any]:
    """The operator's C++ entry point, which saves the Python frame of `op(...)`."""
    return op._op


def custom_overload(target: object) -> OpOverload | None:
    """The operator behind a `torch.library.custom_op`."""
    return target._opoverload if isinstance(target, torch.library.CustomOpDef) else None


def is_dispatched(op: OpOverload) -> bool:
    """False for the overloads that only TorchScript knows, such as `aten.add.int`."""
    return torch._C._dispatch_has_kernel(op.name())


def composite_kernel(op: OpOverload) -> Callable[..., Any] | None:
    """The kernel that autograd would have replaced `op` by, if there is one."""
    name, key = op.name(), DispatchKey.CompositeImplicitAutograd
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    if not is_dispatched(op) or not has(name, key) or has(name, DispatchKey.CPU):
        return None
    return functools.partial(op._op_dk, key)


def loop_kernel(op: OpOverload) -> Callable[..., Any] | None:
    """For a foreach operator, the kernel that calls the ordinary operator on each tensor."""
    name, key = op.name(), DispatchKey.CompositeExplicitAutograd
    if not name.startswith("aten::_foreach_"):
        return None
    if not torch._C._dispatch_has_kernel_for_dispatch_key(name, key):
        return None
    return functools.partial(op._op_dk, key)


# ---------------------------------------------------------------------------- wrapper tensors

make_shell: Callable[..., Any] = torch.Tensor._make_wrapper_subclass
make_alias: Callable[..., Any] = torch.Tensor._make_subclass
no_torch_function: Any = torch._C._disabled_torch_function_impl
NoSubclassFunctions = torch._C.DisableTorchFunctionSubclass
NoDispatch = torch._C._DisableTorchDispatch
NoAutocast = torch._C._DisableAutocast
InferenceMode = torch._C._InferenceMode
without_modes = _python_dispatch._disable_current_modes
share_storage: Callable[[Any, Any], None] = torch._functionalize_unsafe_set  # type: ignore[attr-defined]
set_conj = torch._C._set_conj
set_neg = torch._C._set_neg
neg_view = torch._neg_view
is_functorch_wrapped = torch._C._functorch.is_functorch_wrapped_tensor
set_data: Callable[[Any, Any], None] = torch._C.TensorBase.data.__set__  # type: ignore[attr-defined]
get_data: Callable[[Any], Any] = torch._C.TensorBase.data.__get__  # type: ignore[attr-defined]
autocast_is_on = torch._C._is_any_autocast_enabled


def hooks_of(tensor: torch.Tensor) -> tuple[Any, Any]:
    """The dicts of gradient hooks and of post-accumulate hooks; each may be None."""
    return tensor._backward_hooks, tensor._post_accumulate_grad_hooks


def set_hooks(tensor: torch.Tensor, on_gradient: Any, after_accumulation: Any) -> None:
    if on_gradient is not None:
        tensor._backward_hooks = on_gradient
    if after_accumulation is not None:
        tensor._post_accumulate_grad_hooks = after_accumulation


def set_first_hook(tensor: torch.Tensor, key: int, hook: Callable[..., Any]) -> None:
    if tensor._backward_hooks is None:
        tensor._backward_hooks = collections.OrderedDict()
    put_first(tensor._backward_hooks, key, hook)


def put_first(hooks: Any, key: int, hook: Callable[..., Any]) -> None:
    # Autograd reads the dict in the order of insertion, whatever `move_to_end` has done.
    others = [(k, v) for k, v in hooks.items() if k != key]
    hooks.clear()
    hooks.update([(key, hook), *others])


def set_shell_storage(shell: torch.Tensor, storage: torch.UntypedStorage) -> None:
    with NoDispatch():
        torch.Tensor.set_(shell, storage, shell.storage_offset(), shell.shape, shell.stride())


def is_exporting() -> bool:
    """Whether `torch.export` is recording operators above autograd and above wrappers."""
    included = torch._C._dispatch_tls_is_dispatch_key_included(DispatchKey.PreDispatch)
    return included and not torch._C._dispatch_tls_is_dispatch_key_excluded(DispatchKey.PreDispatch)


def export_construction(wrapper: torch.Tensor, args: Any, kwargs: Any) -> None:
    """Puts the constructor call that made `wrapper` into the graph being exported."""
    from torch._export.wrappers import mark_subclass_constructor_exportable_experimental

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        pass

    __init__.__qualname__ = f"{type(wrapper).__name__}.__init__"
    mark_subclass_constructor_exportable_experimental(__init__)(wrapper, *args, **kwargs)


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def is_fake(tensor: torch.Tensor) -> bool:
    """Whether the tensor is a tracer's stand-in, or wraps one."""
    return type(tensor) is not torch.Tensor and fake_tensor.is_fake(tensor)


def below_autograd() -> bool:
    """Whether this is inside `__torch_dispatch__` or inference mode, where nothing is recorded."""
    return torch._C._dispatch_tls_is_dispatch_key_excluded(DispatchKey.AutogradFunctionality)


def in_forward_ad() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def in_func_transform() -> bool:
    """Whether a `torch.func` transform is running and has not yet handed over to dispatch."""
    key = DispatchKey.FuncTorchDynamicLayerFrontMode
    active = torch._C._are_functorch_transforms_active()
    return active and not torch._C._dispatch_tls_is_dispatch_key_excluded(key)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


_LAZY_BITS = (
    torch._C.DispatchKeySet(DispatchKey.Conjugate)
    | torch._C.DispatchKeySet(DispatchKey.Negative)
    | torch._C.DispatchKeySet(DispatchKey.ZeroTensor)
)


def lazy_bits_honoured() -> Any:
    """Turns back on the keys that resolve `conj()` and its kin, which dispatch turns off."""
    return torch._C._ForceDispatchKeyGuard(
        torch._C._dispatch_tls_local_include_set(),
        torch._C._dispatch_tls_local_exclude_set() - _LAZY_BITS,
    )


def call_skipping_subclass(function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Runs the body of a torch function. From torch 2.12, the calls it makes are still seen."""
    redispatch = getattr(torch.overrides, "redispatch_function", None)
    if redispatch is not None and inspect.isfunction(function):
        return redispatch(function, types, args, kwargs)
    with NoSubclassFunctions():
        return function(*args, **kwargs)


def thread_value(key: str, default: Any) -> Any:
    """A value local to this thread and to the threads that run its backward passes."""
    return torch._C._get_obj_in_tls(key) if torch._C._is_key_in_tls(key) else default


def set_thread_value(key: str, value: Any) -> None:
    remove = getattr(torch._C, "_remove_obj_from_tls", None)
    if value or remove is None:
        torch._C._stash_obj_in_tls(key, value)
    elif torch._C._is_key_in_tls(key):
        remove(key)
