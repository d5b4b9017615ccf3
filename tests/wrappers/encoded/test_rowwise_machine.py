"""A row-wise class and the same class undeclared agree, whatever is done to them."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

import subclasskit as sk
from subclasskit.wrappers.wrapper_base import unwrap_transparent, with_meta
from tests.device import DEVICE

from . import rowwise_kinds as kinds
from .rowwise_kinds import assert_same, randn


def numbers(rng, size, shape, low=0):
    values = [rng.randrange(low, size) for _ in range(math.prod(shape))]
    return torch.tensor(values, dtype=torch.long, device=DEVICE).view(shape)


def some_dim(rng, t):
    """Mostly a leading one."""
    return rng.choice([*range(t.dim()), *range(-t.dim(), -1), *range(t.dim() - 1)])


def basic_index(rng, t):
    def one(size):
        start = rng.randrange(size)
        part = slice(start, rng.randint(start + 1, size), rng.choice([1, 1, 2, 3]))
        return rng.choice([start, part, part, slice(None)])

    return tuple(map(one, t.shape[: rng.choice([t.dim(), *range(1, t.dim())])]))


def advanced_index(rng, t, *, repeats):
    dims = rng.sample(range(t.dim()), rng.choice([1, 1, min(2, t.dim())]))
    index = [slice(None)] * (max(dims) + 1)
    if len(dims) == 1 and rng.random() < 0.3:
        covered = t.shape[dims[0] : dims[0] + rng.randint(1, 2)]
        index[dims[0]] = numbers(rng, 2, covered).bool()
        return tuple(index)
    count = rng.randint(1, 4 if repeats else t.shape[dims[0]])
    for dim in dims:
        index[dim] = numbers(rng, t.shape[dim], (count,), low=-t.shape[dim])
    if not repeats:
        index[dims[0]] = kinds.tensor(rng.sample(range(t.shape[dims[0]]), count))
    return tuple(index)


def views(rng, t):
    dim, index, order = some_dim(rng, t), basic_index(rng, t), rng.sample(range(t.dim()), t.dim())
    piece, leading = rng.randrange(12), [d for d in order if d != t.dim() - 1]
    factor = rng.choice([n for n in range(1, t.shape[dim] + 1) if t.shape[dim] % n == 0])

    def one_of(pieces):
        return pieces[piece % len(pieces)]

    return [
        *[lambda x: x[index]] * 4,
        lambda x: x.permute(order),
        lambda x: x.permute(*leading, -1),
        lambda x: x.unsqueeze(dim),
        lambda x: x.squeeze(),
        lambda x: x.expand(2, *x.shape),
        lambda x: x.unflatten(dim, (factor, -1)),
        lambda x: x.view(-1, x.shape[-1]),
        lambda x: x.view(-1),
        lambda x: x.diagonal(0, 0, -2),
        lambda x: x.narrow(dim, x.shape[dim] - factor, factor),
        lambda x: one_of(x.split(2, dim)),
        lambda x: one_of(x.chunk(2, dim)),
        lambda x: one_of(x.unbind(dim)),
        lambda x: x.detach(),
    ]


def copies(rng, t):
    dim, index = some_dim(rng, t), advanced_index(rng, t, repeats=True)
    rows, ids = numbers(rng, t.shape[dim], (3,)), numbers(rng, t.shape[0], (2, 2))
    spread = numbers(rng, t.shape[dim], (*t.shape[:-1], 1)).expand(t.shape)
    repeats = [rng.randint(1, 2) for _ in range(t.dim())]
    return [
        lambda x: x.clone(),
        lambda x: x.clone(memory_format=torch.contiguous_format),
        lambda x: x[index],
        lambda x: x.index_select(dim, rows),
        lambda x: x.gather(dim, spread),
        lambda x: x.flip(dim),
        lambda x: x.roll(1, dim),
        lambda x: x.repeat(*repeats, 1),
        lambda x: x.repeat(repeats),
        lambda x: x.repeat_interleave(2, dim),
        lambda x: torch.cat([x, x.narrow(dim, 0, 1), x.narrow(dim, 0, 0)], dim),
        lambda x: torch.stack([x, x.flip(0)], dim),
        lambda x: F.embedding(ids, x),
    ]


def writes(rng, t):
    dim, basic = some_dim(rng, t), basic_index(rng, t)
    unique, repeated = (advanced_index(rng, t, repeats=flag) for flag in (False, True))
    rows = kinds.tensor(rng.sample(range(t.shape[dim]), rng.randint(1, t.shape[dim])))
    twice = numbers(rng, t.shape[dim], rows.shape)
    value, mask = (randn(*t.shape) * 8).round() / 4, randn(*t.shape) > 1
    source, flat = value.index_select(dim, rows), numbers(rng, t.numel(), (1,))
    return [
        lambda x: x.copy_(value),
        lambda x: x.add_(value),
        lambda x: x.zero_(),
        lambda x: x.__setitem__(basic, value[basic]),
        lambda x: x.__setitem__(basic, 1.5),
        lambda x: x.__setitem__(basic, x.flip(0)[basic]),
        lambda x: x.__setitem__(unique, value[unique]),
        lambda x: x.__setitem__(unique, x.flip(0)[unique]),
        lambda x: x.__setitem__(repeated, -2.0),
        lambda x: x.index_put_((twice % x.shape[0],), value[0], accumulate=True),
        lambda x: x[basic].mul_(0.5),
        lambda x: x[basic].add_(x[basic]),
        lambda x: torch.neg(value[basic], out=x[basic]),
        lambda x: x.index_copy_(dim, rows, source),
        lambda x: x.index_copy_(dim, rows, x.index_select(dim, twice)),
        lambda x: x.index_add_(dim, twice, source),
        lambda x: x.index_fill_(dim, twice - x.shape[dim], 3.0),
        lambda x: x.masked_fill_(mask, 0.25),
        lambda x: x.put_(flat, value.flatten()[:1]),
    ]


def outcome(call, t):
    try:
        return call(t)
    except (RuntimeError, IndexError) as error:
        if isinstance(error, sk.SubclassError):
            raise
        return error


def strides(t):
    return [step for size, step in zip(t.shape, t.stride(), strict=True) if size > 1]


class Twins(RuleBasedStateMachine):
    """Holds pairs of tensors, many of them views of others, and does the same to both."""

    def __init__(self, declared, undeclared):
        super().__init__()
        self.classes, self.pairs = (declared, undeclared), []

    @initialize(rng=st.randoms(use_true_random=True))
    def start(self, rng):
        torch.manual_seed(rng.randrange(1000))
        rank = 2 if self.classes[0] is kinds.Matrix else rng.choice([1, 2, 2, 3, 3, 4])
        dense = randn(*[rng.choice([1, 2, 3, 4, 6]) for _ in range(rank)]) * 2
        dense = dense.permute(rng.sample(range(rank), rank)) if rng.random() < 0.3 else dense
        self.pairs.append([cls.encode(dense) for cls in self.classes])

    def apply(self, rng, choices, *, writable=False):
        pair = rng.choice(self.pairs[-4:] + self.pairs[:1])
        if writable and 0 in strides(pair[0]):
            pair = self.pairs[0]
        call = rng.choice(choices(rng, pair[0]))
        ours, theirs = (outcome(call, t) for t in pair)
        assert isinstance(ours, Exception) == isinstance(theirs, Exception), (ours, theirs)
        if not isinstance(ours, torch.Tensor):
            return None
        assert_same(ours, theirs)
        return (ours, theirs) if ours.dim() and 0 < ours.numel() < 2000 else None

    @rule(rng=st.randoms(use_true_random=True))
    def view(self, rng):
        if pair := self.apply(rng, views):
            assert strides(pair[0]) == strides(pair[1])
            self.pairs.append(pair)

    @rule(rng=st.randoms(use_true_random=True))
    def copy(self, rng):
        pair = self.apply(rng, copies)
        # The undeclared result is dense, and would not round what is written to it later.
        ours = pair and unwrap_transparent(pair[0])
        if isinstance(ours, self.classes[0]) and ours._sk_base is None:
            twin = self.classes[1].encode(sk.materialize(pair[1]))
            self.pairs.append((ours, with_meta(twin, stride=ours.stride())))

    @rule(rng=st.randoms(use_true_random=True))
    def write(self, rng):
        self.apply(rng, writes, writable=True)

    @invariant()
    def agree(self):
        for ours, theirs in self.pairs:
            assert_same(ours, theirs)
            assert ours._version == theirs._version


@pytest.mark.filterwarnings("ignore::subclasskit.SubclassWarning")
@pytest.mark.parametrize("name", ["Binary", "Grouped", "Nested", "Codebook", "Matrix"])
def test_a_declared_class_agrees_with_the_same_class_undeclared(name):
    classes = getattr(kinds, name), getattr(kinds, f"Undeclared{name}")
    run_state_machine_as_test(
        lambda: Twins(*classes), settings=settings(max_examples=25, stateful_step_count=25)
    )
