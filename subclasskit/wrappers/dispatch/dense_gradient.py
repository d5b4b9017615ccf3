"""The gradient of a call whose rule runs above autograd and supplies only the value."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ... import _compat
from ..._core.op_schema import Args, Kwargs, schema_of
from ..._core.pytree import map_tensors, tensors_in
from ..._core.rules import Rule, name_of
from ..._core.warn import warn_once
from ...errors import DispatchError
from .. import autograd
from ..saved_versions import track_fields

Tensor = torch.Tensor
FunctionCall = tuple[Any, Args, Kwargs]


def unrecorded_write(function: Any, culprit: object) -> DispatchError:
    return DispatchError(
        f"{name_of(function)} wrote to its argument through {culprit}, where autograd cannot "
        "record it.\nUse the form that is not in place, or give the rule to the ATen operator."
    )


def warn_not_followed(rule: Rule, why: str, way_out: str) -> None:
    # The package's own rules have the derivative of the plain operator, so nothing is lost.
    if str(getattr(rule.fn, "__module__", "")).startswith("subclasskit."):
        return
    warn_once(
        ("differentiable", rule, why),
        f"Autograd cannot follow {rule}, although it is differentiable: {why}. Backward is that of "
        f"the plain operator.\n{way_out}",
    )


def with_dense_gradient(
    rule: Rule, run: Callable[[], Any], above: FunctionCall, opaque: Sequence[Tensor]
) -> Any:
    """The value of `run()`, with the gradient found by running the function without the rule.

    `opaque` holds the operands of a differentiable rule whose fields are outside the graph. If the
    rule's own graph reaches those wrappers themselves, it is kept.
    """
    function, args, kwargs = above
    operands = tensors_in(args, kwargs)
    versions = [_compat.version_of(t) for t in operands]
    follow = bool(opaque) and torch.is_grad_enabled() and not _compat.in_forward_ad()
    first_node = _compat.next_sequence_nr()
    random_state = _random_state(operands)
    # The generator is shared, so with other threads about its state does not tell who drew.
    draws = _Draws() if random_state and threading.active_count() > 1 else None
    with torch.set_grad_enabled(follow), draws or contextlib.nullcontext():
        out = run()
    if out is NotImplemented or (follow and _reaches(tensors_in(out), opaque, first_node)):
        return out
    written = [t for t, old in zip(operands, versions, strict=True) if _compat.version_of(t) != old]
    if any(t.grad_fn is not None or not t.requires_grad for t in written):
        raise unrecorded_write(function, rule)
    if written:
        # Only a function that turns autograd off, as `nn.init` does, may write to a leaf.
        return out
    may_have_drawn = draws is None or draws.seen
    if may_have_drawn and not all(map(torch.equal, random_state, _random_state(operands))):
        raise DispatchError(
            f"{name_of(function)} drew random numbers in {rule}, so its gradient cannot be found "
            "by running the function again.\nPass differentiable=True, or decline such calls."
        )
    if follow:
        warn_not_followed(
            rule,
            "it reads the fields of a wrapper that was not built from tensors that require grad",
            "Train the fields with sk.expose(model), freeze the wrapper, or define encode_grad.",
        )
    values = tensors_in(out)
    template = map_tensors(lambda _: _PLACEHOLDER, (args, kwargs))
    again = functools.partial(_call_again, function, template, _autocast_like_now(operands[0]))
    results = iter(_DenseGradient.apply(again, values, *operands))
    return map_tensors(lambda _: next(results), out)


def _reaches(outputs: Sequence[Tensor], wrappers: Sequence[Tensor], first_node: int) -> bool:
    """Whether the nodes from number `first_node` on lead from the outputs to every wrapper."""
    nodes = [t.grad_fn for t in outputs if t.grad_fn is not None]
    seen = set(nodes)
    while nodes:
        node = nodes.pop()
        if _compat.sequence_nr(node) >= first_node:
            new = {after for after, _ in node.next_functions if after is not None} - seen
            seen |= new
            nodes += new
    ends = {id(getattr(node, "variable", None)) for node in seen} | set(map(id, outputs))
    return all(w.grad_fn in seen or id(w) in ends for w in wrappers)


class _Draws(_compat.SilentMode):
    """Notes whether this thread runs an operator that draws from a default generator."""

    seen = False

    def observe(self, op: Any, args: Any, kwargs: Any) -> None:
        if torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()):
            schema = schema_of(op)
            given = {name: schema.get(name, args, kwargs) for name in schema.names}
            # Attention and dropout have the tag even where they are told not to draw.
            off = any(given.get(name) == 0 for name in ("dropout_p", "train", "training"))
            self.seen |= not off and given.get("generator") is None


def _random_state(operands: Sequence[Tensor]) -> list[Tensor]:
    if any(map(_compat.is_fake, operands)):
        return []
    with _compat.disable_current_modes():
        devices = {t.device for t in operands if t.device.type not in ("cpu", "meta")}
        others = [torch.get_device_module(d).get_rng_state(d) for d in devices]
        return [torch.get_rng_state(), *others]


def _autocast_like_now(t: Tensor) -> Callable[[], Any]:
    kind = t.device.type
    if not torch.amp.is_autocast_available(kind):
        return contextlib.nullcontext
    dtype, enabled = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
    return functools.partial(torch.autocast, kind, dtype, enabled, False)


# Marks where the tensors were, so that only `save_for_backward` keeps them.
_PLACEHOLDER = torch.empty(0, device="meta")


def _call_again(function: Any, template: Any, autocast: Any, operands: Sequence[Tensor]) -> Any:
    left = iter(operands)
    args, kwargs = map_tensors(lambda _: next(left), template)
    with autocast(), _compat.DisableTorchFunctionSubclass():
        return function(*args, **kwargs)


class _DenseGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, again: Any, values: list[Tensor], *operands: Tensor) -> Any:
        ctx.again = again
        ctx.save_for_backward(*operands)
        ctx.set_materialize_grads(False)
        track_fields(operands)
        return tuple(torch.ops.aten.detach.default(t) for t in values)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        inputs = autograd.recompute_inputs(ctx.saved_tensors, ctx.needs_input_grad[2:])
        with torch.enable_grad():
            outputs = tensors_in(ctx.again(inputs))
        return None, None, *autograd.input_gradients(outputs, grads, inputs)
