"""Random chains of views, writes and reads agree with a plain tensor."""

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

import subclasskit as sk
from tests.samples import Flipped
from tests.wrappers.kinds import assert_same, every_kind, leaves


def numbers(t, n):
    return torch.arange(t.numel()).reshape(t.shape).to(t.dtype) + n


def axis(t, n):
    return n % max(t.dim(), 1)


VIEWS = {
    "transpose": lambda t, n: t.transpose(0, axis(t, n)),
    "select": lambda t, n: t.select(axis(t, n), n % 2),
    "slice": lambda t, n: t[n % 2 :: 1 + n // 3],
    "narrow": lambda t, n: t.narrow(axis(t, n), 1, 1),
    "view": lambda t, n: t.view(2, -1),
    "reshape": lambda t, n: t.reshape(-1),
    "unsqueeze": lambda t, n: t.unsqueeze(axis(t, n)),
    "squeeze": lambda t, n: t.squeeze(),
    "diagonal": lambda t, n: t.diagonal(n % 2),
    "chunk": lambda t, n: t.chunk(2, axis(t, n))[-1],
    "unbind": lambda t, n: t.unbind(axis(t, n))[-1],
    "unfold": lambda t, n: t.unfold(axis(t, n), 2, 2),
    "expand": lambda t, n: t.expand(2, *t.shape)[1],
    "detach": lambda t, n: t.detach(),
    "data": lambda t, n: t.data,
    "contiguous": lambda t, n: t.contiguous(),
    "clone": lambda t, n: t.clone(),
    "transpose_": lambda t, n: t.transpose_(0, axis(t, n)),
    "unsqueeze_": lambda t, n: t.unsqueeze_(0),
    "conj": lambda t, n: t.conj(),
    "imag": lambda t, n: t.imag,
    "as real": lambda t, n: torch.view_as_real(t),
}
WRITES = {
    "add_": lambda t, other, n: t.add_(n + 1),
    "neg_": lambda t, other, n: t.neg_(),
    "fill_": lambda t, other, n: t.fill_(n),
    "copy_": lambda t, other, n: t.copy_(numbers(t, n)),
    "item": lambda t, other, n: t.__setitem__(n % 2, n),
    "index": lambda t, other, n: t.__setitem__(torch.tensor([0]), n),
    "mask": lambda t, other, n: t.masked_fill_(numbers(t, 0).real % 2 == 0, n),
    "out": lambda t, other, n: torch.mul(numbers(t, n), 2, out=t),
    "itself": lambda t, other, n: t.add_(t),
    "halves": lambda t, other, n: t[0].copy_(t[1].clone()),
    "another": lambda t, other, n: t.sub_(other.reshape(-1)[:1].sum().real),
    "foreach": lambda t, other, n: torch._foreach_add_([t, other], 1),
}
small = st.integers(0, 5)


class Twins(RuleBasedStateMachine):
    def __init__(self, make, dtype):
        super().__init__()
        plain = torch.arange(24).reshape(2, 3, 4).to(dtype) * (1 + 2j if dtype.is_complex else 1)
        self.pairs = [(make(plain.clone()), plain)]

    def pick(self, which):
        return self.pairs[-1 - which % len(self.pairs)]

    @rule(name=st.sampled_from(list(VIEWS)), which=small, n=small)
    def view(self, name, which, n):
        ours, plain = self.pick(which)
        try:
            view = VIEWS[name](plain, n)
        except (RuntimeError, IndexError):
            with pytest.raises((RuntimeError, IndexError)):
                VIEWS[name](ours, n)
        else:
            self.pairs.append((VIEWS[name](ours, n), view))

    @rule(name=st.sampled_from(list(WRITES)), which=small, other=small, n=small)
    def write(self, name, which, other, n):
        (ours, plain), (our_other, plain_other) = self.pick(which), self.pick(other)
        try:
            WRITES[name](plain, plain_other, n)
        except (RuntimeError, IndexError):
            return
        WRITES[name](ours, our_other, n)

    @invariant()
    def all_agree(self):
        for ours, plain in self.pairs:
            assert (ours.shape, ours.is_contiguous()) == (plain.shape, plain.is_contiguous())
            assert torch.equal(sk.materialize(ours), plain)
            assert torch.equal(ours, plain)


@every_kind
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_chains_of_views_and_writes(make, dtype):
    limits = settings(max_examples=25, stateful_step_count=15)
    run_state_machine_as_test(lambda: Twins(make, dtype), settings=limits)


def test_a_view_is_lazy_and_materialize_only_gets_the_whole():
    shapes = []

    @sk.tensor
    class Watched(Flipped):
        def materialize(self):
            shapes.append(self.backwards.shape)
            return super().materialize()

    plain = torch.randn(3, 4)
    w = Watched.encode(plain)
    shapes.clear()
    view = w.t()[1:, 0]
    assert not shapes
    assert torch.equal(view.materialize(), plain.t()[1:, 0]) and shapes == [(3, 4)]


@every_kind
def test_autograd_follows_writes_through_views(make):
    def loss(t):
        t = t.clone()
        t[0].mul_(t[1].clone())
        t.t()[1] = 3
        return t.square().sum()

    ours, plain = leaves(make, 2, 3)
    assert_same(torch.autograd.grad(loss(ours), ours), torch.autograd.grad(loss(plain), plain))


@every_kind
def test_autograd_notices_a_write_to_what_it_saved(make):
    w, x = make(torch.ones(2, 2)), torch.ones(2, 2, requires_grad=True)
    loss = (w * x).sum()
    w[0].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_view_cannot_reach_past_the_value():
    with pytest.raises(RuntimeError, match=r"past the end|out of bounds"):
        Flipped.encode(torch.ones(4)).as_strided((5,), (1,))
