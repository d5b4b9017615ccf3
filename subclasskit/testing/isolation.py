"""Runs experiments in a worker process, so that a segfault or a hang costs only one of them."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import io
import multiprocessing
import os
import pickle
import pkgutil
import signal
import subprocess
import sys
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import torch

from .. import _torch_check as _torch
from ..errors import ArgumentError, SubclassError
from .outcomes import Outcome, describe

Task = tuple[str, Callable[[], Outcome]]
Plan = Callable[[], Sequence[Task]]
Steps = Generator[tuple[int, int, Outcome], None, None]
Progress = Callable[[int, int, str], object]

# Planning imports much of torch, which a short limit meant for one experiment must not cut off.
_PLANNING_SECONDS = 600.0
_MAX_SECONDS = 1_000_000


def run(
    plan: Plan, *, isolate: bool, timeout: float, progress: Progress | None = None
) -> Iterator[Outcome]:
    """The outcome of each task that `plan()` lists. The plan too is made in the worker."""
    if not isinstance(timeout, (int, float)) or not 0 < timeout <= _MAX_SECONDS:
        raise ArgumentError(
            f"`timeout` must be above 0 and at most {_MAX_SECONDS}, not {timeout!r}."
        )
    if progress is not None and not callable(progress):
        raise ArgumentError(f"`progress` must be a function (done, total, name), not {progress!r}.")
    return _reported(_in_workers(plan, timeout) if isolate else _here(plan), progress)


def _reported(
    steps: Steps, progress: Progress | None
) -> Iterator[Outcome]:
    with contextlib.closing(steps):
        for done, total, outcome in steps:
            if progress is not None:
                progress(done, total, outcome.name)
            yield outcome


def _here(plan: Plan) -> Steps:
    tasks = plan()
    for done, (_, task) in enumerate(tasks, 1):
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
            outcome = task()
        yield done, len(tasks), outcome


def _in_workers(plan: Plan, timeout: float) -> Steps:
    done, total = 0, 1
    while done < total:
        with contextlib.closing(_Worker(plan, done)) as worker:
            try:
                names = worker.receive(max(timeout, _PLANNING_SECONDS))
            except _Died as death:
                raise SubclassError(
                    f"The checker's worker process {death} before it ran anything.\n"
                    "Pass isolate=False to run the checks in this process."
                ) from None
            if isinstance(names, SubclassError):
                raise names
            total = len(names)
            try:
                while done < total:
                    outcome = worker.receive(timeout)
                    done += 1
                    yield done, total, outcome
            except _Died as death:
                done += 1
                yield done, total, Outcome(names[done - 1], "crashed", f"the process {death}")


class _Died(Exception):
    """The worker gave no answer. The message completes "the process ..."."""


class _Worker:
    """A process that sends the names of a plan's tasks, then their outcomes from `start` on.

    It is not a `multiprocessing.Process`: a daemon may not start one, and where it cannot fork it
    runs the caller's script again.
    """

    def __init__(self, plan: Plan, start: int) -> None:
        if os.name != "posix":
            raise ArgumentError(
                "The checker's worker process needs Linux or macOS.\n"
                "Pass isolate=False to run the checks in this process."
            )
        self.fresh: subprocess.Popen[bytes] | None = None
        self.code: int | None = None
        self.pipe, far_end = multiprocessing.Pipe(duplex=False)
        with far_end:
            if can_fork():
                self.pid = _fork(plan, start, far_end, self.pipe)
            else:
                self.fresh = _start_interpreter(plan, start, far_end)
                self.pid = self.fresh.pid

    def receive(self, timeout: float) -> Any:
        if not self.pipe.poll(timeout):
            raise _Died(f"hung, and was stopped after {timeout:g} s")
        try:
            return self.pipe.recv()
        except (EOFError, OSError):
            code = self.close()
        if code < 0:
            raise _Died(f"was killed by {signal.Signals(-code).name}")
        raise _Died(f"exited with status {code}")

    def close(self) -> int:
        if self.code is None:
            os.kill(self.pid, signal.SIGKILL)
            if self.fresh is not None:
                self.code = self.fresh.wait()
            else:
                self.code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
            self.pipe.close()
        return self.code


def can_fork() -> bool:
    """With an accelerator, autograd has threads of its own and refuses to run in a fork."""
    return sys.platform == "linux" and torch.accelerator.device_count() == 0


def _flush() -> None:
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()


def _fork(plan: Plan, start: int, pipe: Connection, callers_end: Connection) -> int:
    # Every worker needs this, and it takes seconds; forks inherit it.
    _torch.import_compiler()
    # Whatever is still buffered would otherwise be printed by both processes.
    _flush()
    with warnings.catch_warnings():
        # Python warns of forking beside torch's thread pool, which the worker never uses.
        warnings.simplefilter("ignore", DeprecationWarning)
        pid = os.fork()
    if pid == 0:
        # The caller's garbage must not be finalised twice: it may own files or processes.
        gc.freeze()
        # So that the worker's next send fails, and ends it, if the caller is killed.
        callers_end.close()
        _serve(lambda: plan, start, pipe)
    return pid


def _pickled(plan: Plan) -> bytes:
    try:
        import cloudpickle  # type: ignore[import-untyped]
    except ImportError:
        return pickle.dumps(plan)

    class Pickler(cloudpickle.Pickler):
        # A class that is sent by value takes along the operators that it mentions.
        def reducer_override(self, value: object) -> Any:
            if (name := _torch.operator_path(value)) is not None:
                return pkgutil.resolve_name, (f"torch:ops.{name}",)
            return super().reducer_override(value)

    file = io.BytesIO()
    Pickler(file).dump(plan)
    return file.getvalue()


def _start_interpreter(plan: Plan, start: int, pipe: Connection) -> subprocess.Popen[bytes]:
    try:
        payload = _pickled(plan)
    except Exception as error:
        raise ArgumentError(
            f"`make` cannot be sent to a worker process: {describe(error)}\n"
            "Define it at the top level of a module, install subclasskit[check] (which can send "
            "lambdas), or pass isolate=False."
        ) from error
    script = f"from {__name__} import serve_stdin; serve_stdin({start}, {pipe.fileno()})"
    process = subprocess.Popen(
        [sys.executable, "-c", script],
        stdin=subprocess.PIPE,
        pass_fds=[pipe.fileno()],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(p or os.getcwd() for p in sys.path)},
    )
    # If the worker is already dead, the first `receive` says so.
    with contextlib.suppress(BrokenPipeError), process.stdin as stdin:  # type: ignore[union-attr]
        stdin.write(payload)
    return process


def serve_stdin(start: int, descriptor: int) -> NoReturn:
    _serve(lambda: pickle.load(sys.stdin.buffer), start, Connection(descriptor, readable=False))


def _serve(load: Callable[[], Plan], start: int, pipe: Connection) -> NoReturn:
    import resource

    code = 1
    try:
        # A crash is a result here: it needs neither a core file nor pytest's stack dump.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        faulthandler.disable()
        # OpenMP's threads do not survive a fork, and waiting for them would hang.
        torch.set_num_threads(1)
        try:
            tasks = load()()
        except SubclassError as error:
            pipe.send(error)
        except Exception as error:
            pipe.send(SubclassError(f"The checker's worker could not start: {describe(error)}"))
        else:
            pipe.send([name for name, _ in tasks])
            for _, _, outcome in _here(lambda: tasks[start:]):
                # The worker is killed as soon as its last outcome arrives.
                _flush()
                pipe.send(outcome)
        code = 0
    finally:
        # A fork must never return into its caller's code or run its exit handlers.
        os._exit(code)
