"""Which cases the patterns of one `sk.check` call choose, and which failures they excuse."""

from __future__ import annotations

import difflib
import functools
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from ..errors import ArgumentError
from .checks import CHECKS
from .checks.trial import Trial, run_case
from .isolation import Task
from .opinfo import Sweep
from .outcomes import Outcome
from .reports import FAILING, Case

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
    if isinstance(checks, str) or not isinstance(checks, Iterable):
        checks = CHECKS if checks is None else [checks]
    chosen: dict[str, list[str]] = {}
    for pattern in [*checks, *(SWEEPS if opinfo else ())]:
        for name in _checks_of(pattern):
            chosen.setdefault(name, []).append(pattern)
    if not chosen:
        raise ArgumentError("`checks` is empty, so nothing would run. Pass None to run them all.")
    return {name: chosen[name] for name in (*CHECKS, *SWEEPS) if name in chosen}


def checked_reasons(option: str, given: Mapping[str, str] | None) -> dict[str, str]:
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


def plan(trial: Trial, chosen: dict[str, list[str]], sweeps: dict[str, Sweep]) -> list[Task]:
    planned: list[Task] = []
    for check, patterns in chosen.items():
        if check in sweeps:
            tasks = sweeps[check].tasks(trial, ["*"], prefix=f"{check}.")
        else:
            cases = {f"{check}.{name}": case for name, case in CHECKS[check].cases.items()}
            tasks = [(n, functools.partial(run_case, n, case, trial)) for n, case in cases.items()]
        for pattern in patterns:
            if not any(_matches(case, pattern) for case, _ in tasks):
                raise ArgumentError(
                    f"No OpInfo entry matches {pattern!r}.\n"
                    "Names look like 'opinfo.add' and 'opinfo.linalg.*'."
                )
        planned += [task for task in tasks if any(_matches(task[0], p) for p in patterns)]
    return planned


def judge(outcome: Outcome, may_fail: dict[str, str], may_raise: dict[str, str]) -> Case:
    name, status = outcome.name, "passed" if outcome.status == "equal" else outcome.status
    excuses = [*may_fail.items(), *(may_raise.items() if status == "raises" else ())]
    reason = next((why for pattern, why in excuses if _matches(name, pattern)), None)
    return Case(name, status, outcome.detail, reason if status in FAILING else None)
