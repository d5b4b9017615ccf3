"""The tensors that follow a preserved module's parameters, in its state dict as `weight.ema`.

Pickles of a preserved model name both hooks.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from .. import _compat
from .._core.fields import Field
from ..parameters.annotations import DETACHED, fallback_value
from ..parameters.class_cache import declared_fields, describe, parts_of
from ..parameters.following import ASSIGNED, shard_alike


def save_following(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    for key, param in _compat.tensor_table(module, True).items():
        for name, field in parts_of(type(param)).following.items():
            value = vars(param).get(name)
            if field.persistent and value is not None:
                # The hook is not told of `keep_vars`, which shows in the parameter's own entry.
                keeps_vars = state.get(prefix + key) is param
                state[f"{prefix}{key}.{name}"] = value if keeps_vars else value.detach()


class LoadFollowing:
    """A pre hook of `load_state_dict`. It takes out its keys, which torch would not expect."""

    # Given the module, torch would wrap the hook in a class that default `torch.load` refuses.
    def __init__(self, parameters: dict[str, Any]) -> None:
        self.parameters = parameters

    def __call__(
        self,
        state: dict[str, Any],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        assigns = metadata.get("assign_to_params_buffers", False)
        for key, param in self.parameters.items():
            if param is None or not (assigns or parts_of(type(param)).following):
                continue
            name, entry = prefix + key, state.get(prefix + key)
            found = _take(state, name, param, missing, errors)
            if assigns:
                _assign(param, found, entry, name)
            else:
                _copy(param, found, entry)


torch.serialization.add_safe_globals([save_following, LoadFollowing])


def _take(
    state: dict[str, Any], owner: str, param: torch.Tensor, missing: list[str], errors: list[str]
) -> dict[str, torch.Tensor]:
    found = {}
    for name, field in parts_of(type(param)).following.items():
        if not field.persistent:
            continue
        key, own = f"{owner}.{name}", vars(param).get(name)
        if key not in state:
            missing += [] if own is None else [key]
        elif not isinstance(value := state.pop(key), torch.Tensor):
            errors.append(f"{key} should be a tensor, but the checkpoint has {describe(value)}.")
        elif own is not None and own.shape != value.shape:
            errors.append(
                f"size mismatch for {key}: the shape is {value.shape} in the checkpoint and "
                f"{own.shape} in the model."
            )
        else:
            found[name] = value.detach()
    return found


@torch.no_grad()
def _copy(param: torch.Tensor, found: dict[str, torch.Tensor], entry: Any) -> None:
    for name, value in found.items():
        own, field = vars(param).get(name), parts_of(type(param)).following[name]
        if own is not None and (param.is_meta or not own.is_meta):
            own.copy_(value)
        else:
            dtype = _dtype_to_load(field, value, param, entry) if own is None else own.dtype
            vars(param)[name] = value.to(param.device, dtype, copy=True)
            shard_alike(param, [name])


def _dtype_to_load(field: Field, value: torch.Tensor, param: torch.Tensor, entry: Any) -> Any:
    """A field that the model does not have yet is cast if its parameter is."""
    is_cast = isinstance(entry, torch.Tensor) and entry.dtype != param.dtype
    converts = value.is_floating_point() and param.is_floating_point() and not field.keep_dtype
    return param.dtype if is_cast and converts else value.dtype


def _assign(param: torch.Tensor, found: dict[str, torch.Tensor], entry: Any, owner: str) -> None:
    """Sets the fields on the old parameter, whose slot hands them to the new one."""
    state = vars(param)
    if not isinstance(entry, torch.Tensor):
        state.update(found)
        return
    values: dict[str, Any] = dict(found)
    if not entry.is_meta:
        for name, field in parts_of(type(param)).with_options.items():
            own = state.get(name)
            if name not in found and isinstance(own, torch.Tensor) and own.is_meta:
                values[name] = fallback_value(field, owner)
    if DETACHED in vars(entry):
        # The entry of a wrapper brings its own annotations.
        for cls in parts_of(type(entry)).annotations:
            for field in declared_fields(cls):
                is_required = field.init or not field.persistent
                if is_required and field.name not in vars(entry) and field.name not in state:
                    fallback_value(field, owner)
        vars(entry).update((k, v) for k, v in found.items() if k in vars(entry))
    state.update(values)
    if found and (nn.parameter.is_lazy(param) or entry.shape == param.shape):
        state[ASSIGNED] = tuple(found)
