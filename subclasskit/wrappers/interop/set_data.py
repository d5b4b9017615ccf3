"""`plain.data = wrapper`, which gives the plain tensor the wrapper's storage and not its class.

torch first asks one operator whether the two are compatible. Autograd answers it before dispatch
reaches Python, so the wrapper's answer has to come from a kernel.
"""

from __future__ import annotations

import torch

from ... import _compat
from ..._core.protocols import ManagedTensor
from ..._core.warn import warn_once
from ..wrapper_base import is_wrapper, unwrap_transparent


def is_compatible(target: torch.Tensor, source: torch.Tensor) -> bool | None:
    """False where `target` would be left with no memory. None leaves the answer to torch."""
    if is_wrapper(target):
        return None
    if not is_wrapper(source):
        with _compat.DisableTorchFunctionSubclass():
            indirect = isinstance(source, ManagedTensor) and _compat.lacks_memory(source)
        return False if indirect and not isinstance(target, ManagedTensor) else None
    core, spec = unwrap_transparent(source), source._sk_spec
    if is_wrapper(core) or _compat.lacks_memory(core):
        return False
    # Under `sk.wrapping` every result is a wrapper, including those that `Module.to` assigns.
    if not spec.runs_operators:
        warn_once(
            ("data of a plain tensor", spec.name),
            f"A tensor whose `.data` is set to a {spec.name} gets its values, and does not become "
            f"a {spec.name}.\nUse sk.wrap or a new parameter, or assign sk.materialize of it.",
            stacklevel=3,
        )
    return None


_library = torch.library.Library("aten", "IMPL")
_compat.answer_before_autograd(_library, _compat.HAS_COMPATIBLE_SHALLOW_COPY_TYPE, is_compatible)
