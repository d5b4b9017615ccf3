"""What the checker found: as objects, as a table and as JSON."""

from __future__ import annotations

import json
import os
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from ..errors import ArgumentError

# The worst comes first. A wrong number is worse than a dead process, which nobody can overlook.
FAILING = ("wrong", "crashed", "raises")

_OPERATOR_HINT = "Give the operator a rule, or run unknown operators on the dense value."
_HINTS = {
    "value": "Pass tolerance= if make rounds, structured=True if it keeps only part of a tensor, "
    "or dense= if the value was misread.",
    "metadata": "Build each wrapper with the shape, strides, offset and dtype of what it holds, "
    "and update them when an in-place operator changes them.",
    "conversions": "These methods bypass __torch_dispatch__, so override them on the class.",
    "operators": _OPERATOR_HINT,
    "views": "A view needs the right strides, and every field (scales too) viewed to match.",
    "writes": "Store each write back into the existing fields, through views too, or raise.",
    "companions": "A rule must return the class, with each companion computed from those of its "
    "operands. Operators that only move elements need no rule.",
    "autograd": "Autograd runs above __torch_dispatch__ and sees neither inner tensors nor work "
    "that __torch_function__ does on them. Use a torch.autograd.Function there.",
    "copying": "detach and clone must return the class with all its attributes; clone and "
    "__deepcopy__ must copy the inner tensors.",
    "saving": "Loading needs copy_ to and from plain tensors, and weights_only needs every class "
    "in the tensor's state passed to torch.serialization.add_safe_globals.",
    "modules": "Handle detach, _to_copy and empty_like for every field, define "
    "__tensor_flatten__, and pass share_memory_ on to the inner tensors.",
    "devices": "Pass the device of _to_copy on to every inner tensor, and take the wrapper's own "
    "device from them.",
    "optimizers": "Optimizers need in-place and _foreach operators that write back, and a "
    "zeros_like that is not lossy, as it holds their state.",
    "inference_mode": "Composite operators such as linear arrive whole here, and a view of a "
    "normal tensor must be built with inference mode off.",
    "compile": "Define __tensor_flatten__ and __tensor_unflatten__, list every inner tensor in "
    "them, and read no data in Python.",
}
_CRASH_HINT = "Native code most likely read the wrapper's own storage, which is empty."
_SKIP_HINT = "Nothing ran. Pass a shape= and a dtype= that make accepts."
_SHOWN = 5


class Case(NamedTuple):
    """One experiment. `expected` is the reason given for its failure, if one excuses it."""

    name: str
    status: str
    detail: str
    expected: str | None = None

    @property
    def failed(self) -> bool:
        return self.status in FAILING and self.expected is None


class Result(NamedTuple):
    """One named check, summed up by the worst of its cases, an unexcused one if there is any."""

    name: str
    cases: tuple[Case, ...]

    def _worst(self) -> Case:
        order = (*FAILING, "passed", "skipped")
        return min(self.cases, key=lambda case: (not case.failed, order.index(case.status)))

    @property
    def status(self) -> str:
        """One of "passed", "wrong", "raises", "crashed" and "skipped"."""
        return self._worst().status

    @property
    def detail(self) -> str:
        case = self._worst()
        return "" if case.status == "passed" else f"{case.name}: {case.detail}"

    @property
    def expected(self) -> str | None:
        """The reason, if the check fails only in ways that the caller expected."""
        return self._worst().expected

    @property
    def failed(self) -> bool:
        return self._worst().failed

    @property
    def hint(self) -> str:
        special = {"passed": "", "skipped": _SKIP_HINT, "crashed": _CRASH_HINT}
        return special.get(self.status, _HINTS.get(self.name, _OPERATOR_HINT))

    def tally(self) -> str:
        statuses = [case.status for case in self.cases]
        order = ("passed", *FAILING, "skipped")
        return ", ".join(f"{statuses.count(s)} {s}" for s in order if s in statuses)

    def explain(self) -> str:
        """The worst cases, the names of the others, and the hint."""
        bad = sorted((c for c in self.cases if c.failed), key=lambda c: FAILING.index(c.status))
        lines = [f"{c.name} ({c.status}): {c.detail}" for c in (bad or [self._worst()])[:_SHOWN]]
        if rest := [case.name.partition(".")[2] for case in bad[_SHOWN:]]:
            lines.append(textwrap.shorten(f"and {len(rest)} more: {', '.join(rest)}", 400))
        return "\n".join([*lines, f"hint: {self.hint}"])

    def __repr__(self) -> str:
        return f"<{self.name}: {self.status}{f' ({self.detail})' if self.detail else ''}>"


class Report:
    """The results of `sk.check`, one for each check. It is true if there are no `failures`."""

    def __init__(self, subject: str, results: Sequence[Result]) -> None:
        self.subject = subject
        self.results = tuple(results)

    @property
    def failures(self) -> list[Result]:
        """The checks that failed unexpectedly. If nothing ran at all, that is all of them."""
        if all(result.status == "skipped" for result in self.results):
            return list(self.results)
        return [result for result in self.results if result.failed]

    def __bool__(self) -> bool:
        return not self.failures

    def __iter__(self) -> Iterator[Result]:
        return iter(self.results)

    def __getitem__(self, name: str) -> Result:
        for result in self.results:
            if result.name == name:
                return result
        ran = ", ".join(result.name for result in self.results)
        raise ArgumentError(f"This report has no check {name!r}. It has: {ran}.")

    def to_json(self, path: str | os.PathLike[str] | None = None) -> str:
        """The whole report as JSON text, which is also written to `path` if there is one."""
        keys = ("name", "status", "failed", "expected", "detail", "hint")
        checks = [
            {k: getattr(each, k) for k in keys} | {"cases": [c._asdict() for c in each.cases]}
            for each in self.results
        ]
        document = {
            "subject": self.subject,
            "torch": str(torch.__version__),
            "failures": [result.name for result in self.failures],
            "checks": checks,
        }
        text = json.dumps(document, indent=2) + "\n"
        if path is not None:
            Path(path).write_text(text, "utf-8")
        return text

    def __repr__(self) -> str:
        rows = [("check", "status", "cases")]
        for result in self.results:
            note = ""
            if result.expected is not None:
                note = f" (expected: {result.expected})"
            elif result.status == "skipped":
                note = f" ({result.cases[0].detail})"
            rows.append((result.name, result.status, result.tally() + note))
        width = max(len(name) for name, _, _ in rows)
        lines = [f"{name:<{width}}  {status:<7}  {cases}" for name, status, cases in rows]
        for result in self.failures:
            if result.failed or result is self.results[0]:
                lines += ["", result.explain()]
        verdict = f"{len(self.failures)} of {len(self.results)} checks failed"
        return "\n".join([*lines, "", f"{self.subject}: {verdict}"])
