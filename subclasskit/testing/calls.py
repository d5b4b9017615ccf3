"""Makes one call on plain tensors and on the subclass, and compares all that it did."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from .. import _compat
from .._core.fields import equal
from .._core.pytree import map_tensors, tensors_in
from .outcomes import Skip, Wrong, skip_on_error
from .subject import Subject, clone_with_storage
from .values import is_plain, metadata_difference, tree_leaves


@dataclasses.dataclass(frozen=True)
class Call:
    """A call on plain tensors. It is differentiated with respect to those that require grad."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)
    # The operand, or the tuple of them, that the call writes to and returns.
    target: Any = None
    # How many leading elements of the result are initialised, if not all are.
    defined: int | None = None

    def operands(self) -> list[torch.Tensor]:
        return list({id(t): t for t in tensors_in(self.args, self.kwargs)}.values())

    def on(self, operands: list[torch.Tensor]) -> Any:
        stand_ins = dict(zip(map(id, self.operands()), operands, strict=True))
        args, kwargs = map_tensors(lambda t: stand_ins[id(t)], (self.args, self.kwargs))
        torch.default_generator.manual_seed(0)
        # Each side draws the same numbers on a device too, as its generator is put back.
        used = [t.device for t in operands if t.device.type not in ("cpu", "meta")][:1]
        if not used:
            return self.function(*args, **kwargs)
        with torch.random.fork_rng(used, device_type=used[0].type):
            return self.function(*args, **kwargs)


class _Run:
    """One side of the comparison: the call made on these operands."""

    def __init__(self, call: Call, operands: list[torch.Tensor]) -> None:
        targets = set(map(id, tensors_in(call.target)))
        self.inputs, self.operands = {}, []
        for index, (sample, operand) in enumerate(zip(call.operands(), operands, strict=True)):
            if sample.requires_grad:
                self.inputs[index] = operand.requires_grad_()
                # Autograd allows no write to a leaf.
                operand = operand.clone() if id(sample) in targets else operand
            self.operands.append(operand)
        self.versions = [_compat.version_of(t) for t in self.operands]
        self.results = tree_leaves(call.on(self.operands))

    def gradients(self, cotangents: dict[int, torch.Tensor]) -> dict[int, torch.Tensor]:
        found = torch.autograd.grad(
            [self.results[index] for index in cotangents],
            list(self.inputs.values()),
            [cotangent.clone() for cotangent in cotangents.values()],
            allow_unused=True,
        )
        return {
            index: torch.zeros(leaf.shape, dtype=leaf.dtype, device=leaf.device)
            if grad is None
            else grad
            for (index, leaf), grad in zip(self.inputs.items(), found, strict=True)
        }


def compare_call(subject: Subject, call: Call, which: str = "all") -> None:
    """Raises `Wrong` if results, operands or gradients differ, and `Skip` if nothing can be told.

    `which` wraps "all" the operands that `make` takes, or the "first" or "last" of them.
    """
    samples = call.operands()
    made = _wrap_operands(subject, samples, which)
    plain = [
        plain_equivalent(subject, made[i], t) if i in made else t for i, t in enumerate(samples)
    ]
    with skip_on_error("plain torch raises"):
        expected = _Run(call, [clone_with_storage(t) for t in plain])
    actual = _Run(
        call, [made[i] if i in made else clone_with_storage(t) for i, t in enumerate(plain)]
    )
    try:
        rounded = _compare_forward(subject, call, actual, expected, plain)
    except Wrong:
        again = _Run(call, [clone_with_storage(t) for t in plain])
        try:
            _compare_forward(subject, call, again, expected, plain)
        except Wrong:
            raise Skip("plain torch gives another result each time") from None
        raise
    # Backward may read the result of a write, and plain torch's was not rounded.
    if expected.inputs and not rounded and call.defined != 0:
        _compare_backward(subject, actual, expected)


def _wrap_operands(
    subject: Subject, samples: list[torch.Tensor], which: str
) -> dict[int, torch.Tensor]:
    made, refusal = {}, "the call has no dense tensor operand"
    for index in range(len(samples))[:: -1 if which == "last" else 1]:
        sample = samples[index]
        if sample.layout != torch.strided:
            continue
        try:
            wrapped = subject.wrap(sample)
        except Skip as skip:
            refusal = str(skip)
            continue
        if (problem := metadata_difference(wrapped, sample)) is not None:
            refusal = f"what make returned {problem}"
            continue
        made[index] = wrapped
        if which != "all":
            break
    if not made:
        raise Skip(refusal)
    return made


def plain_equivalent(subject: Subject, made: torch.Tensor, sample: torch.Tensor) -> torch.Tensor:
    """The value of `made` in its layout, on which `view`, `as_strided` and random fills depend."""
    value = subject.value(made)
    same_strides = made.stride() == sample.stride()
    if same_strides and made.storage_offset() == sample.storage_offset() and equal(value, sample):
        return sample
    if any(step == 0 and size > 1 for step, size in zip(made.stride(), made.shape, strict=True)):
        return value
    return torch.empty_strided(made.shape, made.stride(), dtype=made.dtype).copy_(value)


def _compare_forward(
    subject: Subject, call: Call, actual: _Run, expected: _Run, before: list[torch.Tensor]
) -> bool:
    """Returns whether the encoding rounded a write."""
    if len(actual.results) != len(expected.results):
        raise Wrong(f"there are {len(actual.results)} results, expected {len(expected.results)}")
    written, rounded = {}, False
    for index, (got, wanted) in enumerate(zip(actual.operands, expected.operands, strict=True)):
        what, old = f"after the call, operand {index}", before[index]
        # Batch norm updates its statistics without counting a write.
        if _compat.version_of(wanted) == expected.versions[index] and _unchanged(wanted, old):
            subject.same(what, got, wanted, exact=True)
            continue
        written[id(wanted)] = got
        if call.defined is None:
            subject.holds(what, got, wanted, old)
            rounded |= not is_plain(got) and not _unchanged(subject.value(got), wanted, 1e-6)
    for index, (got, wanted) in enumerate(zip(actual.results, expected.results, strict=True)):
        what = f"result {index}" if len(expected.results) > 1 else "the result"
        if id(wanted) in written and got is not written[id(wanted)] and call.target is not None:
            raise Wrong(f"{what} is not the operand that was written to")
        if call.defined is not None:
            if (problem := metadata_difference(got, wanted)) is not None:
                raise Wrong(f"{what} {problem}")
            if call.defined:
                heads = [subject.value(t).flatten()[: call.defined] for t in (got, wanted)]
                subject.same(what, *heads)
        elif id(wanted) in written:
            subject.same(what, got, subject.value(written[id(wanted)]))
        else:
            subject.same(what, got, wanted)
    return rounded


def _unchanged(now: torch.Tensor, before: torch.Tensor, rtol: float = 0.0) -> bool:
    if now.shape != before.shape:
        return False
    now, before = (t.detach().to_dense().to(torch.complex128) for t in (now, before))
    return torch.allclose(now, before, rtol, 0.0, equal_nan=True)


def _compare_backward(subject: Subject, actual: _Run, expected: _Run) -> None:
    cotangents = {}
    for index, result in enumerate(expected.results):
        if isinstance(result, torch.Tensor) and result.requires_grad:
            if not actual.results[index].requires_grad:
                raise Wrong(f"result {index} does not require grad, so no gradient would flow")
            dense = result.layout == torch.strided
            cotangent = (
                torch.randn(result.shape).to(result.device, result.dtype)
                if dense
                else result.detach()
            )
            is_complex = dense and result.is_complex()
            cotangents[index] = cotangent * (0.6 + 0.8j) if is_complex else cotangent
    try:
        wanted = expected.gradients(cotangents)
    except Exception:
        # Plain torch has no gradient here, so the forward comparison is all that there is.
        return
    for index, grad in actual.gradients(cotangents).items():
        leaf = expected.inputs[index]
        # A class may keep its gradient in its own encoding.
        subject.holds(f"the gradient of operand {index}", grad, wanted[index], leaf)
