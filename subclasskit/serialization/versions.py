"""The lowest format version that reads what was written, found from the JSON itself."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from typing import Any

from .._core import registry
from ..parameters.class_cache import declared_fields


def version_of(records: Iterable[Mapping[str, Any]], values: Iterable[Any] = ()) -> int:
    """The version of a file with these entries, and these values beside them."""
    last = None
    for record in records:
        if "wrapper" in record and ("partial" in record or _wrapper_is_new(record["wrapper"])):
            return 2
        # Most parameters have the annotations of the one before.
        if record.get("annotations", last) != last:
            for name, fields in (last := record["annotations"]).items():
                if _fields_are_new(registry.lookup(name), fields):
                    return 2
    return 2 if any(map(_value_is_new, values)) else 1


def _fields_are_new(cls: type, fields: Mapping[str, Any]) -> bool:
    return _has_unfilled_field(cls) or any(map(_value_is_new, fields.values()))


@functools.cache
def _has_unfilled_field(cls: type) -> bool:
    return not all(field.persistent or field.has_default for field in declared_fields(cls))


def _wrapper_is_new(body: Mapping[str, Any]) -> bool:
    cls, fields = registry.lookup(body["class"]), body["fields"]
    if cls._sk_spec.companions:  # type: ignore[attr-defined]
        return True
    if all(type(node) is dict and "tensor" in node for node in fields.values()) and fields:
        return _has_unfilled_field(cls)
    # Version 1 has a tensor in at least one field, and none in a container.
    if not any(map(_is_tensor, fields.values())) or any(map(_lists_tensor, fields.values())):
        return True
    return _fields_are_new(cls, fields)


def _is_tensor(node: Any) -> bool:
    return type(node) is dict and not node.keys().isdisjoint(("tensor", "wrapper", "parameter"))


def _lists_tensor(node: Any) -> bool:
    if type(node) is dict:
        [(tag, body)] = node.items()
        node = body if tag in ("tuple", "dict", "ordered_dict") else None
    return type(node) is list and any(_is_tensor(item) or _lists_tensor(item) for item in node)


def _value_is_new(node: Any) -> bool:
    if type(node) is list:
        return any(map(_value_is_new, node))
    if type(node) is not dict:
        return False
    [(tag, body)] = node.items()
    if tag == "wrapper":
        return _wrapper_is_new(body)
    if tag == "record":
        return any(map(_value_is_new, body[1].values()))
    return tag == "registered" or (tag != "tensor" and _value_is_new(body))
