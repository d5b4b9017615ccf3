"""Reads the plain value that any subclass stands for, and compares values."""

from __future__ import annotations

import cmath
from typing import Any

import torch

from .. import _compat
from .._core.pytree import inner_tensors, tree_leaves_with_path
from ..errors import SubclassError
from ..wrappers import layers, materialize

# These are wide enough for another order of summation, or for casting each field of a wrapper.
_PRECISION = {8: 1e-9, 4: 1e-4, 2: 4e-3, 1: 0.25}
_BFLOAT16_PRECISION = 3e-2


def is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter)


def companion_names(tensor: torch.Tensor) -> list[str]:
    """The companions of a propagating wrapper. Any other tensor has none."""
    outermost: Any = layers(tensor)[:1]
    return [field.name for cls in outermost for field in cls._sk_fields if field.follows]


def holds_companions(tensor: torch.Tensor) -> bool:
    inner = inner_tensors(tensor).values()
    return bool(companion_names(tensor)) or any(map(holds_companions, inner))


def unwrap_outermost(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` with at least its outermost subclass taken off."""
    if not _compat.overrides_dispatch(tensor):
        return _compat.as_plain_tensor(tensor)
    if layers(tensor):
        return materialize(tensor)
    kind = type(tensor)
    for method in ("dequantize", "full_tensor", "to_dense"):
        if getattr(kind, method, None) is not getattr(torch.Tensor, method, None):
            return getattr(tensor, method)()
    inner = list(inner_tensors(tensor).values())
    try:
        return _copied_out(tensor)
    except Exception:
        if len(inner) != 1 or inner[0].dtype != tensor.dtype:
            raise
        return inner[0]


def _copied_out(tensor: torch.Tensor) -> torch.Tensor:
    # A subclass may drop the copy, and would then seem to hold whatever the target held.
    for fill in (0, 1):
        plain = torch.full(tensor.shape, fill, dtype=tensor.dtype, device=tensor.device)
        plain.copy_(tensor)
        if plain.is_meta or plain.numel() == 0 or (plain != fill).any():
            return plain
    raise unreadable(tensor)


def unreadable(tensor: torch.Tensor) -> SubclassError:
    return SubclassError(
        f"Cannot read the value of a {type(tensor).__name__}. Pass dense=, a function that turns "
        "it into a plain tensor."
    )


def tree_leaves(tree: Any) -> list[Any]:
    return [leaf for _, leaf in tree_leaves_with_path(tree)]


def precision(*dtypes: torch.dtype) -> float:
    """The relative error that rounding explains in the narrowest of these dtypes."""
    return max(
        (
            _BFLOAT16_PRECISION if d == torch.bfloat16 else _PRECISION[d.to_real().itemsize]
            for d in dtypes
            if d.is_floating_point or d.is_complex
        ),
        default=0.0,
    )


def metadata_difference(actual: torch.Tensor, expected: torch.Tensor) -> str | None:
    for name in ("shape", "dtype", "device"):
        if getattr(actual, name) != getattr(expected, name):
            return f"has {name} {getattr(actual, name)}, expected {getattr(expected, name)}"
    return None


def difference(
    actual: torch.Tensor, expected: torch.Tensor, rounding: float, tolerance: float = 0.0
) -> str | None:
    """How two plain tensors differ, or None if they agree.

    `rounding` is relative to each element, `tolerance` to the largest one.
    """
    if (problem := metadata_difference(actual, expected)) is not None:
        return problem
    if expected.is_meta:
        return None
    # Not every device has 64-bit floats.
    actual, expected = actual.cpu(), expected.cpu()
    if expected.is_floating_point() or expected.is_complex():
        wide = torch.complex128 if expected.is_complex() else torch.float64
        actual, expected = actual.to(wide), expected.to(wide)
        if torch.equal(actual, expected):
            return None
        sizes = expected.abs()[expected.isfinite()]
        # A sum that cancels keeps the rounding error of its terms, so small elements get a floor.
        floor = rounding * (sizes.median() + 0.1) + tolerance * sizes.max() if len(sizes) else 0
        bad = ~torch.isclose(actual, expected, rounding, float(floor), equal_nan=True)
    else:
        bad = actual != expected
    if not bad.any():
        return None
    errors = (actual.to(torch.complex128) - expected.to(torch.complex128)).abs()
    at = int(errors.nan_to_num(torch.inf).where(bad, -1).argmax())
    got, wanted = actual.flatten()[at].item(), expected.flatten()[at].item()
    return f"differs in {int(bad.sum())} of {bad.numel()} elements: {got:.6g} for {wanted:.6g}"


def same_scalar(actual: Any, expected: Any, rounding: float) -> bool:
    if type(actual) is not type(expected):
        return False
    if isinstance(expected, (float, complex)):
        if cmath.isnan(expected):
            return cmath.isnan(actual)
        return cmath.isclose(actual, expected, rel_tol=rounding, abs_tol=rounding / 10)
    return bool(actual == expected)
