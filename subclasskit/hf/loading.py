"""One call of `from_pretrained`, on a dense checkpoint or on one that holds wrappers."""

from __future__ import annotations

import contextlib
import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from safetensors import safe_open
from transformers.core_model_loading import ConversionOps, WeightRenaming, rename_source_key

from .._compat import transformers as private
from .._core import heap
from .._core.module_tree import Entry, named_modules, named_slots, unique_tensors
from .._core.pytree import inner_tensors
from .._core.transaction import Transaction
from ..errors import ArgumentError
from ..models.expose import expose_entries
from ..models.select import select
from ..models.wrap import wrap
from ..serialization import files
from ..serialization.key_matching import check_shape, format_names
from ..serialization.swap_parameter import as_parameter
from ..wrappers import is_wrapper
from .config import EncodeConfig, chosen_names, encoded
from .state import PREFIX, Stored


class Shards(Mapping[str, torch.Tensor]):
    """The tensors under `prefix`.

    Each has a mapping of its own, so its pages leave the process with it.
    """

    def __init__(self, paths: list[str], prefix: str = "") -> None:
        self._prefix, self._files = prefix, {}
        for path in (path for path in paths if str(path).endswith(".safetensors")):
            with safe_open(path, framework="pt") as file:
                keys = (key for key in file.offset_keys() if key.startswith(prefix))
                self._files.update({key.removeprefix(prefix): path for key in keys})

    def __getitem__(self, key: str) -> torch.Tensor:
        with safe_open(self._files[key], framework="pt") as file:
            return file.get_tensor(self._prefix + key)

    def __contains__(self, key: object) -> bool:
        return key in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


class Loading(ConversionOps):
    """transformers hands `convert` what it has read for each of `names`."""

    def __init__(self, model: Any) -> None:
        self.model, self.slots = model, named_slots(named_modules(model))
        self.names: set[str] = set()
        # transformers would only log it, and raise a RuntimeError that names no cause.
        self.error: Exception | None = None

    def convert(self, input_dict: Any, source_patterns: Any, *args: Any, **kwargs: Any) -> Any:
        made = dict(input_dict)
        for name in made.keys() & self.names:
            read = made[name][0] if isinstance(made[name], list) else made[name]
            slot = self.slots[name]
            made[name] = read.new_empty(()).expand(slot.get().shape)
            if self.error is None:
                try:
                    made[name] = self.make(name, read, source_patterns)
                except Exception as error:
                    self.error = error
            if slot.is_parameter and is_wrapper(value := made[name]):
                as_parameter(value).requires_grad_(value.is_floating_point() or value.is_complex())
            # transformers checks the shape of whatever no longer needs quantization.
            self.names.remove(name)
        return made

    def make(self, name: str, read: torch.Tensor, sources: list[str]) -> torch.Tensor:
        """What to put under `name`, given the tensor that was read from the keys `sources`."""
        raise NotImplementedError

    def nbytes(self, name: str) -> int:
        """The size that the weight will have, for `device_map`."""
        raise NotImplementedError

    def conversions(self, transforms: list[Any]) -> list[Any]:
        return transforms

    def finish(self) -> None:
        """Called once the model is loaded, tied and dispatched."""


class Encoding(Loading):
    def __init__(self, model: Any, config: EncodeConfig, paths: list[str]) -> None:
        super().__init__(model)
        # Otherwise `where` could not see ties, which transformers makes after loading.
        for target, source in model.all_tied_weights_keys.items():
            setattr(self.slots[target].module, self.slots[target].key, self.slots[source].get())
        self.config, self.shards = config, Shards(paths)
        self.chosen = chosen_names(config, model)
        self.names = set(self.chosen)
        self.converted: set[str] = set()

    def make(self, name: str, read: torch.Tensor, sources: list[str]) -> torch.Tensor:
        if read.shape != self.slots[name].get().shape:
            return read
        is_mapped = read.is_cpu and not read.untyped_storage().resizable()
        if is_mapped and sources[0] in self.shards and sources[0] not in self.converted:
            # transformers keeps the file mapped to the end, and has not touched these pages yet.
            read = self.shards[sources[0]].to(read.dtype)
        heap.trim(read.nbytes if read.is_cpu else 0)
        return encoded(self.config, read, name)

    def conversions(self, transforms: list[Any]) -> list[Any]:
        converters = (each for each in transforms if not isinstance(each, WeightRenaming))
        self.converted = {pattern for each in converters for pattern in each.source_patterns}
        return transforms

    def nbytes(self, name: str) -> int:
        dense = self.slots[name].get().detach()
        # `encode` may need values, and the dense size is then the safe guess.
        with contextlib.suppress(Exception):
            return _nbytes(encoded(self.config, dense, name))
        return dense.nbytes

    def finish(self) -> None:
        # These were not in the checkpoint, or came out of another weight's conversion.
        if left := {name for name in self.chosen if not is_wrapper(self.slots[name].get())}:
            where = select(lambda name, tensor: name in left, buffers=True)
            encode = functools.partial(encoded, self.config)
            wrap(self.model, encode, where, with_name=True, atomic=False)


def _nbytes(tensor: torch.Tensor) -> int:
    inner = inner_tensors(tensor).values()
    return sum(map(_nbytes, inner)) if is_wrapper(tensor) else tensor.nbytes


class Restoring(Loading):
    def __init__(self, model: Any, shards: Shards, source: str, casts: bool) -> None:
        super().__init__(model)
        self.stored, self.casts = Stored(shards, source), casts
        if missing := [PREFIX + key for key in self.stored.sizes if key not in shards]:
            raise ArgumentError(f"{source} lacks {format_names(missing)}.\nSave or copy it again.")
        private.ignore_unexpected_keys(model, re.escape(PREFIX))
        self.built: dict[str, torch.Tensor] = {}
        self.conversions([])

    def conversions(self, transforms: list[Any]) -> list[Any]:
        """The keys are the saved model's own, so only a renaming for another model can apply."""
        self.renamings = []
        native = [name for name in self.stored.owners if self.rename(name) in self.slots]
        self.renamings = [
            each
            for each in transforms
            if isinstance(each, WeightRenaming)
            and all(each.rename_source_key(name)[0] == name for name in native)
        ]
        owners = {self.rename(name): owner for name, owner in self.stored.owners.items()}
        self.owners = {name: owner for name, owner in owners.items() if name in self.slots}
        self.names = set(self.owners)
        return self.renamings

    def rename(self, name: str) -> str:
        if name in self.slots:
            return name
        prefix = self.model.base_model_prefix
        return rename_source_key(name, self.renamings, [], prefix, self.slots)[0]

    def make(self, name: str, read: torch.Tensor, sources: list[str]) -> torch.Tensor:
        owner = self.owners[name]
        if owner not in self.built:
            built = self.stored.wrapper(owner, self.slots[name].get(), read.device)
            # The placeholder has been cast to the dtype that transformers wants for this weight.
            is_cast = self.casts and built.is_floating_point()
            self.built[owner] = built.to(read.dtype) if is_cast else built
        check_shape(name, self.built[owner], self.slots[name].get())
        return self.built[owner]

    def nbytes(self, name: str) -> int:
        start = f"{self.owners[name]}."
        return sum(size for key, size in self.stored.sizes.items() if key.startswith(start))

    def finish(self) -> None:
        entries = {name: entry for entry in unique_tensors(self.slots) for name in entry.names}
        if lost := [name for name in self.owners if not is_wrapper(entries[name].tensor)]:
            raise ArgumentError(
                f"{self.stored.source} has encoded {format_names(lost)}, which the model could not "
                "take.\nBuild the model with the sizes and ties that it was saved with."
            )
        with files.parsing(self.stored.source):
            self.expose({id(entries[n]): (entries[n], o) for n, o in self.owners.items()}.values())
            self.slots = named_slots(named_modules(self.model))
            for name in map(self.rename, self.stored.header["frozen"]):
                if name in self.slots:
                    self.slots[name].get().requires_grad_(False)
        self.stored.annotate(self.model, self.rename)

    def expose(self, owned: Iterable[tuple[Entry, str]]) -> None:
        groups = defaultdict(list)
        for entry, owner in owned:
            if paths := (record := self.stored.records[owner]).get("parameters"):
                if entry.tensor.is_meta:
                    raise ArgumentError(
                        f"{entry.names[0]} is exposed, and device_map offloads it.\n"
                        "Load it without offloading, and then call accelerate's dispatch_model."
                    )
                entry.tensor.requires_grad_(not record["was_frozen"])
                groups[tuple(paths)].append(entry)
        with Transaction() as undo:
            for paths, entries in groups.items():
                expose_entries(entries, paths, undo)
