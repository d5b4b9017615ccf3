"""Finding damage in the header of a checkpoint: by its checksum, or else by its structure."""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from ..wrappers import is_wrapper, wrapper_state
from ..wrappers.encoded.meta_inference import infer
from ..wrappers.wrapper_base import field_values
from .files import expect
from .json_codec import DTYPES

CHECKSUM_KEY = "subclasskit.checksum"
_PREFIX = "header-crc32:"
# What a file holds until the place of each tensor is known.
PLACEHOLDER = _PREFIX + "-" * 8

# A stored tensor's key, dtype and shape, and its first byte counted from that of all the data.
Placement = tuple[str, str, list[int], int]

_HEADER_KEYS = {"format", "version", "entries", "exposed", "non_persistent", "extra_state"}
_HEADER_KEYS |= {"views", "strides", "blocks", "on_cpu", "placeholders"}
_ENTRY_TYPES: dict[str, type] = {"tensor": str, "wrapper": dict, "tied": list, "annotations": dict}
_ENTRY_TYPES |= {"buffer": bool, "requires_grad": bool}
_EXPOSED_TYPES = {"wrapper": dict, "parameters": list, "tied": list}
_VIEW_TYPES = {"of": str, "offset": int, "dtype": str, "shape": list, "strides": list}
_WRAPPER_TYPES = {"class": str, "fields": dict, "form": dict}
_FORM_TYPES: dict[str, type] = {"dtype": dict, "shape": list, "stride": list}
_LAZY_FORM_TYPES: dict[str, type] = _FORM_TYPES | {
    f"base_{key}": kind for key, kind in _FORM_TYPES.items()
}
_LAZY_FORM_TYPES |= {"offset": int, "conj": bool, "neg": bool}


def checksum(text: str, placements: Iterable[Placement]) -> str:
    """Covers our header and safetensors' own, however the JSON of the latter is laid out."""
    table = json.dumps(sorted(placements))
    return f"{_PREFIX}{zlib.crc32(table.encode(), zlib.crc32(text.encode())):08x}"


def stored_checksum(metadata: Mapping[str, str]) -> str | None:
    # Damage to the key must not make the file pass for one that never had a checksum.
    by_value = next((value for value in metadata.values() if value.startswith(_PREFIX)), None)
    return metadata.get(CHECKSUM_KEY, by_value)


def check_structure(header: dict[str, Any], stored: Mapping[str, torch.Tensor]) -> None:
    """Raises for whatever `sk.save` could not have written. Call it inside `files.parsing`."""
    if unknown := header.keys() - _HEADER_KEYS:
        raise ValueError(f"its header has the unknown key {min(unknown)!r}")
    for key in ("non_persistent", "blocks", "on_cpu", "placeholders"):
        _check_list(header.get(key, []), str, f'"{key}"')
    placeholders = set(header.get("placeholders", ()))
    stored = {key: t for key, t in stored.items() if t.numel() or key not in placeholders}
    entries = expect(header["entries"], dict, '"entries"')
    for name, entry in entries.items():
        _check_object(entry, _ENTRY_TYPES, name, complete=False)
        _check_list(entry.get("tied", []), str, f"the ties of {name}")
        if ("tensor" in entry) == ("wrapper" in entry) or not all(entry.values()):
            raise ValueError(f"the entry of {name} is {entry!r:.100}")
    for name, entry in expect(header["exposed"], dict, '"exposed"').items():
        flags = dict.fromkeys(expect(entry, dict, name).keys() & {"frozen", "partial"}, bool)
        sums = dict.fromkeys(entry.keys() & {"omitted"}, list)
        _check_object(entry, _EXPOSED_TYPES | flags | sums, name)
        _check_list(entry["parameters"] + entry["tied"], str, f"the names of {name}")

    views = expect(header["views"], dict, '"views"')
    for name, view in views.items():
        _check_object(view, _VIEW_TYPES, name)
        _check_sizes(view["shape"], view["strides"], name)
        if view["offset"] < 0 or view["offset"] % DTYPES[view["dtype"]].itemsize:
            raise ValueError(f"{name} cannot have the offset {view['offset']}")
    for name, strides in expect(header["strides"], dict, '"strides"').items():
        if not _is_dense(stored[name].shape, strides):
            raise ValueError(f"{name} cannot have the strides {strides}")

    blocks, bases = set(header["blocks"]), {view["of"] for view in views.values()}
    used = list(_tensor_keys([entries, header["extra_state"]], records=1))
    exposed = set(_tensor_keys([header["exposed"]], records=1))
    if odd := blocks - bases or views.keys() & stored.keys():
        raise ValueError(f"the tensor {min(odd)!r} is listed where it does not belong")
    if odd := {*used, *exposed, *blocks} ^ {*stored, *views}:
        raise ValueError(f"the tensor {min(odd)!r} is either not stored or not used")
    if len(set(used)) < len(used):
        raise ValueError("a tensor is used twice")


def check_forms(tensor: Any, name: str, is_field: bool = False) -> None:
    """Raises if a wrapper shows sizes or strides that its fields cannot have given it."""
    if not is_wrapper(tensor):
        return
    values, form = field_values(tensor), wrapper_state(tensor).form
    for key, value in values.items():
        check_forms(value, f"{name}.{key}", is_field or bool(form))
    if not form:
        return
    shape, stride = (form.get(f"base_{key}", form[key]) for key in ("shape", "stride"))
    is_dense = _is_dense(shape, stride)
    # The outermost shape is compared with the model's, which spares running `materialize`.
    if is_field or not is_dense:
        given = infer(tensor._sk_spec, values)
        if list(given.shape) != shape or not (is_dense or list(given.stride) == stride):
            raise ValueError(f"the fields of {name} do not give shape {shape} and strides {stride}")


def _is_dense(shape: Any, strides: list[int]) -> bool:
    like = torch.empty_strided(shape, strides, device="meta")
    return not like.numel() or list(torch.empty_like(like).stride()) == strides


def _tensor_keys(node: Any, records: int = 0) -> Iterator[str]:
    """The keys that values refer to. It checks each wrapper that it passes."""
    if type(node) is list:
        for item in node:
            yield from _tensor_keys(item, records)
    elif type(node) is dict:
        # The keys of a record are the user's names, and those of any other object are tags.
        for tag, body in node.items():
            if records:
                yield from _tensor_keys(body, records - 1)
            elif tag == "tensor":
                yield expect(body, str, "the key of a tensor")
            elif tag == "wrapper":
                _check_wrapper(body)
                yield from _tensor_keys(body["fields"], 1)
            else:
                yield from _tensor_keys(body, {"annotations": 2, "record": 1}.get(tag, 0))


def _check_wrapper(body: Any) -> None:
    _check_object(body, _WRAPPER_TYPES, "a wrapper")
    form, what = body["form"], f"the form of a {body['class']}"
    if form:
        is_lazy = "base_shape" in form
        _check_object(form, _LAZY_FORM_TYPES if is_lazy else _FORM_TYPES, what)
        for prefix in ("", "base_") if is_lazy else ("",):
            _check_object(form[f"{prefix}dtype"], {"dtype": str}, what)
            _check_sizes(form[f"{prefix}shape"], form[f"{prefix}stride"], what)


def _check_object(node: Any, types: Mapping[str, type], what: str, complete: bool = True) -> None:
    for key, value in expect(node, dict, what).items():
        if key not in types:
            raise ValueError(f"{what} has the unknown key {key!r}")
        expect(value, types[key], f'"{key}" of {what}')
    if complete and (missing := types.keys() - node.keys()):
        raise ValueError(f"{what} lacks {min(missing)!r}")


def _check_list(node: Any, kind: type, what: str) -> None:
    for item in expect(node, list, what):
        if type(item) is not kind or (type(item) is int and item < 0):
            raise ValueError(f"{what} should not hold {item!r:.60}")


def _check_sizes(shape: list[Any], strides: list[Any], what: str) -> None:
    _check_list(shape + strides, int, f"the shape and strides of {what}")
    if len(shape) != len(strides):
        raise ValueError(f"{what} has the shape {shape} and the strides {strides}")
