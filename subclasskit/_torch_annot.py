"""The private torch names that annotations and preserved modules use."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.nn.utils import _named_member_accessor
from torch.utils import _pytree

# ---------------------------------------------------------------------------------- annotations

subclass_functions_off = torch._C.DisableTorchFunctionSubclass
disabled_torch_function = torch._C._disabled_torch_function_impl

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


def shell_of(t: torch.Tensor, cls: type) -> torch.Tensor:
    """An instance of `cls` with the sizes and storage of `t` and no Python state."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        return torch.Tensor._make_subclass(cls, t, t.requires_grad)


def take_geometry(t: torch.Tensor, source: torch.Tensor) -> None:
    """Gives a wrapper the sizes and strides of `source` without telling its class."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        meta = torch._C._meta_in_tls_dispatch_include()
        torch._C._set_meta_in_tls_dispatch_include(True)
        try:
            t.as_strided_(source.shape, source.stride(), source.storage_offset())
        finally:
            torch._C._set_meta_in_tls_dispatch_include(meta)


def caller_frame(depth: int = 0) -> FrameType:
    """The frame that called the function which asks, or one `depth` further out."""
    return sys._getframe(depth + 2)


def is_parameter_constructor(frame: FrameType) -> bool:
    return frame.f_code is nn.Parameter.__new__.__code__


def is_lending(frame: FrameType) -> bool:
    """Whether this is `functional_call` or `export` putting a tensor in a module or taking it."""
    return frame.f_code is _named_member_accessor.swap_tensor.__code__


def register_mapping_pytree(cls: type, rebuilt: Callable[[Any, Any], Any]) -> None:
    """Makes torch's pytrees look inside a dict subclass, which `rebuilt(keys, values)` builds."""
    _pytree.register_pytree_node(
        cls,
        _pytree._dict_flatten,
        lambda values, keys: rebuilt(keys, values),
        flatten_with_keys_fn=_pytree._dict_flatten_with_keys,
    )


def parameter_table(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def set_parameter_table(module: nn.Module, table: dict[str, Any]) -> None:
    vars(module)["_parameters"] = table
