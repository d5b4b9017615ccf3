"""accelerate reads the key `weight.ema` of a checkpoint as the buffer `ema` of a module `weight`.

So a parameter with fields that follow it has the two tables of a module.
"""

from __future__ import annotations

from typing import Any

from ... import _compat
from ..annotated_parameter import AnnotatedParameter
from ..class_cache import parts_of


def _table(param: AnnotatedParameter, of_parameters: bool) -> dict[str, Any]:
    if not parts_of(type(param)).following:
        raise AttributeError(f"{type(param).__name__} has no field that follows it.")
    return {} if of_parameters else vars(param)


_compat.give_tensor_tables(AnnotatedParameter, _table)
