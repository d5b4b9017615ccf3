"""`load_state_dict` on the keys that `save_pretrained` wrote, which is how Trainer resumes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ..errors import ArgumentError
from ..models.fields import Fields
from ..parameters.class_cache import parts_of
from ..serialization.exposed import check_statics
from ..serialization.key_matching import check_shape
from ..serialization.safetensors_file import CPU
from .state import HEADER, PREFIX, State, Stored, fields_prefix, is_placeholder, weights_of


class LoadEncoded:
    """A pre hook that turns those keys back into the model's own. Pickled models name it."""

    def __init__(self) -> None:
        # Trainer loads one shard at a time, and the fields of a wrapper may be in several.
        self.waiting: State = {}

    def __call__(self, model: nn.Module, state: dict[str, Any], prefix: str, *args: Any) -> None:
        ours = [key for key in state if key.startswith(prefix + PREFIX)]
        if not ours and not any(map(_may_be_placeholder, state.values())):
            return
        weights = {name: (fields, e.tensor) for fields, e in weights_of(model) for name in e.names}
        for name, (_, own) in weights.items():
            if is_placeholder(state.get(prefix + name), own):
                del state[prefix + name]
        arrived = {key.removeprefix(prefix + PREFIX): state.pop(key) for key in ours}
        # A key that comes again belongs to a new checkpoint, after one that was never completed.
        tensors = arrived if arrived.keys() & self.waiting.keys() else self.waiting | arrived
        self.waiting = {}
        stored = Stored(tensors, "The state dict") if HEADER in tensors else None
        if stored is None or not stored.sizes.keys() <= tensors.keys():
            self.waiting = tensors
            return

        entries: dict[str, Any] = {}
        for name, owner in stored.owners.items():
            if name not in weights:
                # torch then reports it as unexpected.
                entries[name] = torch.empty(0, device=CPU)
                continue
            fields, own = weights[name]
            built = stored.wrapper(owner, own, CPU)
            check_shape(name, built, own)
            if fields is not None:
                check_statics(name, built, own)
                entries.update(_field_entries(fields, built, fields_prefix(name)))
            elif "parameters" in stored.records[owner]:
                raise ArgumentError(
                    f"{name} is exposed in the checkpoint, and not in the model.\n"
                    "Call sk.expose as before, or open the folder with from_pretrained."
                )
            else:
                entries[name] = built
        stored.annotate(model, str)
        # The tensors that follow a parameter were restored with its annotations.
        for name, param in model.named_parameters(remove_duplicate=False):
            for key, field in parts_of(type(param)).following.items():
                if field.persistent and (value := vars(param).get(key)) is not None:
                    entries[f"{name}.{key}"] = value
        state.update({prefix + name: value for name, value in entries.items()})


def _may_be_placeholder(value: object) -> bool:
    return type(value) is torch.Tensor and value.dtype is torch.uint8 and value.numel() == 1


def _field_entries(fields: Fields, w: Any, prefix: str) -> Iterator[tuple[str, torch.Tensor]]:
    left_out = [field.name for field in w._sk_spec.non_persistent]
    for path, held in fields._sk_held().items():
        if isinstance(held, Fields):
            yield from _field_entries(held, vars(w)[path], f"{prefix}{path}.")
        elif path.partition(".")[0] not in left_out:
            yield prefix + path, vars(w)[path]
