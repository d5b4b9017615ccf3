"""A worker process: a fork where that works, as it inherits everything, else a new interpreter."""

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
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import torch

from .. import _compat
from ..wrappers import Wrapper
from .outcomes import format_error

Job = Callable[[], Iterable[Any]]

# Starting imports much of torch, which a short limit meant for one experiment must not cut off.
START_SECONDS = 600.0


class Died(Exception):
    """The worker gave no answer. The message completes "the process ..."."""


class Unavailable(Exception):
    """No worker can run this job here. The message says why."""


class Worker:
    """A process that sends back whatever `job()` yields.

    It is not a `multiprocessing.Process`: a daemon may not start one, and where it cannot fork it
    runs the caller's script again.
    """

    def __init__(self, job: Job, *, fork: bool) -> None:
        if os.name != "posix":
            raise Unavailable("a worker needs Linux or macOS")
        payload = b"" if fork else _pickled(job)
        self.code: int | None = None
        self.pipe, far_end = multiprocessing.Pipe(duplex=False)
        with far_end:
            self.fresh = None if fork else _start_interpreter(payload, far_end)
            self.pid = _fork(job, far_end, self.pipe) if self.fresh is None else self.fresh.pid

    def receive(self, timeout: float) -> Any:
        if not self.pipe.poll(timeout):
            raise Died(f"hung, and was stopped after {timeout:g} s")
        try:
            message = self.pipe.recv()
        except (EOFError, OSError):
            code = self.close()
            if code < 0:
                raise Died(f"was killed by {signal.Signals(-code).name}") from None
            raise Died(f"exited with status {code}" if code else "exited") from None
        if isinstance(message, Unavailable):
            raise message
        return message

    def close(self) -> int:
        if self.code is None:
            try:
                os.kill(self.pid, signal.SIGKILL)
                if self.fresh is not None:
                    self.code = self.fresh.wait()
                else:
                    self.code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
            except (ProcessLookupError, ChildProcessError):
                # A caller that ignores SIGCHLD has its children reaped, and their status dropped.
                self.code = 0
            self.pipe.close()
        return self.code


def can_fork() -> bool:
    # Even with no accelerator: on a CUDA build, fake tensors make autograd start device threads.
    return sys.platform == "linux" and fork_works()


def fork_works() -> bool:
    """A fork can use neither an accelerator nor autograd once its parent has started them."""
    with contextlib.closing(Worker(_use_torch, fork=True)) as worker:
        try:
            return bool(worker.receive(60.0))
        except Died:
            return False


def _use_torch() -> list[bool]:
    with torch.inference_mode(False), torch.enable_grad():
        device = torch.accelerator.current_accelerator(check_available=True)
        torch.ones((), device=device, requires_grad=True).neg().backward()
    return [True]


def _flush() -> None:
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()


def _fork(job: Job, pipe: Connection, callers_end: Connection) -> int:
    # Every worker needs this, and it takes seconds; forks inherit it.
    _compat.import_compiler()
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
        _serve(job, pipe)
    return pid


def _pickled(job: Job) -> bytes:
    try:
        from cloudpickle import Pickler as Base  # type: ignore[import-untyped]
    except ImportError:
        Base = pickle.Pickler

    class Pickler(Base):
        def reducer_override(self, value: object) -> Any:
            # A class that is sent by value takes along the operators that it mentions.
            if (name := _compat.operator_path(value)) is not None:
                return pkgutil.resolve_name, (f"torch:ops.{name}",)
            # But not its rules, and checking it without them would pass a wrong one.
            if isinstance(value, type) and issubclass(value, Wrapper) and is_local(value):
                raise pickle.PicklingError(f"{value.__qualname__} cannot be imported")
            return getattr(super(), "reducer_override", lambda _: NotImplemented)(value)

    file = io.BytesIO()
    try:
        Pickler(file).dump(job)
    except Exception as error:
        raise Unavailable(f"`make` cannot be sent to one ({format_error(error)})") from error
    return file.getvalue()


def is_local(kind: type) -> bool:
    """Whether the class was defined where another process cannot import it."""
    return kind.__module__ == "__main__" or "<locals>" in kind.__qualname__


def _start_interpreter(payload: bytes, pipe: Connection) -> subprocess.Popen[bytes]:
    script = f"from {__name__} import serve_stdin; serve_stdin({pipe.fileno()})"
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


def serve_stdin(descriptor: int) -> NoReturn:
    def job() -> Iterable[Any]:
        try:
            loaded = pickle.loads(sys.stdin.buffer.read())
        except Exception as error:
            return [Unavailable(f"`make` cannot be loaded in one ({format_error(error)})")]
        return loaded()

    _serve(job, Connection(descriptor, readable=False))


def _serve(job: Job, pipe: Connection) -> NoReturn:
    code = 1
    try:
        import resource

        # A crash is a result here: it needs neither a core file nor pytest's stack dump.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        faulthandler.disable()
        # OpenMP's threads do not survive a fork, and waiting for them would hang.
        torch.set_num_threads(1)
        for message in job():
            # The worker is killed as soon as its last message arrives.
            _flush()
            pipe.send(message)
        code = 0
    finally:
        # A fork must never return into its caller's code or run its exit handlers.
        os._exit(code)
