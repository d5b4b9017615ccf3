"""The tables and hooks of an `nn.Module`."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from torch import nn

from .binding import bind

EXTRA_STATE_KEY = bind(lambda: nn.modules.module._EXTRA_STATE_KEY_SUFFIX)

global_module_registration_hooks = bind(lambda: nn.modules.module._global_module_registration_hooks)

# The attributes under which `torch.compile` and `checkpoint_wrapper` hold a module.
WRAPPED_MODULE_KEYS = ("_orig_mod", "_checkpoint_wrapped_module")

# Our hooks of a state dict go under this key, which no `RemovableHandle` has.
_OWN_HOOK = -1


def tensor_table(module: nn.Module, of_parameters: bool) -> dict[str, Any]:
    return module._parameters if of_parameters else module._buffers


def give_tensor_tables(cls: Any, table: Callable[[Any, bool], dict[str, Any]]) -> None:
    """Has `tensor_table` of an instance of `cls`, which is no module, return what `table` does."""
    cls._parameters = property(lambda self: table(self, True))
    cls._buffers = property(lambda self: table(self, False))


def child_table(module: nn.Module) -> dict[str, nn.Module | None]:
    return module._modules


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def customizes_state_dict(module: nn.Module) -> bool:
    cls = type(module)
    return bool(
        len(module._state_dict_hooks) > (_OWN_HOOK in module._state_dict_hooks)
        or module._state_dict_pre_hooks
        or cls._save_to_state_dict is not nn.Module._save_to_state_dict
        or cls.state_dict is not nn.Module.state_dict
    )


def set_state_dict_hooks(
    module: nn.Module, after_saving: Callable[..., None], before_loading: Callable[..., None]
) -> None:
    """Registers each hook in place of our earlier one, and nearest to the module's own code."""
    saving, loading = module._state_dict_hooks, module._load_state_dict_pre_hooks
    saving[_OWN_HOOK], loading[_OWN_HOOK] = after_saving, before_loading
    if len(saving) > 1:
        saving.move_to_end(_OWN_HOOK, last=False)  # type: ignore[attr-defined]


def remove_state_dict_hooks(module: nn.Module) -> None:
    module._state_dict_hooks.pop(_OWN_HOOK, None)
    module._load_state_dict_pre_hooks.pop(_OWN_HOOK, None)


def load_post_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return list(module._load_state_dict_post_hooks.values())


def no_incompatible_keys() -> Any:
    """The second argument of a post hook of `load_state_dict`, after a load that matched."""
    return nn.modules.module._IncompatibleKeys([], [])


def set_parameter_table(module: nn.Module, table: dict[str, Any]) -> None:
    vars(module)["_parameters"] = table


# Of a module's `__dict__`, which is several times quicker to read than its attributes.
parameters_in = operator.itemgetter("_parameters")
children_in = operator.itemgetter("_modules")


class ModuleAlias(nn.Module):
    """A module with no tables of its own, which passes the private calls of torch to another.

    A subclass forwards attributes, and supplies `_sk_converting`: the context in which `to` runs.
    """

    _sk_module: nn.Module
    _sk_converting: Callable[[], Any]
    _SHARED = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set", "training")

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        for name in self._SHARED:
            del self.__dict__[name]
        self.__dict__["_sk_module"] = module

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


def has_state_dict_hook(module: nn.Module, hook: object) -> bool:
    return hook in module._state_dict_hooks.values()
