"""The operators that torch.distributed runs on wrappers.

A c10d operator writes to its first argument, later, and its schema does not say so. The dense
fallback would hand it a temporary copy and lose the result.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ... import _compat
from ..._compat import callers, distributed
from ..._core.op_schema import Args, Kwargs, OpSchema
from ..._core.pytree import map_tensors, tensors_in
from ...errors import DispatchError
from ..companions import propagating_spec
from ..dispatch.resolution import EARLY, Step, register_steps
from ..encoded.fallback_tracking import report_fallback
from ..encoded.mutation import require_writable
from ..encoded.views import fully_dense
from ..spec import WrapperSpec
from ..wrapper_base import is_encoded, is_lazy_view, unwrap_transparent
from .replicas import broadcast_fields, round_alike
from .resharding import copy_exactly

Tensor = torch.Tensor

# Waiting for one of these could block the send that the other rank is waiting for.
_RECEIVES = frozenset(["recv_", "recv_any_source_", "irecv", "batch_p2p_ops"])


def _on_values(spec: WrapperSpec, schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    """Packs tensors into a buffer for sending. They are not combined, so no fields can clash."""
    return schema.call(*map_tensors(fully_dense, args), **kwargs)


def _cat(spec: WrapperSpec, schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    if callers.ddp_broadcast() is None:
        return NotImplemented
    return _on_values(spec, schema, args, kwargs)


def _copy(spec: WrapperSpec, schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    target, source = args[:2]
    if is_encoded(target):
        broadcast = callers.ddp_broadcast()
        if broadcast is not None:
            broadcast_fields(target, *broadcast, "DistributedDataParallel")
            round_alike(target, broadcast[0], target.device)
            return target
        alike = is_encoded(source) and source._sk_spec is target._sk_spec
        alike = alike and not (propagating_spec(target) or propagating_spec(source))
        sliced = alike and (is_lazy_view(target) or is_lazy_view(source))
        if sliced and not spec.has_rule(schema.op) and copy_exactly(target, source):
            return target
    return NotImplemented


def _written(schema: OpSchema, args: Args, kwargs: Kwargs) -> list[Tensor]:
    if schema.written:
        return schema.targets(args, kwargs)
    if schema.name == "batch_p2p_ops":
        return [t for op, t in zip(args[0], args[3], strict=True) if op == "irecv"]
    writes = schema.name.endswith("_") or schema.name in _RECEIVES
    return tensors_in(args[:1]) if writes else []


def _collective(spec: WrapperSpec, schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    """Sends dense values. Only a call that writes to an encoded wrapper is made to wait."""
    targets = [
        core for t in _written(schema, args, kwargs) if is_encoded(core := unwrap_transparent(t))
    ]
    if targets and callers.ddp_broadcast() is not None:
        # DDP goes on to copy the result into the wrapper.
        targets = []
    for w in targets:
        require_writable(w, schema.op)
        if schema.name in _RECEIVES:
            raise DispatchError(
                f"{schema.op} cannot receive into a {w._sk_spec.name}, which has no memory for the "
                "values to arrive in.\nReceive into a dense tensor, then copy_ that into it."
            )

    sent: dict[int, Tensor] = {}
    given: dict[int, Tensor] = {}

    def memory(t: Tensor) -> Tensor:
        core = unwrap_transparent(t)
        if id(core) not in sent:
            sent[id(core)] = core
            if is_encoded(core):
                report_fallback(schema, core)
                sent[id(core)] = fully_dense(core).clone(memory_format=torch.contiguous_format)
        given[id(sent[id(core)])] = t
        return sent[id(core)]

    with _compat.enable_conj_neg_keys():
        result = schema.call(*map_tensors(memory, args), **map_tensors(memory, kwargs))
        if targets:
            distributed.wait_for_collective(result, [sent[id(w)] for w in targets])
        for w in targets:
            w.copy_(sent[id(w)])
    return map_tensors(lambda t: given.get(id(t), t), result)


def _is_collective(spec: WrapperSpec, schema: OpSchema) -> bool:
    namespace = schema.qualified_name.partition("::")[0]
    writes = bool(schema.written) or schema.name in _RECEIVES
    communicates = namespace == "c10d" or (namespace == "_c10d_functional" and writes)
    return communicates and not spec.companions and not spec.has_rule(schema.op)


def _only(name: str, *, encoded: bool = False, over_rules: bool = False) -> Callable[..., bool]:
    return lambda spec, schema: (
        schema.qualified_name == name
        and not (encoded and spec.transparent)
        and (over_rules or not spec.has_rule(schema.op))
    )


register_steps(
    Step("DDP's bucket", EARLY, _only("aten::cat", over_rules=True), _cat),
    Step("copy between ranks", EARLY, _only("aten::copy_", encoded=True, over_rules=True), _copy),
    Step("FSDP's bucket", EARLY, _only("fsdp::chunk_cat"), _on_values),
    Step("collective", EARLY, _is_collective, _collective),
    before="metadata",
)
