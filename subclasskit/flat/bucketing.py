"""Choosing buckets, and checking those that the user chose."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from .._core import fields, module_tree
from .._core.memory import MemoryIndex
from ..errors import ArgumentError
from ..parameters import annotations_of
from .contexts import without_modes
from .model_changes import join_names, named_parameters
from .unwrapping import plain_data, why_not_flattenable

# For a larger member, copying its gradient costs more than stepping it alone. For a larger bucket,
# the temporaries of an unfused step fall out of the CPU's cache. Accelerators pay more for each
# launch and less for each byte.
MAX_MEMBER_BYTES = 128 << 10
MAX_BUCKET_BYTES = 1 << 20
ACCELERATOR_SCALE = 32

Buckets = list[list[nn.Parameter]]


@without_modes
def default_buckets(model: nn.Module, leaf: str) -> Buckets:
    """Groups by dtype, device, `requires_grad` and annotations.

    With leaf="flat" the user differentiates with respect to the buffer, so sizes set no limit.
    """
    by_size = leaf == "members"
    left_out = _sharing_memory(model).keys() | _not_worth_flattening(model, leaf)
    buckets: Buckets = []
    # For each kind of parameter: its traits, its latest bucket, and the bytes in that bucket.
    kinds: list[list[Any]] = []
    same = functools.partial(fields.equal, tensors_by_identity=True)
    for param in model.parameters():
        if why_not_flattenable(param) or id(param) in left_out:
            continue
        scale = 1 if param.is_cpu or param.is_meta else ACCELERATOR_SCALE
        if by_size and param.nbytes > MAX_MEMBER_BYTES * scale:
            continue
        traits = (param.dtype, param.device, param.requires_grad, annotations_of(param))
        kind = next((kind for kind in kinds if same(kind[0], traits)), None)
        if kind is None:
            kinds.append(kind := [traits, None, 0])
        if kind[1] is None or (by_size and kind[2] + param.nbytes > MAX_BUCKET_BYTES * scale):
            kind[1:] = [], 0
            buckets.append(kind[1])
        kind[1].append(param)
        kind[2] += param.nbytes
    # Frozen buckets go last, so that flat_param0 requires grad.
    return sorted(buckets, key=lambda bucket: not bucket[0].requires_grad)


def _not_worth_flattening(model: nn.Module, leaf: str) -> set[int]:
    """Weights with sparse gradients, and those that cuDNN keeps in a buffer of its own."""
    alone = set()
    for module in model.modules():
        sparse = isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
        if sparse or (leaf == "members" and isinstance(module, nn.RNNBase)):
            alone |= {id(p) for p in module.parameters() if sparse or p.is_cuda}
    return alone


def _sharing_memory(model: nn.Module) -> dict[int, str]:
    """For each tensor that overlaps another, by id, the other's name. A move would part them."""
    slots = module_tree.named_slots(module_tree.named_modules(model, attribute_paths=True))
    tensors = {entry.names[0]: entry.tensor for entry in module_tree.unique_tensors(slots)}
    index = MemoryIndex(
        (name, plain_data(t)) for name, t in tensors.items() if not why_not_flattenable(t)
    )
    return {
        id(tensors[name]): names[position - 1]
        for names in index.groups()
        for position, name in enumerate(names)
    }


@without_modes
def checked_buckets(model: nn.Module, given: Iterable[Iterable[nn.Parameter]]) -> Buckets:
    """The user's buckets as lists. A tied parameter may be listed once for each of its names."""
    entries, sharing = named_parameters(model), _sharing_memory(model)
    bucket_of: dict[int, int] = {}
    buckets: Buckets = []
    for number, bucket in enumerate(_as_list(given, "param_buckets")):
        label = f"param_buckets[{number}]"
        members = []
        for position, param in enumerate(_as_list(bucket, label)):
            if id(param) not in entries:
                raise ArgumentError(
                    f"{label}[{position}] is {_describe(param)}, and is not a parameter of this "
                    f"{type(model).__name__}.\nPass the model's own parameters."
                )
            names = entries[id(param)].names
            if bucket_of.get(id(param), number) != number:
                raise ArgumentError(
                    f"{join_names(names)} is in both param_buckets[{bucket_of[id(param)]}] "
                    f"and {label}.\nA parameter has one place in memory, so keep it in one."
                )
            reason = why_not_flattenable(param)
            if id(param) in sharing:
                reason = f"shares its memory with {sharing[id(param)]}"
            if reason:
                raise ArgumentError(
                    f"{names[0]} in {label} cannot be flattened: it {reason}.\nLeave it out; "
                    "flat_parameters() also gives the parameters that are in no bucket."
                )
            if id(param) not in bucket_of:
                bucket_of[id(param)] = number
                members.append(param)
        if not members:
            raise ArgumentError(f"{label} is empty.\nRemove it, or give it a parameter.")
        traits = ("dtype", "device", "requires_grad")
        own_names = [entries[id(param)].names[0] for param in members]
        require_uniform(members, own_names, label, "Give each kind a bucket.", traits)
        buckets.append(members)
    return buckets


def require_uniform(
    members: Sequence[torch.Tensor],
    names: Sequence[str],
    label: str,
    advice: str,
    traits: Sequence[str] = ("dtype", "device"),
) -> None:
    for trait in traits:
        kinds: dict[object, list[str]] = {}
        for member, name in zip(members, names, strict=True):
            kinds.setdefault(getattr(member, trait), []).append(name)
        if len(kinds) > 1:
            found = "; ".join(f"{value} for {join_names(who)}" for value, who in kinds.items())
            raise ArgumentError(f"A buffer has one {trait}, but {label} has {found}.\n{advice}")


def _as_list(given: Any, label: str) -> list[Any]:
    if isinstance(given, torch.Tensor | str | set | dict) or not isinstance(given, Iterable):
        raise ArgumentError(
            f"{label} is {_describe(given)}.\n"
            "Pass a list of buckets, each a list of parameters: [[a, b], [c]]."
        )
    return list(given)


def _describe(thing: object) -> str:
    shape = f" of shape {tuple(thing.shape)}" if isinstance(thing, torch.Tensor) else ""
    return f"a {type(thing).__name__}{shape}"
