"""Loading a checkpoint. Each step can be undone, except writing the values, which comes last."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from .. import _compat
from .._core.module_tree import Modules, Slot, named_modules, named_slots
from .._core.transaction import Step, Transaction
from .._core.warn import warn_once
from ..errors import ArgumentError
from ..models.integrations import announce
from ..models.preserve import preserve
from ..models.select import require_module
from ..parameters import annotations_of, apply_annotations, following
from ..parameters.annotations import UNSET, Annotations, has_dispatch, set_class, unannotated_class
from ..parameters.class_cache import parts_of
from ..wrappers import is_wrapper
from ..wrappers.state_dict import add_hooks
from . import dtensor, files, integrity, links, shards
from .devices import fetcher
from .exposed import restore_exposed
from .key_matching import LoadItem, check_shape, format_names, match_keys
from .ordinary import OrdinaryCheckpoint, build_shard
from .safetensors_file import CPU, TensorFile, add_tensor, aliasing
from .swap_parameter import as_parameter, swap_data
from .tensor_codec import Reader, Replacing, Writer, declared_extra_state, extra_state_modules

Progress = Callable[[int, int, str], object]


class _Plan(NamedTuple):
    modules: Modules
    slots: dict[str, Slot]
    items: list[LoadItem]
    # Makes the tensor of an item that has no targets, and reads the value of a target.
    build: Callable[[LoadItem], torch.Tensor]
    read: Callable[[str], torch.Tensor]
    extra_state: list[tuple[nn.Module, Any]]
    # The parameters that exposing has replaced.
    created: list[str]


@files.gc_paused()
def load(
    model: nn.Module,
    path: files.Path,
    *,
    strict: bool = True,
    device: torch.device | str = "cpu",
    progress: Progress | None = None,
) -> nn.Module:
    """Loads the model's parameters, buffers and extra state, and returns it.

    From a file of `sk.save`, wrappers, dtypes, ties and `requires_grad` come too. From any other
    safetensors file, or a folder of shards with an index, the model keeps its own, and each tensor
    is encoded as it is read. With `strict=False` the file may hold only part of the model.

    The model may be on the meta device. Tensors stay on their device, and those on meta go to
    `device`. Parameters keep their identity, so an optimizer stays valid. `progress` is called with
    (done, total, name) after each tensor. After an error the model is as it was, and after an
    interrupt it is wholly old or wholly new.

    In a sharded model, each rank reads its own part of each DTensor, which keeps its wrappers.
    """
    require_module(model, "sk.load")
    path = shards.find(path)
    device = _real_device(device)
    if progress is not None and not callable(progress):
        raise ArgumentError(
            f"sk.load: `progress` is {progress!r:.60}.\nPass a function (done, total, name)."
        )
    dtensor.reshard(named_modules(model))
    # A device context slows every call of torch, so it is entered only where it changes something.
    on_cpu = contextlib.nullcontext() if torch.get_default_device().type == "cpu" else CPU
    # Tensors made in inference mode could never be trained.
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        on_cpu,
        contextlib.ExitStack() as stack,
        Transaction() as undo,
    ):
        if shards.is_index(path):
            plan = _plan_ordinary(model, shards.open_shards(path, stack), path, device, strict)
        elif (file := shards.open_file(path, stack)).is_ordinary:
            held = dict.fromkeys(file.stored_keys, file)
            plan = _plan_ordinary(model, held, path, device, strict)
        else:
            plan = _plan_saved(model, file, path, device, strict, undo)
        if strict:
            _require_following_fields(plan.items)
        _restore(model, plan, progress, undo)
    announce(model)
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


def _plan_ordinary(
    model: nn.Module, held: dict[str, TensorFile], path: str, device: torch.device, strict: bool
) -> _Plan:
    modules, checkpoint = named_modules(model), OrdinaryCheckpoint(held, device)
    slots, stateful = named_slots(modules), extra_state_modules(modules)
    with files.parsing(path):
        items = checkpoint.match(slots, list(stateful), strict)
        extra_state = [(m, checkpoint.read(name)) for name, m in stateful.items() if name in held]
    return _Plan(modules, slots, items, checkpoint.build, checkpoint.read, extra_state, [])


def _plan_saved(
    model: nn.Module,
    file: TensorFile,
    path: str,
    device: torch.device,
    strict: bool,
    undo: Transaction,
) -> _Plan:
    with files.parsing(path):
        # Exposing changes the model's names, so it alone comes before the checks.
        created = restore_exposed(model, file, device, undo)
        modules = named_modules(model)
        slots, stateful = named_slots(modules), extra_state_modules(modules)
        items = match_keys(file, slots, stateful, strict)
        _prepare(items, file, device)
        reader, nodes = Reader(lambda key: file.take(key, CPU)), file.header["extra_state"]
        extra_state = [
            (module, reader.value(nodes[name], name, declared_extra_state(module)))
            for name, module in stateful.items()
            if name in nodes
        ]

    def build(item: LoadItem) -> torch.Tensor:
        is_sharded = following.is_dtensor(item.old)
        try:
            built = _build(item, _mapped(file, item) if is_sharded else _reader(file, item, device))
            if not file.has_checksum:
                integrity.check_forms(built, item.name)
        except Exception:
            # Entering this for each of many tiny tensors would be slow.
            with files.parsing(path):
                raise
        return build_shard(item, built.detach(), device) if is_sharded else built

    return _Plan(modules, slots, items, build, file.peek, extra_state, created)


def _require_following_fields(items: list[LoadItem]) -> None:
    """A master copy or an average that stayed would belong to the weight that is replaced."""
    missing = [
        f"{item.name}.{name}"
        for item in items
        for name, field in parts_of(type(item.old)).following.items()
        if field.persistent
        and (own := vars(item.old).get(name)) is not None
        and not own.is_meta
        and not any(name in values for values in (item.annotations or {}).values())
    ]
    if missing:
        raise ArgumentError(
            f"The file lacks {format_names(missing)}, which would keep the model's old values.\n"
            "Annotate the model after loading it, or pass strict=False to keep them."
        )


def _restore(model: nn.Module, plan: _Plan, progress: Progress | None, undo: Transaction) -> None:
    modules, slots, items, build, read, extra_state, created = plan
    done: set[str] = set()

    def report(item: LoadItem) -> None:
        # An interrupted step runs again.
        if progress is not None and item.name not in done:
            done.add(item.name)
            progress(len(done), len(items), item.name)

    def write(item: LoadItem) -> None:
        for key, target in (item.targets or {}).items():
            target.copy_(read(key))
        if is_wrapper(item.old):
            torch.autograd.graph.increment_version(item.old)
        report(item)

    for item in items:
        if item.targets is None:
            item.built = build(item)
        if not item.targets:
            report(item)
    untied = [item for item in items if not item.keeps_identity and not item.old.is_meta]
    if new := created + [item.name for item in untied if item.requires_grad]:
        warn_once(
            ("new parameters", *new),
            f"sk.load makes new parameters for {format_names(new)}, which the file has untied "
            "or exposed. An optimizer that exists already lacks them, so create it after "
            "loading.",
            stacklevel=4,
        )

    hooks = [(m, hook) for _, m in reversed(modules) for hook in _compat.load_post_hooks(m)]
    replaces = hooks and any(
        item.built is not None or any(slot.get() is not item.old for slot in item.slots)
        for item in items
    )
    with_options = []
    wrapped: list[Slot] = []
    for item in items:
        old = item.old
        if parts_of(type(old)).with_options:
            with_options.append((item, following.placement_of(old)))
        if item.built is None and old.requires_grad != item.requires_grad and old.is_leaf:
            undo.on_rollback(setattr, old, "requires_grad", old.requires_grad)
            old.requires_grad = item.requires_grad
        if item.built is not None or len(item.slots) > 1:
            _assign(item, undo)
            wrapped += item.slots if has_dispatch(type(item.slots[0].get())) else ()
    for item, before in with_options:
        _keep_own_fields(item, before, undo)
    annotated = [item for item in items if item.annotations]
    _annotate(annotated, slots, undo)
    for item, _ in with_options:
        _complete(item)

    writes: list[Step] = [(write, item) for item in items if item.targets]
    writes += [(module.set_extra_state, state) for module, state in extra_state]
    writes += [(hook, module, _compat.no_incompatible_keys()) for module, hook in hooks]
    last: list[Step] = [(preserve, model)] if annotated else []
    # No module has seen these wrappers assigned, and some may have fields to leave out.
    last += [(add_hooks, slot.module, slot.get()) for slot in wrapped]
    # Copying cannot fail, so the old values are kept only if code follows that may.
    if extra_state or replaces or any(_runs_foreign_hook(module) for module, _ in hooks):
        for target in (t for item in items for t in (item.targets or {}).values()):
            undo.on_rollback(target.copy_, target.detach().to("cpu", copy=True))
        for module, _ in extra_state:
            undo.on_rollback(module.set_extra_state, copy.deepcopy(module.get_extra_state()))
        for function, *args in writes:
            function(*args)
        undo.finish(last)
    else:
        undo.finish(writes + last)


def _runs_foreign_hook(module: nn.Module) -> bool:
    """Our own post hooks cannot fail if only values have changed, but may call the user's."""
    homes = [str(getattr(hook, "__module__", "")) for hook in _compat.load_post_hooks(module)]
    if not all(home.startswith("subclasskit.") for home in homes):
        return True
    return isinstance(module, _compat.ModuleAlias) and _runs_foreign_hook(module._sk_module)


def _prepare(items: list[LoadItem], file: TensorFile, device: torch.device) -> None:
    """Gives each item its annotations, and `targets` if its values can be copied in place."""
    # Most parameters have the same few annotations, with values that can be shared.
    constants: dict[str, Annotations] = {}
    for item in items:
        item.targets = _targets(item, file)
        if node := item.record.get("annotations"):
            text = repr(node)
            item.annotations = constants.get(text)
            if item.annotations is None:
                item.annotations = _reader(file, item, device).annotations(node, item.name)
                item.may_link = not links.is_constant(item.annotations)
                if not item.may_link:
                    constants[text] = item.annotations
    _drop_misaliased_targets(items, file)
    replaced = [item for item in items if item.targets is None]
    if file.is_slow_to_read:
        # A trial on the mapped tensors finds a fault in the last entry without reading the rest.
        for item in replaced:
            _build(item, _mapped(file, item))


def _mapped(file: TensorFile, item: LoadItem) -> Reader:
    old = dtensor.local_of(item.old) if following.is_dtensor(item.old) else item.old
    return Reader(Replacing(lambda key: file.peek(key).detach(), item.name, old))


def _reader(file: TensorFile, item: LoadItem, device: torch.device) -> Reader:
    return Reader(fetcher(file, item.old, item.name, device))


def _targets(item: LoadItem, file: TensorFile) -> dict[str, torch.Tensor] | None:
    """The tensors to copy into, if the model's tensor differs from the file's only in values."""
    old, payload = item.old, item.payload
    if not item.keeps_identity or old.is_meta:
        return None
    targets: dict[str, torch.Tensor] = {}
    if "tensor" in payload:
        if unannotated_class(old) is not torch.Tensor or old.layout is not torch.strided:
            return None
        targets[payload["tensor"]] = old
    elif is_wrapper(old):
        writer = Writer(partial(add_tensor, targets))
        try:
            # `==` would take 1 for True or 1.0.
            if repr(writer.payload(old, item.name)) != repr(payload):
                return None
        except ArgumentError:
            return None
        if writer.has_state_tensors:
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


def _drop_misaliased_targets(items: list[LoadItem], file: TensorFile) -> None:
    """Rules out copying into tensors that share memory in another way than the file's do."""
    while True:
        owners = {key: item for item in items for key in item.targets or ()}
        ours = aliasing({k: t for item in items for k, t in (item.targets or {}).items()})
        theirs = file.aliasing
        differing = [k for k in (*ours, *theirs) if k in owners and ours.get(k) != theirs.get(k)]
        if not differing:
            return
        for key in differing:
            owners[key].targets = None


def _build(item: LoadItem, reader: Reader) -> torch.Tensor:
    built = reader.payload(item.payload, item.name)
    check_shape(item.name, built, item.old)
    return built.requires_grad_(item.requires_grad)


def _assign(item: LoadItem, undo: Transaction) -> None:
    tensor = item.old
    if item.built is not None:
        if item.keeps_identity and item.is_parameter:
            tensor = swap_data(item.old, item.built, item.name, undo)
        else:
            tensor = as_parameter(item.built) if item.is_parameter else item.built
            apply_annotations(tensor, annotations_of(item.old))
    for slot in item.slots:
        if (before := slot.get()) is not tensor:
            slot.put(tensor, undo)
        if isinstance(slot.module, nn.RNNBase) and slot.is_parameter and is_wrapper(tensor):
            # Only an assignment tells an RNN that it can no longer flatten its weights.
            undo.on_rollback(setattr, slot.module, slot.key, before)
            setattr(slot.module, slot.key, tensor)


def _keep_own_fields(item: LoadItem, before: following.Placement, undo: Transaction) -> None:
    """The model's fields go with their parameter, and the file does not replace those it omits."""
    param = item.slots[0].get()
    undo.save_python_state(param)
    held = {
        key
        for key in parts_of(type(param)).with_options.keys() & vars(param).keys()
        if not (isinstance(value := vars(param)[key], torch.Tensor) and value.is_meta)
    }
    following.follow(param, before, held)
    # A file has such a field if it was written while the field was persistent.
    if item.annotations and (kept := held & parts_of(type(param)).non_persistent):
        item.annotations = {
            cls: {key: value for key, value in values.items() if key not in kept}
            for cls, values in item.annotations.items()
        }


def _complete(item: LoadItem) -> None:
    param = item.slots[0].get()
    links.complete(param, item.name)
    following.place(param)


def _annotate(items: list[LoadItem], slots: dict[str, Slot], undo: Transaction) -> None:
    def find(owner: str, name: str) -> torch.Tensor:
        if name not in slots:
            raise ArgumentError(
                f"An annotation of {owner} refers to {name}, which the model lacks.\n"
                "Build the model as it was when it was saved."
            )
        return slots[name].get()

    # The same annotations give every plain parameter of one class the same class and fields.
    # Reusing that result is what keeps the loading of thousands of parameters quick.
    results: dict[tuple[int, type], tuple[type, dict[str, Any]]] = {}
    for item in items:
        name, param, found = item.name, item.slots[0].get(), item.annotations or {}
        case = id(found), type(param)
        if case in results:
            cls, values = results[case]
            undo.save_python_state(param)
            set_class(param, cls)
            vars(param).update(values)
            vars(param).pop(UNSET, None)
            continue
        linked = links.from_links(found, partial(find, name)) if item.may_link else found
        links.restore(param, linked, name, undo)
        parts = parts_of(type(param))
        if parts.with_options:
            _complete(item)
        elif not item.may_link:
            values = {key: value for fields in found.values() for key, value in fields.items()}
            # A field that the file lacks gets a default of its own on each parameter.
            if parts.host is None and parts.field_names <= values.keys():
                results[case] = type(param), values
