"""What torch runs to pack the tensors of a module into one buffer, for cuDNN or for a broadcast."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .dynamo import never_compiled

CUDNN_FLATTEN_WEIGHT = "aten::_cudnn_rnn_flatten_weight"


def around_composite(library: torch.library.Library, op: Any, hook: Callable[..., Any]) -> None:
    """Has `hook(run, *args)` answer each call of `op` that a mode or a dispatch subclass will see.

    It is called before autograd splits the operator. `run()` gives torch's own answer.
    """
    snapshot = torch.library.get_kernel(op, "PythonTLSSnapshot")

    @never_compiled(callees=True)
    def kernel(keys: torch.DispatchKeySet, *args: Any) -> Any:
        return hook(lambda: snapshot.call_boxed(keys, *args), *args)

    library.impl(op, kernel, "PythonTLSSnapshot", with_keyset=True)
