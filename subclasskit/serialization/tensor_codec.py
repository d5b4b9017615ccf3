"""Wrappers and annotations as JSON, down to the plain tensors, which each kind of file stores."""

from __future__ import annotations

import functools
import operator
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from .. import _compat
from .._core import registry
from .._core.fields import Field
from .._core.module_tree import Modules
from .._core.protocols import ManagedTensor
from .._core.pytree import map_tensors, tensors_by_path, tensors_in
from ..errors import ArgumentError
from ..parameters.annotations import (
    Annotations,
    annotations_of,
    fallback_value,
    is_bookkeeping,
    unannotated_class,
)
from ..parameters.class_cache import declared_fields, is_registered
from ..wrappers import WrapperState, is_wrapper, wrapper_from_state, wrapper_state
from . import json_codec
from .files import expect


@functools.cache
def _declared(cls: type) -> json_codec.Declared:
    fields = getattr(cls, "_sk_fields", ())
    # A default names its class even where the type is a string that cannot be resolved.
    hints = [hint for f in fields for hint in (f.type, type(f.default), f.default_factory)]
    return json_codec.declared_by(*hints)


@functools.cache
def _all_and_required(cls: Any) -> tuple[set[str], set[str]]:
    fields = cls._sk_fields
    required = {f.name for f in fields if f.init and f.persistent and not f.has_default}
    return {f.name for f in fields}, required


@functools.cache
def _left_out(cls: type) -> dict[str, Field]:
    return {field.name: field for field in declared_fields(cls) if not field.persistent}


def _wrappers_by_path(value: Any, where: str) -> Iterator[tuple[str, Any]]:
    """The wrappers in a value, at every level, by the `where` that reading gives each."""
    for path, tensor in tensors_by_path(value).items():
        if is_wrapper(tensor):
            yield (here := ".".join([where, *map(str, path)])), tensor
            yield from _wrappers_by_path(wrapper_state(tensor).values, here)


def extra_state_modules(modules: Modules) -> dict[str, nn.Module]:
    """The modules that define `get_extra_state`, by the key that it has in a `state_dict`."""
    return {
        prefix + _compat.EXTRA_STATE_KEY: module
        for prefix, module in modules
        if type(module).get_extra_state is not nn.Module.get_extra_state
    }


def declared_extra_state(module: nn.Module) -> json_codec.Declared:
    """The classes that the return type of `get_extra_state` names."""
    try:
        return json_codec.declared_by(typing.get_type_hints(module.get_extra_state).get("return"))
    except (NameError, TypeError):
        return {}


def _why_unstorable(tensor: torch.Tensor) -> str | None:
    """Why a tensor that is not a wrapper cannot be stored, and the way out; None if it can."""
    kind = unannotated_class(tensor)
    if nn.parameter.is_lazy(tensor):
        return "it is not initialized.\nRun the lazy module once first."
    if kind is not torch.Tensor:
        if issubclass(kind, ManagedTensor):
            return f"{kind.__name__} only shows other tensors.\nPut those in the model instead."
        if issubclass(kind, nn.Parameter):
            return f"it is a {kind.__name__}, which is not registered.\nCall sk.register on it."
        return (
            f"it is a {kind.__name__}, a tensor class of another library.\n"
            "Use that library's own checkpoint, with sk.manifest(model).save(...) beside it."
        )
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        what = "quantized" if tensor.is_quantized else "nested" if tensor.is_nested else "sparse"
        return f"it is a {what} tensor.\nUse torch.save, with sk.manifest(model).save(...)."
    if tensor.is_meta:
        return "it is on the meta device and has no values.\nInitialize or load it first."
    return None


def _form_node(item: Any) -> Any:
    """A quicker `Encoder.value`, since a form has only dtypes and integers."""
    return {"dtype": json_codec.DTYPE_NAMES[item]} if type(item) is torch.dtype else item


class Writer(json_codec.Encoder):
    def __init__(self, store: Callable[[torch.Tensor, str], Any]) -> None:
        self._store = store

    def annotations(self, found: Annotations, where: str) -> dict[str, Any]:
        return {
            registry.name_of(cls): self._fields(cls, fields, f"{where}.{cls.__name__}", 0)
            for cls, fields in found.items()
        }

    def payload(self, tensor: torch.Tensor, where: str, depth: int = 0) -> dict[str, Any]:
        """The data of a tensor, without its annotations."""
        if is_wrapper(tensor):
            cls, fields, form = wrapper_state(tensor)
            body = {
                "class": registry.name_of(cls),
                "fields": self._fields(cls, fields, where, depth + 1),
                "form": {key: _form_node(item) for key, item in form.items()},
            }
            return {"wrapper": body}
        if cause := _why_unstorable(tensor):
            raise ArgumentError(f"{where} cannot be stored: {cause}")
        return {"tensor": self._store(tensor, where)}

    def tensor(self, tensor: torch.Tensor, where: str, depth: int) -> Any:
        node = self.payload(tensor, where, depth)
        if not isinstance(tensor, nn.Parameter):
            return node
        if annotations_of(tensor):
            raise ArgumentError(
                f"{where} cannot be stored: it is an annotated parameter outside the model.\n"
                "Register it in a module, or keep sk.strip(...) of it in the field."
            )
        return {"parameter": [node, tensor.requires_grad]}

    def _fields(self, cls: type, fields: Mapping[str, Any], where: str, depth: int) -> Any:
        declared, left_out = _declared(cls), _left_out(cls)
        return {
            key: self.value(value, f"{where}.{key}", declared, depth)
            for key, value in fields.items()
            if key not in left_out
        }


class Replacing(NamedTuple):
    """Fetches the tensors for what takes the place of `old`, which supplies what the file lacks."""

    fetch: Callable[[Any], torch.Tensor]
    name: str
    old: torch.Tensor
    # Where a wrapper goes that holds no tensor.
    device: torch.device | None = None


class Reader(json_codec.Decoder):
    def __init__(self, source: Replacing | Callable[[Any], torch.Tensor]) -> None:
        self._place = source if isinstance(source, Replacing) else None
        self._fetch = source.fetch if isinstance(source, Replacing) else source

    def annotations(self, node: Any, where: str) -> Annotations:
        found = {}
        for name, fields in expect(node, dict, f"the annotations of {where}").items():
            cls = _lookup(name, "annotation", where)
            found[cls] = given = self._fields(cls, fields, where, 0)
            if is_registered(cls):
                for key in filter(is_bookkeeping, given):
                    raise ValueError(f"{where} sets the reserved attribute {key!r}")
            else:
                json_codec.check_fields(cls, given, *_all_and_required(cls), where)
        return found

    def payload(self, node: Any, where: str, depth: int = 0) -> torch.Tensor:
        json_codec.check_depth(depth, where)
        [(tag, body)] = expect(node, dict, where).items()
        return self.tensor(tag, body, where, depth)

    def tensor(self, tag: str, body: Any, where: str, depth: int) -> torch.Tensor:
        if tag == "tensor":
            return self._fetch(body)
        if tag == "parameter":
            node, requires_grad = body
            return nn.Parameter(self.payload(node, where, depth + 1), requires_grad)
        if tag != "wrapper":
            raise ValueError(f"{where} has the unknown tag {tag!r}")
        cls = _lookup(body["class"], "wrapper", where)
        form = {key: self._form_value(item, where) for key, item in body["form"].items()}
        given = self._fields(cls, body["fields"], where, depth + 1)
        json_codec.check_fields(cls, given, *_all_and_required(cls), where)
        if _left_out(cls):
            given |= self._own_fields(cls, given, where)
        device = None if self._place is None else self._place.device
        return wrapper_from_state(WrapperState(cls, given, form), device=device)

    def _form_value(self, node: Any, where: str) -> Any:
        is_sizes = type(node) is list and {int}.issuperset(map(type, node))
        return node if is_sizes else self.value(node, where, {})

    def _own_fields(self, cls: type, given: Mapping[str, Any], where: str) -> dict[str, Any]:
        place = self._place
        held: dict[str, Any] = dict(_wrappers_by_path(place.old, place.name)) if place else {}
        own = wrapper_state(held[where]).values if isinstance(held.get(where), cls) else {}
        values = {}
        for key, field in _left_out(cls).items():
            if key in own and not any(tensor.is_meta for tensor in tensors_in(own[key])):
                values[key] = own[key]
            elif key not in given:
                values[key] = fallback_value(field, f"the {cls.__name__} {where}")
                if stored := tensors_in(given):
                    to_device = operator.methodcaller("to", stored[0].device)
                    values[key] = map_tensors(to_device, values[key])
        return values

    def _fields(self, cls: type, node: Any, where: str, depth: int) -> dict[str, Any]:
        fields = expect(node, dict, f"the fields of {where}")
        return {k: self.value(v, f"{where}.{k}", _declared(cls), depth) for k, v in fields.items()}


def _lookup(name: str, kind: registry.Kind, where: str) -> type:
    try:
        cls = registry.lookup(expect(name, str, f"the class of {where}"))
    except ArgumentError as error:
        raise ArgumentError(f"{where} needs an unknown class. {error}") from None
    if registry.kind_of(cls) != kind:
        raise ArgumentError(
            f"{where} needs the {kind} {name!r}, but that name is now "
            f"the {registry.kind_of(cls)} {cls.__name__}.\nGive one of them another name."
        )
    return cls
