"""Wrappers among the weights of an RNN, which `flatten_parameters` has to leave where they are.

On CUDA it moves the weights into one buffer, after every `.to()` and every new weight. Without
that, cuDNN copies them at each call, and gives the same results.
"""

from __future__ import annotations

from types import NoneType
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.utils import parametrize

from ... import _compat
from ..._core.op_schema import Args, Kwargs, OpSchema
from ..dispatch.resolution import EARLY, Step, register_steps
from ..spec import WrapperSpec
from ..wrapper_base import is_encoded, unwrap_transparent


def _is_flattening(spec: WrapperSpec, schema: OpSchema) -> bool:
    return schema.qualified_name == _compat.CUDNN_FLATTEN_WEIGHT


def _leave_in_place(spec: WrapperSpec, schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    """The schema declares no write, so the inner tensors would move and their wrappers stay."""
    first = args[0][0]
    return torch.empty(0, dtype=first.dtype, device=first.device)


def _note_weight(module: nn.Module, name: str, weight: torch.Tensor | None) -> None:
    """An encoded weight has no `data_ptr()`, which `flatten_parameters` reads before that."""
    if not isinstance(module, nn.RNNBase):
        return
    weights = {**_compat.tensor_table(module, of_parameters=True), name: weight}.values()
    if any(w is not None and is_encoded(unwrap_transparent(w)) for w in weights):
        # Calling it does nothing, and a pickle of the module can name it without this package.
        vars(module)["flatten_parameters"] = NoneType
    elif not parametrize.is_parametrized(module) and module.flatten_parameters is NoneType:
        del vars(module)["flatten_parameters"]


register_steps(Step("cuDNN weights", EARLY, _is_flattening, _leave_in_place), before="metadata")
register_module_parameter_registration_hook(_note_weight)
