"""Wrappers that state their metadata with `tensor_meta`, and so may hold no tensor at all.

torch finds out from the inner tensors where a subclass is and whether it is being traced. So such
a wrapper holds an empty tensor, its anchor, which no file and no list of fields shows.
"""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import Callable
from typing import Any

import torch

from ... import _compat
from ..._core import fields
from ...errors import DefinitionError, DispatchError
from ..spec import ANCHOR
from ..wrapper_base import (
    TensorMeta,
    WrapperBase,
    field_values,
    make_wrapper,
    meta_of,
    static_fields,
    tensor_fields,
)

Tensor = torch.Tensor


def make_anchor(device: torch.device | str) -> Tensor:
    # The user's modes must not take this for work, or wrap it.
    traced = _compat.is_being_traced()
    with contextlib.nullcontext() if traced else _compat.disable_current_modes():
        return torch.empty(0, dtype=torch.uint8, device=device)


def declared_meta(w: WrapperBase) -> TensorMeta | None:
    """What `tensor_meta` says, or None if the class means something else by that name."""
    needed = not tensor_fields(w).keys() - {ANCHOR}
    try:
        answer = w.tensor_meta()  # type: ignore[attr-defined]
    except DefinitionError:
        # It has asked the wrapper for its shape, so it reports metadata and does not define it.
        if needed:
            raise
        return None
    match answer:
        case [[*shape], torch.dtype() as dtype, torch.device() | str() as device] if all(
            isinstance(n, torch.SymInt) or (isinstance(n, int) and n >= 0) for n in shape
        ):
            strides = [1] * len(shape)
            for dim in reversed(range(len(shape) - 1)):
                strides[dim] = strides[dim + 1] * torch.sym_max(shape[dim + 1], 1)
            return TensorMeta(torch.Size(shape), tuple(strides), dtype, torch.device(device))
    if needed:
        raise DefinitionError(
            f"{w._sk_spec.name}.tensor_meta returned {answer!r:.80}.\n"
            "Return (shape, dtype, device), as in `(3, 4), torch.float32, 'cpu'`."
        )
    return None


def is_device(value: object, device: torch.device) -> bool:
    """Whether `value` names `device`, with or without its index."""
    if not isinstance(value, torch.device) or value.type != device.type:
        return False
    return value.index is None or device.index in (None, value.index)


def require_as_declared(w: WrapperBase, declared: TensorMeta, dense: Tensor) -> None:
    """After a cast or a move, the value may also be what the wrapper has become."""
    for part, said, agrees in (
        ("shape", tuple(declared.shape), dense.shape == declared.shape),
        ("dtype", declared.dtype, dense.dtype in (declared.dtype, w.dtype)),
        ("device", declared.device, is_device(declared.device, dense.device)),
    ):
        if not agrees and not (part == "device" and dense.device == w.device):
            name, got = w._sk_spec.name, getattr(dense, part)
            raise DispatchError(
                f"{name}.tensor_meta gives the {part} {said}, but {name}.materialize returned "
                f"{tuple(got) if part == 'shape' else got}.\nMake the two agree."
            )


_library = torch.library.Library("subclasskit", "FRAGMENT")
_library.define("materialize(Tensor anchor, str key) -> Tensor")
# What compiled graphs decode: a wrapper on the meta device, and the function that gives its value.
_COMPILED: dict[str, tuple[WrapperBase, Callable[[WrapperBase], Tensor]]] = {}


def traced_value(w: WrapperBase, value_of: Callable[[WrapperBase], Tensor]) -> Tensor:
    """The value of a traced wrapper with no tensors, as one operator that calls `value_of`.

    A tracer cannot follow a read from a file, and would share one generator between all calls.
    """
    spec, statics = w._sk_spec, static_fields(w)
    known = (
        key
        for key, (seen, _) in _COMPILED.items()
        if (seen._sk_spec, seen.dtype, seen.stride()) == (spec, w.dtype, _sizes(w.stride()))
        and fields.equal(static_fields(seen), statics, exact=True, tensors_by_identity=True)
    )
    key = next(known, None) or f"{spec.name} {uuid.uuid4().hex}"
    with _compat.disable_current_modes():
        anchor = torch.empty(0, dtype=torch.uint8, device="meta")
        meta = TensorMeta(_sizes(w.shape), _sizes(w.stride()), w.dtype, anchor.device)
        _COMPILED[key] = make_wrapper(spec, meta, field_values(w) | {ANCHOR: anchor}), value_of
    return torch.ops.subclasskit.materialize(w.__dict__[ANCHOR], key)


def _sizes(sizes: Any) -> tuple[int, ...]:
    return tuple(map(int, sizes))


def _empty(anchor: Tensor, key: str) -> Tensor:
    if key not in _COMPILED:
        raise DispatchError(
            f"This program calls {key.split()[0]}.materialize, which only the process that traced "
            "it can find.\nReplace the wrapper by its sk.materialize before exporting."
        )
    w, _ = _COMPILED[key]
    return anchor.new_empty_strided(w.shape, w.stride(), dtype=w.dtype)


def _materialize(anchor: Tensor, key: str) -> Tensor:
    out = _empty(anchor, key)
    w, value_of = _COMPILED[key]
    meta = meta_of(w)._replace(device=anchor.device)
    # The compiler may write to the result, and `materialize` may return a tensor that it keeps.
    return out.copy_(value_of(make_wrapper(w._sk_spec, meta, field_values(w) | {ANCHOR: anchor})))


_library.impl("materialize", _materialize, "CompositeExplicitAutograd")
_library.impl("materialize", _empty, "Meta")
