"""Binding torch's private names, so that a rename there breaks one feature and not the import."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn, TypeVar, cast

import torch

from ..errors import SubclassError

T = TypeVar("T")


def bind(lookup: Callable[[], T]) -> T:
    """What `lookup` finds in torch or, if it is gone, an object that raises when it is used."""
    try:
        return lookup()
    except (AttributeError, KeyError) as error:
        return cast(T, _Missing(str(error)))


class _Missing:
    def __init__(self, cause: str) -> None:
        self._cause = cause

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise SubclassError(
            f"This feature needs a private name that torch {torch.__version__} lacks "
            f"({self._cause}).\nUpgrade subclasskit, or use an earlier torch."
        )

    __call__ = __getattr__ = __get__ = __set__ = __contains__ = __instancecheck__ = _refuse
    __eq__ = __radd__ = __rsub__ = _refuse
