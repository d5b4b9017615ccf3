"""Where the leaves of each rank's shard lie in the buffers of FSDP2's collectives."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from ..._core.protocols import BlockTensor
from ..encoded.meta_inference import map_leaves
from ..spec import WrapperSpec
from ..wrapper_base import WrapperBase
from .replicas import deep_statics
from .resharding import leaves

Tensor = torch.Tensor


class Run(NamedTuple):
    """One leaf, in elements. Each rank has a slot of the same size in the gathered buffer."""

    slot: int
    # This rank's part of the leaf, and the padding before that in its slot.
    own: int
    lead: int
    # Where the whole leaf starts in the buffer.
    start: int
    # Whether every rank has all of the leaf.
    is_copied: bool = False

    def padded(self, leaf: Tensor) -> Tensor:
        flat = leaf.reshape(-1)
        if self.own == self.slot:
            return flat
        out = flat.new_zeros(self.slot)
        out[self.lead : self.lead + self.own] = flat[: self.own]
        return out


class GatherPlan(NamedTuple):
    """How the leaves of all the shards, laid end to end, make the unsharded wrapper."""

    # The unsharded wrapper, on the meta device.
    unsharded: WrapperBase
    runs: list[Run]
    world: int
    # What `unsharded` takes for granted about this rank's shard.
    spec: WrapperSpec
    sizes: list[int]
    statics: list[Any]


def plan_of(
    w: WrapperBase, shard: WrapperBase, shapes: list[list[torch.Size]], rank: int
) -> GatherPlan | None:
    """None unless each leaf of `w` is those of its shards, joined along their first dimension."""
    whole, runs = leaves(w), []
    if any(type(t) is not Tensor or t.layout is not torch.strided for t in whole):
        return None
    if any(len(of_shard) != len(whole) for of_shard in shapes):
        return None
    for leaf, parts in zip(whole, zip(*shapes, strict=True), strict=True):
        # Of any other class, a write to a shard may give each rank a copy of its own.
        if set(parts) == {leaf.shape} and (isinstance(w, BlockTensor) or len(parts) == 1):
            runs.append(Run(leaf.numel(), leaf.numel(), 0, 0, is_copied=True))
        elif (run := _run(leaf, parts, rank)) is not None:
            runs.append(run)
        else:
            return None
    unsharded = map_leaves(lambda leaf: leaf.to("meta"), w)
    sizes = [leaf.numel() for leaf in leaves(shard)]
    return GatherPlan(unsharded, runs, len(shapes), shard._sk_spec, sizes, deep_statics(shard))


def _run(leaf: Tensor, parts: tuple[torch.Size, ...], rank: int) -> Run | None:
    counts = [part.numel() for part in parts]
    if not leaf.numel() or sum(counts) != leaf.numel() or len(set(parts) - {leaf.shape}) == 0:
        return None
    if any(part[1:] != leaf.shape[1:] for part in parts):
        return None
    slot, holders = max(counts), [index for index, count in enumerate(counts) if count]
    first = holders[0]
    if any(count != slot for count in counts[first + 1 : holders[-1]]):
        return None
    lead = slot - counts[first]
    return Run(slot, counts[rank], lead if rank == first else 0, first * slot + lead)
