"""Runs experiments in a worker process, so that a segfault or a hang costs only one of them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from .._core.warn import warn_once
from ..errors import ArgumentError, SubclassError
from . import workers
from .outcomes import Outcome, format_error

Task = tuple[str, Callable[[], Outcome]]
Plan = Callable[[], Sequence[Task]]
Progress = Callable[[int, int, str], object]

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
    return _outcomes(plan, isolate, timeout, (lambda *_: None) if progress is None else progress)


def _outcomes(plan: Plan, isolate: bool, timeout: float, progress: Progress) -> Iterator[Outcome]:
    if isolate:
        try:
            yield from _in_workers(plan, timeout, progress)
            return
        except workers.Unavailable as reason:
            warn_once(
                ("no worker", str(reason)),
                f"The checks run without a worker process, so a crash will end this one: {reason}. "
                "Define the subclass in a module that can be imported and install cloudpickle, "
                "or pass isolate=False.",
                stacklevel=2,
            )
    tasks = plan()
    for done, (_, task) in enumerate(tasks, 1):
        outcome = _run_task(task)
        progress(done, len(tasks), outcome.name)
        yield outcome


def _run_task(task: Callable[[], Outcome]) -> Outcome:
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
        return task()


def _job(plan: Plan, start: int) -> Iterator[Any]:
    """What a worker sends: the names of the tasks, then their outcomes from `start` on."""
    try:
        tasks = plan()
    except SubclassError as error:
        yield error
    except Exception as error:
        yield SubclassError(f"The checker could not list its cases: {format_error(error)}")
    else:
        yield [name for name, _ in tasks]
        yield from (_run_task(task) for _, task in tasks[start:])


def _in_workers(plan: Plan, timeout: float, progress: Progress) -> Iterator[Outcome]:
    done, total, fork = 0, 1, workers.can_fork()
    while done < total:
        job = functools.partial(_job, plan, done)
        with contextlib.closing(workers.Worker(job, fork=fork)) as worker:
            try:
                names = worker.receive(max(timeout, workers.START_SECONDS))
            except workers.Died as death:
                raise SubclassError(
                    f"The checker's worker process {death} before it ran anything.\n"
                    "Pass isolate=False to run the checks in this process."
                ) from None
            if isinstance(names, SubclassError):
                raise names
            total, alive = len(names), True
            while alive and done < total:
                try:
                    outcome = worker.receive(timeout)
                except workers.Died as death:
                    outcome, alive = Outcome(names[done], "crashed", f"the process {death}"), False
                done += 1
                progress(done, total, outcome.name)
                yield outcome
