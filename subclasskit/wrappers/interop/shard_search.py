"""Finding by trial how an encoded wrapper splits, where its class has not said.

Every rank checks every shard, so that all of them refuse the same parameters.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ...errors import DispatchError
from ..encoded import mutation
from ..encoded.field_options import widened, with_options_of
from ..encoded.meta_inference import map_leaves
from ..encoded.views import fully_dense
from ..wrapper_base import (
    WrapperBase,
    field_values,
    make_wrapper,
    meta_of,
    tensor_fields,
    with_meta,
)
from .resharding import (
    MOST_GUESSES,
    NOISE,
    Box,
    all_of,
    cuts,
    leaves,
    relative_error,
    transplants,
    with_leaves,
)

Tensor = torch.Tensor

# Rounding again stays below this relative error, even at 4 bits. An encoding that depends on where
# a row is, such as a triangular one, does not.
_ROUNDING = 0.25


class Span(NamedTuple):
    dim: int
    start: int
    length: int

    def box(self, t: Tensor) -> Box:
        whole = all_of(t)
        return (
            *whole[: self.dim],
            slice(self.start, self.start + self.length),
            *whole[self.dim + 1 :],
        )

    def shape(self, t: Tensor) -> torch.Size:
        return torch.Size((*t.shape[: self.dim], self.length, *t.shape[self.dim + 1 :]))


class Request(NamedTuple):
    """How a tensor is to be cut: as `torch.chunk` would."""

    dim: int
    rank: int
    world: int
    device: torch.device
    trainable: bool
    # Whether a shard may be rounded again, as a step would round it anyway.
    may_round: bool = False
    # Whether the fields are to be parameters, so that only slices of them will do.
    exposed: bool = False

    def spans(self, t: Tensor) -> list[Span]:
        """One for each rank. The last ones may be short or empty."""
        total = t.shape[self.dim]
        size = -(-total // self.world)
        starts = (min(rank * size, total) for rank in range(self.world))
        return [Span(self.dim, start, min(size, total - start)) for start in starts]


class Split(NamedTuple):
    shard: WrapperBase
    # The shapes of the leaves of each rank's shard. None unless those are slices for any value.
    shapes: list[list[torch.Size]] | None


class CannotSplit(Exception):
    """Carries the reason up to the caller that names the parameter and the way out."""


class _DoesNotSplit(CannotSplit):
    """Shards of another size might."""


def sizes_that_split(step: int, total: int) -> str:
    """The end of a reason, for fields that can be cut every `step` elements."""
    counts = [n for n in range(2, total // step + 1) if total % (n * step) == 0]
    ranks = f", as it is over {' or '.join(map(str, counts[:8]))} ranks" if counts else ""
    return f"It splits where a shard's size is a multiple of {step}{ranks}"


def search(w: WrapperBase, request: Request) -> Split:
    try:
        return _search(w, request)
    except _DoesNotSplit as reason:
        total, step = w.shape[request.dim], _smallest_step(w, request)
        sizes = sizes_that_split(step, total) if step else "No size of shard would split them"
        raise CannotSplit(f"{reason}. {sizes}") from reason.__cause__


def _search(w: WrapperBase, request: Request) -> Split:
    spans = [span for span in request.spans(w) if span.length]
    joins = len(spans) == 1 or _try_on_random_values(w, spans[0].length, request)
    # Fields that are trained apart must split whatever their values become.
    samples = [_with_varied_leaves(w, request.device)] if request.exposed else []
    known = [(t, fully_dense(t)) for t in (w, *samples) if not t.is_meta]
    first, shard, shapes = w, w, []
    for rank, span in enumerate(spans):
        piece = _sliced(w, span, known)
        if piece is None:
            piece, joins = _encoded_shard(w, span, known, request), False
        shapes.append([leaf.shape for leaf in leaves(piece)])
        first = first if rank else piece
        shard = piece if rank == request.rank else shard
    if len(spans) < request.world:
        empty = _empty(first, w, request.dim)
        shard = empty if request.rank >= len(spans) else shard
        shapes += [[leaf.shape for leaf in leaves(empty)]] * (request.world - len(spans))
    return Split(shard, shapes if joins or request.exposed else None)


def _smallest_step(w: WrapperBase, request: Request) -> int | None:
    sample, total = _with_varied_leaves(w, request.device), w.shape[request.dim]
    with contextlib.suppress(Exception):
        known = [(sample, fully_dense(sample))]
        for step in (n for n in range(1, total // 2 + 1) if total % n == 0):
            spans = [Span(request.dim, start, step) for start in (0, step)]
            if all(_sliced(sample, span, known) is not None for span in spans):
                return step
    return None


def _encoded(w: WrapperBase, dense: Tensor) -> WrapperBase:
    """`dense` in the class of `w`. A class's own `reencode` may count on the shape of `w`."""
    new = mutation.default_reencode(w, widened(w, dense))
    if not isinstance(new, w._sk_spec.cls) or new.shape != dense.shape:
        raise DispatchError(f"it did not return a {w._sk_spec.name} of that shape")
    values = field_values(with_options_of(w, new, dense.dtype))
    # As after a write, a field that was a wrapper still is one.
    for name, old in tensor_fields(w).items():
        if isinstance(old, WrapperBase) and values.get(name) is not None:
            values[name] = mutation.converted(old, values[name])
    return make_wrapper(w._sk_spec, meta_of(new)._replace(dtype=dense.dtype), values)


def _guesses(w: WrapperBase, span: Span) -> Iterator[WrapperBase | None]:
    """Wrappers over slices of the leaves of `w`, in an order that only the shapes decide."""
    # The user's code may fail in any way on fields that were cut wrongly.
    if w._sk_spec.defines("encode"):
        with contextlib.suppress(Exception):
            # This has the right static fields too, where one of them is the shape.
            template = _encoded(w, torch.zeros(span.shape(w), dtype=w.dtype, device=w.device))
            yield from transplants(template, all_of(template), w, span.box(w))
    old = leaves(w)
    options = [cuts(leaf, w, span.box(w), [span.dim]).values() for leaf in old]
    for chosen in itertools.islice(itertools.product(*options), MOST_GUESSES):
        piece = None
        with contextlib.suppress(Exception):
            parts = [leaf[index] for leaf, index in zip(old, chosen, strict=True)]
            piece = with_leaves(w, parts, resized=True)
        yield piece


def _sliced(
    w: WrapperBase, span: Span, known: list[tuple[WrapperBase, Tensor]]
) -> WrapperBase | None:
    """That span of `w` made from slices of its fields, if the same slices suit all of `known`."""
    if span.length == w.shape[span.dim]:
        return map_leaves(torch.clone, w)
    others = [_guesses(t, span) for t, _ in known if t is not w]
    for pieces in zip(_guesses(w, span), *others, strict=False):
        fitting = [piece for piece in pieces if piece is not None and piece.shape == span.shape(w)]
        with contextlib.suppress(Exception):
            tried = zip(reversed(fitting), reversed(known), strict=False)
            errors = (_error(piece, dense.narrow(*span)) for piece, (_, dense) in tried)
            if len(fitting) == len(pieces) and all(error <= NOISE for error in errors):
                return map_leaves(torch.clone, fitting[0])
    return None


def _error(w: WrapperBase, wanted: Tensor) -> float:
    return relative_error(fully_dense(w), wanted)


def _encoded_again(w: WrapperBase, wanted: Tensor, request: Request) -> WrapperBase:
    name, shape = w._sk_spec.name, tuple(wanted.shape)
    try:
        piece = _encoded(w, wanted.clone())
        error = _error(piece, wanted)
    except Exception as failure:
        cause = str(failure).partition("\n")[0].rstrip(".")
        raise _DoesNotSplit(
            f"{name}.encode failed on a shard of shape {shape} ({cause})"
        ) from failure
    if error > _ROUNDING:
        raise CannotSplit(
            f"{name}.encode changes a shard of shape {shape} by {error:.0%} of its norm"
        )
    if error and not request.may_round:
        raise _DoesNotSplit("its fields do not split, and encoding a shard would round it again")
    return piece


def _encoded_shard(
    w: WrapperBase, span: Span, known: list[tuple[WrapperBase, Tensor]], request: Request
) -> WrapperBase:
    if request.exposed or not w._sk_spec.defines("encode"):
        why = "they are exposed" if request.exposed else f"{w._sk_spec.name} has no encode"
        raise _DoesNotSplit(f"no slices of its fields give a part of its value, and {why}")
    if not w.is_meta:
        return _encoded_again(w, known[0][1].narrow(*span), request)
    # `encode` may need values, which a meta tensor does not have.
    zeros = torch.zeros(span.shape(w), dtype=w.dtype, device="cpu")
    piece = _encoded_again(w, zeros, request._replace(may_round=True))
    return map_leaves(lambda leaf: leaf.to("meta"), piece)


def _try_on_random_values(w: WrapperBase, size: int, request: Request) -> bool:
    """Refuses a class that cannot write to a shard. Says whether its fields split for any value.

    The parameter's own value may be missing, or zeros, which hide both.
    """
    dim, encodes = request.dim, w._sk_spec.defines("encode")
    try:
        if encodes:
            shape, random = Span(dim, 0, 2 * size).shape(w), torch.Generator().manual_seed(0)
            values = torch.randn(shape, generator=random, device="cpu")
            probe = _encoded(w, (8 * values).to(request.device, w.dtype))
        else:
            probe = _with_varied_leaves(w, request.device)
        dense = fully_dense(probe)
    except Exception:
        # The class takes only certain values. Gathering dense shards is right whatever it does.
        return False
    spans = [Span(dim, 0, size), Span(dim, size, min(size, probe.shape[dim] - size))]
    first, second = (_sliced(probe, span, [(probe, dense)]) for span in spans)
    if encodes and (request.trainable or w.is_meta):
        # Where the fields split, only a step or a load calls `encode`, and those round anyway.
        rounds = request.may_round or second is not None
        _encoded_again(probe, dense.narrow(*spans[1]), request._replace(may_round=rounds))
    if second is not None and request.trainable and mutation.has_own_reencode(w):
        _try_own_reencode(probe, second, spans[1])
    return first is not None and second is not None


def _with_varied_leaves(w: WrapperBase, device: torch.device) -> WrapperBase:
    random = torch.Generator().manual_seed(0)

    def varied(leaf: Tensor) -> Tensor:
        if leaf.is_floating_point() or leaf.is_complex():
            return (1 + torch.rand(leaf.shape, generator=random, device="cpu")).to(leaf.dtype)
        # Integers may be indices, so real ones are kept.
        if leaf.is_meta or bool((leaf == leaf.flatten()[:1]).all()):
            return torch.randint(2, leaf.shape, generator=random, device="cpu").to(leaf.dtype)
        return leaf

    return map_leaves(lambda leaf: varied(leaf).to(device), w)


def _try_own_reencode(w: WrapperBase, shard: WrapperBase, span: Span) -> None:
    """Refuses unless a write does to a shard what it does to those rows of `w`."""
    name, dense = w._sk_spec.name, fully_dense(w)
    try:
        wanted = fully_dense(mutation.encoded_like(w, dense)).narrow(*span)
        error = _error(mutation.encoded_like(shard, dense.narrow(*span).clone()), wanted)
    except Exception as failure:
        raise CannotSplit(f"{name}.reencode failed on a shard ({failure})") from failure
    if error > _ROUNDING:
        raise CannotSplit(f"{name}.reencode changes a shard by {error:.0%} of its norm")


def _empty(first: WrapperBase, w: WrapperBase, dim: int) -> WrapperBase:
    """The shard of a rank that is left with no elements, given that of the first rank."""

    def emptied(leaf: Tensor) -> Tensor:
        is_cut = leaf.dim() > dim and leaf.shape[dim] == first.shape[dim]
        return (leaf.narrow(dim, 0, 0) if is_cut else leaf).clone()

    empty = with_meta(map_leaves(emptied, first), shape=Span(dim, 0, 0).shape(w))
    try:
        dense = fully_dense(empty)
        if mutation.is_writable(empty):
            mutation.encoded_like(empty, dense)
    except Exception as failure:
        raise CannotSplit(
            f"some ranks get no rows, and the class fails on such a shard ({failure})"
        ) from failure
    return empty
