"""Wrappers among the weights of an RNN, which `flatten_parameters` has to leave where they are.

On CUDA it moves the weights into one buffer, after every `.to()` and every new weight. Without
that, cuDNN copies them at each call, and gives the same results.
"""

from __future__ import annotations

from typing import Any

import torch

from ... import _compat
from ..._core.op_schema import Args, Kwargs, OpSchema
from ..dispatch.resolution import EARLY, Step, register_steps
from ..spec import WrapperSpec


def _is_flattening(spec: WrapperSpec, schema: OpSchema) -> bool:
    return schema.qualified_name == _compat.CUDNN_FLATTEN_WEIGHT


def _leave_in_place(spec: WrapperSpec, schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    """The schema declares no write, so the inner tensors would move and their wrappers stay."""
    first = args[0][0]
    return torch.empty(0, dtype=first.dtype, device=first.device)


register_steps(Step("cuDNN weights", EARLY, _is_flattening, _leave_in_place), before="metadata")
