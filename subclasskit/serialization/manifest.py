"""A record of a model's annotations and ties, to find what a step lost and to put it back."""

from __future__ import annotations

import base64
import contextlib
import inspect
import json
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from .. import _compat
from .._core.fields import equal
from .._core.module_tree import Slot, named_modules, named_slots, unique_tensors
from .._core.transaction import Transaction
from ..errors import ArgumentError, SubclassWarning
from ..models.preserve import preserve
from ..models.select import require_module
from ..models.summary import short_repr
from ..parameters import following
from ..parameters.annotations import Annotations, annotations_of, unannotated_class
from ..parameters.class_cache import parts_of
from ..wrappers import layers
from . import files, links
from .json_codec import DTYPE_NAMES, DTYPES
from .safetensors_file import raw_bytes
from .tensor_codec import Reader, Writer
from .versions import version_of


@files.gc_paused()
def manifest(model: nn.Module) -> Manifest:
    """Records the annotations and ties of the model's parameters, by name."""
    require_module(model, "sk.manifest")
    entries = unique_tensors(named_slots(named_modules(model)))
    names = {id(entry.tensor): entry.names[0] for entry in entries}
    annotations, ties = {}, []
    for entry in entries:
        if not entry.is_parameter:
            continue
        if found := links.persistent(annotations_of(entry.tensor)):
            annotations[entry.names[0]] = links.to_links(found, names)
        if len(entry.names) > 1:
            ties.append(entry.names)
    return Manifest(annotations, ties)


class Manifest:
    """What `sk.manifest` recorded.

    `annotations` maps a parameter's first name to its classes and their fields, and `ties` lists
    the groups of names that hold one parameter.
    """

    def __init__(self, annotations: dict[str, Annotations], ties: list[list[str]]) -> None:
        self.annotations = annotations
        self.ties = ties

    def __repr__(self) -> str:
        return f"<Manifest: {len(self.annotations)} annotated, {len(self.ties)} tied>"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Manifest):
            return NotImplemented
        return self.ties == other.ties and equal(self.annotations, other.annotations, exact=True)

    def diff(self, model: nn.Module) -> list[str]:
        """One line for each annotation, field value or tie that the model has lost.

        A line starts with the recorded name and a colon. What the model has gained is not listed.
        """
        require_module(model, "Manifest.diff")
        current = _Lookup(model)
        losses = [
            f"{name}: {loss}"
            for name, wanted in self._by_every_name()
            for cls, fields in wanted.items()
            for loss in current.losses(name, cls, fields)
        ]
        for first, *others in self.ties:
            kept = current.get(first)
            broken = [name for name in others if kept is None or current.get(name) is not kept]
            losses += [f"{name}: no longer tied to {first}" for name in broken]
        return losses

    def apply(self, model: nn.Module) -> list[str]:
        """Restores in place what has a parameter to go on, and returns the `diff` that is left.

        A broken tie gets the values of its first name. It is left broken where the parameters
        now differ in shape, dtype or tensor class. As `sk.annotate` does, this calls `preserve`.
        """
        require_module(model, "Manifest.apply")
        current = _Lookup(model)
        with Transaction() as undo:
            for names in self.ties:
                _tie([slot for slot in map(current.slot, names) if slot is not None], undo)
            current = _Lookup(model)
            for name, wanted in self._by_every_name():
                lost = {}
                for cls, fields in wanted.items():
                    if any(current.losses(name, cls, fields)):
                        with contextlib.suppress(_MissingTensor):
                            lost[cls] = current.wanted(name, cls, fields)
                param = current.get(name)
                if lost and param is not None:
                    _warn_of_wrong_types(lost, name)
                    links.restore(param, lost, name, undo)
                    if parts_of(type(param)).with_options:
                        following.follow(param, None)
                        links.complete(param, name)
            undo.finish([(preserve, model)] if self.annotations else [])
        return self.diff(model)

    def save(self, path: files.Path) -> None:
        """Writes the manifest as JSON. An old file is replaced whole or not at all."""
        path = files.checked_path(path, "Manifest.save")
        writer = Writer(_inline)
        nodes = {name: writer.annotations(found, name) for name, found in self.annotations.items()}
        # Each parameter gets one line, which is easy to read and to diff.
        lines = [f"\n    {json.dumps(name)}: {json.dumps(node)}" for name, node in nodes.items()]
        version = version_of({"annotations": node} for node in nodes.values())
        head = {**files.new_header("manifest", version), "ties": self.ties}
        start = "".join(f'  "{key}": {json.dumps(value)},\n' for key, value in head.items())
        text = f'{{\n{start}  "annotations": {{{",".join(lines)}\n  }}\n}}\n'
        with files.replacing(path) as draft, open(draft, "wb") as file:
            file.write(text.encode())

    @classmethod
    @files.gc_paused()
    def load(cls, path: files.Path) -> Manifest:
        """Reads what `save` wrote. The classes that it names must be defined already."""
        path = files.checked_path(path, "Manifest.load")
        with files.opened(path) as file:
            # A safetensors file starts with the 8-byte length of its JSON header.
            if file.peek()[4:10] == b'\0\0\0\0{"':
                raise ArgumentError(f"{path} is a safetensors file, not a manifest.\nUse sk.load.")
            header = files.parse_header(file.read(), "manifest", path)
        reader = Reader(_from_inline)
        with files.parsing(path):
            nodes = files.expect(header["annotations"], dict, '"annotations"')
            annotations = {name: reader.annotations(node, name) for name, node in nodes.items()}
            ties = files.expect(header["ties"], list, '"ties"')
            files.check_names(ties, at_least=2)
        return cls(annotations, ties)

    def _by_every_name(self) -> Iterator[tuple[str, Annotations]]:
        groups = {name: names for names in self.ties for name in names}
        for first, wanted in self.annotations.items():
            for name in groups.get(first, [first]):
                yield name, wanted


def _warn_of_wrong_types(annotations: Annotations, name: str) -> None:
    """A manifest is often edited by hand, and constructors do not check types."""
    for cls, values in annotations.items():
        for field in getattr(cls, "_sk_fields", ()):
            if field.name in values and field.contradicts(values[field.name]):
                declared = inspect.formatannotation(field.type)
                warnings.warn(
                    f"The manifest gives {name} the value {short_repr(values[field.name])} for "
                    f"{cls.__name__}.{field.name}, which is declared as {declared}.\n"
                    "Correct the manifest, or the field's type.",
                    SubclassWarning,
                    stacklevel=3,
                )


class _MissingTensor(Exception):
    """A field refers to a tensor that the model no longer has."""


class _Lookup:
    """Finds the tensors of a model by the names that they had when the manifest was made."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._slots: dict[str, Slot | None] = dict(named_slots(named_modules(model)))
        self._names = {id(slot.get()): name for name, slot in self._slots.items() if slot}

    def slot(self, name: str) -> Slot | None:
        if name not in self._slots:
            self._slots[name] = _find_moved(self._model, name)
        return self._slots[name]

    def get(self, name: str) -> nn.Parameter | None:
        slot = self.slot(name)
        tensor = None if slot is None else slot.get()
        return tensor if isinstance(tensor, nn.Parameter) else None

    def require(self, name: str) -> torch.Tensor:
        slot = self.slot(name)
        if slot is None:
            raise _MissingTensor(name)
        return slot.get()

    def wanted(self, name: str, cls: type, fields: dict[str, Any]) -> dict[str, Any]:
        """The values to have. A tensor that has only followed its parameter stands for itself."""
        values = links.from_links({cls: fields}, self.require)[cls]
        param = self.get(name)
        for key in parts_of(cls).following.keys() & values.keys():
            was = values[key]
            now: Any = getattr(param, key, None)
            both = isinstance(was, torch.Tensor) and isinstance(now, torch.Tensor)
            if both and was.shape == now.shape and not parts_of(cls).following[key].keep_dtype:
                was = was.to(now.dtype)
            if both and (was.shape, was.dtype) == (now.shape, now.dtype):
                values[key] = now if was.is_meta or now.is_meta or equal(was, now) else was
        return values

    def losses(self, name: str, cls: type, fields: dict[str, Any]) -> Iterator[str]:
        param = self.get(name)
        if param is None:
            yield f"lost {cls.__name__}, and the model has no parameter of this name"
            return
        found = annotations_of(param)
        # A subclass of the annotation has taken its place, and is still an instance of it.
        held = next((held for held in found if issubclass(held, cls)), None)
        if held is None:
            yield f"lost {cls.__name__}"
            return
        try:
            wanted = {cls: self.wanted(name, cls, fields)}
        except _MissingTensor as missing:
            yield f"{cls.__name__} refers to {missing}, which the model no longer has"
            return
        before = links.to_links(wanted, self._names)[cls]
        now = links.to_links({cls: found[held]}, self._names)[cls]
        for key, value in before.items():
            if key not in now:
                yield f"lost {cls.__name__}.{key}"
            elif not equal(value, now[key], exact=True):
                was, new = short_repr(value), short_repr(now[key])
                yield f"{cls.__name__}.{key} was {was} and is now {new}"


def _find_moved(model: nn.Module, name: str) -> Slot | None:
    """The slot of the parameter that once had this name, after its module was wrapped or changed.

    Attributes are followed, since `torch.compile`, peft and their like forward them.
    """
    *path, key = name.split(".")
    module: object = model
    for step in path:
        module = getattr(module, step, None)
    if not isinstance(module, nn.Module):
        return None
    if parametrize.is_parametrized(module, key):
        options = [(module.get_submodule(f"parametrizations.{key}"), "original")]
    else:
        # Pruning keeps the parameter as `weight_orig`.
        options, shown = [(module, key), (module, f"{key}_orig")], getattr(module, key, None)
        options += [(m, key) for m in module.modules() if _parameter(m, key) is shown]
    return next((Slot(m, k, True, True) for m, k in options if _parameter(m, k) is not None), None)


def _parameter(module: nn.Module, key: str) -> torch.Tensor | None:
    return _compat.tensor_table(module, True).get(key)


def _tie(slots: list[Slot], undo: Transaction) -> None:
    def metadata(tensor: torch.Tensor) -> object:
        shape = None if nn.parameter.is_lazy(tensor) else tensor.shape
        return shape, tensor.dtype, unannotated_class(tensor), layers(tensor)

    tensors = [slot.get() for slot in slots]
    # A loader that reads one name of a tie leaves the others on the meta device.
    kept = min(tensors, key=lambda tensor: tensor.is_meta, default=None)
    for slot, old in zip(slots, tensors, strict=True):
        if kept is None or old is kept or metadata(old) != metadata(kept):
            continue
        if old.is_meta or old.device == kept.device:
            slot.put(kept, undo)


def _inline(tensor: torch.Tensor, _where: str) -> dict[str, Any]:
    dense = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous()
    data = base64.b64encode(bytes(raw_bytes(dense).tolist())).decode()
    return {"dtype": DTYPE_NAMES[dense.dtype], "shape": list(dense.shape), "data": data}


def _from_inline(node: dict[str, Any]) -> torch.Tensor:
    data, dtype = base64.b64decode(node["data"], validate=True), DTYPES[node["dtype"]]
    if not data:
        return torch.empty(0, dtype=dtype, device="cpu").view(node["shape"]).clone()
    return torch.frombuffer(bytearray(data), dtype=dtype).view(node["shape"]).clone()
