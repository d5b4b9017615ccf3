"""Threads that share an encoded wrapper."""

import copy
import os
import signal
import sys
import threading

import pytest
import torch

import subclasskit as sk
from tests.samples import Flipped, Tagged
from tests.wrappers.encoded.encodings import Halves


@pytest.fixture(autouse=True)
def frequent_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def together(*jobs, times=1):
    errors = []

    def run(job):
        try:
            for _ in range(times):
                job()
        except BaseException as error:
            errors.append(error)

    threads = [threading.Thread(target=run, args=(job,), daemon=True) for job in jobs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
        assert not thread.is_alive()
    if errors:
        raise errors[0]


@sk.tensor
class Hooked:
    """Calls `hook` in the middle of each write."""

    stored: torch.Tensor
    hook: object

    def materialize(self):
        return self.stored * 1

    def reencode(self, dense):
        self.hook()
        return Hooked(dense, self.hook)


def test_writes_through_views_aliases_and_inner_wrappers_are_all_kept():
    inner = Halves.encode(torch.zeros(2, 2))
    outer = Flipped(inner)
    same_memory = Halves(inner.left.detach(), inner.right.detach())
    targets = [inner[0], inner[1], inner.data, Tagged(inner, "x"), outer, same_memory]
    together(*[lambda t=t: t.add_(1) for t in targets], times=30)
    assert inner.tolist() == [[150, 150]] * 2


def test_a_reader_sees_the_fields_of_one_write():
    w = Halves.encode(torch.zeros(64))
    values = [Halves(torch.full((64,), i * 1.0), torch.full((64,), -i * 1.0)) for i in range(3)]

    def write():
        for value in values:
            w.copy_(value)

    def read():
        assert not w.any()

    together(write, read, read, times=200)


def test_writes_that_read_each_other_do_not_deadlock():
    a, b = Halves.encode(torch.ones(4)), Halves.encode(torch.ones(4))
    together(lambda: a.mul_(b), lambda: b.mul_(a), lambda: a.copy_(b), lambda: b.copy_(a), times=50)
    assert a.tolist() == b.tolist() == [1] * 4


def test_encodings_that_write_to_each_other_do_not_deadlock():
    both, nested = threading.Barrier(2), threading.local()

    def write_to(index):
        if not getattr(nested, "now", False):
            nested.now = True
            both.wait(30)
            pair[index].mul_(1)

    pair = [Hooked(torch.zeros(1), lambda i=i: write_to(1 - i)) for i in range(2)]
    together(*[lambda w=w: w.add_(1) for w in pair])
    assert [w.item() for w in pair] == [1, 1]


def during_a_write(job):
    """Calls `job(w)` while another thread is encoding a write of 1 to `w`."""
    inside, done = threading.Event(), threading.Event()

    def pause():
        if not inside.is_set():
            inside.set()
            assert done.wait(30)

    def other():
        assert inside.wait(30)
        try:
            job(w)
        finally:
            done.set()

    w = Hooked(torch.zeros(1), pause)
    together(lambda: w.add_(1), other)
    assert w.item() == 1


def test_a_slow_encode_holds_up_neither_readers_nor_other_wrappers():
    def job(w):
        assert w.item() == copy.deepcopy(w).item() == 0
        assert Halves.encode(torch.zeros(1)).add_(2).item() == 2

    during_a_write(job)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_can_write_what_another_thread_was_writing():
    def job(w):
        if not (pid := os.fork()):
            try:
                signal.alarm(20)
                os._exit(int(w.add_(5).item()))
            finally:
                os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 5

    during_a_write(job)
