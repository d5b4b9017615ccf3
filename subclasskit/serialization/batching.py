"""Changing or recording thousands of tensors as one step."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

import torch

from .._core.transaction import Transaction
from ..errors import ArgumentError, SubclassError
from ..parameters.annotations import Annotations, apply_annotations


def annotate_undoably(
    param: torch.Tensor, found: Annotations, name: str, undo: Transaction
) -> None:
    undo.save_python_state(param)
    try:
        apply_annotations(param, found)
    except SubclassError as error:
        raise ArgumentError(f"{name} cannot take its annotations back. {error}") from error


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Making many small records would have the cycle collector walk the whole model repeatedly."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
