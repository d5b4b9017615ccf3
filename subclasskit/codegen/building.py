"""Building a kernel, comparing it with `materialize`, timing it, and keeping it on disk."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import logging
import platform
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from torch.fx import GraphModule

from .._compat import inductor, inductor_cpp
from . import products
from .kernel import Kernel, Record
from .nodes import meta, result_of
from .tracing import NoKernel, functional, needs_exact_rounding
from .widening import as_bytes, widen

Tensor = torch.Tensor
log = logging.getLogger("subclasskit.codegen")
_MOST_ROWS_ONE_AT_A_TIME = 8


@functools.cache
def _environment() -> str:
    files = sorted(Path(__file__).parent.glob("*.py"))
    files += [Path(inductor.__file__), Path(inductor_cpp.__file__)]
    machine = platform.machine(), torch.backends.cpu.get_cpu_capability()
    versions = sys.version, torch.__version__, torch.version.git_version
    return repr((machine, versions, [hashlib.sha256(f.read_bytes()).digest() for f in files]))


def key_of(graph: GraphModule, inputs: Sequence[Tensor], dim: int) -> str:
    """All that a kernel depends on. An edit to `materialize` changes the graph, and so the key."""
    layouts = [(t.shape, t.stride(), t.dtype, t.device) for t in inputs]
    described = _environment(), graph.code, layouts, dim, torch.get_default_dtype()
    return hashlib.sha256(repr(described).encode()).hexdigest()


def _path(key: str) -> Path | None:
    folder = inductor.cache_folder()
    return folder and folder / "subclasskit" / f"{key}.json"


def from_disk(key: str, dim: int, device: torch.device) -> Kernel | None:
    # Inductor's folder is temporary, so any of the files may be missing or cut short.
    with contextlib.suppress(OSError, ValueError, TypeError, ImportError):
        if path := _path(key):
            return Kernel(Record(*json.loads(path.read_text("utf-8"))), dim, device)
    return None


def build(name: str, key: str, graph: GraphModule, inputs: Sequence[Tensor], dim: int) -> Kernel:
    like = meta(result_of(graph))
    log.warning(
        "subclasskit is building kernels for %s of shape %s and %s, for x @ %s. "
        "Later runs will reuse them.",
        *(name, tuple(like.shape), like.dtype, "w.T" if dim else "w"),
    )
    plain = functional(graph, inputs)
    exact, wide, given = needs_exact_rounding(plain), widen(plain, inputs), as_bytes(inputs)
    x = torch.empty(like.shape[dim], dtype=like.dtype, device=like.device)
    one_row = functools.partial(products.one_row, wide, dim, exact)
    record = Record(
        inductor.generate(one_row, [x, *given], exact=exact),
        inductor.generate(functools.partial(products.decoded, wide), given, exact=exact),
        products.orders(wide),
    )
    kernel, random = Kernel(record, dim, like.device), torch.Generator().manual_seed(0)
    x.copy_(torch.randn(x.shape, generator=random, device="cpu"))
    for fields, dense in _samples(graph, inputs, random):
        _compare(kernel, x, as_bytes(fields), dense)
    kernel.record = _timed(kernel, x, graph, inputs)
    if path := _path(key):
        with contextlib.suppress(OSError):
            inductor.write_atomic(path, json.dumps(kernel.record))
    return kernel


def _samples(
    graph: GraphModule, inputs: Sequence[Tensor], random: torch.Generator
) -> Iterator[tuple[Sequence[Tensor], Tensor]]:
    """Inputs and their value. The first layer's may be zeros, so random ones are tried too."""
    yield inputs, graph(*inputs)
    varied = [_random_like(t, random) for t in inputs]
    # Where integers are indices, only the real ones are valid. On a GPU, trying others is fatal.
    floats = [new if t.is_floating_point() else t for new, t in zip(varied, inputs, strict=True)]
    for fields in (varied, floats) if inputs[0].is_cpu else (floats,):
        try:
            dense = graph(*fields)
        except (RuntimeError, IndexError):
            continue
        yield fields, dense
        return


def _random_like(t: Tensor, random: torch.Generator) -> Tensor:
    span = 1 + sum((n - 1) * step for n, step in zip(t.shape, t.stride(), strict=True))
    if t.is_floating_point() or t.dtype is torch.bool:
        values = torch.randn(max(span, 1), generator=random, device="cpu")
        values = (values > 0 if t.dtype is torch.bool else values).to(t.dtype)
    else:
        count = max(span, 1) * t.element_size()
        values = torch.randint(256, (count,), generator=random, dtype=torch.uint8, device="cpu")
    return values.view(t.dtype).to(t.device).as_strided(t.shape, t.stride())


def _compare(kernel: Kernel, x: Tensor, inputs: Sequence[Tensor], dense: Tensor) -> None:
    wide, info = torch.promote_types(dense.dtype, torch.float32), torch.finfo(dense.dtype)
    eps, dense = 2 * info.eps + 32 * torch.finfo(wide).eps, dense.to(wide)

    def require_close(got: Tensor, wanted: Tensor, size: Tensor, what: str) -> None:
        # What overflows depends on the order of the operations, so it is not compared.
        off = ~((got - wanted).abs() <= eps * size + info.tiny) & (size < info.max / 4)
        if off.any():
            raise NoKernel(f"the generated {what} differs from what materialize gives")

    expected = dense
    for dim, order in enumerate(kernel.record.orders):
        if order is not None:
            expected = expected.index_select(dim, torch.tensor(order, device=dense.device))
    (got,) = kernel.decoded([*inputs])
    size = expected.abs()
    require_close(got, expected, size.add_(size.nanmean(1, keepdim=True)), "decoder")
    del got, expected, size
    terms = (dense if kernel.dim else dense.t()) * x
    wanted, terms = terms.sum(1), terms.abs_()
    size = wanted.abs() + 2 * terms.amax(1) + 8 * terms.sum(1) / len(x) ** 0.5
    size += size.nan_to_num(0, 0).median()
    require_close(kernel.by_row(x, inputs), wanted, size, "product")


def _timed(kernel: Kernel, x: Tensor, graph: GraphModule, inputs: Sequence[Tensor]) -> Record:
    given, pair = as_bytes(inputs), torch.stack([x, x])
    work = [
        lambda: kernel.by_row(x, given),
        lambda: kernel.at_once(pair, given),
        lambda: pair @ (graph(*inputs).t() if kernel.dim else graph(*inputs)),
    ]
    best, start = [float("inf")] * len(work), time.perf_counter()
    for done in range(9):
        if done < 2 or time.perf_counter() - start < 0.5:
            best = [
                min(least, _seconds(fn, x.device)) for least, fn in zip(best, work, strict=True)
            ]
    by_row, at_once, fallback = best
    few_rows = min(int(min(at_once, fallback) / by_row), _MOST_ROWS_ONE_AT_A_TIME)
    return kernel.record._replace(few_rows=few_rows, decodes_faster=at_once <= fallback)


def _seconds(fn: Callable[[], object], device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start, busy = time.perf_counter(), time.thread_time()
    fn()
    synchronize(device)
    # The verdict is kept, so the time that the system gave to other programs must not count.
    busy = time.thread_time() - busy if device.type == "cpu" else 0
    return busy or time.perf_counter() - start
