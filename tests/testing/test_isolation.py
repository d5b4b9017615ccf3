import os
import signal
import sys
import threading

import pytest
import torch

import subclasskit as sk
from subclasskit.testing import workers

from .broken import Box, faulty, hang, leave, segfault

aten = torch.ops.aten
CASES = ["operators.abs", "operators.exp", "operators.relu"]


@pytest.mark.parametrize(
    ("fault", "detail"),
    [(segfault, "SIGSEGV"), (leave, "status 3"), (lambda *_: sys.exit(), "status")],
)
def test_a_crash_costs_one_case(fault, detail):
    local = faulty(aten.exp, fault)
    report = sk.check(lambda t: local(t), checks=[*CASES, "views.t"])
    assert [case.status for case in report["operators"].cases] == ["passed", "crashed", "passed"]
    assert detail in report["operators"].detail
    assert report["views"].status == "passed"


@pytest.mark.skipif(
    threading.current_thread() is not threading.main_thread(), reason="sets a signal handler"
)
def test_a_caller_that_ignores_its_children_survives_a_crash():
    before = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        (result,) = sk.check(faulty(aten.exp, segfault), checks=CASES)
    finally:
        signal.signal(signal.SIGCHLD, before)
    assert [case.status for case in result.cases] == ["passed", "crashed", "passed"]


def test_a_hang_is_stopped():
    (result,) = sk.check(faulty(aten.exp, hang), checks="operators.exp", timeout=0.5)
    assert result.status == "crashed" and "hung" in result.detail


def test_a_new_interpreter_takes_a_lambda_and_a_local_class(monkeypatch):
    monkeypatch.setattr(workers, "can_fork", lambda: False)
    local = faulty(aten.exp, segfault)
    (result,) = sk.check(lambda t: local(t), checks=CASES[:2])
    assert [case.status for case in result.cases] == ["passed", "crashed"]


def test_a_factory_that_cannot_be_sent_runs_here_with_a_warning(monkeypatch):
    monkeypatch.setattr(workers, "can_fork", lambda: False)
    lock = threading.Lock()
    with pytest.warns(UserWarning, match="without a worker"):
        assert sk.check(lambda t: lock and Box(t), checks="value")


def test_a_local_wrapper_is_never_checked_without_its_rules(monkeypatch):
    @sk.tensor
    class Negated:
        opposite: torch.Tensor

        def materialize(self):
            return -self.opposite

    @Negated.implements(aten.exp)
    def _(x):
        return x.opposite.exp()

    def status():
        return sk.check(lambda t: Negated(-t), checks="operators.exp")["operators"].status

    assert status() == "wrong"
    monkeypatch.setattr(workers, "can_fork", lambda: False)
    with pytest.warns(UserWarning, match="Negated cannot be imported"):
        assert status() == "wrong"


@pytest.mark.skipif(torch.accelerator.is_available(), reason="a fork may really be unusable")
def test_a_fork_that_cannot_run_backward_is_noticed(monkeypatch):
    assert workers.can_fork()
    monkeypatch.setattr(torch.autograd, "backward", None)
    assert not workers.can_fork()


def test_an_interrupted_run_leaves_no_worker(tmp_path):
    def make(dense):
        (tmp_path / str(os.getpid())).touch()
        return faulty(aten.exp, hang)(dense)

    def interrupt(done, total, name):
        raise KeyboardInterrupt

    # The traceback is kept, as a notebook keeps it, so nothing is freed by chance.
    with pytest.raises(KeyboardInterrupt) as _kept:
        sk.check(make, checks=CASES, progress=interrupt)
    (worker,) = tmp_path.iterdir()
    with pytest.raises(ProcessLookupError):
        os.kill(int(worker.name), 0)


def test_a_worker_runs_after_the_caller_used_threads():
    torch.set_num_threads(2)
    try:
        torch.randn(300_000).exp().sum()
        assert sk.check(Box, checks="operators.exp", shape=(512, 512), timeout=30)
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize("isolate", [True, False])
def test_the_caller_is_left_alone_and_does_not_matter(isolate):
    before = torch.get_rng_state()
    with torch.inference_mode():
        (result,) = sk.check(Box, checks="autograd.leaf", isolate=isolate)
    assert result.status == "passed"
    assert torch.equal(torch.get_rng_state(), before)
