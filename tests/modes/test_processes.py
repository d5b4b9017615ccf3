"""Modes in a forked child, and in a process that has loaded their pickles."""

import copy
import multiprocessing
import pickle
import subprocess
import sys
import threading

import pytest
import torch
from torch import nn
from torch.nn.modules import module
from torch.utils.data import DataLoader

import subclasskit as sk
from subclasskit._core import process_state

aten = torch.ops.aten


class Doubling(sk.Mode):
    def dispatch(self, op, args, kwargs):
        return op(*args, **kwargs) * 2


@sk.observer(modules=True)
def tracking(op, args, kwargs, out):
    sk.current_module()


def child_uses_everything():
    @sk.parameter
    class First(nn.Parameter):
        pass

    @sk.parameter
    class Second(nn.Parameter):
        pass

    assert issubclass(sk.combine(First, Second), First)
    with tracking(), Doubling(ops=aten.neg):
        assert torch.ones(()).neg().item() == -2
    assert not module._global_forward_hooks


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_is_free_of_the_locks_and_modes_of_other_threads():
    held, done = threading.Event(), threading.Event()

    def hold(locks):
        if locks:
            return locks[0].run(hold, locks[1:])
        held.set()
        return done.wait()

    thread = threading.Thread(target=tracking()(hold), args=(list(process_state._LOCKS),))
    thread.start()
    child = multiprocessing.get_context("fork").Process(target=child_uses_everything)
    try:
        held.wait()
        child.start()
        child.join(60)
        child.kill()
    finally:
        done.set()
        thread.join()
    assert child.exitcode == 0


class Negated:
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return torch.full((1,), index + 1.0, device="cpu").neg()


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_that_is_started_in_a_block_runs_under_its_modes(workers):
    with tracking(), Doubling(ops=aten.neg):
        (batch,) = DataLoader(Negated(), batch_size=2, num_workers=workers, timeout=20 * workers)
    assert batch.tolist() == [[-2], [-4]]


LOADS = """
import pickle, sys, torch, subclasskit as sk
*modes, with_rules = pickle.load(sys.stdin.buffer)
x = torch.ones(())
for mode in modes:
    with mode:
        print(x.neg().item(), x.abs().item())
try:
    with with_rules:
        pass
except sk.SubclassError as error:
    print(error)
"""


def test_ops_are_right_in_another_process():
    cloudpickle = pytest.importorskip("cloudpickle")

    class Local(sk.Mode, ops=[aten.neg]):
        def dispatch(self, op, args, kwargs):
            return op(*args, **kwargs) * 2

    @sk.mode(ops=torch.neg)
    def local(op, args, kwargs):
        return op(*args, **kwargs) * 2

    class Ruled(sk.Mode):
        pass

    Ruled.implements(aten.neg.default)(lambda mode, x: x)
    data = cloudpickle.dumps([Local(), local(), Local(ops=aten.abs), Ruled()])
    done = subprocess.run([sys.executable, "-c", LOADS], input=data, capture_output=True)
    lines = done.stdout.decode().splitlines()
    assert lines[:3] == ["-2.0 1.0", "-2.0 1.0", "-1.0 2.0"], done.stderr.decode()
    assert "leaves its rules behind" in lines[3]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_keeps_its_ops(duplicate):
    x = torch.ones(())
    with duplicate(Doubling(ops=aten.neg)):
        assert (x.neg().item(), x.abs().item()) == (-2, 1)


def test_a_pickle_that_holds_addresses_is_refused():
    old = Doubling(ops=aten.neg)
    old._sk_ops = frozenset({1234})
    loaded = pickle.loads(pickle.dumps(old))
    for use in (
        loaded.__enter__,
        sk.fuse(loaded).__enter__,
        sk.ModeTensor(torch.ones(1), loaded).neg,
    ):
        with pytest.raises(sk.SubclassError, match="Make the mode again"):
            use()


def test_a_pickle_that_names_an_unknown_operator_is_refused():
    data = pickle.dumps(Doubling(ops=aten.neg.default)).replace(b"aten.neg", b"mine.neg")
    with pytest.raises(sk.SubclassError, match=r"mine\.neg\.default, which is not defined"):
        pickle.loads(data)
