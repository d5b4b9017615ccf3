"""Checks around an optimizer's step on flat buffers."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from .. import _compat
from .._core.process_state import GlobalHook
from .._core.warn import warn_once
from ..errors import SubclassError
from .buffer import BufferOwner, FlatParameter
from .model_changes import START_AGAIN, join_names
from .versions import ReportsWrites

# Other libraries' optimizers that take a norm of each tensor. Only their names tell.
_LAYERWISE = re.compile(r"(L(AMB|amb|ARS|ars)|Novo[Gg]rad|AdamP|SGDP)(?![a-z])")


class _Lifetime:
    """Dies with the buffer that holds it. A weak reference to the tensor would block a swap."""


def watch_optimizers(flat: FlatParameter) -> None:
    """Registers the checks for as long as `flat` lives. They ignore optimizers without a buffer.

    Reading `.grad` cannot be what raises, since `zero_grad` and logging read it too.
    """
    flat._sk_lifetime = _Lifetime()
    for hook in _HOOKS:
        hook.keep_while_alive(flat._sk_lifetime)


def _stepped(optimizer: Optimizer, kind: type) -> list[Any]:
    # Every optimizer in the process comes through here, and a parameter's `isinstance` is slow.
    params = [param for group in optimizer.param_groups for param in group["params"]]
    classes = [cls for cls in set(map(type, params)) if issubclass(cls, kind)]
    return [param for param in params if type(param) in classes] if classes else []


def _bucket_of(flat: FlatParameter) -> BufferOwner:
    if (bucket := flat._sk_get_bucket()) is not None:
        bucket.in_step = False
        bucket.repair()
    if bucket is None or bucket.flat is not flat:
        raise SubclassError(
            "This optimizer holds a flat buffer that its model no longer uses, as after "
            "unflatten() or a move to or from the meta device.\nBuild the optimizer again."
        )
    return bucket


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    buffers = _stepped(optimizer, FlatParameter)
    return _prepare(optimizer, buffers, args, kwargs) if buffers else None


@_compat.disable_dynamo
def _prepare(optimizer: Optimizer, buffers: list[FlatParameter], args: Any, kwargs: Any) -> Any:
    buckets = [_bucket_of(flat) for flat in buffers]
    _check_optimizer(optimizer, buckets)
    # A closure computes the gradients inside the step. `args[0]` is the optimizer.
    if callable(kwargs.get("closure")):
        return args, {**kwargs, "closure": _checked(kwargs["closure"], buckets)}
    if len(args) > 1 and callable(args[1]):
        return (args[0], _checked(args[1], buckets), *args[2:]), kwargs
    _check_gradients(buckets)
    if _compat.is_last_before_step(_before_step, optimizer):
        for bucket in buckets:
            bucket.begin_step()
    return None


def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    for param in _stepped(optimizer, ReportsWrites):
        if not isinstance(param, FlatParameter):
            # Foreach and fused steps call no method of a member.
            if not torch.compiler.is_compiling() and param.grad is not None:
                param._sk_written()
        elif (bucket := param._sk_get_bucket()) is not None:
            bucket.finish_step()


_HOOKS = (
    GlobalHook(_compat.global_step_pre_hooks, _before_step),
    GlobalHook(_compat.global_step_post_hooks, _after_step),
)


def _checked(closure: Callable[[], Any], buckets: list[BufferOwner]) -> Callable[[], Any]:
    def run() -> Any:
        loss = closure()
        _check_gradients(buckets)
        return loss

    return run


def _check_optimizer(optimizer: Optimizer, buckets: list[BufferOwner]) -> None:
    # It is recognized by name, since other libraries ship an Adafactor too.
    if any(cls.__name__ == "Adafactor" for cls in type(optimizer).__mro__):
        raise SubclassError(
            f"{type(optimizer).__name__} looks at the shape of each parameter, which a flat "
            "buffer hides.\nGive it parameters() instead of flat_parameters()."
        )
    if _LAYERWISE.search(name := type(optimizer).__name__):
        warn_once(
            ("layerwise optimizer", name),
            f"By its name, {name} takes a norm of each parameter, and here it gets that of a whole "
            "flat buffer.\nGive it parameters() instead of flat_parameters().",
        )
    held = {id(param) for group in optimizer.param_groups for param in group["params"]}
    for bucket in buckets:
        if not bucket.member_ids.isdisjoint(held):
            twice = [i for i, member in enumerate(bucket.members) if id(member) in held]
            raise SubclassError(
                f"This optimizer would step {_named(bucket, twice)} twice: alone and as part of "
                f"{bucket.name}.\nGive it either parameters() or flat_parameters()."
            )
        for state in optimizer.state.get(bucket.flat, {}).values():
            per_element = isinstance(state, torch.Tensor) and state.dim() == 1
            if per_element and bucket.resized and len(state) != bucket.layout.numel:
                raise SubclassError(
                    f"{bucket.name} now has {bucket.layout.numel} elements, and this optimizer's "
                    f"state for it has {len(state)}.\nBuild the optimizer again."
                )


def _check_gradients(buckets: list[BufferOwner]) -> None:
    for bucket in buckets:
        gradient = bucket.gradient()
        if gradient.flat is None:
            continue  # The optimizer skips the whole buffer, as it would each member.
        if not all(bucket.trainable):
            frozen = [index for index, trains in enumerate(bucket.trainable) if not trains]
            raise SubclassError(
                f"A step on {bucket.name} would change {_named(bucket, frozen)}, frozen after "
                f"flattening.\n{START_AGAIN}"
            )
        if bucket.unused == "raise" and not gradient.is_complete():
            missing = [index for index, has in enumerate(gradient.present()) if not has]
            raise SubclassError(
                f"{_named(bucket, missing)} got no gradient, and a step on {bucket.name} "
                "cannot skip part of it: weight decay and momentum would still apply.\n"
                'Pass unused="zero" to accept that, or give the optimizer parameters(), or leave '
                "them out of the bucket."
            )


def _named(bucket: BufferOwner, indices: list[int]) -> str:
    return join_names([bucket.names[index][0] for index in indices])
