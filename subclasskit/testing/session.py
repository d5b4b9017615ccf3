"""Chooses the cases of one `sk.check` call, runs them and gathers the report."""

from __future__ import annotations

import difflib
import functools
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from ..errors import ArgumentError
from . import isolation
from .checks import CHECKS
from .checks.trial import Trial, run_case
from .opinfo import Sweep, require_extra
from .outcomes import Outcome
from .reports import FAILING, Case, Report, Result

SWEEPS = {"opinfo": "function", "opinfo_inplace": "inplace", "opinfo_out": "out"}
_CASES = [f"{check.name}.{case}" for check in CHECKS.values() for case in check.cases]


def _matches(case: str, pattern: str) -> bool:
    return fnmatchcase(case, pattern) or fnmatchcase(case.partition(".")[0], pattern)


def _checks_of(pattern: object) -> list[str]:
    """The checks that a pattern reaches. It reaches a sweep only by starting with its name."""
    if not isinstance(pattern, str):
        raise ArgumentError(f"A check is named by a string, such as 'writes', not by {pattern!r}.")
    if pattern.startswith("opinfo"):
        found = [name for name in SWEEPS if fnmatchcase(name, pattern.partition(".")[0])]
    else:
        found = [case.partition(".")[0] for case in _CASES if _matches(case, pattern)]
    if not found:
        close = difflib.get_close_matches(pattern, [*CHECKS, *SWEEPS, *_CASES], 1)
        guess = f" Did you mean {close[0]!r}?" if close else ""
        raise ArgumentError(
            f"No check or case is called {pattern!r}.{guess}\n"
            f"The checks are: {', '.join([*CHECKS, *SWEEPS])}."
        )
    return list(dict.fromkeys(found))


def select(checks: str | Iterable[str] | None, opinfo: bool) -> dict[str, list[str]]:
    """For each check that is to run, in order, the patterns that choose its cases."""
    if checks is None:
        checks = CHECKS
    patterns = (
        list(checks) if isinstance(checks, Iterable) and not isinstance(checks, str) else [checks]
    )
    chosen: dict[str, list[str]] = {}
    for pattern in [*patterns, *(SWEEPS if opinfo else ())]:
        for name in _checks_of(pattern):
            chosen.setdefault(name, []).append(pattern)
    if not chosen:
        raise ArgumentError("`checks` is empty, so nothing would run. Pass None to run them all.")
    return {name: chosen[name] for name in (*CHECKS, *SWEEPS) if name in chosen}


def _reasons(option: str, given: Mapping[str, str] | None) -> dict[str, str]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(isinstance(r, str) and r for r in given.values()):
        raise ArgumentError(
            f"`{option}` must give a reason for each check, such as "
            f"{{'writes': 'it is read-only'}}, not {given!r}."
        )
    for pattern in given:
        _checks_of(pattern)
    return dict(given)


class Session:
    def __init__(
        self,
        trial: Trial,
        checks: str | Iterable[str] | None,
        opinfo: bool,
        max_samples: int | None,
        expected_failures: Mapping[str, str] | None,
        expected_raises: Mapping[str, str] | None,
    ) -> None:
        self.trial = trial
        self.chosen = select(checks, opinfo)
        self.sweeps = {name: Sweep(form, max_samples=max_samples) for name, form in SWEEPS.items()}
        self.may_fail = _reasons("expected_failures", expected_failures)
        self.may_raise = _reasons("expected_raises", expected_raises)
        if self.chosen.keys() & SWEEPS:
            require_extra()

    def run(self, *, isolate: bool, timeout: float, progress: isolation.Progress | None) -> Report:
        cases: dict[str, list[Case]] = {name: [] for name in self.chosen}
        for outcome in isolation.run(
            self.plan, isolate=isolate, timeout=timeout, progress=progress
        ):
            cases[outcome.name.partition(".")[0]].append(self._judge(outcome))
        make = self.trial.make
        subject = getattr(make, "__qualname__", type(make).__name__).rpartition("<locals>.")[2]
        return Report(subject, [Result(name, tuple(found)) for name, found in cases.items()])

    def plan(self) -> list[isolation.Task]:
        planned: list[isolation.Task] = []
        for name, patterns in self.chosen.items():
            tasks = self._tasks(name)
            for pattern in patterns:
                if not any(_matches(case, pattern) for case, _ in tasks):
                    raise ArgumentError(
                        f"No OpInfo entry matches {pattern!r}.\n"
                        "Names look like 'opinfo.add' and 'opinfo.linalg.*'."
                    )
            planned += [task for task in tasks if any(_matches(task[0], p) for p in patterns)]
        return planned

    def _tasks(self, check: str) -> list[isolation.Task]:
        if check in SWEEPS:
            return self.sweeps[check].tasks(self.trial, None, prefix=f"{check}.")
        cases = {f"{check}.{name}": case for name, case in CHECKS[check].cases.items()}
        return [(n, functools.partial(run_case, n, case, self.trial)) for n, case in cases.items()]

    def _judge(self, outcome: Outcome) -> Case:
        if outcome.status not in FAILING:
            status = "passed" if outcome.status == "equal" else outcome.status
            return Case(outcome.name, status, outcome.detail)
        excuses = [
            *self.may_fail.items(),
            *(self.may_raise.items() if outcome.status == "raises" else ()),
        ]
        reason = next((why for pattern, why in excuses if _matches(outcome.name, pattern)), None)
        return Case(outcome.name, outcome.status, outcome.detail, reason)
