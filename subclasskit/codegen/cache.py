"""The kernels of this process, and the check that one fits a call."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from .. import _compat
from .._compat import inductor
from .._core.protocols import Decoder, RowKernel
from .._core.warn import warn_once
from . import building
from .kernel import Kernel
from .replay import Recorded, record
from .tracing import NoKernel, trace
from .widening import AS_BYTES, as_bytes

Tensor = torch.Tensor
# More means that a shape or a static field keeps changing, and building would never end.
MOST_KERNELS = 64


class _Entry(NamedTuple):
    kernel: Kernel | None
    constants: Sequence[Tensor] = ()
    layouts: Hashable = ()
    runs: Sequence[Recorded] = ()

    def is_current(self) -> bool:
        same = not self.constants or _layouts(self.constants) == self.layouts
        return same and all(map(Recorded.repeats, self.runs))


_ENTRIES: dict[Hashable, _Entry] = {}
_KERNELS: dict[str, Kernel] = {}
_COUNTS: Counter[type] = Counter()


def forget_entries() -> None:
    """Has each `materialize` traced again. The kernels that are built stay."""
    _ENTRIES.clear()


def _layouts(tensors: Sequence[Tensor]) -> Hashable:
    return tuple([(t.shape, t.stride(), t.dtype, t.device) for t in tensors])


def product(
    x: Tensor, decoder: Decoder, leaves: Sequence[Tensor], dim: int, required: bool
) -> Tensor | None:
    """The product by a kernel. None if there is none, or unless `required`, if it is slower."""
    key: Any = decoder, dim, _layouts(leaves)
    entry = _ENTRIES.get(key)
    if entry is None or not entry.is_current():
        entry = _prepare(key, decoder, leaves, dim, x.device)
    if (kernel := entry.kernel) is None:
        return None
    inputs = as_bytes([*leaves, *entry.constants])
    if not x.is_cpu and any(t.data_ptr() % 16 for t in inputs):
        return None
    if 0 < x.numel() <= kernel.record.few_rows * x.shape[-1]:
        return kernel.by_row(x, inputs)
    return kernel.at_once(x, inputs) if required or kernel.record.decodes_faster else None


def for_one_row(decoder: Decoder, leaves: Sequence[Tensor], dim: int) -> RowKernel | None:
    key: Any = decoder, dim, _layouts(leaves)
    entry = _ENTRIES.get(key)
    if not (entry and entry.kernel and entry.kernel.record.few_rows and leaves[0].is_cpu):
        return None
    call, constants, is_current = entry.kernel.one_row, entry.constants, entry.is_current
    has_bytes = any(t.dtype in AS_BYTES for t in (*leaves, *constants))

    def run(x: Tensor, leaves: Sequence[Tensor]) -> Tensor | None:
        inputs = [x, *leaves, *constants]
        return call(as_bytes(inputs) if has_bytes else inputs)[0] if is_current() else None

    return run


def _prepare(
    key: Hashable, decoder: Decoder, leaves: Sequence[Tensor], dim: int, device: torch.device
) -> _Entry:
    if device.type != "cpu":
        torch.get_device_module(device).synchronize(device)
    _compat.allow_fake_tensors_in_threads()
    # A new thread has none of this one's modes, autocast, inference mode or dispatch state.
    with inductor.compile_lock(), ThreadPoolExecutor(1) as thread:
        try:
            entry = thread.submit(_new_entry, decoder, leaves, dim, device).result()
            if not entry.is_current():
                raise NoKernel("its materialize does not make the same calls each time")
            _ENTRIES[key] = entry
        except Exception as error:
            # The user's code, inductor and the C++ compiler may each fail in any way.
            _ENTRIES[key] = _Entry(None)
            cause = str(error).strip().partition("\n")[0]
            if not isinstance(error, NoKernel):
                cause = f"{type(error).__name__}: {cause}"
            building.log.debug("No kernel for %s.", decoder.cls.__name__, exc_info=error)
            warn_once(
                ("no kernel", decoder.cls),
                f"{decoder.cls.__name__} is decoded for each product, as no kernel could be built "
                f"({cause}).\nKernels need a C++ compiler, and a materialize of torch operators "
                "that reads no values. Otherwise write a rule for F.linear.",
            )
    return _ENTRIES[key]


@torch.no_grad()
def _new_entry(
    decoder: Decoder, leaves: Sequence[Tensor], dim: int, device: torch.device
) -> _Entry:
    # A table that `materialize` makes once and keeps must be made of real tensors.
    with _compat.UndoingDraws(device):
        decoder(*leaves)
    graph, constants = trace(decoder, leaves)
    runs = record(decoder, leaves)
    inputs = [t.detach() for t in (*leaves, *constants)]
    key = building.key_of(graph, inputs, dim)
    if key not in _KERNELS:
        _COUNTS[decoder.cls] += 1
        if _COUNTS[decoder.cls] > MOST_KERNELS:
            raise NoKernel(f"it has had {MOST_KERNELS} different shapes or static fields")
        found = building.from_disk(key, dim, device)
        _KERNELS[key] = found or building.build(decoder.cls.__name__, key, graph, inputs, dim)
    return _Entry(_KERNELS[key], constants, _layouts(constants), runs)
