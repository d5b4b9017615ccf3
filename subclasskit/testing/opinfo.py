"""Runs a subclass through OpInfo, torch's database of sample calls for each of its operators."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import fnmatch
import functools
import importlib.util
import random
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from .._compat import opinfo
from .._core.pytree import tensors_in
from ..errors import ArgumentError, SubclassError
from . import isolation
from .calls import Call, compare_call
from .outcomes import Outcome, Skip, attempt, skip_on_error
from .reports import FAILING
from .subject import Make, Subject, clone_with_storage
from .values import tree_leaves

VARIANTS = ("function", "inplace", "out")
OPERANDS = ("all", "first", "last")

_Names = list[str] | Callable[[str], bool]
_GROWS_UNINITIALISED = ("resize_", "resize_as_")


def sweep(
    make: Make,
    *,
    dtype: torch.dtype = torch.float32,
    variant: str = "function",
    backward: bool = True,
    names: Iterable[str] | Callable[[str], bool] | None = None,
    max_samples: int | None = None,
    operands: str = "all",
    tolerance: float = 0.0,
    compute_tolerance: float = 0.0,
    dense: Make | None = None,
    isolate: bool = True,
    timeout: float = 300.0,
    progress: isolation.Progress | None = None,
) -> Iterator[Outcome]:
    """Yields one `Outcome` (name, status, detail) for each OpInfo entry: that of its worst sample.

    `variant` is "function", "inplace" or "out". `names` holds globs on entry names such as
    "linalg.*" or "div.floor_rounding", or is a predicate. `max_samples` caps the samples that run
    for each entry. `operands` wraps "all" the tensors that `make` takes, or only the "first" or
    "last" of them. The rest is as for `sk.check`.

    OpInfo is imported in a worker process, anew for each call, because importing it changes torch.
    """
    subject = Subject(make, dense, tolerance, compute_tolerance, dtype)
    options = Sweep(variant, backward, max_samples, operands)
    if not callable(names):
        names = ["*"] if names is None else [names] if isinstance(names, str) else list(names)
    require_extra()
    plan = functools.partial(options.tasks, subject, names)
    return isolation.run(plan, isolate=isolate, timeout=timeout, progress=progress)


def require_extra() -> None:
    missing = [name for name in ("expecttest", "numpy") if importlib.util.find_spec(name) is None]
    if missing:
        raise SubclassError(
            f"The OpInfo sweep needs {' and '.join(missing)}, which torch's database imports.\n"
            f"Install the `check` extra, or run: pip install {' '.join(missing)}"
        )


@dataclasses.dataclass(frozen=True)
class Sweep:
    variant: str = "function"
    backward: bool = True
    max_samples: int | None = None
    operands: str = "all"

    def __post_init__(self) -> None:
        for name, allowed in (("variant", VARIANTS), ("operands", OPERANDS)):
            if (given := getattr(self, name)) not in allowed:
                raise ArgumentError(f"`{name}` must be one of {allowed}, not {given!r}.")
        limit = self.max_samples
        if limit is not None and (not isinstance(limit, int) or limit < 1):
            raise ArgumentError(f"`max_samples` must be None or at least 1, not {limit!r}.")

    def tasks(self, subject: Subject, names: _Names, prefix: str = "") -> list[isolation.Task]:
        entries = {entry.full_name: entry for entry in opinfo.opinfo_database()}
        return [
            (prefix + name, functools.partial(self._entry, subject, prefix + name, entries[name]))
            for name in _select(list(entries), names)
        ]

    def _entry(self, subject: Subject, name: str, entry: Any) -> Outcome:
        samples: list[tuple[int, Any]] = []
        listed = attempt(name, lambda: samples.extend(self._samples(entry, subject)))
        if not samples:
            return Outcome(name, "skipped", listed.detail or "OpInfo has no sample")
        outcomes: list[Outcome] = []
        counts: collections.Counter[str] = collections.Counter()
        for index, sample in samples:
            if len(outcomes) - counts["skipped"] == self.max_samples:
                break
            shapes = [tuple(t.shape) for t in tensors_in(sample.input, sample.args, sample.kwargs)]
            run = functools.partial(self._sample, subject, entry, sample)
            outcomes.append(attempt(f"sample {index} on {shapes}", run))
            counts[outcomes[-1].status] += 1
        found = min(outcomes, key=lambda each: (*FAILING, "equal", "skipped").index(each.status))
        tally = ", ".join(f"{count} {status}" for status, count in counts.most_common())
        detail = tally if found.status == "equal" else f"{found.detail} ({found.name}; {tally})"
        return Outcome(name, found.status, detail)

    def _samples(self, entry: Any, subject: Subject) -> list[tuple[int, Any]]:
        dtype, device = subject.dtype, subject.device
        if not entry.supports_dtype(dtype, device.type):
            raise Skip(f"torch has no {dtype} kernel for the {device.type.upper()}")
        if self.variant == "inplace" and entry.inplace_variant is None:
            raise Skip("it has no in-place form")
        if self.variant == "out" and not entry.supports_out:
            raise Skip("it has no out= form")
        differentiate = (
            self.backward
            and self.variant != "out"
            and (self.variant != "inplace" or entry.supports_inplace_autograd)
            and entry.supports_autograd
            and (dtype.is_floating_point or dtype.is_complex)
            and dtype in entry.supported_backward_dtypes(device.type)
        )
        # The seed is the name, so that an entry gets the same samples alone as in a whole sweep.
        seed = zlib.crc32(entry.full_name.encode())
        with _seeded(seed):
            # `sample_inputs` would walk the Python stack in search of a running test.
            made = entry.sample_inputs_func(entry, str(device), dtype, differentiate)
            samples = list(enumerate(made))
        if self.max_samples is not None:
            # The first few are mostly scalars and empty tensors.
            random.Random(seed).shuffle(samples)
        return samples

    def _sample(self, subject: Subject, entry: Any, sample: Any) -> None:
        call = Call(entry.op, (sample.input, *sample.args), dict(sample.kwargs))
        if self.variant == "inplace":
            if sample.broadcasts_input or not isinstance(sample.input, torch.Tensor):
                raise Skip("the result does not fit into the first operand")
            call = dataclasses.replace(call, function=entry.inplace_variant, target=sample.input)
        elif self.variant == "out":
            call = _with_out(call)
        if opinfo.leaves_output_uninitialised(entry):
            call = dataclasses.replace(call, defined=0)
        elif entry.name in _GROWS_UNINITIALISED:
            call = dataclasses.replace(call, defined=sample.input.numel())
        compare_call(subject, call, self.operands)


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seeds the three generators that samples draw on. The runner restores torch's."""
    import numpy

    python_state, numpy_state = random.getstate(), numpy.random.get_state()
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    numpy.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        numpy.random.set_state(numpy_state)


def _with_out(call: Call) -> Call:
    with skip_on_error("plain torch raises"):
        result = call.on([clone_with_storage(t) for t in call.operands()])
    parts = tree_leaves(result)
    if not all(isinstance(t, torch.Tensor) and t.layout == torch.strided for t in parts):
        raise Skip("the result is not made of dense tensors")
    # These differ from the result, so that a dropped write shows.
    outs = [~t if t.dtype == torch.bool else torch.full_like(t, 7) for t in parts]
    out = outs[0] if isinstance(result, torch.Tensor) else tuple(outs)
    return dataclasses.replace(call, kwargs={**call.kwargs, "out": out}, target=out)


def _select(known: list[str], names: _Names) -> list[str]:
    chosen = set(filter(names, known)) if callable(names) else set()
    for pattern in () if callable(names) else names:
        if not (matches := fnmatch.filter(known, pattern)):
            raise ArgumentError(
                f"No OpInfo entry is called {pattern!r}.\n"
                "Names look like 'add', 'linalg.svd' and 'nn.functional.*'."
            )
        chosen.update(matches)
    if not chosen:
        raise ArgumentError("`names` selects no OpInfo entry. Pass None to run them all.")
    return [name for name in known if name in chosen]
