"""Every private torch name that the package uses, and every difference between torch versions."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import importlib
import inspect
import operator
import sys
import traceback
import warnings
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from types import FrameType, FunctionType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn
from torch._functorch.utils import enable_single_level_autograd_function
from torch._subclasses import fake_tensor
from torch.nn.utils import _named_member_accessor
from torch.utils import _python_dispatch, _pytree

_F = TypeVar("_F", bound=Callable[..., Any])


# -------------------------------------------------------------------------------------- operators


DispatchKey = torch._C.DispatchKey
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


def operator_path(value: object) -> str | None:
    """Where an operator, a packet or a namespace such as `aten` lies under `torch.ops`."""
    if isinstance(value, torch._ops._OpNamespace):
        return value.name
    is_operator = isinstance(value, (OpOverload, OpOverloadPacket))
    return str(value) if is_operator else None


def has_own_kernel(op: OpOverload, tensor: torch.Tensor) -> bool:
    """Whether the tensor's backend has a kernel that takes the place of the composite one."""
    backends = torch._C._dispatch_keyset_full_after(DispatchKey.BackendSelect)
    key = (torch._C._dispatch_keys(tensor) & backends).highestPriorityTypeId()
    return tensor.is_nested or torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def eager_kernel(op: HigherOrderOperator) -> Callable[..., Any]:
    return op.py_kernels[DispatchKey.CompositeExplicitAutograd]


# -------------------------------------------------------------------------------- wrapper tensors


make_shell: Callable[..., Any] = torch.Tensor._make_wrapper_subclass
make_alias: Callable[..., Any] = torch.Tensor._make_subclass
no_torch_function: Any = torch._C._disabled_torch_function_impl
NoSubclassFunctions = torch._C.DisableTorchFunctionSubclass
BelowAutograd = torch._C._AutoDispatchBelowADInplaceOrView
NoDispatch = torch._C._DisableTorchDispatch
NoAutocast = torch._C._DisableAutocast
InferenceMode = torch._C._InferenceMode
without_modes = _python_dispatch._disable_current_modes
share_storage: Callable[[Any, Any], None] = torch._functionalize_unsafe_set
forbid_memory_writes = torch._C._set_throw_on_mutable_data_ptr
set_conj = torch._C._set_conj
set_neg = torch._C._set_neg
neg_view = torch._neg_view
is_functorch_wrapped = torch._C._functorch.is_functorch_wrapped_tensor
set_data: Callable[[Any, Any], None] = torch._C.TensorBase.data.__set__  # type: ignore[attr-defined]
get_data: Callable[[Any], Any] = torch._C.TensorBase.data.__get__  # type: ignore[attr-defined]
autocast_is_on = torch._C._is_any_autocast_enabled


def set_shell_storage(shell: torch.Tensor, storage: torch.UntypedStorage) -> None:
    with NoDispatch():
        torch.Tensor.set_(shell, storage, shell.storage_offset(), shell.shape, shell.stride())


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
    """Runs the body of a torch function. The calls that a Python body makes are still seen."""
    # A method of `Tensor` would come back for ever, through its call to `super()`.
    if inspect.isfunction(function) and function.__module__ != TENSOR_MODULE:
        if redispatch := getattr(torch.overrides, "redispatch_function", None):
            return redispatch(function, types, args, kwargs)
        if body := _without_its_override_check(function):
            return body(*args, **kwargs)
    with NoSubclassFunctions():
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


def shell_of(t: torch.Tensor, cls: type) -> torch.Tensor:
    """An instance of `cls` with the sizes and storage of `t` and no Python state."""
    with NoDispatch(), torch._C.DisableTorchFunction():
        return make_alias(cls, t, t.requires_grad)


def take_geometry(t: torch.Tensor, source: torch.Tensor) -> None:
    """Gives a wrapper the sizes and strides of `source` without telling its class."""
    with NoDispatch(), torch._C.DisableTorchFunction():
        meta = torch._C._meta_in_tls_dispatch_include()
        torch._C._set_meta_in_tls_dispatch_include(True)
        try:
            t.as_strided_(source.shape, source.stride(), source.storage_offset())
        finally:
            torch._C._set_meta_in_tls_dispatch_include(meta)


def overrides_dispatch(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def lacks_memory(value: object) -> bool:
    """Whether this is a wrapper subclass whose own storage holds nothing."""
    if not isinstance(value, torch.Tensor) or not overrides_dispatch(value) or is_fake(value):
        return False
    try:
        value.untyped_storage().data_ptr()
    except RuntimeError:
        return True
    return False


def as_plain_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """The data of a subclass that holds its own, with none of its overrides run."""
    with NoSubclassFunctions():
        return torch.Tensor.detach(tensor)


# ---------------------------------------------------------------------------- what a tensor holds

# Exchanges what two tensor objects point to in C++, and nothing that they hold in Python.
swap_payloads = torch._C._swap_tensor_impl


def hooks_of(tensor: torch.Tensor) -> tuple[Any, Any]:
    """The dicts of gradient hooks and of post-accumulate hooks; each may be None."""
    return tensor._backward_hooks, tensor._post_accumulate_grad_hooks


def set_hooks(tensor: torch.Tensor, on_gradient: Any, after_accumulation: Any) -> None:
    if on_gradient is not None:
        tensor._backward_hooks = on_gradient
    if after_accumulation is not None:
        tensor._post_accumulate_grad_hooks = after_accumulation


def set_first_hook(tensor: torch.Tensor, key: int, hook: Callable[..., Any]) -> None:
    put_first(gradient_hooks(tensor), key, hook)


def put_first(hooks: Any, key: int, hook: Callable[..., Any]) -> None:
    # Autograd reads the dict in the order of insertion, whatever `move_to_end` has done.
    others = [(k, v) for k, v in hooks.items() if k != key]
    hooks.clear()
    hooks.update([(key, hook), *others])


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def sharing_a_write_count(tensors: list[torch.Tensor]) -> set[int]:
    """The ids of those that autograd counts writes to together, such as slices of one tensor."""
    counted = tuple(tensor for tensor in tensors if not tensor.is_inference())
    before = [tensor._version for tensor in counted]
    with torch.autograd._unsafe_preserve_version_counter(counted):
        torch.autograd.graph.increment_version(counted)
        return {id(t) for t, old in zip(counted, before, strict=True) if t._version > old + 1}


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def storage_identity(t: torch.Tensor) -> int:
    return t.untyped_storage()._cdata


def memory_key(t: torch.Tensor) -> int:
    """The same for tensors on one storage. A sparse tensor has none, and stands for itself."""
    return storage_identity(t) if t.layout is torch.strided else id(t)


def use_count(t: torch.Tensor) -> int:
    """How many references C++ holds to the tensor, the Python object's included."""
    return torch._C.TensorBase._use_count(t)  # type: ignore[attr-defined]


def detach_in_place(tensor: torch.Tensor) -> None:
    """`detach_()` for views too. Graphs that saved the view keep it as it was."""
    if tensor._is_view():
        swap_payloads(tensor, tensor.detach())
    else:
        tensor.detach_()


# -------------------------------------------------------------------------------- what is running


def is_fake(tensor: torch.Tensor) -> bool:
    """Whether the tensor is a tracer's stand-in, or wraps one."""
    return type(tensor) is not torch.Tensor and fake_tensor.is_fake(tensor)


def is_exporting() -> bool:
    """Whether `torch.export` is recording operators above autograd and above wrappers."""
    included = _is_included(_PRE_DISPATCH)
    return included and not torch._C._dispatch_tls_is_dispatch_key_excluded(_PRE_DISPATCH)


def is_being_traced() -> bool:
    """Whether a tracer is following tensors, and would lose one that is made outside dispatch."""
    return mode_count() > len(user_modes()) or _is_included(_PRE_DISPATCH)


def is_traced_whole(t: torch.Tensor) -> bool:
    """Whether `make_fx` follows this very tensor, and so none of the tensors inside it."""
    mode: Any = mode_count() and torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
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


def in_backward() -> bool:
    return running_backward_id() != -1


def is_unobserved(*tensors: torch.Tensor) -> bool:
    """Whether no compiler, subclass, mode or transform would see an operator on `tensors`."""
    return not (
        torch.compiler.is_compiling()
        or torch.overrides.has_torch_function(tensors)
        or any(torch._C._dispatch_keys(t).has(DispatchKey.Python) for t in tensors)
        or mode_count()
        or in_transform()
    )


# Looked up once, for a function whose every attribute read shows in the time of a small layer.
_any_requires_grad = torch._C._any_requires_grad
_transforms_are_active = torch._C._are_functorch_transforms_active
_is_included = torch._C._dispatch_tls_is_dispatch_key_included
_forward_ad = torch.autograd.forward_ad
_PRE_DISPATCH = DispatchKey.PreDispatch


def is_plain_eager(args: Sequence[Any]) -> bool:
    """Whether no autograd, dispatch mode, autocast, transform or export would see a call."""
    return not (
        (_any_requires_grad(*args) and torch.is_grad_enabled())
        or mode_count()
        or autocast_is_on()
        or _transforms_are_active()
        or _forward_ad._current_level >= 0
        or _is_included(_PRE_DISPATCH)
    )


def has_values(tensor: torch.Tensor) -> bool:
    """Whether Python may branch on the tensor: it holds data, and no tracer would bake that in."""
    tracers = (torch._C._TorchDispatchModeKey.FAKE, torch._C._TorchDispatchModeKey.PROXY)
    return not (
        torch.compiler.is_compiling()
        or tensor.is_meta
        or torch.jit.is_tracing()
        or any(torch._C._get_dispatch_mode(key) is not None for key in tracers)
        or is_fake(tensor)
    )


def thread_value(key: str, default: Any) -> Any:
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


def set_thread_value(key: str, value: Any) -> None:
    remove = getattr(torch._C, "_remove_obj_from_tls", None)
    if value or remove is None:
        if _stash_steals_a_reference():
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
        torch._C._stash_obj_in_tls(key, value)
    elif torch._C._is_key_in_tls(key):
        remove(key)


# --------------------------------------------------------------------------------- who is calling

# Where `torch.Tensor` and its Python methods are defined.
TENSOR_MODULE = "torch._tensor"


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
    return frame.f_code is _named_member_accessor.swap_tensor.__code__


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


# ------------------------------------------------------------------------------------- parameters

PARAMETER_FLAG = "_is_param"
# What torch and transformers leave in a tensor's `__dict__` about that one object, by prefix.
BOOKKEEPING = (PARAMETER_FLAG, "_sym_sizes_", "_sym_strides_", "_dynamo_", "_is_hf_initialized")

# Their dispatch takes subclasses as they are, and DTensor's is much slower once it is overridden.
_TAKE_SUBCLASSES = {
    "torch._subclasses.fake_tensor.FakeTensor",
    "torch._subclasses.functional_tensor.FunctionalTensor",
    "torch.distributed.tensor.DTensor",
    "torch.distributed.tensor._api.DTensor",
    "torch.masked.maskedtensor.core.MaskedTensor",
    "torch.nested._internal.nested_tensor.NestedTensor",
}


def dispatch_takes_subclasses(cls: type) -> bool:
    return f"{cls.__module__}.{cls.__qualname__}" in _TAKE_SUBCLASSES


def flag_as_parameter(t: torch.Tensor) -> None:
    """Makes `isinstance(t, nn.Parameter)` true, as `nn.Parameter` does for a tensor subclass."""
    t._is_param = True


def allow_foreach(cls: type, like: type) -> None:
    """Lets optimizers choose their foreach kernels for `cls` if they do for `like`."""
    for_optimizers = sys.modules["torch.optim.optimizer"]._foreach_supported_types
    for_utilities = sys.modules["torch.utils._foreach_utils"]._foreach_supported_types
    if like in for_optimizers:
        for_optimizers.append(cls)
        for_utilities.append(cls)


# ---------------------------------------------------------------------------------------- modules

EXTRA_STATE_KEY = nn.modules.module._EXTRA_STATE_KEY_SUFFIX

# The attributes under which `torch.compile` and `checkpoint_wrapper` hold a module.
MODULE_SHELLS = ("_orig_mod", "_checkpoint_wrapped_module")


def tensor_table(module: nn.Module, of_parameters: bool) -> dict[str, Any]:
    return module._parameters if of_parameters else module._buffers


def child_table(module: nn.Module) -> dict[str, nn.Module | None]:
    return module._modules


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def customizes_state_dict(module: nn.Module) -> bool:
    cls = type(module)
    return bool(
        module._state_dict_hooks
        or module._state_dict_pre_hooks
        or cls._save_to_state_dict is not nn.Module._save_to_state_dict
        or cls.state_dict is not nn.Module.state_dict
    )


def load_post_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return list(module._load_state_dict_post_hooks.values())


def no_incompatible_keys() -> Any:
    """The second argument of a post hook of `load_state_dict`, after a load that matched."""
    return nn.modules.module._IncompatibleKeys([], [])


def set_parameter_table(module: nn.Module, table: dict[str, Any]) -> None:
    vars(module)["_parameters"] = table


# ---------------------------------------------------------------------------------------- pytrees

flatten_pytree = _pytree.tree_flatten
unflatten_pytree = _pytree.tree_unflatten


def register_mapping_pytree(cls: type, rebuilt: Callable[[Any, Any], Any]) -> None:
    """Makes torch's pytrees look inside a dict subclass, which `rebuilt(keys, values)` builds."""
    _pytree.register_pytree_node(
        cls,
        _pytree._dict_flatten,
        lambda values, keys: rebuilt(keys, values),
        flatten_with_keys_fn=_pytree._dict_flatten_with_keys,
    )


# --------------------------------------------------------------------------------- the mode stack


TorchDispatchMode = _python_dispatch.TorchDispatchMode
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


def allow_in_flex_attention(cls: type) -> None:
    """Lets tensors of exactly this class be operands, by running the unfused kernel on them."""
    from torch._higher_order_ops import flex_attention, flex_attention_backward

    for op in (flex_attention, flex_attention_backward):
        if cls not in op.python_key_table:
            op.py_impl(cls)(eager_kernel(op))


# ----------------------------------------------------------------------------------- the compiler


_guards: Any = torch._C._dynamo.guards
_eval_frame: Any = torch._C._dynamo.eval_frame

# Sets this thread's compiler callback and returns the previous one; None turns the compiler off.
set_compiler_callback = _eval_frame.set_eval_frame
# Unlike torch.compiler.disable, this imports dynamo at the first call and not at definition.
compiler_disabled = torch._disable_dynamo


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


def import_compiler() -> None:
    importlib.import_module("torch._dynamo")


def export_construction(wrapper: torch.Tensor, args: Any, kwargs: Any) -> None:
    """Puts the constructor call that made `wrapper` into the graph being exported."""
    from torch._export.wrappers import mark_subclass_constructor_exportable_experimental

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        pass

    __init__.__qualname__ = f"{type(wrapper).__name__}.__init__"
    mark_subclass_constructor_exportable_experimental(__init__)(wrapper, *args, **kwargs)


# ----------------------------------------------------------------------------- the autograd graph


running_node: Callable[[], Any] = torch._C._current_autograd_node
running_backward_id = torch._C._current_graph_task_id
next_node_number = torch._C._autograd._get_sequence_nr


def node_number(node: Any) -> int:
    return node._sequence_nr()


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
    node = running_node()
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


# ------------------------------------------------------------------------------- autograd kernels

# An autograd.Function that records for the current torch.func transform alone, as the autograd
# kernel of a built-in operator does. The public class cannot be applied inside the dispatcher.
KernelFunction = torch.autograd.function._SingleLevelFunction


def autograd_kernel(op: Any, value: Any, function: type[KernelFunction]) -> Callable[..., Any]:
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


# ---------------------------------------------------------------- optimizers and data parallelism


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


# -------------------------------------------------------------------------------- torch.distributed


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


def fsdp_compute_dtype(owner: Any) -> torch.dtype | None:
    return owner.mp_policy.param_dtype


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


# ----------------------------------------------------------------------- torch's operator samples


def opinfo_database() -> list[Any]:
    """torch's operator samples. Importing them freezes the backend flags, which this undoes."""
    flags: Any = vars(torch.backends.m)  # type: ignore[attr-defined]
    switch = "__allow_nonbracketed_mutation_flag"
    before = flags[switch]
    try:
        with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
            from torch.testing._internal.common_methods_invocations import op_db
    finally:
        flags[switch] = before
    return op_db


def leaves_output_uninitialised(entry: Any) -> bool:
    # torch 2.11 has no flag for it. These are the entries that 2.13 flags.
    by_name = "empty" in entry.name.split("_") or entry.name.endswith("_attention_forward")
    return getattr(entry, "has_nondeterministic_output", by_name)


# ----------------------------------------------------------------------------------- flat buffers

# The descriptors under any Python property that a subclass puts over them.
raw_grad: Any = torch._C.TensorBase.__dict__["grad"]
raw_grad_fn: Any = torch._C.TensorBase.__dict__["grad_fn"]
raw_requires_grad: Any = torch._C.TensorBase.__dict__["requires_grad"]

copy_each: Callable[[Any, Any], Any] = torch._foreach_copy_
map_instances = _pytree.tree_map_only

# Of a module's `__dict__`, which is several times quicker to read than its attributes.
parameters_in = operator.itemgetter("_parameters")
children_in = operator.itemgetter("_modules")


def undo_start_of_sharding(module: nn.Module) -> bool:
    """Whether `fully_shard` has marked the module, as it does before all else. Unmarks it."""
    marks = {k: v for k, v in vars(module).items() if k.startswith("__composable_api_state_key")}
    if not any("fully_shard" in mark for mark in marks.values()):
        return False
    for key in marks:
        del vars(module)[key]
    return True


def gradient_hooks(tensor: torch.Tensor) -> dict[int, Callable[..., Any]]:
    """The live table behind `register_hook`."""
    if tensor._backward_hooks is None:
        tensor._backward_hooks = collections.OrderedDict()
    return tensor._backward_hooks


def accumulation_hooks(tensor: torch.Tensor) -> dict[int, Callable[..., Any]]:
    """The live table behind `register_post_accumulate_grad_hook`."""
    if tensor._post_accumulate_grad_hooks is None:
        tensor._post_accumulate_grad_hooks = collections.OrderedDict()
    return tensor._post_accumulate_grad_hooks


@contextlib.contextmanager
def changing_history(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    """Keeps hooks and write counts, which torch resets when a tensor gets another `grad_fn`."""
    hooks = [gradient_hooks(tensor) for tensor in tensors]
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


def backward_reaches(node: Any) -> bool:
    """Whether the running backward pass goes as far as this node."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:
        return True  # It refuses to answer for a leaf whose gradient `autograd.grad` returns.


def gradient_dtype(leaf: torch.Tensor) -> torch.dtype | None:
    return getattr(leaf, "grad_dtype", leaf.dtype)


def is_last_before_step(hook: Callable[..., Any], optimizer: torch.optim.Optimizer) -> bool:
    """Whether no other hook runs between this global one and the optimizer's step."""
    everywhere = sys.modules["torch.optim.optimizer"]._global_optimizer_pre_hooks
    return not optimizer._optimizer_step_pre_hooks and next(reversed(everywhere.values())) is hook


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


def is_batched(tensor: torch.Tensor) -> bool:
    """Whether it stands for a batch of tensors under either of torch's two `vmap`s."""
    functorch = torch._C._functorch
    return functorch.is_legacy_batchedtensor(tensor) or functorch.is_batchedtensor(tensor)


def likeness_test(tensors: list[torch.Tensor]) -> Callable[..., bool]:
    """Tells, in one pass in C++, whether its arguments differ from `tensors` only in values.

    It also says no under other modes than the present ones.
    """
    return _guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def storage_users(tensor: Any) -> int:
    return torch._C._storage_Use_Count(storage_identity(tensor))


class ModuleAlias(nn.Module):
    """A module that stands in the place of another: same parameters, children, names and state.

    A subclass supplies `_sk_converting`, the context in which `to` and its kin run.
    """

    _sk_module: nn.Module
    _sk_converting: Callable[[], Any]
    _SHARED = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set", "training")

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        for name in self._SHARED:
            del self.__dict__[name]
        self.__dict__["_sk_module"] = module

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "_sk_")):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._sk_module, name)

    def _sk_owns(self, name: str) -> bool:
        mine = name in self.__dict__ or hasattr(type(self), name) or name.startswith("_sk_")
        return mine or "_sk_module" not in self.__dict__

    def __setattr__(self, name: str, value: Any) -> None:
        if self._sk_owns(name):
            object.__setattr__(self, name, value)
        else:
            setattr(self._sk_module, name, value)

    def __delattr__(self, name: str) -> None:
        if self._sk_owns(name):
            object.__delattr__(self, name)
        else:
            delattr(self._sk_module, name)

    def __dir__(self) -> list[str]:
        return sorted({*object.__dir__(self), *dir(self._sk_module)})

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Module.__setstate__ would give the alias tables of its own.
        self.__dict__.update(state)

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        return self._sk_module.named_modules(*args, **kwargs)

    def train(self, mode: bool = True) -> Any:
        self._sk_module.train(mode)
        return self

    def apply(self, fn: Callable[[nn.Module], None]) -> Any:
        self._sk_module.apply(fn)
        return self

    def __getitem__(self, key: Any) -> Any:
        return self._sk_module[key]  # type: ignore[index]

    def state_dict(self, destination: Any = None, prefix: str = "", keep_vars: bool = False) -> Any:
        for hook in self._state_dict_pre_hooks.values():
            hook(self, prefix, keep_vars)
        module = self._sk_module
        state = module.state_dict(destination=destination, prefix=prefix, keep_vars=keep_vars)
        for hook in self._state_dict_hooks.values():
            changed = hook(self, state, prefix, {})
            state = state if changed is None else changed
        return state

    def _load_from_state_dict(self, *args: Any) -> None:
        for hook in self._load_state_dict_pre_hooks.values():
            hook(*args)
        self._sk_module._load_from_state_dict(*args)

    def _apply(self, fn: Callable[..., Any], recurse: bool = True) -> Any:
        with self._sk_converting():
            # Some overrides predate `recurse`.
            self._sk_module._apply(fn, **({} if recurse else {"recurse": False}))
        return self

    def _sk_finish_loading(self, incompatible_keys: Any) -> None:
        """Runs the hooks that `load_state_dict` would have run on the module itself."""
        for hook in self._sk_module._load_state_dict_post_hooks.values():
            hook(self._sk_module, incompatible_keys)
