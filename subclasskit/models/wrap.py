"""Replacing a model's parameters by wrappers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from ..errors import ArgumentError
from ..parameters import annotations_of, apply_annotations, strip
from ..wrappers import fields_of, is_wrapper
from .select import Match, Where, select

__all__ = ["wrap"]

M = TypeVar("M", bound=nn.Module)


def wrap(model: M, fn: Callable[[torch.Tensor], torch.Tensor], where: Where = "*") -> M:
    """Replaces each matching parameter by `fn(its detached value)`, and returns the model.

    Annotations, attributes, ties and `requires_grad` are kept. The parameters are new objects, so
    build optimizers and register tensor hooks afterwards.
    """
    matches = select(model, where, "sk.wrap")
    if not callable(fn):
        raise ArgumentError(
            f"sk.wrap: `fn` is {fn!r}.\nPass a function from tensor to tensor, such as Int8.encode."
        )
    replacements = [_replacement(match, fn) for match in matches]
    done: list[tuple[nn.Module, str, nn.Parameter]] = []
    try:
        for match, new in zip(matches, replacements, strict=True):
            for module, key in match.slots:
                setattr(module, key, new)
                done.append((module, key, match.param))
    except BaseException:
        for module, key, old in done:
            setattr(module, key, old)
        raise
    return model


def _replacement(match: Match, fn: Callable[[torch.Tensor], torch.Tensor]) -> nn.Parameter:
    name, old = match.names[0], match.param
    if nn.parameter.is_lazy(old):
        raise ArgumentError(f"sk.wrap: {name} has no value yet.\nRun the model once first.")
    bare = strip(old)
    try:
        value: Any = fn(bare.detach())
    except Exception as error:
        error.add_note(f"sk.wrap was wrapping {name}; the model is unchanged.")
        raise
    if not isinstance(value, torch.Tensor) or value.shape != old.shape:
        got = f"shape {tuple(value.shape)}" if torch.is_tensor(value) else type(value).__name__
        raise ArgumentError(
            f"sk.wrap: `fn` returned {got} for {name}, which has shape {tuple(old.shape)}.\n"
            "Return a tensor of that shape, or leave the parameter out with `where`."
        )
    if old.requires_grad and not (value.is_floating_point() or value.is_complex()):
        raise ArgumentError(
            f"sk.wrap: `fn` returned {value.dtype} for {name}, which requires grad.\n"
            "Return a wrapper whose materialize gives floats, or freeze the parameter first."
        )
    new = nn.Parameter(strip(value).detach(), requires_grad=old.requires_grad)
    # The `__dict__` of another library's tensor holds its data, which cannot be told apart.
    if type(bare) is nn.Parameter or is_wrapper(bare):
        own = {*(fields_of(bare) if is_wrapper(bare) else ())}.union(*annotations_of(old).values())
        for key, attribute in vars(old).items():
            if key not in own and not key.startswith("_sk_"):
                vars(new).setdefault(key, attribute)
    apply_annotations(new, annotations_of(old) | annotations_of(value))
    return new
