"""`tie_weights` for exposed wrappers. transformers can only tie a parameter or a buffer."""

from __future__ import annotations

import contextlib
import copy
from typing import Any

from torch import nn

from .. import _compat
from .._core.module_tree import Slot, named_modules
from .._core.transaction import Transaction
from ..models.fields import Fields
from ..models.held import Holder
from ..models.parametrized import exposed_wrappers, register, unregister


def declared_ties(model: Any) -> dict[str, str]:
    """The source of each weight that the config ties."""
    with contextlib.ExitStack() as stack:
        # transformers expands its patterns over the names of parameters and buffers.
        for _, entry in exposed_wrappers(named_modules(model)):
            for slot in entry.distinct_slots():
                buffers = _compat.tensor_table(slot.module, False)
                stack.callback(buffers.pop, slot.key)
                buffers[slot.key] = entry.tensor
        return model.get_expanded_tied_weights_keys(all_submodels=True)


def tie_weights(model: Any, missing_keys: Any = None, recompute_mapping: bool = True) -> None:
    """Stands in for the method on a model whose tied weight is exposed."""
    known = model.all_tied_weights_keys
    ties = declared_ties(model) if recompute_mapping else known
    exposed = {n: (f, e) for f, e in exposed_wrappers(named_modules(model)) for n in e.names}
    with Transaction() as undo:
        for target, source in ties.items():
            if source in exposed and target not in exposed[source][1].names:
                path, _, key = target.rpartition(".")
                slot = Slot(model.get_submodule(path), key, True, True)
                if target in exposed:
                    unregister(target, slot, nn.Parameter(), undo)
                register(slot, _twin(exposed[source][0]), undo)
        model.all_tied_weights_keys = {t: s for t, s in ties.items() if s not in exposed}
        try:
            type(model).tie_weights(model, missing_keys=missing_keys, recompute_mapping=False)
        finally:
            model.all_tied_weights_keys = known


def _twin(fields: Fields) -> Fields:
    """Another parametrization that holds the same tensors."""
    holders = [module for module in fields.modules() if isinstance(module, Holder)]
    shared: list[Any] = [*fields.parameters(), *fields.buffers()]
    shared += [vars(each).get(key) for each in holders for key in ("_sk_tied", "_sk_statics")]
    memo = {id(value): value for value in shared}
    twin = copy.deepcopy(fields, memo)
    for holder in holders:
        memo[id(holder)]._sk_tie_to(holder)
    twin._sk_registered = False
    return twin
