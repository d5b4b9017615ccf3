"""The private torch names that manifests and checkpoints use."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ._torch import hooks_of as hooks_of
from ._torch import set_hooks as set_hooks

# -------------------------------------------------------------------------------- module state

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


def storage_identity(t: torch.Tensor) -> int:
    return t.untyped_storage()._cdata


# ------------------------------------------------------------------------------------ swapping

# Exchanges what two tensor objects point to in C++, and nothing that they hold in Python.
swap_payloads = torch._C._swap_tensor_impl


def use_count(t: torch.Tensor) -> int:
    """How many references C++ holds to the tensor, the Python object's included."""
    return torch._C.TensorBase._use_count(t)
