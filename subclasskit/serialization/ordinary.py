"""Planning the load of an ordinary checkpoint, which has only values: the model gives the rest."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from .._core import heap
from .._core.fields import equal
from .._core.module_tree import Entry, Slot, unique_tensors
from .._core.pytree import leaf_tensors, tensors_in
from .._core.warn import warn_once
from ..errors import ArgumentError
from ..modes import observer
from ..parameters import annotations_of
from ..parameters.annotations import has_dispatch, unannotated_class, without_annotations
from ..parameters.class_cache import parts_of
from ..parameters.following import is_dtensor
from ..wrappers import is_wrapper, layers, materialize
from ..wrappers.encoded import mutation
from ..wrappers.encoded.bands import encode_in_bands
from ..wrappers.wrapper_base import (
    WrapperBase,
    is_encoded,
    tensor_fields,
    transparent_layers,
    unwrap_transparent,
    view_base,
    with_fields,
    wrap_like,
)
from . import dtensor
from .key_matching import LoadItem, check_class, check_names, check_shape
from .safetensors_file import CPU, TensorFile


class OrdinaryCheckpoint:
    def __init__(self, files: Mapping[str, TensorFile], device: torch.device) -> None:
        """`files` has the file that holds each tensor, and `device` is for those on meta."""
        self._files, self._device = files, device

    def read(self, key: str) -> torch.Tensor:
        # Copying from the mapped file would leave all of its pages in the process.
        return self._files[key].take(key, CPU)

    def match(self, slots: dict[str, Slot], stateful: list[str], strict: bool) -> list[LoadItem]:
        """The tensors to load, largest first, so that the most memory is free for those."""
        stored, entries = self._files, unique_tensors(slots)
        needed = [e for e in entries if e.tensor.is_meta or any(s.persistent for s in e.slots)]
        absent = [entry.names[0] for entry in needed if stored.keys().isdisjoint(entry.names)]
        following = {key for entry in entries for key in _following(entry)}
        unexpected = sorted(stored.keys() - slots.keys() - following - set(stateful))
        missing = absent + [name for name in stateful if name not in stored]
        check_names(missing, unexpected, len(stored), slots, strict)
        items = [self._item(e) for e in needed if not stored.keys().isdisjoint(e.names)]
        return sorted(items, key=lambda item: -self._peek(item.name).numel())

    def _peek(self, key: str) -> torch.Tensor:
        return self._files[key].peek(key)

    def _item(self, entry: Entry) -> LoadItem:
        old = entry.tensor
        name, *twins = (name for name in entry.names if name in self._files)
        for key in (name, *twins):
            _check_fit(key, self._peek(key), old)
            if key != name and not equal(self.read(name), self.read(key)):
                raise ArgumentError(
                    f"{name} and {key} are tied in the model, but differ in the file.\n"
                    "Untie them before loading."
                )
        is_parameter = isinstance(old, nn.Parameter) or any(s.is_parameter for s in entry.slots)
        requires_grad = old.requires_grad
        item = LoadItem(name, {}, {}, entry.slots, old, True, is_parameter, requires_grad)
        plain = unwrap_transparent(old)
        if _is_writable_in_place(plain):
            item.targets = {name: plain}
        else:
            check_class(name, old)
            _require_encode(name, dtensor.local_of(old) if is_dtensor(old) else old)
        fields = {field: key for key, field in _following(entry).items() if key in self._files}
        if fields:
            values = {field: self._field(key, old, field) for field, key in fields.items()}
            item.annotations = {
                cls: {field: values[field] for field in own.keys() & values.keys()}
                for cls, own in annotations_of(old).items()
            }
        return item

    def _field(self, key: str, owner: torch.Tensor, field: str) -> torch.Tensor:
        if (own := vars(owner).get(field)) is None:
            return self.read(key)
        _check_fit(key, self._peek(key), own)
        return self.read(key).to(own.dtype)

    def build(self, item: LoadItem) -> torch.Tensor:
        """The stored value, with the wrappers, dtype and order of dimensions of the model's."""
        if is_dtensor(item.old):
            return build_shard(item, self._peek(item.name), self._device)
        old, value = item.old, self.read(item.name)
        value = value.to(self._device if old.is_meta else old.device, old.dtype)
        if not nn.parameter.is_lazy(old):
            like = torch.empty_strided(old.shape, old.stride(), dtype=old.dtype, device="meta")
            if not (like.is_contiguous() or is_encoded(unwrap_transparent(old))):
                value = torch.empty_like(like, device=value.device).copy_(value)
            try:
                value = _wrapped_like(without_annotations(old), value, item.name)
            except Exception as error:
                error.add_note(f"sk.load was encoding {item.name}; the model is unchanged.")
                raise
        heap.trim(self._peek(item.name).nbytes)
        return value.requires_grad_(item.requires_grad)


def build_shard(item: LoadItem, whole: torch.Tensor, device: torch.device) -> torch.Tensor:
    """This rank's part of a mapped tensor, for a DTensor, which keeps its wrappers and dtype."""
    name, like, old = item.name, item.old, dtensor.local_of(item.old)
    dtensor.require_wrappers(name, whole, like)
    if is_encoded(unwrap_transparent(whole)):
        shard = dtensor.encoded_shard(name, whole, like, device)
    else:
        _require_encode(name, old)
        shard = torch.empty(
            old.shape, dtype=old.dtype, device=device if old.is_meta else old.device
        )
        shard.copy_(dtensor.own_part(unwrap_transparent(whole), like))
        if shard.numel() or not is_encoded(unwrap_transparent(old)):
            shard = _wrapped_like(unwrap_transparent(old), shard, name)
        else:
            shard = dtensor.with_zero_fields(unwrap_transparent(old), device)
        shard = wrap_like(shard, transparent_layers(whole) or transparent_layers(old))
    return dtensor.placed_like(shard, like).requires_grad_(item.requires_grad)


def _following(entry: Entry) -> dict[str, str]:
    """The fields that a state dict has beside this parameter, by their keys there."""
    fields = [f.name for f in parts_of(type(entry.tensor)).following.values() if f.persistent]
    return {f"{name}.{field}": field for field in fields for name in entry.names}


def _is_writable_in_place(t: torch.Tensor) -> bool:
    if t.is_meta or nn.parameter.is_lazy(t) or has_dispatch(unannotated_class(t)):
        return False
    return t.layout is torch.strided and not t.is_inference() and 0 not in t.stride()


def _check_fit(name: str, stored: torch.Tensor, old: torch.Tensor) -> None:
    check_shape(name, stored, old)
    is_integer = not (stored.dtype.is_floating_point or stored.dtype.is_complex)
    # Integers in the place of a weight are another library's codes.
    are_codes = is_integer and isinstance(old, nn.Parameter) and old.is_floating_point()
    if are_codes or not (is_integer or torch.can_cast(stored.dtype, old.dtype)):
        raise ArgumentError(
            f"{name} is {stored.dtype} in the file and {old.dtype} in the model, which no cast "
            "makes right.\nBuild the model as it was when it was saved."
        )


def _require_encode(name: str, t: torch.Tensor) -> None:
    if is_encoded(w := unwrap_transparent(t)) and not mutation.is_writable(w):
        cls = w._sk_spec.name
        raise ArgumentError(
            f"{name} is a {cls} in the model, which cannot be made from the file's dense tensor.\n"
            f"Define {cls}.encode(dense), or call sk.wrap after loading."
        )


def _wrapped_like(old: torch.Tensor, value: torch.Tensor, name: str) -> torch.Tensor:
    """What `old.copy_(value)` would make of `old`, whose fields may be on the meta device."""
    if not is_wrapper(old) or layers(old) == layers(value):
        return value
    if around := transparent_layers(old):
        return wrap_like(_wrapped_like(unwrap_transparent(old), value, name), around)
    if not is_encoded(old):
        return torch.empty_like(old, device=value.device).copy_(value)
    old = view_base(old)
    sees_fields = mutation.has_own_reencode(old) or old._sk_spec.shared_names
    encode, dense = functools.partial(mutation.encoded_like, old), materialize(value)
    with _reading_no_meta(w=old) if sees_fields and old.is_meta else contextlib.nullcontext():
        by_rows = old._sk_spec.rowwise and not sees_fields
        new = encode_in_bands(encode, dense) if by_rows else encode(dense)
    if any(leaf.is_meta for leaf in leaf_tensors(new)):
        raise _needs_values(old)
    mutation.require_fit(old, new)
    held, fields = tensor_fields(old), tensor_fields(new)
    for path, field in fields.items():
        if old.is_meta and held[path].numel() and held[path].shape != field.shape:
            warn_once(
                ("encoded otherwise", new._sk_spec, path),
                f"sk.load gives {name}.{path} the shape {list(field.shape)}, and the model had "
                f"{list(held[path].shape)}. An option of {old._sk_spec.name}.encode is kept only "
                "if it is also a field.",
            )
    return with_fields(
        new, {p: _wrapped_like(held[p], t, f"{name}.{p}") for p, t in fields.items()}
    )


@observer
def _reading_no_meta(op: Any, args: Any, kwargs: Any, out: Any, *, w: WrapperBase) -> None:
    """Given one meta operand, `mm` and others return uninitialized memory and do not raise."""
    is_factory = "_like" in op.name() or "::new_" in op.name()
    reads_meta = not is_factory and any(t.is_meta for t in tensors_in([args, kwargs]))
    if reads_meta and not all(t.is_meta for t in tensors_in([out])):
        raise _needs_values(w)


def _needs_values(w: WrapperBase) -> ArgumentError:
    return ArgumentError(
        f"Encoding a {w._sk_spec.name} reads the fields of the one that it replaces, which are on "
        "the meta device.\nLoad a model that is not on meta, or call sk.wrap after loading."
    )
