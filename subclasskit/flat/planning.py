"""Choosing buckets, and checking those that the user chose."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from ..errors import ArgumentError
from ..parameters import annotations_of
from .classes import same_fields
from .payloads import obstacle, payload
from .slots import listing, names_by_id

# Past LARGE bytes, copying a gradient costs more than one tensor less saves. Past FULL, the
# temporaries of an unfused step fall out of the CPU's cache. Accelerators pay more for each
# launch and less for each byte.
LARGE = 128 << 10
FULL = 1 << 20
ACCELERATOR_SCALE = 32

Buckets = list[list[nn.Parameter]]


def choose(model: nn.Module, leaf: str) -> Buckets:
    """Groups by dtype, device, `requires_grad` and annotations.

    When the buffer is the leaf, it is wanted for its own sake, and size decides nothing.
    """
    by_size = leaf == "members"
    left_out = _sharing_memory(model).keys() | _better_alone(model, leaf)
    buckets: Buckets = []
    filling: list[list[Any]] = []  # Of each kind: its traits, its last bucket, and the bytes in it.
    for param in model.parameters():
        if obstacle(param) or id(param) in left_out:
            continue
        scale = 1 if param.is_cpu or param.is_meta else ACCELERATOR_SCALE
        if by_size and param.nbytes > LARGE * scale:
            continue
        traits = (param.dtype, param.device, param.requires_grad, annotations_of(param))
        kind = next((kind for kind in filling if same_fields(kind[0], traits)), None)
        if kind is None:
            filling.append(kind := [traits, None, 0])
        if kind[1] is None or (by_size and kind[2] + param.nbytes > FULL * scale):
            kind[1:] = [], 0
            buckets.append(kind[1])
        kind[1].append(param)
        kind[2] += param.nbytes
    # So that flat_param0 is one that trains.
    return sorted(buckets, key=lambda bucket: not bucket[0].requires_grad)


def _better_alone(model: nn.Module, leaf: str) -> set[int]:
    """Weights with sparse gradients, and those that cuDNN keeps in a buffer of its own."""
    alone = set()
    for module in model.modules():
        sparse = isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
        if sparse or (leaf == "members" and isinstance(module, nn.RNNBase)):
            alone |= {id(p) for p in module.parameters() if sparse or p.is_cuda}
    return alone


def _sharing_memory(model: nn.Module) -> dict[int, str]:
    """The tensors that overlap another one, by id, with its name. Moving one would part them."""
    spans = []
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if not obstacle(tensor) and not tensor.is_meta:
            data = payload(tensor)
            last = sum((n - 1) * step for n, step in zip(data.shape, data.stride(), strict=True))
            end = data.data_ptr() + (last + 1) * data.itemsize
            spans.append((str(data.device), data.data_ptr(), end, name, id(tensor)))
    sharing: dict[int, str] = {}
    furthest = None
    for span in sorted(spans):
        device, start, end, name, key = span
        if furthest is not None and furthest[0] == device and start < furthest[2]:
            sharing[key], sharing[furthest[4]] = furthest[3], name
        if furthest is None or furthest[0] != device or end > furthest[2]:
            furthest = span
    return sharing


def checked(model: nn.Module, given: Iterable[Iterable[nn.Parameter]]) -> Buckets:
    """The user's buckets as lists. A tied parameter may be listed once for each of its names."""
    names, sharing = names_by_id(model), _sharing_memory(model)
    homes: dict[int, int] = {}
    buckets: Buckets = []
    for number, bucket in enumerate(_as_list(given, "param_buckets")):
        label = f"param_buckets[{number}]"
        members = []
        for position, param in enumerate(_as_list(bucket, label)):
            if id(param) not in names:
                raise ArgumentError(
                    f"{label}[{position}] is {_describe(param)}, and is not a parameter of this "
                    f"{type(model).__name__}.\nPass the model's own parameters."
                )
            name = names[id(param)][0]
            if homes.get(id(param), number) != number:
                raise ArgumentError(
                    f"{listing(names[id(param)])} is in both param_buckets[{homes[id(param)]}] "
                    f"and {label}.\nA parameter has one place in memory, so keep it in one."
                )
            reason = obstacle(param)
            if id(param) in sharing:
                reason = f"shares its memory with {sharing[id(param)]}"
            if reason:
                raise ArgumentError(
                    f"{name} in {label} cannot be flattened: it {reason}.\nLeave it out; "
                    "flat_parameters() also gives the parameters that are in no bucket."
                )
            if id(param) not in homes:
                homes[id(param)] = number
                members.append(param)
        if not members:
            raise ArgumentError(f"{label} is empty.\nRemove it, or give it a parameter.")
        traits = ("dtype", "device", "requires_grad")
        own_names = [names[id(param)][0] for param in members]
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
            found = "; ".join(f"{value} for {listing(who)}" for value, who in kinds.items())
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
