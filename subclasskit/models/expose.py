"""Making the fields of a model's wrappers its parameters."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from .. import _compat
from .._core.fields import equal
from .._core.module_tree import Entry
from ..errors import ArgumentError
from ..parameters import annotations_of, apply_annotations, strip
from ..wrappers import is_wrapper, wrapper_state
from ..wrappers.encoded.mutation import follows_casts, mark_borrowed
from .select import ModuleT, Where, select

# The parameter made for each field, by the field's id, so that a tensor that wrappers share becomes
# a tie. The field is kept alive beside it, because a later one could otherwise be given its id.
_Made = dict[int, tuple[torch.Tensor, nn.Parameter]]


def expose(model: ModuleT, where: Where = "*", *, fields: str | Sequence[str] = "*") -> ModuleT:
    """Makes the floating fields of each matching wrapper the parameters that optimizers see.

    `fields` holds globs on field paths, such as `"up"` or `"base.scale"`; the other tensor fields
    become buffers. The wrapper is rebuilt from them at each use, by a parametrization.
    """
    globs = [fields] if isinstance(fields, str) else fields
    if not isinstance(globs, (list, tuple)) or not all(isinstance(g, str) for g in globs):
        raise ArgumentError(f"sk.expose: `fields` is {fields!r}.\nPass a glob or a list of them.")
    entries = [entry for entry in select(model, where, "sk.expose") if is_wrapper(entry.tensor)]
    if not entries:
        raise ArgumentError(
            f"sk.expose: no parameter that where={where!r} matches is a wrapper.\n"
            "Call sk.wrap first."
        )
    paths = list(dict.fromkeys(path for entry in entries for path in _floating_paths(entry.tensor)))
    for glob in globs:
        if not any(fnmatch.fnmatchcase(path, glob) for path in paths):
            raise ArgumentError(
                f"sk.expose: fields={glob!r} matches no floating field.\n"
                f"The wrappers have: {', '.join(paths) or 'none'}."
            )
    chosen = {path for path in paths if any(fnmatch.fnmatchcase(path, g) for g in globs)}
    made: _Made = {}
    affected = [entry for entry in entries if chosen.intersection(_floating_paths(entry.tensor))]
    # All are built before any is registered, so that an error leaves the model as it was.
    parametrizations = [_parametrization(entry, chosen, made) for entry in affected]
    for entry, parametrization in zip(affected, parametrizations, strict=True):
        for module, key, _, _ in entry.distinct_slots():
            parametrize.register_parametrization(module, key, parametrization, unsafe=True)
        parametrization._sk_registered = True
    return model


def _floating_paths(w: Any, prefix: str = "") -> Iterator[str]:
    for name, value in wrapper_state(w).values.items():
        if is_wrapper(value):
            yield from _floating_paths(value, f"{prefix}{name}.")
        elif torch.is_tensor(value) and follows_casts(value):
            yield prefix + name


def _parametrization(entry: Entry, chosen: set[str], made: _Made) -> Fields:
    name = entry.names[0]
    if any(isinstance(slot.module, parametrize.ParametrizationList) for slot in entry.slots):
        raise ArgumentError(
            f"sk.expose: {name} is the original of a parametrization.\n"
            "Expose it before adding the parametrization, or leave it out with `where`."
        )
    parametrization = Fields(strip(entry.tensor), chosen, made, name)
    for param in parametrization.parameters():
        apply_annotations(param, annotations_of(entry.tensor))
    return parametrization


def _is_close(old: Any, new: Any) -> bool:
    """Like `equal`, but allows for the rounding of a cast or of normalizing a field twice."""
    if not (torch.is_tensor(old) and torch.is_tensor(new)):
        return equal(old, new)
    if (old.shape, old.dtype) != (new.shape, new.dtype):
        return False
    if old.is_meta or _compat.is_fake(old):
        return True
    if old.layout is not torch.strided:
        old, new = old.to_dense(), new.to_dense()
    if _compat.memory_key(old) == _compat.memory_key(new) and old.stride() == new.stride():
        return old.storage_offset() == new.storage_offset()
    slack = 8 * torch.finfo(old.dtype).eps if old.is_floating_point() or old.is_complex() else 0
    return torch.allclose(old, new, rtol=slack, atol=0, equal_nan=True)


class Fields(nn.Module):
    """A parametrization that holds a wrapper's tensors under the names of its fields."""

    def __init__(self, w: Any, chosen: set[str], made: _Made, name: str, prefix: str = "") -> None:
        super().__init__()
        self._sk_registered = False
        self._sk_class, values, form = wrapper_state(w)
        given = {field.name for field in w._sk_fields if field.init}
        self._sk_statics = {
            k: v for k, v in values.items() if k in given and not torch.is_tensor(v)
        }
        self._sk_tensors = [k for k, v in values.items() if k in given and torch.is_tensor(v)]
        for key in self._sk_tensors:
            value, path = values[key], prefix + key
            if hasattr(self, key):
                raise ArgumentError(
                    f"sk.expose: the field `{key}` of {name} is also an attribute of nn.Module.\n"
                    "Rename the field."
                )
            if is_wrapper(value) and chosen.intersection(_floating_paths(value, f"{path}.")):
                self.add_module(key, Fields(value, chosen, made, name, f"{path}."))
            elif path in chosen:
                _, param = made.setdefault(id(value), (value, nn.Parameter(value.detach())))
                self.register_parameter(key, param)
            else:
                self.register_buffer(key, value.detach())
        with torch.no_grad():
            again = self()
        if "base_shape" in form or again.dtype != w.dtype:
            raise ArgumentError(
                f"sk.expose: {name} is a view or a cast that its fields alone do not give.\n"
                "Encode its value afresh with sk.wrap first."
            )
        rebuilt = wrapper_state(again).values if hasattr(w, "__post_init__") else {}
        for key, value in rebuilt.items():
            if not _is_close(values[key], value):
                raise ArgumentError(
                    f"sk.expose: {name} is built again from its fields at each use, and "
                    f"{self._sk_class.__name__}.__post_init__ then changes `{key}`.\n"
                    "Convert the fields in a classmethod such as encode instead."
                )

    def forward(self) -> torch.Tensor:
        values = dict(self._sk_statics)
        for key in self._sk_tensors:
            held = getattr(self, key)
            values[key] = held() if isinstance(held, Fields) else held
        w = self._sk_class(**values)
        if not torch.compiler.is_compiling():
            mark_borrowed(w, values)
        return w

    def right_inverse(self, value: torch.Tensor) -> tuple[()]:
        """`module.weight = value` writes to the fields. No tensor is left for `parametrize`."""
        if self._sk_registered:
            with torch.no_grad():
                self().copy_(value)
        return ()
