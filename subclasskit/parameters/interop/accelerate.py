"""accelerate remakes a parameter by calling its type, as if that were `nn.Parameter`."""

from __future__ import annotations

from typing import Any

import torch

from ..annotations import UNSET, apply_annotations
from ..class_cache import declared_fields, is_registered, parts_of
from ..construction import LIBRARY_CONSTRUCTORS, own_fields, parse_call, registered_attributes


def _remake(cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor:
    """The call passes the whole `__dict__` or nothing, so `__post_init__` does not run again."""
    out, given, unset = parse_call(cls, args, kwargs)
    annotations = parts_of(cls).annotations
    if any(f.name in unset and not f.has_default for a in annotations for f in declared_fields(a)):
        # A required field is missing. A preserved module puts the whole annotation back.
        return torch.nn.Parameter(out, out.requires_grad)
    values = {annotation: own_fields(annotation, given) for annotation in annotations}
    for annotation in filter(is_registered, () if given else annotations):
        values[annotation] = registered_attributes(out, annotation, {})
        unset = unset.union(values[annotation])
    apply_annotations(out, values)
    vars(out).update(given)
    if unset and not given and "requires_grad" in kwargs:
        vars(out)[UNSET] = unset
    return out


LIBRARY_CONSTRUCTORS["accelerate"] = _remake
