"""Loading a checkpoint. Values are written last; each step before that can be undone."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import json
import warnings
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import nn

from .. import _compat
from .._core.module_tree import Slot, named_modules, named_slots, with_extra_state
from .._core.transaction import Transaction
from ..errors import ArgumentError
from ..models.preserve import preserve
from ..models.select import require_module
from ..parameters.annotations import (
    UNSET,
    Annotations,
    annotations_of,
    apply_annotations,
    set_class,
    unannotated_class,
)
from ..parameters.class_cache import parts_of
from ..wrappers import is_wrapper
from . import exposed, files, links
from .batching import annotate_undoably, collector_paused
from .key_matching import Match, check_shape, listed, match_entries
from .safetensors_file import CPU, TensorFile, unused_key
from .sharing import places
from .swap_parameter import as_parameter, become
from .tensor_codec import Reader, Writer, declared_extra_state


@dataclasses.dataclass(slots=True)
class _Step:
    match: Match
    # The model's plain tensors by their keys in the file, if they can simply be written to.
    targets: dict[str, torch.Tensor] | None
    # Otherwise what takes the place of the model's tensor.
    built: torch.Tensor | None = None
    annotations: Annotations | None = None
    may_link: bool = False


@collector_paused()
def load(model: nn.Module, path: files.Path, *, device: torch.device | str = "cpu") -> nn.Module:
    """Makes the model's parameters, buffers and extra state what `sk.save` stored; returns it.

    Wrappers, dtypes, ties and `requires_grad` come from the file, so the model may be plain or on
    the meta device. Tensors stay on their device, and those on meta go to `device`. Parameters keep
    their identity, so an optimizer stays valid. After an error the model is as it was.
    """
    require_module(model, "sk.load")
    path = files.checked_path(path, "sk.load")
    device = _real_device(device)
    with contextlib.ExitStack() as stack:
        # Tensors made in inference mode could never be trained.
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        file = TensorFile(path, stack.enter_context(files.opened(path)))
        _restore(model, file, path, device)
    return model


def _real_device(device: torch.device | str) -> torch.device:
    try:
        found = torch.empty(0, device=torch.device(device)).device
    # torch asserts when it was built without the backend.
    except (RuntimeError, TypeError, AssertionError, ImportError) as error:
        raise ArgumentError(
            f"sk.load: device={device!r} cannot be used ({str(error).splitlines()[0]:.100}).\n"
            'Pass a device that this machine has, such as "cpu".'
        ) from error
    if found.type == "meta":
        raise ArgumentError('sk.load: the meta device holds no values.\nPass device="cpu".')
    return found


def _restore(model: nn.Module, file: TensorFile, path: str, device: torch.device) -> None:
    with Transaction() as undo:
        with files.parsing(path):
            # Exposing changes the model's names, so it alone comes before the checks.
            created = exposed.repeat(model, file, device, undo)
            modules = named_modules(model)
            slots, stateful = named_slots(modules), with_extra_state(modules)
            matches = match_entries(file, slots, stateful)
            steps = _plan(matches, file, device)
            reader, nodes = Reader(lambda key: file.take(key, CPU)), file.header["extra_state"]
            extra_state = [
                (module, reader.value(nodes[name], name, declared_extra_state(module)))
                for name, module in stateful.items()
            ]
        untied = [m for m in matches if not m.keeps_identity and not m.old.is_meta]
        _warn_of_new(created + [match.name for match in untied if match.requires_grad])

        for step in steps:
            if step.built is None:
                _set_requires_grad(step.match, undo)
            if step.built is not None or len(step.match.slots) > 1:
                _place(step, undo)
        annotated = [step for step in steps if step.annotations]
        _annotate(annotated, slots, undo)

        hooks = [(m, hook) for _, m in reversed(modules) for hook in _compat.load_post_hooks(m)]
        # Copying cannot fail, so the old values are kept only if the model's own code follows.
        _copy(steps, file, undo if extra_state or hooks else None)
        for module, state in extra_state:
            undo.on_rollback(module.set_extra_state, copy.deepcopy(module.get_extra_state()))
            module.set_extra_state(state)
        for module, hook in hooks:
            hook(module, _compat.no_incompatible_keys())
        if annotated:
            preserve(model)


def _plan(matches: list[Match], file: TensorFile, device: torch.device) -> list[_Step]:
    steps = [_Step(match, _targets(match, file)) for match in matches]
    # Most parameters have the same few annotations, with values that can be shared.
    constants: dict[str, Annotations] = {}
    for step in steps:
        if node := step.match.record.get("annotations"):
            text = repr(node)
            step.annotations = constants.get(text)
            if step.annotations is None:
                reader = _reader(file, step.match, device)
                step.annotations = reader.annotations(node, step.match.name)
                step.may_link = not links.is_constant(step.annotations)
                if not step.may_link:
                    constants[text] = step.annotations
    _match_sharing(steps, file)
    replaced = [step for step in steps if step.targets is None]
    if file.is_slow_to_read:
        # A trial on the mapped tensors finds a fault in the last entry without reading the rest.
        for step in replaced:
            _build(step.match, Reader(lambda key: file.peek(key).detach()))
    for step in replaced:
        step.built = _build(step.match, _reader(file, step.match, device))
    return steps


def _reader(file: TensorFile, match: Match, device: torch.device) -> Reader:
    return Reader(lambda key: file.take(key, device if match.old.is_meta else match.old.device))


def _targets(match: Match, file: TensorFile) -> dict[str, torch.Tensor] | None:
    """The tensors to copy into, if the model's tensor differs from the file's only in values."""
    old, payload = match.old, match.payload
    if not match.keeps_identity or old.is_meta:
        return None
    targets: dict[str, torch.Tensor] = {}
    if "tensor" in payload:
        if unannotated_class(old) is not torch.Tensor or old.layout is not torch.strided:
            return None
        targets[payload["tensor"]] = old
    elif is_wrapper(old):

        def store(tensor: torch.Tensor, where: str) -> str:
            key = unused_key(where, targets)
            targets[key] = tensor
            return key

        try:
            if json.dumps(Writer(store).payload(old, match.name)) != json.dumps(payload):
                return None
        except ArgumentError:
            return None
    else:
        return None
    for key, target in targets.items():
        source = file.peek(key)
        if source.shape != target.shape or source.dtype is not target.dtype:
            return None
        if target.is_inference() or (not target.is_contiguous() and 0 in target.stride()):
            return None
    return targets


def _match_sharing(steps: list[_Step], file: TensorFile) -> None:
    """Rules out copying into tensors that share memory in another way than the file's do."""
    while True:
        owners = {key: step for step in steps for key in step.targets or ()}
        ours = places({k: t for step in steps for k, t in (step.targets or {}).items()})
        theirs = file.places
        differing = [k for k in (*ours, *theirs) if k in owners and ours.get(k) != theirs.get(k)]
        if not differing:
            return
        for key in differing:
            owners[key].targets = None


def _build(match: Match, reader: Reader) -> torch.Tensor:
    built = reader.payload(match.payload, match.name)
    check_shape(match.name, built, match.old)
    return built.requires_grad_(match.requires_grad)


def _warn_of_new(names: list[str]) -> None:
    if names:
        warnings.warn(
            f"sk.load makes new parameters for {listed(names)}, which the file has untied or "
            "exposed. An optimizer that exists already lacks them, so create it after loading.",
            stacklevel=5,
        )


def _place(step: _Step, undo: Transaction) -> None:
    match, tensor = step.match, step.match.old
    if step.built is not None:
        if match.keeps_identity and match.is_parameter:
            tensor = become(match.old, step.built, match.name, undo)
        else:
            tensor = as_parameter(step.built) if match.is_parameter else step.built
            apply_annotations(tensor, annotations_of(match.old))
    for slot in match.slots:
        if slot.get() is not tensor:
            slot.put(tensor, undo)


def _set_requires_grad(match: Match, undo: Transaction) -> None:
    if match.old.requires_grad != match.requires_grad and match.old.is_leaf:
        match.old.requires_grad = match.requires_grad
        undo.on_rollback(setattr, match.old, "requires_grad", not match.requires_grad)


def _annotate(steps: list[_Step], slots: dict[str, Slot], undo: Transaction) -> None:
    def find(owner: str, name: str) -> torch.Tensor:
        if name not in slots:
            raise ArgumentError(
                f"An annotation of {owner} refers to {name}, which the model lacks.\n"
                "Build the model as it was when it was saved."
            )
        return slots[name].get()

    # What a set of annotations made of one plain parameter, it makes of the next of that class.
    results: dict[tuple[int, type], tuple[type, dict[str, Any]]] = {}
    for step in steps:
        name, param, found = step.match.name, step.match.slots[0].get(), step.annotations or {}
        case = id(found), type(param)
        if case in results:
            cls, values = results[case]
            undo.save_python_state(param)
            set_class(param, cls)
            vars(param).update(values)
            vars(param).pop(UNSET, None)
        elif step.may_link:
            annotate_undoably(param, links.resolved(found, partial(find, name)), name, undo)
        else:
            annotate_undoably(param, found, name, undo)
            values = {key: value for fields in found.values() for key, value in fields.items()}
            parts = parts_of(type(param))
            # A field that the file lacks gets a default of its own on each parameter.
            if parts.host is None and parts.field_names <= values.keys():
                results[case] = type(param), values


def _copy(steps: Iterable[_Step], file: TensorFile, undo: Transaction | None) -> None:
    for step in steps:
        for key, target in (step.targets or {}).items():
            if undo is not None:
                undo.on_rollback(target.copy_, target.detach().to("cpu", copy=True))
            target.copy_(file.peek(key))
        if step.targets and "wrapper" in step.match.payload:
            torch.autograd.graph.increment_version(step.match.old)
