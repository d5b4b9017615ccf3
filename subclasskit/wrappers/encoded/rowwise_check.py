"""Trying a row-wise declaration on a small sample, once for each class and configuration.

Some rows are decoded or encoded together, and then one at a time. The sample is random, since the
wrapper at hand may hold only zeros, or be a tracer's stand-in.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import math
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import torch

from ... import _compat
from ...errors import DefinitionError
from ..companions import nested_specs, propagating_spec
from ..wrapper_base import (
    TensorMeta,
    WrapperBase,
    field_values,
    inner_of,
    is_empty,
    is_encoded,
    is_wrapper,
    make_wrapper,
    static_fields,
    tensor_fields,
    view_base,
    with_fields,
)
from .fallback_tracking import untracked
from .meta_inference import decode
from .rowwise_fields import (
    encoded_shape,
    false_declaration,
    is_rowwise,
    map_rows,
    require_leading_dims,
    row_fields,
    shared_fields,
)

Tensor = torch.Tensor
Encode = Callable[[WrapperBase, Tensor], WrapperBase]
# It takes the numbers of some rows of a sample, and gives tensors that start with their shape.
Trial = Callable[[Tensor], Mapping[str, Tensor]]

# One more than a block of 32 rows, and then some.
_ROWS = 35
_CONSTANTS = (int, float, str, enum.Enum, torch.dtype, torch.device)
_KNOWN: dict[Hashable, bool] = {}
_MOST_KNOWN = 4096


class _Checking(threading.local):
    def __init__(self) -> None:
        # The code under trial may itself slice a wrapper of its class.
        self.keys: set[Hashable] = set()


_checking = _Checking()


def verify(w: WrapperBase) -> None:
    """Raises unless slicing the fields of `w` slices its value."""
    require_leading_dims(w)
    decodes_at(w, len(encoded_shape(w)) - 1)


def decodes_at(w: WrapperBase, rank: int) -> bool:
    """Whether `materialize` takes rows with this many leading dimensions, and not just its own."""
    return _once(w, rank, "materialize", _decoding)


def encodes_at(w: WrapperBase, rank: int, encode: Encode) -> bool:
    """Like `decodes_at`. It raises unless `encode(old rows, new value)` treats each row alone."""
    return _once(w, rank, "encode", functools.partial(_encoding, encode))


def _once(
    w: WrapperBase, rank: int, method: str, trials: Callable[[WrapperBase, int], Iterator[Trial]]
) -> bool:
    spec, shape = w._sk_spec, encoded_shape(w)
    own, shared = len(shape) - 1, shared_fields(w)
    sizes = [(n, t.shape if n in shared else t.shape[own:]) for n, t in tensor_fields(w).items()]
    statics = spec.static_names and _static_key(list(static_fields(w).values()))
    key: tuple[Any, ...] = (spec, method, own, rank, statics, (shape[-1], *sizes))
    try:
        known = _KNOWN.get(key)
    except TypeError:
        # A symbolic size has no hash.
        key = (*key[:-1], _static_key(key[-1]))
        known = _KNOWN.get(key)
    if known is not None or key in _checking.keys:
        return known is not False
    if rank != own:
        _once(w, own, method, trials)
    try:
        _checking.keys.add(key)
        with _unobserved(w):
            fault = _first_fault(view_base(w), method, trials, rank)
    finally:
        _checking.keys.discard(key)
    if fault is not None and rank == own:
        raise fault
    _remember(key, fault is None)
    return fault is None


def _remember(key: Hashable, holds: bool) -> None:
    if len(_KNOWN) >= _MOST_KNOWN:
        _KNOWN.clear()
    _KNOWN[key] = holds


def _static_key(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_static_key, value))
    return value if isinstance(value, _CONSTANTS) else type(value)


def _device(t: Tensor) -> torch.device:
    return torch.device("cpu") if t.is_meta else t.device


@contextlib.contextmanager
def _unobserved(w: WrapperBase) -> Iterator[None]:
    """Hides a trial from modes, tracers and `sk.strict`, and from the random number generators."""
    device = _device(w)
    others = [] if device.type == "cpu" else [device]
    with (
        _compat.disable_current_modes(),
        torch.random.fork_rng(others, device_type=device.type),
        torch.no_grad(),
        untracked(),
    ):
        yield


def _first_fault(
    w: WrapperBase, method: str, trials: Callable[[WrapperBase, int], Iterator[Trial]], rank: int
) -> DefinitionError | None:
    """A class may refuse a random sample, so an error counts only if every sample meets one."""
    cls, grid = w._sk_spec.name, (*[2] * (rank - 1), _ROWS)
    failure, passed = None, False
    for trial in trials(w, math.prod(grid)):
        try:
            name = _differing(trial, grid, rank, w.dim() - 1)
        except Exception as error:
            failure = error
            continue
        if name is not None:
            return _depends_on_others(w, name)
        passed = True
    if passed:
        return None
    if isinstance(failure, DefinitionError):
        return failure
    fault = false_declaration(
        w,
        f"{cls}.{method} fails on another number of rows of {_names(w)} ({failure})",
        "Take the leading dimensions from the rows, and not from a static or shared field",
    )
    fault.__cause__ = failure
    return fault


def _names(w: WrapperBase) -> str:
    return ", ".join(f"`{name}`" for name in row_fields(w))


def _depends_on_others(w: WrapperBase, name: str) -> DefinitionError:
    cls = w._sk_spec.name
    if name in shared_fields(w):
        cause = f"encoding some rows changes {cls}.{name}, which all the other rows use too"
        return false_declaration(w, cause, f"Let {cls}.encode take `{name}` and keep it")
    if name:
        cause = f"what a row gets in {cls}.{name} depends on its position or on the other rows"
        return false_declaration(w, cause, f"Compute `{name}` along the last dimension only")
    cause = f"what {cls}.materialize makes of a row of {_names(w)} depends on its position or on "
    return false_declaration(w, cause + "the other rows", "Decode along the last dimension only")


def _differing(trial: Trial, grid: tuple[int, ...], rank: int, own: int) -> str | None:
    """The name of a result that differs between rows in a grid, and the same rows alone."""
    numbers = torch.arange(math.prod(grid), device="cpu").view(grid)
    last = numbers.numel() - 1
    picked = [last * step // 7 for step in range(8)]

    def alone(dims: int) -> dict[str, Tensor]:
        runs = [trial(numbers.new_full((1,) * dims, number)) for number in picked]
        return {name: torch.stack([_host(r[name])[(0,) * dims] for r in runs]) for name in runs[0]}

    def together() -> dict[str, Tensor]:
        if not rank:
            return alone(0)
        found = {name: _host(t) for name, t in trial(numbers).items()}
        return {name: t.flatten(0, rank - 1)[picked] for name, t in found.items()}

    first, again, single = together(), together(), alone(own)
    # What differs from one run to the next, as stochastic rounding does, tells nothing.
    names = [name for name in first if _is_close(first[name], again[name])]
    # A scale is more often the cause, and the codes the effect.
    names.sort(key=lambda name: first[name].numel())
    return next((name for name in names if not _is_close(first[name], single[name])), None)


def _host(t: Tensor) -> Tensor:
    """A plain copy of the value. Companions move with it, so they need no trial of their own."""
    while is_wrapper(t) and propagating_spec(t):
        t = decode(t) if is_encoded(t) else inner_of(t)
    return torch.empty(t.shape, dtype=t.dtype, device="cpu").copy_(t)


def _is_close(a: Tensor, b: Tensor) -> bool:
    """A kernel may sum in another order for another number of rows, and so flip a rare code."""
    if a.shape != b.shape:
        return False
    inexact = a.dtype.itemsize > 1 and (a.is_floating_point() or a.is_complex())
    tolerance = max(1e-4, 2 * torch.finfo(a.dtype).eps) if inexact else 0.0
    a, b = a.to(torch.complex128), b.to(torch.complex128)
    floor = tolerance * float(b.abs().nan_to_num(0, 0).mean().nan_to_num())
    wrong = ~torch.isclose(a, b, rtol=tolerance, atol=floor, equal_nan=True)
    return int(wrong.sum()) <= wrong.numel() // 200


def _take(sample: WrapperBase, numbers: Tensor) -> WrapperBase:
    def take(field: Tensor) -> Tensor:
        rows = field.index_select(0, numbers.flatten().to(field.device))
        return rows.reshape((*numbers.shape, *field.shape[1:]))

    return map_rows(sample, take)


def _samples(w: WrapperBase, count: int) -> Iterator[WrapperBase]:
    """Matrices of rows like those of `w`: random ones, and then its own, which are surely valid."""
    yield _random_rows(w, count, torch.Generator().manual_seed(0))
    if w.dim() > 1 and w.numel() and _compat.has_values(w):
        numbers = torch.arange(count, device="cpu")
        index = torch.unravel_index(numbers % math.prod(w.shape[:-1]), w.shape[:-1])
        yield map_rows(w, lambda field: field[index])


def _random_rows(w: WrapperBase, count: int, generator: torch.Generator) -> WrapperBase:
    rank, width, values = w.dim() - 1, int(w.shape[-1]), field_values(w)
    for name, t in shared_fields(w).items():
        values[name] = t if _compat.has_values(t) else _random_like(t, t.shape, generator)
    for name, t in row_fields(w).items():
        values[name] = _random_like(t, (count, *t.shape[rank:]), generator)
    meta = TensorMeta((count, width), (width, 1), w.dtype, _device(w))
    return make_wrapper(w._sk_spec, meta, values)


def _random_like(t: Tensor, shape: Any, generator: torch.Generator) -> Tensor:
    """A tensor of this shape, in the wrappers of `t` where those can hold it."""
    if isinstance(t, WrapperBase) and not is_encoded(t):
        held = tensor_fields(t).items()
        return with_fields(t, {name: _random_like(x, shape, generator) for name, x in held})
    shape = [int(size) for size in shape]
    if is_rowwise(t) and t._sk_base is None and len(shape) > 1 and shape[-1] == t.shape[-1]:
        numbers = torch.arange(math.prod(shape[:-1]), device="cpu").view(shape[:-1])
        return _take(_random_rows(t, numbers.numel(), generator), numbers)
    drawn = torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")
    # An integer may be an index into a table, which surely has two entries.
    drawn = drawn + 0.5 if t.is_floating_point() or t.is_complex() else drawn.round()
    return drawn.to(_device(t), t.dtype)


def _decoding(w: WrapperBase, count: int) -> Iterator[Trial]:
    def trial(sample: WrapperBase, numbers: Tensor) -> dict[str, Tensor]:
        rows = _take(sample, numbers)
        dense = decode(rows)
        if dense.shape != rows.shape:
            raise ValueError(f"it returns {tuple(dense.shape)} for {tuple(rows.shape)}")
        return {"": dense}

    return (functools.partial(trial, sample) for sample in _samples(w, count))


def _encoding(encode: Encode, w: WrapperBase, count: int) -> Iterator[Trial]:
    def trial(sample: WrapperBase, dense: Tensor | None, numbers: Tensor) -> dict[str, Tensor]:
        rows = _take(sample, numbers)
        new = encode(rows, decode(rows) if dense is None else dense[numbers].to(rows.device))
        require_leading_dims(new)
        shared = {
            name: t.expand(*numbers.shape, *t.shape) for name, t in shared_fields(new).items()
        }
        return shared | row_fields(new)

    generator = torch.Generator().manual_seed(0)
    dense = torch.randn(count, int(w.shape[-1]), generator=generator, device="cpu")
    # A scale that takes in other rows shows only if the rows differ in size.
    dense = (dense * (1 + torch.arange(count, device="cpu")[:, None] % 5 * 3)).to(w.dtype)
    for index, sample in enumerate(_samples(w, count)):
        yield functools.partial(trial, sample, None if index else dense)


def require_rows_apart(w: WrapperBase, name: str, field: Tensor) -> None:
    """A field that is itself encoded must not change in other rows when one is written."""
    if not is_wrapper(field) or field.is_meta or is_empty(field):
        return
    spec, rank = field._sk_spec, len(encoded_shape(w)) - 1
    if not spec.encoded:
        for inner in tensor_fields(field).values():
            require_rows_apart(w, name, inner)
        return
    if spec.rowwise and field._sk_base is None and field.dim() > rank:
        return
    key = (*nested_specs(field), rank, _static_key([field.shape, *static_fields(field).values()]))
    if key not in _KNOWN:
        with _unobserved(w):
            _remember(key, _keeps_other_rows(field, (0,) * rank))
    if not _KNOWN[key]:
        raise false_declaration(
            w,
            f"writing one row of the {spec.name} in {w._sk_spec.name}.{name} changes others",
            f"Keep `{name}` in an encoding that treats those rows apart",
        )


def _keeps_other_rows(field: WrapperBase, row: tuple[int, ...]) -> bool:
    generator = torch.Generator().manual_seed(0)
    if _compat.has_values(field):
        sample = field.clone()
    else:
        held = tensor_fields(field).items()
        sample = with_fields(field, {n: _random_like(t, t.shape, generator) for n, t in held})
    sample.copy_(torch.rand(field.shape, generator=generator, device="cpu") + 0.5)
    before = _host(sample)
    sample[row] = 5
    after = _host(sample)
    after[row] = before[row]
    return _is_close(after, before)
