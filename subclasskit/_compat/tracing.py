"""What the user's own code needs while the compiler traces it with fake tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .inline_constants import InlineConstants


def _tracer() -> Any:
    mode: Any = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    return mode and mode.tracer


@contextlib.contextmanager
def real_tensors_as_constants() -> Iterator[None]:
    """Lets a real tensor, such as a module-level table, meet fake ones."""
    state = torch._subclasses.fake_tensor.fake_tensor_tls
    before, state.allow_non_fake_inputs_override = state.allow_non_fake_inputs_override, True
    tracer = torch.compiler.is_exporting() and _tracer()
    try:
        with InlineConstants(tracer) if tracer else contextlib.nullcontext():
            yield
    finally:
        state.allow_non_fake_inputs_override = before


@contextlib.contextmanager
def traced_decoding() -> Iterator[None]:
    """For a `materialize` on fake fields: backward is to run it again, and not save its result."""
    from torch.utils.checkpoint import CheckpointPolicy

    tracer = _tracer()
    count = len(tracer.graph.nodes) if tracer else 0
    with real_tensors_as_constants():
        yield
    if tracer:
        added = range(len(tracer.graph.nodes) - count)
        for _, node in zip(added, reversed(tracer.graph.nodes), strict=False):
            if node.op == "call_function":
                node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE


def depends_on_tangents(t: torch.Tensor) -> bool:
    """While a backward is traced: whether `t` was computed from an incoming gradient."""
    tracer = _tracer()
    if isinstance(t, torch._subclasses.functional_tensor.FunctionalTensor):
        t = torch._from_functional_tensor(t.elem)
    if not tracer or t not in tracer.tensor_tracker:
        return False
    nodes = [tracer.tensor_tracker[t].proxy.node]
    seen = set(nodes)
    while nodes:
        node = nodes.pop()
        if node.op == "placeholder" and "tangents" in str(node.target):
            return True
        new = set(node.all_input_nodes) - seen
        seen |= new
        nodes += new
    return False


def after_backward(callback: Callable[[], None]) -> None:
    """Has `callback` called when the running backward pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def _export_mode() -> Any:
    return torch._ops._get_dispatch_mode_pre_dispatch(torch._C._TorchDispatchModeKey.PROXY)


def is_tracked_by_export(t: torch.Tensor) -> bool:
    """Whether export follows this very tensor. True if it is not tracing."""
    mode = _export_mode()
    with torch._C.DisableTorchFunction():
        return mode is None or t in mode.tracer.tensor_tracker


def in_non_strict_export() -> bool:
    """Whether the default `torch.export` is at work. It sets its own flag only as it traces."""
    if not torch._C._len_torch_function_stack():
        return False
    modes = torch.overrides._get_current_function_mode_stack()
    return any(type(mode).__name__ == "_NonStrictTorchFunctionHandler" for mode in modes)


# What tracing asks of a tensor that it only describes.
METADATA_METHODS = frozenset(
    ("__get__", "__set__", "_fix_weakref", "size", "stride", "dim", "numel", "storage_offset")
)
