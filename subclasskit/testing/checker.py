"""The entry points: `check` for a report, and `check_suite` for pytest."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from ..errors import ArgumentError
from .reports import Case, Report, Result


def check(
    make: Callable[[torch.Tensor], torch.Tensor],
    *,
    checks: str | Iterable[str] | None = None,
    shape: tuple[int, ...] = (16, 32),
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    tolerance: float = 0.0,
    compute_tolerance: float = 0.0,
    structured: bool = False,
    dense: Callable[[torch.Tensor], torch.Tensor] | None = None,
    expected_failures: Mapping[str, str] | None = None,
    expected_raises: Mapping[str, str] | None = None,
    backend: str | Callable[..., Any] = "aot_eager",
    opinfo: bool = False,
    max_samples: int | None = None,
    isolate: bool = True,
    timeout: float = 300.0,
    progress: Callable[[int, int, str], object] | None = None,
) -> Report:
    """Compares a tensor subclass with plain torch on the value that it stands for.

    Args:
        make: Turns a dense tensor into the subclass. A sample on which it raises is skipped.
        checks: Checks ("writes") or cases ("writes.through_*") to run; by default all.
        shape, dtype, device: Those of the samples.
        tolerance: The error that encoding may add, as a fraction of the largest element.
        compute_tolerance: The same for plain results, if the subclass only approximates them.
        structured: `make` keeps only part of a tensor, as a mask does.
        dense: Reads the subclass's value, if the checker cannot work out how.
        expected_failures: Reasons, by check or case, that excuse any failure.
        expected_raises: Reasons that excuse an exception, but no wrong result and no crash.
        backend: The backend for `torch.compile`.
        opinfo: Also sweeps torch's operator database. Needs the `check` extra.
        max_samples: The most samples to run for each operator in that sweep.
        isolate: Runs the cases in a worker process. Turn it off to use a debugger.
        timeout: The seconds after which an isolated case counts as crashed.
        progress: Called with (done, total, name) after each case.
    """
    # These are imported here so that `import subclasskit` does not pay for the checks.
    from . import isolation, selection
    from .checks.trial import Trial
    from .opinfo import Sweep, require_extra
    from .outcomes import NO_COMPANIONS, NO_OTHER_DEVICE
    from .subject import checked_device

    trial = Trial(
        make,
        dense,
        tolerance,
        compute_tolerance,
        dtype,
        shape,
        structured,
        backend,
        device=checked_device(device),
    )
    chosen = selection.select(checks, opinfo)
    sweeps = {name: Sweep(form, max_samples=max_samples) for name, form in selection.SWEEPS.items()}
    may_fail = selection.checked_reasons("expected_failures", expected_failures)
    may_raise = selection.checked_reasons("expected_raises", expected_raises)
    if chosen.keys() & sweeps:
        require_extra()
    plan = functools.partial(selection.plan, trial, chosen, sweeps)
    cases: dict[str, list[Case]] = {name: [] for name in chosen}
    for outcome in isolation.run(plan, isolate=isolate, timeout=timeout, progress=progress):
        cases[outcome.name.partition(".")[0]].append(selection.judge(outcome, may_fail, may_raise))
    subject = getattr(make, "__qualname__", type(make).__name__).rpartition("<locals>.")[2]
    results = [Result(name, tuple(found)) for name, found in cases.items()]
    if checks is None:
        results = [r for r in results if not r.detail.endswith((NO_COMPANIONS, NO_OTHER_DEVICE))]
    return Report(subject, results)


def check_suite(
    make: Callable[[torch.Tensor], torch.Tensor], **options: Any
) -> Callable[[str], None]:
    """A pytest test with one parameter for each check. The options are those of `check`.

    Assign it to a name that pytest collects: `test_int8 = sk.check_suite(Int8.encode)`.
    """
    import pytest

    from .selection import select
    from .subject import REFUSED

    try:
        inspect.signature(check).bind(make, **options)
    except TypeError as error:
        raise ArgumentError(f"check_suite takes the options of sk.check, and {error}.") from None
    chosen = select(options.pop("checks", None), options.pop("opinfo", False))

    @pytest.mark.parametrize("name", list(chosen))
    def test(name: str) -> None:
        result = check(make, checks=chosen[name], **options)[name]
        # A `make` that is simply broken refuses everything, and must not leave the suite green.
        if result.failed or (result.status == "skipped" and REFUSED in result.detail):
            pytest.fail(result.explain(), pytrace=False)
        if result.expected is not None:
            pytest.xfail(result.expected)
        if result.status == "skipped":
            pytest.skip(result.detail)

    return test
