"""Making the copies of an encoded wrapper on several ranks equal, and keeping them so."""

from __future__ import annotations

import contextlib
import enum
import hashlib
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from ... import _compat
from ..._compat import distributed
from ...errors import DispatchError
from ..encoded import mutation
from ..encoded.fallback_tracking import untracked
from ..encoded.meta_inference import map_leaves
from ..encoded.rowwise_fields import is_rowwise, map_rows
from ..encoded.views import fully_dense
from ..spec import WrapperSpec
from ..wrapper_base import WrapperBase, is_encoded, static_fields, tensor_fields, view_base
from .resharding import leaves

Tensor = torch.Tensor
_VALUES = (type(None), numbers.Number, str, bytes, enum.Enum, torch.dtype)
# Whether a write draws random numbers, by class and static fields.
_IS_RANDOM: dict[tuple[WrapperSpec, int], bool] = {}
# The classes that `round_alike_early` has passed, each with the name of the group.
_PASSED: set[tuple[WrapperSpec, str]] = set()


def deep_statics(t: Tensor) -> list[Any]:
    """All that is not a tensor's data: classes, static fields, and which fields are present."""
    if not isinstance(t, WrapperBase):
        return []
    inner = {name: deep_statics(field) for name, field in tensor_fields(t).items()}
    return [t._sk_spec.name, static_fields(t), inner]


def ranks_agree(value: object, group: Any, device: torch.device) -> bool:
    """Whether every rank of the group passed the same value. All of them get the same answer."""
    digest = _digest(value)
    bounds = torch.tensor([digest, -digest], device=device)
    torch.distributed.all_reduce(bounds, torch.distributed.ReduceOp.MAX, group=group)
    highest, minus_lowest = bounds.tolist()
    return highest == -minus_lowest


def _digest(value: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(_portable(value)).encode()).digest()[:7])


def _portable(value: Any) -> Any:
    """The part of `value` that prints alike in any process, so no address and no device index."""
    if isinstance(value, _VALUES):
        return value
    if isinstance(value, (list, tuple)):
        return [_portable(item) for item in value]
    if isinstance(value, Mapping):
        return sorted(repr(_portable(item)) for item in value.items())
    if isinstance(value, (set, frozenset)):
        return sorted(repr(_portable(item)) for item in value)
    if hasattr(value, "tolist"):
        return value.tolist()
    declared = getattr(type(value), "__dataclass_fields__", ())
    return type(value).__qualname__, [_portable(getattr(value, name, None)) for name in declared]


def broadcast_fields(w: WrapperBase, group: Any, source: int, caller: str) -> None:
    """Gives `w` the fields that it has on one rank. Encoding its values would round them again,
    needs an `encode`, and can leave the ranks apart if it looks at the old fields.
    """
    if not ranks_agree(deep_statics(w), group, w.device):
        raise DispatchError(
            f"{caller} broadcasts only the tensors of a {w._sk_spec.name}, and the "
            f"ranks differ in the rest of it; this one has {static_fields(w)}.\n"
            "Build it from the same values on every rank, or keep what differs in a tensor field."
        )
    fields = leaves(w)
    # The sizes of a sparse encoding follow from its values.
    sizes = torch.tensor([n for field in fields for n in field.shape] + [0], device=w.device)
    torch.distributed.broadcast(sizes, group=group, group_src=source)
    left = iter(sizes.tolist())
    for field in fields:
        shape = tuple(next(left) for _ in field.shape)
        new = torch.empty(shape, dtype=field.dtype, device=w.device)
        if shape == field.shape:
            new.copy_(field)
        # As bytes, since no backend takes every dtype that codes may have.
        torch.distributed.broadcast(new.view(-1).view(torch.uint8), group=group, group_src=source)
        if shape == field.shape:
            field.copy_(new)
        else:
            _compat.set_data(field, new.to(field.device))


def round_alike(w: Tensor, group: Any, device: torch.device) -> None:
    """Sees that the ranks, each of which writes to its own copy of `w`, draw the same numbers."""
    for part in _random_parts(w, device):
        _require_same_draws(part, group, device)


def round_alike_early(w: Tensor, group: Any, device: torch.device) -> None:
    """As `round_alike`, for copies that may not be equal yet. It tries each class once."""
    for part in _random_parts(w, device):
        if (key := (part._sk_spec, group.group_name)) not in _PASSED:
            _require_same_draws(map_leaves(torch.ones_like, part), group, device)
            _PASSED.add(key)


def _random_parts(w: Tensor, device: torch.device) -> Iterator[WrapperBase]:
    """Those of `w` and the wrappers in its fields for which a write draws random numbers."""
    if not isinstance(w, WrapperBase):
        return
    for field in tensor_fields(w).values():
        yield from _random_parts(field, device)
    if not (is_encoded(w) and mutation.is_writable(w) and w.numel()):
        return
    key = w._sk_spec, _digest(deep_statics(w))
    if key not in _IS_RANDOM:
        (first, drew), (second, _) = _trial_write(w, device), _trial_write(w, device)
        _IS_RANDOM[key] = drew or first != second
    if _IS_RANDOM[key]:
        yield w


def _require_same_draws(w: WrapperBase, group: Any, device: torch.device) -> None:
    w._sk_spec.seeds_from_value = True
    if not ranks_agree(_trial_write(w, device)[0], group, device):
        raise DispatchError(
            f"{w._sk_spec.name} draws random numbers as it encodes, and not the same on every "
            "rank, so its copies would drift apart.\nDraw from torch's default generator, or seed "
            "your own alike on every rank."
        )


def _trial_write(w: WrapperBase, device: torch.device) -> tuple[bytes, bool]:
    """A digest of what writing a fixed value would store, and whether torch drew numbers for it."""
    w, draws = view_base(w), _compat.UndoingDraws(device)
    # A class may refuse such a value, and then tells nothing.
    with contextlib.suppress(Exception), _compat.disable_current_modes(), untracked():
        if is_rowwise(w) and w.dim() > 1:
            w = map_rows(w, lambda field: field[:8])
        if w.is_meta:
            w = map_leaves(lambda leaf: torch.zeros_like(leaf, device=device), w)
        value = torch.randn(w.shape, generator=torch.Generator().manual_seed(0), device="cpu")
        with draws:
            stored = fully_dense(mutation.encoded_like(w, value.to(w.device, w.dtype)))
            drew = bool(draws.undo)
        return hashlib.sha256(repr(stored.flatten()[:4096].tolist()).encode()).digest(), drew
    return b"", False


def on_module_registration(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """With `init_sync=False`, DDP broadcasts nothing, and this is all that shows of it."""
    if name == "module" and isinstance(parent, nn.parallel.DistributedDataParallel):
        for param in distributed.ddp_parameters(parent):
            if param.requires_grad:
                round_alike_early(param, parent.process_group, param.device)
