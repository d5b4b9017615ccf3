"""Reading the compiler's callback, for code that has to know it before it changes it."""

from __future__ import annotations

from typing import Any

import torch

from .binding import bind
from .dynamo import never_compiled

_get_callback = bind(lambda: torch._C._dynamo.eval_frame.get_eval_frame_callback)


@never_compiled(callees=False)
def eval_frame_callback() -> Any:
    """What `set_eval_frame` restores after the compiler was turned off in this thread."""
    if torch.compiler.is_dynamo_compiling():
        torch._dynamo.graph_break(msg="A subclasskit mode cannot be entered inside a graph.")
    return _get_callback()
