"""Making tensors of a subclass, and what a tensor holds in C++."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from .binding import bind
from .dispatcher import (
    AutoDispatchBelowADInplaceOrView,
    DisableTorchDispatch,
    DisableTorchFunctionSubclass,
)

make_wrapper_subclass: Callable[..., Any] = bind(lambda: torch.Tensor._make_wrapper_subclass)
make_subclass: Callable[..., Any] = bind(lambda: torch.Tensor._make_subclass)
functionalize_unsafe_set: Callable[[Any, Any], None] = bind(lambda: torch._functionalize_unsafe_set)
set_throw_on_mutable_data_ptr = bind(lambda: torch._C._set_throw_on_mutable_data_ptr)
set_conj = bind(lambda: torch._C._set_conj)
set_neg = bind(lambda: torch._C._set_neg)
assert_async = bind(lambda: torch._assert_async)
neg_view = bind(lambda: torch._neg_view)
is_functorch_wrapped = bind(lambda: torch._C._functorch.is_functorch_wrapped_tensor)
set_data: Callable[[Any, Any], None] = bind(lambda: torch._C.TensorBase.data.__set__)  # type: ignore[attr-defined]
get_data: Callable[[Any], Any] = bind(lambda: torch._C.TensorBase.data.__get__)  # type: ignore[attr-defined]


def move_storage_to_meta(t: torch.Tensor, nbytes: int) -> None:
    """Turns the empty storage of a new wrapper subclass into a meta one. `t` keeps its device."""
    # The storage has the meta allocator, and takes the device of whatever that allocates.
    torch._C.TensorBase.untyped_storage(t).resize_(nbytes)


def strided_alias(t: torch.Tensor, cls: type, *layout: Any) -> Any:
    """An instance of `cls` with the storage, device and dtype of `t`, and no Python state.

    `layout` is its sizes, strides and offset, if those are not to be the same.
    """
    with DisableTorchDispatch(), torch._C.DisableTorchFunction():
        alias = make_subclass(cls, t)
        if not layout:
            return alias
        with AutoDispatchBelowADInplaceOrView():
            return alias.as_strided_(*layout)


def set_storage(t: torch.Tensor, storage: torch.UntypedStorage) -> None:
    with DisableTorchDispatch():
        torch.Tensor.set_(t, storage, t.storage_offset(), t.shape, t.stride())


def as_subclass_without_state(t: torch.Tensor, cls: type) -> torch.Tensor:
    """An instance of `cls` with the sizes and storage of `t` and no Python state."""
    with DisableTorchDispatch(), torch._C.DisableTorchFunction():
        return make_subclass(cls, t, t.requires_grad)


def copy_sizes_and_strides(t: torch.Tensor, source: torch.Tensor) -> None:
    """Gives a wrapper the sizes and strides of `source` without telling its class."""
    with DisableTorchDispatch(), torch._C.DisableTorchFunction():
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


def lacks_foreach(t: torch.Tensor) -> bool:
    """Whether this is a dispatch subclass that has not told torch that it has foreach kernels."""
    supported = torch.utils._foreach_utils._foreach_supported_types
    return overrides_dispatch(t) and type(t) not in supported and not is_fake(t)


def as_plain_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """The data of a subclass that holds its own, with none of its overrides run."""
    with DisableTorchFunctionSubclass():
        return torch.Tensor.detach(tensor)


# Exchanges what two tensor objects point to in C++, and nothing that they hold in Python.
swap_tensor_impl = bind(lambda: torch._C._swap_tensor_impl)


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def sharing_a_version_counter(tensors: list[torch.Tensor]) -> set[int]:
    """The ids of the tensors that share a version counter, as slices of one tensor do."""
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
        swap_tensor_impl(tensor, tensor.detach())
    else:
        tensor.detach_()


def is_fake(tensor: torch.Tensor) -> bool:
    """Whether the tensor is a tracer's stand-in, or wraps one."""
    return type(tensor) is not torch.Tensor and torch._subclasses.fake_tensor.is_fake(tensor)


@functools.cache
def allow_fake_tensors_in_threads() -> None:
    """With no GPU, the first fake mode installs a stand-in for CUDA's device guard.

    torch 2.11 frees that when its thread ends, and the process crashes at the next use. So the
    first mode is entered by a thread that lasts.
    """
    is_unaffected = torch.__version__ >= "2.13" and not torch.backends.cuda.is_built()
    if is_unaffected or torch.cuda.is_available():
        return
    entered = threading.Event()

    def enter() -> None:
        try:
            with torch._subclasses.FakeTensorMode():
                pass
        finally:
            entered.set()

    def enter_and_stay() -> None:
        enter()
        threading.Event().wait()

    if threading.current_thread() is threading.main_thread():
        enter()
    else:
        threading.Thread(target=enter_and_stay, name="subclasskit", daemon=True).start()
        entered.wait()


def fake_tensor_mode() -> Any:
    """A new mode whose factories make tensors with a device and no memory, and run no kernel."""
    allow_fake_tensors_in_threads()
    return torch._subclasses.FakeTensorMode(allow_fallback_kernels=False)


def is_below_functionalization(tensor: torch.Tensor) -> bool:
    """Whether it is a tracer's stand-in whose writes go into the graph as they are."""
    return isinstance(tensor, torch._subclasses.fake_tensor.FakeTensor)


def has_values(tensor: torch.Tensor) -> bool:
    """Whether Python may branch on the tensor: it holds data, and no tracer would bake that in."""
    if torch.compiler.is_compiling() or tensor.is_meta or torch.jit.is_tracing() or is_fake(tensor):
        return False
    if not torch._C._len_torch_dispatch_stack():
        return True
    tracers = (torch._C._TorchDispatchModeKey.FAKE, torch._C._TorchDispatchModeKey.PROXY)
    return all(torch._C._get_dispatch_mode(key) is None for key in tracers)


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


def is_dtensor_class(cls: type) -> bool:
    """Without importing DTensor, which is slow."""
    if cls is torch.Tensor or cls is torch.nn.Parameter:
        return False
    named = (base for base in cls.__mro__ if base.__name__ == "DTensor")
    return any(base.__module__.startswith("torch.distributed.") for base in named)


def dispatch_takes_subclasses(cls: type) -> bool:
    return f"{cls.__module__}.{cls.__qualname__}" in _TAKE_SUBCLASSES


def flag_as_parameter(t: torch.Tensor) -> None:
    """Makes `isinstance(t, nn.Parameter)` true, as `nn.Parameter` does for a tensor subclass."""
    t._is_param = True


# The descriptors under any Python property that a subclass puts over them.
raw_grad: Any = bind(lambda: torch._C.TensorBase.__dict__["grad"])
raw_grad_fn: Any = bind(lambda: torch._C.TensorBase.__dict__["grad_fn"])
raw_requires_grad: Any = bind(lambda: torch._C.TensorBase.__dict__["requires_grad"])

foreach_copy_: Callable[[Any, Any], Any] = bind(lambda: torch._foreach_copy_)


def grad_dtype(leaf: torch.Tensor) -> torch.dtype | None:
    return getattr(leaf, "grad_dtype", leaf.dtype)


def is_batched(tensor: torch.Tensor) -> bool:
    """Whether it stands for a batch of tensors under either of torch's two `vmap`s."""
    functorch = torch._C._functorch
    return functorch.is_legacy_batchedtensor(tensor) or functorch.is_batchedtensor(tensor)


def storage_use_count(tensor: Any) -> int:
    return torch._C._storage_Use_Count(storage_identity(tensor))
