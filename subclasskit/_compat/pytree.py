"""torch's pytrees."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .binding import bind

tree_flatten = bind(lambda: torch.utils._pytree.tree_flatten)
tree_unflatten = bind(lambda: torch.utils._pytree.tree_unflatten)


def register_mapping_pytree(cls: type, rebuilt: Callable[[Any, Any], Any]) -> None:
    """Makes torch's pytrees look inside a dict subclass, which `rebuilt(keys, values)` builds."""
    torch.utils._pytree.register_pytree_node(
        cls,
        torch.utils._pytree._dict_flatten,
        lambda values, keys: rebuilt(keys, values),
        flatten_with_keys_fn=torch.utils._pytree._dict_flatten_with_keys,
    )


tree_map_only = bind(lambda: torch.utils._pytree.tree_map_only)
