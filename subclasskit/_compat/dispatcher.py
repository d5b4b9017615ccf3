"""Operators, dispatch keys, the mode stack and the rest of the dispatcher's thread-local state."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch

from .binding import bind
from .dynamo import never_compiled

DispatchKey = torch._C.DispatchKey
OpOverload = torch._ops.OpOverload
OpOverloadPacket = torch._ops.OpOverloadPacket
HigherOrderOperator = torch._ops.HigherOrderOperator


HAS_COMPATIBLE_SHALLOW_COPY_TYPE = bind(
    lambda: torch.ops.aten._has_compatible_shallow_copy_type.default
)


def function_schema(op: OpOverload) -> Any:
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


def foreach_slow_kernel(op: OpOverload) -> Callable[..., Any] | None:
    """For a foreach operator, the kernel that calls the ordinary operator on each tensor."""
    name, key = op.name(), DispatchKey.CompositeExplicitAutograd
    if not name.startswith("aten::_foreach_"):
        return None
    if not torch._C._dispatch_has_kernel_for_dispatch_key(name, key):
        return None
    return functools.partial(op._op_dk, key)


def operator_path(value: object) -> str | None:
    """Where an operator, a packet or a namespace such as `aten` lies under `torch.ops`."""
    if isinstance(value, torch._ops._OpNamespace):
        return value.name
    is_operator = isinstance(value, (OpOverload, OpOverloadPacket))
    return str(value) if is_operator else None


def has_backend_kernel(op: OpOverload, tensor: torch.Tensor) -> bool:
    """Whether the tensor's backend has a kernel that takes the place of the composite one."""
    backends = torch._C._dispatch_keyset_full_after(DispatchKey.BackendSelect)
    key = (torch._C._dispatch_keys(tensor) & backends).highestPriorityTypeId()
    return tensor.is_nested or torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def eager_kernel(op: HigherOrderOperator) -> Callable[..., Any]:
    return op.py_kernels[DispatchKey.CompositeExplicitAutograd]


disabled_torch_function_impl: Any = bind(lambda: torch._C._disabled_torch_function_impl)
DisableTorchFunctionSubclass = bind(lambda: torch._C.DisableTorchFunctionSubclass)
AutoDispatchBelowADInplaceOrView = bind(lambda: torch._C._AutoDispatchBelowADInplaceOrView)
DisableTorchDispatch = bind(lambda: torch._C._DisableTorchDispatch)
DisableAutocast = bind(lambda: torch._C._DisableAutocast)
InferenceMode = bind(lambda: torch._C._InferenceMode)
disable_current_modes = bind(lambda: torch.utils._python_dispatch._disable_current_modes)
is_any_autocast_enabled = bind(lambda: torch._C._is_any_autocast_enabled)


_CONJ_NEG_KEYS = bind(
    lambda: (
        torch._C.DispatchKeySet(DispatchKey.Conjugate)
        | torch._C.DispatchKeySet(DispatchKey.Negative)
        | torch._C.DispatchKeySet(DispatchKey.ZeroTensor)
    )
)


def enable_conj_neg_keys() -> Any:
    """Turns back on the keys that resolve `conj()` and its kin, which dispatch turns off."""
    return torch._C._ForceDispatchKeyGuard(
        torch._C._dispatch_tls_local_include_set(),
        torch._C._dispatch_tls_local_exclude_set() - _CONJ_NEG_KEYS,
    )


_PYTHON_KEYS = bind(
    lambda: (
        torch._C.DispatchKeySet(DispatchKey.Python)
        | torch._C.DispatchKeySet(DispatchKey.PythonTLSSnapshot)
    )
)


def enable_python_dispatch() -> Any:
    """Turns `__torch_dispatch__` back on, where C++ that has turned it off calls into Python."""
    excluded = torch._C._dispatch_tls_local_exclude_set()
    if excluded.has(DispatchKey.Python):
        excluded -= _PYTHON_KEYS
    return torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded)


def redispatch_function(function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Runs the body of a torch function. The calls that a Python body makes are still seen."""
    # A method of `Tensor` would come back for ever, through its call to `super()`.
    if type(function) is FunctionType and function.__module__ != TENSOR_MODULE:
        if redispatch := getattr(torch.overrides, "redispatch_function", None):
            return redispatch(function, types, args, kwargs)
        if body := _without_its_override_check(function):
            return body(*args, **kwargs)
    with DisableTorchFunctionSubclass():
        return function(*args, **kwargs)


_NO_OVERRIDES = {
    f"has_torch_function{kind}": lambda *operands: False for kind in ("", "_unary", "_variadic")
}


def _without_its_override_check(function: Any) -> Callable[..., Any] | None:
    """For torch 2.11, which cannot redispatch: a copy that finds no override among its operands.

    None if the function asks in some other way, so that a copy would come back for ever.
    """
    code, scope = function.__code__, function.__globals__
    if not any(name in code.co_names and name in scope for name in _NO_OVERRIDES):
        return None
    body = FunctionType(
        code, scope | _NO_OVERRIDES, None, function.__defaults__, function.__closure__
    )
    body.__kwdefaults__ = function.__kwdefaults__
    return body


def is_exporting() -> bool:
    """Whether `torch.export` is recording operators above autograd and above wrappers."""
    included = _is_included(_PRE_DISPATCH)
    return included and not torch._C._dispatch_tls_is_dispatch_key_excluded(_PRE_DISPATCH)


def is_being_traced() -> bool:
    """Whether a tracer is following tensors, and would lose one that is made outside dispatch."""
    return len_torch_dispatch_stack() > len(user_modes()) or _is_included(_PRE_DISPATCH)


def is_tracked_by_make_fx(t: torch.Tensor) -> bool:
    """Whether `make_fx` follows this very tensor, and so none of the tensors inside it."""
    mode: Any = len_torch_dispatch_stack() and torch._C._get_dispatch_mode(
        torch._C._TorchDispatchModeKey.PROXY
    )
    return bool(mode) and t in mode.tracer.tensor_tracker


def below_autograd() -> bool:
    """Whether this is inside `__torch_dispatch__` or inference mode, where nothing is recorded."""
    return torch._C._dispatch_tls_is_dispatch_key_excluded(DispatchKey.AutogradFunctionality)


def in_forward_ad() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def in_func_transform() -> bool:
    """Whether a `torch.func` transform is running and has not yet handed over to dispatch."""
    key = DispatchKey.FuncTorchDynamicLayerFrontMode
    active = _transforms_are_active()
    return active and not torch._C._dispatch_tls_is_dispatch_key_excluded(key)


def in_transform() -> bool:
    """Whether forward mode or a `torch.func` transform is on."""
    return in_forward_ad() or _transforms_are_active()


def is_unobserved(*tensors: torch.Tensor) -> bool:
    """Whether no compiler, subclass, mode or transform would see an operator on `tensors`."""
    return not (
        torch.compiler.is_compiling()
        or torch.overrides.has_torch_function(tensors)
        or any(torch._C._dispatch_keys(t).has(DispatchKey.Python) for t in tensors)
        or len_torch_dispatch_stack()
        or in_transform()
    )


# Looked up once, for a function whose every attribute read shows in the time of a small layer.
_any_requires_grad = bind(lambda: torch._C._any_requires_grad)
_transforms_are_active = bind(lambda: torch._C._are_functorch_transforms_active)
_is_included = bind(lambda: torch._C._dispatch_tls_is_dispatch_key_included)
_forward_ad = torch.autograd.forward_ad
_PRE_DISPATCH = DispatchKey.PreDispatch


def is_plain_eager(args: Sequence[Any]) -> bool:
    """Whether no autograd, dispatch mode, autocast, transform or export would see a call."""
    return not (
        (_any_requires_grad(*args) and torch.is_grad_enabled())
        or len_torch_dispatch_stack()
        or is_any_autocast_enabled()
        or _transforms_are_active()
        or _forward_ad._current_level >= 0
        or _is_included(_PRE_DISPATCH)
    )


def get_obj_in_tls(key: str, default: Any) -> Any:
    """A value local to this thread and to the threads that run its backward passes."""
    return torch._C._get_obj_in_tls(key) if torch._C._is_key_in_tls(key) else default


@functools.cache
def _stash_steals_a_reference() -> bool:
    """torch 2.11 releases a stashed object without having taken a reference to it."""
    probe, key = object(), "subclasskit.probe"
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(probe))
    before = sys.getrefcount(probe)
    torch._C._stash_obj_in_tls(key, probe)
    steals = sys.getrefcount(probe) == before
    if remove := getattr(torch._C, "_remove_obj_from_tls", None):
        remove(key)
    return steals


def stash_obj_in_tls(key: str, value: Any) -> None:
    remove = getattr(torch._C, "_remove_obj_from_tls", None)
    if value or remove is None:
        if _stash_steals_a_reference():
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
        torch._C._stash_obj_in_tls(key, value)
    elif torch._C._is_key_in_tls(key):
        remove(key)


# Where `torch.Tensor` and its Python methods are defined.
TENSOR_MODULE = "torch._tensor"


TorchDispatchMode = torch.utils._python_dispatch.TorchDispatchMode
len_torch_dispatch_stack = bind(lambda: torch._C._len_torch_dispatch_stack)
push_mode = bind(lambda: torch._C._push_on_torch_dispatch_stack)
pop_mode = bind(lambda: functools.partial(torch._C._pop_torch_dispatch_stack, None))
set_dispatch_key_excluded = bind(lambda: torch._C._dispatch_tls_set_dispatch_key_excluded)


def user_modes() -> list[Any]:
    """This thread's modes, outermost first, less those such as fake mode that always run last."""
    found = []
    for depth in range(len_torch_dispatch_stack()):
        if not hasattr(mode := torch._C._get_dispatch_stack_at(depth), "_mode_key"):
            found.append(mode)
    return found


def set_user_modes(stack: Sequence[Any]) -> None:
    for _ in user_modes() if len_torch_dispatch_stack() else ():
        pop_mode()
    for mode in stack:
        push_mode(mode)


def allow_in_flex_attention(cls: type) -> None:
    """Lets tensors of exactly this class be operands, by running the unfused kernel on them."""
    from torch._higher_order_ops import flex_attention, flex_attention_backward

    for op in (flex_attention, flex_attention_backward):
        if cls not in op.python_key_table:
            op.py_impl(cls)(eager_kernel(op))


def before_python_dispatch(
    library: torch.library.Library, op: OpOverload, hook: Callable[[], None]
) -> None:
    """Has `hook` called first in each call of `op` that a mode or a dispatch subclass will see."""
    answer_before_autograd(library, op, lambda *args: hook())


def answer_before_autograd(
    library: torch.library.Library, op: OpOverload, answer: Callable[..., Any]
) -> None:
    """Has `answer` take each call of `op` that involves a mode or a dispatch subclass.

    A call for which it returns None goes on to the kernel that was there before.
    """
    snapshot = torch.library.get_kernel(op, "PythonTLSSnapshot")

    @never_compiled(callees=True)
    def kernel(keys: torch.DispatchKeySet, *args: Any) -> Any:
        out = answer(*args)
        return snapshot.call_boxed(keys, *args) if out is None else out

    library.impl(op, kernel, "PythonTLSSnapshot", with_keyset=True, allow_override=True)


def update_flop_counters(*packets: OpOverloadPacket) -> None:
    """Gives the active counters these formulas. A counter copies the registry when it is built."""
    module = sys.modules.get("torch.utils.flop_counter")
    for mode in user_modes():
        if module and isinstance(mode, module._FlopCounterMode):
            for packet in packets:
                mode.counter.flop_registry.setdefault(packet, module.flop_registry[packet])
