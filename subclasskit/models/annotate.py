"""Annotating a parameter or a model in place."""

from __future__ import annotations

from typing import Any, TypeVar

import torch
from torch import nn

from .._core.transaction import Transaction
from ..errors import ArgumentError
from ..parameters import following
from ..parameters.annotations import require_annotation
from ..parameters.class_cache import describe, parts_of
from ..parameters.construction import annotate_in_place
from .preserve import preserve
from .select import Where, matching, require_parameters

_Target = TypeVar("_Target", bound=torch.Tensor | nn.Module)


def annotate(target: _Target, cls: type, /, where: Where = "*", **fields: Any) -> _Target:
    """Adds the annotation `cls` to a parameter, or to those of a model that `where` matches.

    Each stays the same object, so ties, hooks and optimizers stay valid. A model is also
    preserved. Returns `target`, and leaves it as it was if anything raises.
    """
    require_annotation(cls, "sk.annotate")
    if parts_of(cls).host is not None:
        raise ArgumentError(
            f"sk.annotate cannot turn a parameter into a {parts_of(cls).host.__name__}.\n"
            "Pass only annotations, and apply a wrapper with sk.wrap."
        )
    if isinstance(target, nn.Module):
        entries = matching(target, where, "sk.annotate")
        require_parameters(entries, "sk.annotate")
        params = [entry.tensor for entry in entries]
    elif not isinstance(target, nn.Parameter):
        raise ArgumentError(
            f"sk.annotate was given {describe(target)}.\nPass a model or an nn.Parameter; "
            f"{cls.__name__}(tensor) makes a new parameter from any tensor."
        )
    elif where != "*":
        raise ArgumentError(
            f"sk.annotate: where={where!r} chooses among the parameters of a model, but it was "
            "given one parameter.\nLeave `where` out, and pass fields by name."
        )
    else:
        params = [target]

    with Transaction() as undo:
        for param in params:
            undo.save_python_state(param)
            annotate_in_place(param, cls, fields)
        if parts_of(cls).following:
            following.unshare(params)
        undo.finish([(preserve, target)] if isinstance(target, nn.Module) else [])
    return target
