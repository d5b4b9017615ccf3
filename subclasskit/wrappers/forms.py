"""Finding the shape, strides and dtype of the value that an encoded wrapper's fields stand for."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Mapping
from typing import Any

import torch

from .. import _torch
from ..errors import DefinitionError
from .shells import Form, Shell, Spec, can_wrap, form_of, make, tensors_of, values_of, wrap
from .watching import unwatched

Tensor = torch.Tensor
_META = torch.device("meta")
_KNOWN: dict[Hashable, Form] = {}
_MOST_KNOWN = 4096


def draft(spec: Spec, values: Mapping[str, Any]) -> Shell:
    """A wrapper that holds the fields but has no shape yet, for the user's methods to run on."""
    device = device_of(spec, values)
    w = make(spec, Form((0,), (1,), torch.get_default_dtype(), device), values)
    w.__dict__["_sk_draft"] = True
    return w


def device_of(spec: Spec, values: Mapping[str, Any]) -> torch.device:
    tensors = [values[name] for name in spec.tensor_names if values.get(name) is not None]
    # A 0-d tensor may stay on the CPU beside tensors that are elsewhere.
    placed = [t for t in tensors if t.dim()] or tensors
    return placed[0].device if placed else torch.device("cpu")


def decode(w: Shell) -> Tensor:
    """What the user's `materialize` returns for a whole wrapper."""
    # Autocast would make the dtype of the value depend on where it is asked for.
    with _torch.NoAutocast():
        dense = type(w).materialize.__wrapped__(w)  # type: ignore[attr-defined]
    if not isinstance(dense, Tensor) or not can_wrap(dense):
        kind = f"{dense.layout} tensor" if isinstance(dense, Tensor) else type(dense).__name__
        raise DefinitionError(
            f"{w._sk_spec.name}.materialize returned a {kind}.\n"
            "Return the dense tensor that the fields stand for."
        )
    return dense


def infer(spec: Spec, values: Mapping[str, Any]) -> Form:
    """The form of the dense value: on meta tensors if `materialize` can run there, else for real."""
    w = draft(spec, values)
    tensors = tensors_of(w).values()
    if any(map(_torch.is_fake, tensors)):
        with unwatched():
            return _settled(decode(w))
    key = _key(w)
    form = _KNOWN.get(key)
    if form is None:
        # The user's modes must not take this for work, or wrap what it makes.
        with _torch.without_modes(), torch.no_grad(), unwatched():
            # Whatever goes wrong here goes wrong again below if it is not meta's fault.
            with contextlib.suppress(Exception):
                form = _settled(decode(_on_meta(w)))
            if form is None:
                return _settled(decode(w))
        if key is not None:
            if len(_KNOWN) >= _MOST_KNOWN:
                _KNOWN.clear()
            _KNOWN[key] = form
    return form._replace(device=w.device)


def _settled(dense: Tensor) -> Form:
    """A whole wrapper has no gaps, overlaps or offset, whatever `materialize` returned."""
    stride = dense.stride()
    if not dense.is_contiguous():
        stride = torch.empty_like(stand_in(form_of(dense))).stride()
    return Form(dense.shape, stride, dense.dtype, dense.device)


def stand_in(form: Form) -> Tensor:
    """A meta tensor with these sizes and strides."""
    return torch.empty_strided(form.shape, form.stride, dtype=form.dtype, device=_META)


def _on_meta(t: Tensor) -> Any:
    if not isinstance(t, Shell):
        return stand_in(form_of(t)) if can_wrap(t) else t.to(_META)
    spec = t._sk_spec
    values = values_of(t) | {name: _on_meta(inner) for name, inner in tensors_of(t).items()}
    if spec.transparent:
        return wrap(spec, values[spec.inner], values)
    base = t._sk_base and t._sk_base._replace(device=_META)
    return make(spec, form_of(t)._replace(device=_META), values, base)


def _key(value: Any) -> Hashable:
    """All that the form can depend on, or None if that may change without notice."""
    if isinstance(value, Shell):
        parts = [_key(field) for field in values_of(value).values()]
        own = (value._sk_spec, form_of(value), value._sk_base)
        return None if None in parts else (*own, *parts)
    if isinstance(value, Tensor):
        plain = type(value) is Tensor and can_wrap(value)
        return (value.shape, value.stride(), value.dtype) if plain else None
    if isinstance(value, tuple):
        parts = [_key(item) for item in value]
        return None if None in parts else tuple(parts)
    constant = value is None or isinstance(value, (int, float, str, torch.dtype, torch.device))
    return (type(value), value) if constant else None
