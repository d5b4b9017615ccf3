"""An interrupt at any line leaves no part of a mode behind."""

import contextlib
import itertools
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch._dynamo import eval_frame
from torch.nn.modules import module

import subclasskit as sk
from subclasskit._core import process_state
from subclasskit.modes.stack import open_blocks
from tests.modes.examples import stack

PACKAGE = Path(sk.__file__).parent
TRACED = (str(PACKAGE / "modes"), process_state.__file__, str(PACKAGE / "_compat"))


@sk.observer(modules=True)
def names(op, args, kwargs, out, *, seen):
    seen.append(sk.current_module().name)


@sk.mode
def passing(op, args, kwargs):
    return op(*args, **kwargs)


class Entered(sk.Mode):
    def __enter__(self):
        return super().__enter__()

    def observe(self, op, args, kwargs, out):
        pass


def locks_are_free():
    free = []

    def take():
        for lock in process_state._LOCKS:
            free.append(lock._lock.acquire(blocking=False))
            if free[-1]:
                lock._lock.release()

    thread = threading.Thread(target=take)
    thread.start()
    thread.join()
    return all(free)


def state():
    tables = (
        module._global_forward_pre_hooks,
        module._global_forward_hooks,
        module._global_forward_hooks_always_called,
    )
    hooks = [list(table) for table in tables]
    compiler = id(eval_frame._stance), get_eval_frame_callback()
    return stack(), open_blocks(), hooks, compiler, locks_are_free()


def interrupt_each_line(run, check):
    for stop in itertools.count():
        lines, where = itertools.count(), []

        def trace(frame, event, arg, stop=stop, lines=lines, where=where):
            if not frame.f_code.co_filename.startswith(TRACED):
                return None
            if event == "line" and next(lines) == stop:
                where.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
                raise KeyboardInterrupt
            return trace

        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            run()
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(previous)
        if not where:
            assert stop > 20
            return
        assert check(), where


def within(mode):
    def run():
        with mode:
            pass

    return run


def carried():
    with names(seen=[]):
        return sk.carry(lambda: None)


def failing():
    with contextlib.suppress(ZeroDivisionError), names(seen=[]):
        raise ZeroDivisionError


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda mode: within(mode),
        lambda mode: within(sk.fuse(mode, passing())),
        lambda mode: within(sk.fuse(Entered(), mode)),
        lambda mode: mode(lambda: None),
        lambda mode: carried(),
        lambda mode: failing,
    ],
    ids=["with", "fuse", "fuse with __enter__", "decorator", "carry", "error"],
)
def test_entering_and_leaving(make, nested):
    mode = names(seen=[])
    run = make(mode)
    with mode if nested else contextlib.nullcontext():
        before = state()
        interrupt_each_line(run, lambda: state() == before)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_the_tracker_names_modules_rightly_after_an_interrupt_in_its_hooks():
    model, x, seen = nn.Sequential(nn.ReLU(), nn.Tanh()), torch.ones(2), []

    def check():
        seen.clear()
        model(x).neg()
        return seen == ["Sequential.0", "Sequential.1", ""]

    with names(seen=seen):
        interrupt_each_line(lambda: model(x), check)


class Stop(nn.Module):
    def forward(self, x):
        raise KeyboardInterrupt


class Catches(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(Stop())

    def forward(self, x):
        with contextlib.suppress(KeyboardInterrupt):
            self.inner(x)
        return x.neg()


def test_a_forward_that_catches_an_interrupt_is_current_again():
    x, seen = torch.ones(2), []
    with names(seen=seen):
        Catches()(x).neg()
    assert seen == ["Catches", ""]


def test_a_block_forgets_the_interrupted_calls_of_a_module_with_hooks():
    model, x, seen = Stop(), torch.ones(2), []
    model.register_forward_pre_hook(lambda module, args: args[0])
    with names(seen=seen):
        with pytest.raises(KeyboardInterrupt), passing():
            model(x)
        x.neg()
    assert seen == [""]
