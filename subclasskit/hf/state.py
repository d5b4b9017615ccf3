"""A model's wrappers as plain tensors in a state dict, which transformers shards and writes.

Plain parameters keep their keys. Under a wrapper's own name is a placeholder, whose shape makes a
loader that does not know the format raise. The fields and one JSON header go under `PREFIX`, in the
codecs of `sk.save`. An exposed wrapper is stored whole, with the paths of its parameters.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from .. import _compat
from .._core import registry
from .._core.module_tree import Entry, named_modules, named_slots, unique_tensors
from ..errors import ArgumentError
from ..models.fields import Fields
from ..models.held import Holder
from ..models.parametrized import exposed_wrappers
from ..serialization import files, integrity, links
from ..serialization.devices import offloaded_keys
from ..serialization.manifest import Manifest, manifest
from ..serialization.safetensors_file import CPU, StoredTensors, add_tensor, lay_out
from ..serialization.tensor_codec import Reader, Replacing, Writer
from ..serialization.versions import version_of
from ..wrappers import is_wrapper, layers
from .ties import declared_ties

PREFIX = "subclasskit."
HEADER = "__header__"
_KIND = "pretrained"

State = dict[str, torch.Tensor]
Weights = list[tuple[Fields | None, Entry]]


def placeholder(like: torch.Tensor) -> torch.Tensor:
    # `load_state_dict` accepts one dimension for a scalar, so there are two more.
    return torch.zeros([1] * (like.dim() + 2), dtype=torch.uint8, device=CPU)


def is_placeholder(value: object, like: torch.Tensor) -> bool:
    return isinstance(value, torch.Tensor) and value.shape == (1,) * (like.dim() + 2)


def weights_of(model: nn.Module) -> Weights:
    """The parameters and persistent buffers, with each exposed wrapper in place of its fields."""
    modules = named_modules(model)
    slots = named_slots([item for item in modules if not isinstance(item[1], Holder)])
    entries = unique_tensors({name: slot for name, slot in slots.items() if slot.persistent})
    return [*((None, entry) for entry in entries), *exposed_wrappers(modules)]


def fields_prefix(name: str) -> str:
    owner, dot, key = name.rpartition(".")
    return f"{owner}{dot}parametrizations.{key}.0."


def flatten(model: Any, weights: Weights) -> State:
    """The state dict to save."""
    tensors: State = {}
    keys: dict[object, str] = {}

    def store(tensor: torch.Tensor, where: str) -> str:
        # A field that wrappers share is stored once, and so is one tensor again when it is read.
        layout = tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()
        same = _compat.storage_identity(tensor), tensor.storage_offset(), *layout
        if same not in keys:
            keys[same] = add_tensor(tensors, tensor.detach(), where)
        return keys[same]

    writer, state = Writer(store), model.state_dict()
    ties = declared_ties(model)
    records, on_cpu, placeholders = {}, [], {}
    for fields, entry in (item for item in weights if is_wrapper(item[1].tensor)):
        name, *tied = entry.names
        records[name] = writer.payload(entry.tensor, name) | {"tied": tied}
        on_cpu += offloaded_keys(entry.tensor, name)
        if fields is not None:
            _require_last_parametrization(entry)
            paths = [path for path, _ in fields.named_parameters(remove_duplicate=False)]
            records[name] |= {"parameters": paths, "was_frozen": fields._sk_was_frozen}
        for each in entry.names:
            state.pop(each, None)
            if ties.get(each) not in entry.names:
                placeholders[each] = placeholder(entry.tensor)
    # What is left under these names is exposed fields, and tensors that follow a parameter.
    named = dict(model.named_parameters(remove_duplicate=False))
    holders = {prefix for prefix, module in named_modules(model) if isinstance(module, Holder)}
    for key in list(state):
        if (owner := key.rpartition(".")[0]) in named or f"{owner}." in holders:
            del state[key]

    found = manifest(model).annotations
    annotations = {name: writer.annotations(each, name) for name, each in found.items()}
    stored, layout = _plain(tensors, state)
    written: list[Any] = [{"annotations": node} for node in annotations.values()]
    written += records.values()
    header = files.new_header(_KIND, version_of(written)) | layout
    header |= {"wrappers": records, "annotations": annotations, "on_cpu": on_cpu}
    header["frozen"] = [name for name, param in named.items() if not param.requires_grad]
    header["sizes"] = {key: tensor.nbytes for key, tensor in stored.items()}
    # It is a tensor because Trainer resumes from the tensors alone, without the file's metadata.
    text = json.dumps(header, separators=(",", ":")).encode()
    stored[HEADER] = torch.frombuffer(bytearray(text), dtype=torch.uint8)
    return {**state, **placeholders, **{PREFIX + key: tensor for key, tensor in stored.items()}}


def _require_last_parametrization(entry: Entry) -> None:
    for slot in entry.slots:
        if len([*slot.module.get_submodule(f"parametrizations.{slot.key}").children()]) > 1:
            raise ArgumentError(
                f"{entry.names[0]} has another parametrization on top of its exposed fields, which "
                "from_pretrained could not rebuild.\nRemove it, or use sk.save."
            )


def _plain(tensors: State, beside: Mapping[str, Any]) -> tuple[State, dict[str, Any]]:
    """Tensors that safetensors takes: contiguous, of its dtypes, and sharing with no other."""
    stored, later, layout = lay_out(tensors)
    taken = {_compat.memory_key(t) for t in beside.values() if isinstance(t, torch.Tensor)}
    for key, tensor in stored.items():
        if key in later:
            made = later[key]()
            stored[key] = made if made.dtype == tensor.dtype else made.flatten().view(tensor.dtype)
        if _compat.memory_key(stored[key]) in taken:
            stored[key] = stored[key].clone()
    return stored, layout


def class_names(weights: Weights) -> list[str]:
    found = {cls for _, entry in weights for cls in layers(entry.tensor)}
    return sorted(map(registry.name_of, found))


class Stored:
    """Reads what `flatten` wrote. `tensors` has the keys under `PREFIX`, without it."""

    def __init__(self, tensors: Mapping[str, torch.Tensor], source: str) -> None:
        self.source = source
        if HEADER not in tensors:
            raise ArgumentError(
                f"{source} has encoded weights, but lacks {PREFIX}{HEADER}.\nCopy every shard."
            )
        with files.parsing(source):
            text = bytes(tensors[HEADER].tolist())
        self.header = files.parse_header(text, _KIND, source)
        with files.parsing(source):
            self.sizes = files.expect(self.header["sizes"], dict, '"sizes"')
            self.records = files.expect(self.header["wrappers"], dict, '"wrappers"')
            groups = [[name, *record["tied"]] for name, record in self.records.items()]
            files.check_names(groups, at_least=1)
            # The name of the record for each name of a wrapper.
            self.owners = {name: names[0] for names in groups for name in names}
            self._file, self._on_cpu = StoredTensors(tensors, self.header), {*self.header["on_cpu"]}
        self._read: dict[tuple[str, torch.device], torch.Tensor] = {}

    def _take(self, key: str, device: torch.device) -> torch.Tensor:
        place = key, CPU if key in self._on_cpu else device
        if place not in self._read:
            tensor = self._read[place] = self._file.take(*place)
            # A field of another size might still broadcast.
            if tensor.nbytes != self.sizes.get(key, tensor.nbytes):
                raise ValueError(f"{PREFIX}{key} does not have the size that it was saved with")
        return self._read[place]

    def wrapper(self, name: str, old: torch.Tensor, device: torch.device) -> torch.Tensor:
        """The wrapper of this record, to take the place of `old`."""
        source = Replacing(lambda key: self._take(key, device), name, old, device)
        with files.parsing(self.source):
            built = Reader(source).payload({"wrapper": self.records[name]["wrapper"]}, name)
            integrity.check_forms(built, name)
        return built

    def annotate(self, model: nn.Module, rename: Callable[[str], str]) -> None:
        """Restores the annotations of the parameters that the model has."""
        params, found = dict(model.named_parameters(remove_duplicate=False)), {}
        with files.parsing(self.source):
            for name, node in self.header["annotations"].items():
                if (param := params.get(rename(name))) is not None:
                    device = CPU if param.is_meta else param.device
                    read = Reader(functools.partial(self._take, device=device))
                    found[rename(name)] = links.renamed(read.annotations(node, name), rename)
        if lost := Manifest(found, []).apply(model):
            raise ArgumentError(
                f"{self.source}: {lost[0]}.\nLoad it with the class of model that saved it."
            )
