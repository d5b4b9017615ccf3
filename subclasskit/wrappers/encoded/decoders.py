"""An encoded wrapper taken apart into its plain tensors, and a key that says how to decode them."""

from __future__ import annotations

import enum
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ... import _compat
from ..containers import tensor_paths
from ..spec import WrapperSpec
from ..wrapper_base import WrapperBase, can_wrap, field_values, is_encoded, make_wrapper, meta_of
from .meta_inference import decode, raw_materialize, shapeless

Tensor = torch.Tensor
_NO_DISPATCH = Tensor.__torch_dispatch__
_CONSTANTS = (
    *(int, float, str, bytes, type(None), enum.Enum, type, types.FunctionType),
    *(torch.dtype, torch.device, types.BuiltinFunctionType),
)


class NoDecoder(Exception):
    """Says why no kernel can be made for a wrapper."""


class WrapperDecoder(NamedTuple):
    spec: WrapperSpec
    dtype: torch.dtype
    statics: tuple[Any, ...]
    # For each tensor field: its path, and True if it is a leaf, None, or the wrapper that it holds.
    tensors: tuple[tuple[str, Any], ...]

    @property
    def cls(self) -> type:
        return self.spec.cls

    def materializers(self, *leaves: Tensor) -> list[tuple[type, Callable[[], Tensor]]]:
        return list(_materializers(self.spec, self.fields(iter(leaves))))

    def __call__(self, *leaves: Tensor) -> Tensor:
        dense = decode(shapeless(self.spec, self.fields(iter(leaves))))
        return dense.to(self.dtype)

    def fields(self, leaves: Iterator[Tensor]) -> dict[str, Any]:
        values = dict(zip(self.spec.static_names, map(_thawed, self.statics), strict=True))
        for path, held in self.tensors:
            if isinstance(held, tuple):
                inner, meta, base = held
                values[path] = make_wrapper(inner.spec, meta, inner.fields(leaves), base)
            else:
                values[path] = held and next(leaves)
        return values


def _materializers(
    spec: WrapperSpec, values: dict[str, Any]
) -> Iterator[tuple[type, Callable[[], Tensor]]]:
    yield spec.cls, functools.partial(raw_materialize, shapeless(spec, values))
    for inner in filter(is_encoded, values.values()):
        yield from _materializers(inner._sk_spec, field_values(inner))


def frozen(value: Any) -> tuple[type, Any]:
    """A static field as a key, with its type, since 1 == 1.0 == True."""
    if isinstance(value, _CONSTANTS):
        return type(value), value
    if type(value) in (tuple, list, torch.Size):
        return type(value), tuple(map(frozen, value))
    if type(value) is dict:
        return dict, tuple(map(frozen, value.items()))
    # Such as a frozen dataclass. One that is compared by identity could change unnoticed.
    if type(value).__hash__ not in (None, object.__hash__, Tensor.__hash__) and _can_hash(value):
        return type(value), value
    raise NoDecoder(f"a static field holds a {type(value).__name__}, which may change")


def _can_hash(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def _thawed(frozen: Any) -> Any:
    kind, value = frozen
    return kind(map(_thawed, value)) if kind in (tuple, list, torch.Size, dict) else value


def is_plain(t: Tensor) -> bool:
    """Whether a kernel may read the memory of `t`, or of the tensor that it is traced for."""
    if type(t).__torch_dispatch__ is _NO_DISPATCH:
        return can_wrap(t) and not t.is_neg()
    return _compat.is_fake(t) and not hasattr(t, "__tensor_flatten__")


def take_apart(w: WrapperBase, leaves: list[Tensor]) -> WrapperDecoder:
    spec, state = w._sk_spec, w.__dict__
    if spec.has_tensor_meta:
        raise NoDecoder("it has tensor_meta, so its value may not come from its tensors")
    tensors: list[tuple[str, Any]] = []
    for path in tensor_paths(spec, state) if spec.containers else spec.tensor_names:
        if (t := state[path]) is None:
            tensors.append((path, None))
        elif is_plain(t):
            leaves.append(t)
            tensors.append((path, True))
        elif is_encoded(t) and _can_hash(meta := meta_of(t)):
            tensors.append((path, (take_apart(t, leaves), meta, t._sk_base)))
        else:
            raise NoDecoder(f"its field {path} is neither a plain tensor nor an encoded one")
    statics = tuple([frozen(state[name]) for name in spec.static_names])
    return WrapperDecoder(spec, w.dtype, statics, tuple(tensors))
