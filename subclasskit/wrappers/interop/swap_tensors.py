"""Keeping a wrapper parameter's attributes and hooks through `torch.utils.swap_tensors`.

`Module.to` swaps each wrapper parameter with a new one, even when nothing changes. The swap sets
`__dict__` on the parameter, then on the new tensor, and then exchanges what lies under the two.
"""

from __future__ import annotations

from typing import Any

from ... import _compat
from ..autograd import ENCODING_HOOK
from ..containers import all_paths
from ..wrapper import extend_wrapper
from ..wrapper_base import BOOKKEEPING, WrapperBase


def exchange(w: WrapperBase, incoming: dict[str, Any]) -> None:
    outgoing = w.__dict__
    if "_sk_swap" not in incoming:
        # This is the parameter. Its hooks travel in its old dict to the other object.
        outgoing["_sk_swap"] = _compat.hooks_of(w)
        names = all_paths(w._sk_spec, outgoing)
        if all(name in outgoing for name in names):
            for name, value in outgoing.items():
                if name not in names and name not in BOOKKEEPING:
                    incoming.setdefault(name, value)
        return

    # This is the new tensor, and what is registered on it now ends up under the parameter.
    on_gradient, after_accumulation = incoming.pop("_sk_swap")
    if on_gradient is not None:
        on_gradient.pop(ENCODING_HOOK, None)
        fresh = _compat.hooks_of(w)[0] or {}
        if ENCODING_HOOK in fresh:
            _compat.put_first(on_gradient, ENCODING_HOOK, fresh[ENCODING_HOOK])
    _compat.set_hooks(w, on_gradient, after_accumulation)


extend_wrapper(_sk_before_dict_assignment=exchange)
