import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import subclasskit as sk
from tests.modes.examples import aten, log, scaled_sin, shifted_sin, stack


class Note(sk.Mode):
    """Writes into a shared diary, so that the order of events between modes counts too."""

    def __init__(self, diary, name, ops=None):
        super().__init__(ops=ops)
        self.diary, self.name = diary, name

    def __enter__(self):
        self.diary.append((self.name, "enter"))
        return super().__enter__()

    def __exit__(self, *exception):
        self.diary.append((self.name, "exit"))
        return super().__exit__(*exception)

    def observe(self, op, args, kwargs, out):
        self.diary.append((self.name, op, tuple(out.shape)))


class NoteWithRule(Note):
    pass


@NoteWithRule.implements(aten.mm)
def _(mode, a, b):
    return b @ a


KINDS = [
    lambda diary, name: Note(diary, name),
    lambda diary, name: Note(diary, name, ops=[aten.mul, aten.mm]),
    lambda diary, name: NoteWithRule(diary, name),
    lambda diary, name: log(sink=diary),
    lambda diary, name: scaled_sin(by=name + 2),
    lambda diary, name: shifted_sin(by=name + 1),
]


@given(st.lists(st.sampled_from(KINDS), max_size=6), st.integers(0, 6), st.booleans())
def test_fusing_equals_nesting(kinds, split, inference):
    def run(combine):
        torch.manual_seed(0)
        diary, x = [], torch.randn(2, 2, requires_grad=True)
        with torch.inference_mode(inference), contextlib.ExitStack() as entered:
            for mode in combine([make(diary, name) for name, make in enumerate(kinds)]):
                entered.enter_context(mode)
            out = (x.sin() @ x).cos()
            if not inference:
                out.sum().backward()
        return diary, out.tolist(), None if inference else x.grad.tolist()

    expected = run(list)
    assert run(lambda modes: [sk.fuse(*modes)]) == expected
    assert run(lambda modes: [sk.fuse(sk.fuse(*modes[:split]), *modes[split:])]) == expected


def test_adjacent_observers_share_a_dispatch_and_do_not_see_each_other():
    @sk.observer
    def busy(op, args, kwargs, out):
        out.abs()

    with log(sink=(outer := [])), sk.fuse(log(sink=(fused := [])), busy(), scaled_sin(), busy()):
        assert len(stack()) == 4
        torch.ones(1)
    assert fused == [aten.ones.default, aten.abs.default]
    assert outer.count(aten.abs.default) == 3


def test_a_fused_mode_is_reentrant_and_decorates():
    fused, x = sk.fuse(scaled_sin(), shifted_sin()), torch.randn(2)
    with fused:
        out = fused(torch.sin)(x)
    assert_close(out, (x.sin() * 2 + 1) * 2 + 1)


def test_a_part_that_fails_to_enter_undoes_the_others():
    class Refuses(Note):
        def __enter__(self):
            raise KeyError

    diary = []
    with pytest.raises(KeyError), sk.fuse(Note(diary, "a"), Refuses(diary, "b")):
        pass
    assert diary == [("a", "enter"), ("a", "exit")]


def test_carry_takes_modes_to_other_threads():
    x = torch.randn(2)
    with sk.fuse(scaled_sin(), log(sink=(a := [])), log(sink=(b := []))):
        sine = sk.carry(torch.sin)
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(sine, [x] * 4))
        assert pool.submit(stack).result() == []
    assert_close(results, [2 * x.sin()] * 4)
    assert a == b == [aten.sin.default] * 4


@pytest.mark.parametrize("active", [(), (0,), (1,), (2,), (0, 2), (1, 2), (0, 1, 2)])
def test_carry_adds_only_the_missing_modes_and_keeps_their_order(active):
    modes, x = [scaled_sin(), shifted_sin(), scaled_sin(by=3)], torch.randn(2)
    with sk.fuse(*modes):
        sine = sk.carry(sk.carry(torch.sin))
    with sk.fuse(*[modes[i] for i in active]):
        before = stack()
        out = sine(x)
        assert stack() == before
    assert_close(out, (x.sin() * 2 + 1) * 3)


def test_carry_finds_an_observer_inside_a_fused_group():
    first, second, x = log(sink=(a := [])), log(sink=(b := [])), torch.ones(1)
    with sk.fuse(first, second):
        both = sk.carry(torch.sin)
    with second:
        both(x)
        one = sk.carry(torch.cos)
    with sk.fuse(first, second):
        one(x)
    assert a == b == [aten.sin.default, aten.cos.default]


def test_carry_restores_the_stack_after_an_exception():
    with scaled_sin():
        fail = sk.carry(torch.mm)
    with pytest.raises(RuntimeError, match="must be a matrix"):
        fail(torch.ones(1), torch.ones(1))
    assert stack() == []
