"""The gradients that go into a compiled backward, and those that the compiler finds in `.grad`."""

from __future__ import annotations

import contextlib
import functools
import types
from typing import Any

import torch

from ... import _compat
from ..._core.op_schema import Args, Kwargs, OpSchema
from ..._core.pytree import tensors_in
from ..._core.warn import warn_once
from ..dispatch.resolution import EARLY, Step, register_steps
from ..encoded.views import dense_with_companions, fully_dense
from ..spec import WrapperSpec
from ..transparent import has_layer
from ..wrapper import extend_wrapper
from ..wrapper_base import (
    WrapperBase,
    inner_of,
    is_wrapper,
    transparent_layers,
    unwrap_transparent,
    wrap_like,
)
from .compile import flatten, unflatten

Tensor = torch.Tensor
# The classes whose rules a traced backward has offered a call only because a gradient was wrapped.
_RULES_SEE_GRADIENTS: set[WrapperSpec] = set()


def expected_tangent(w: WrapperBase) -> Tensor:
    """The kind of gradient to trace a backward for, when `w` is an output of the forward.

    Any gradient can be made plain, so it is plain unless that would keep a class's rules from
    seeing it, or would drop its companions.
    """
    layers = transparent_layers(w)
    dense = torch.ops.aten.detach.default(dense_with_companions(w))
    if any(t._sk_spec.has_rules or t._sk_spec.runs_operators for t in layers):
        tangent: Any = wrap_like(dense, layers)
        if not hasattr(dense, "__tensor_flatten__"):
            for layer in transparent_layers(tangent):
                layer.__class__ = _tangent_class(layer._sk_spec.cls)
        return tangent
    if not hasattr(dense, "__tensor_flatten__"):
        # The caller goes on to look for inner tensors.
        dense.__tensor_flatten__ = _no_inner_tensors
    return dense


def _no_inner_tensors() -> tuple[list[str], None]:
    return [], None


@functools.cache
def _tangent_class(cls: Any) -> type:
    """A subclass for a traced gradient, which a plain or missing gradient also passes for.

    AOTAutograd takes a gradient whose type and context equal those that it traced, and has no hook
    to convert a plain one. That is already the one tensor that the graph wants.
    See https://github.com/pytorch/pytorch/issues/172556.
    """

    class EqualToTensor(type(cls)):  # type: ignore[misc]
        __hash__ = type.__hash__

        def __eq__(self, other: object) -> bool:
            return other is self or other is Tensor

    def flatten_tangent(w: WrapperBase) -> tuple[list[str], Any]:
        names, context = flatten(w)
        return names, _EqualToNone(context, [t._sk_spec for t in transparent_layers(w)])

    body = {"__tensor_flatten__": flatten_tangent, "__module__": cls.__module__}
    options = {"metaclass": EqualToTensor}
    return types.new_class(cls.__name__, (cls,), options, lambda names: names.update(body))


class _EqualToNone:
    """A context that also equals that of a plain tensor."""

    def __init__(self, context: Any, specs: list[WrapperSpec]) -> None:
        self.context, self.specs = context, specs

    def __getitem__(self, index: int) -> Any:
        return self.context[index]

    def __hash__(self) -> int:
        return hash(self.context)

    def __eq__(self, other: object) -> bool:
        if other is not None:
            return self.context == getattr(other, "context", other)
        for spec in _RULES_SEE_GRADIENTS.intersection(self.specs):
            warn_once(
                ("plain gradient", spec),
                f"A compiled backward got a plain gradient for a {spec.name} and treats it as a "
                f"{spec.name}, so rules may run that would not in eager.\nPass a {spec.name} as "
                "the gradient, or return sk.materialize(out) from the compiled function.",
            )
        return True


def as_tangent(w: WrapperBase, context: Any, expected: Any = None) -> Tensor | None:
    """A gradient in the form that a compiled backward was traced for, or None if it cannot be."""
    spec = w._sk_spec if expected is None else getattr(expected, "_sk_spec", None)
    if spec is None:
        dense = fully_dense(w)
        return dense if expected is Tensor or type(dense) is expected else None
    if spec.companions:
        core = dense_with_companions(w)
        same = is_wrapper(core) and core._sk_spec is spec and flatten(core)[1] == context
        return core if same else None
    if not spec.transparent:
        return None
    inner = inner_of(w) if w._sk_spec is spec else w
    return unflatten(spec.cls, {spec.inner: inner}, context)


def _has_rule(spec: WrapperSpec, schema: OpSchema) -> bool:
    hooked = spec.defines("dispatch") or spec.runs_operators
    return spec.transparent and (hooked or spec.has_rule_or_linear(schema.op))


def _note_rule_on_gradient(spec: WrapperSpec, schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    if _compat.in_backward() and spec not in _RULES_SEE_GRADIENTS and _compat.is_being_traced():
        ours = [unwrap_transparent(t) for t in tensors_in(args, kwargs) if has_layer(t, spec)]
        if all(map(_compat.depends_on_tangents, ours)):
            _RULES_SEE_GRADIENTS.add(spec)
    return NotImplemented


def _stores_gradient(spec: WrapperSpec, schema: OpSchema) -> bool:
    return not spec.encoded and schema.name in ("detach", "new_empty_strided")


def _store_as_view(spec: WrapperSpec, schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    """Leaves a view in the `.grad` of a plain leaf whose gradient is a wrapper.

    The compiler makes a fake `.grad` with the symbolic context of the leaf, and fails if only the
    gradient is a subclass. For a view it makes a new context.
    """
    leaf = getattr(_compat.current_autograd_node(), "variable", None)
    if leaf is not None and not is_wrapper(leaf) and not _compat.is_being_traced():
        _compat.after_backward(functools.partial(_make_view, leaf))
    return NotImplemented


def _make_view(leaf: Tensor) -> None:
    grad = leaf.grad
    if is_wrapper(grad) and not grad.requires_grad and _compat.view_base(grad) is None:
        # Leaving the modes takes longer than the view, even where there are none.
        modes = _compat.len_torch_dispatch_stack()
        with _compat.disable_current_modes() if modes else contextlib.nullcontext():
            leaf.grad = torch.ops.aten.alias.default(grad)


def _detach_in_place(w: WrapperBase) -> Tensor:
    """torch refuses a view, which such a gradient is, even if it has no history to lose."""
    return Tensor.detach_(w) if w.requires_grad else w


register_steps(
    Step("rule on gradient", EARLY, _has_rule, _note_rule_on_gradient),
    Step("gradient as view", EARLY, _stores_gradient, _store_as_view),
    before="metadata",
)
extend_wrapper(
    __coerce_tangent_metadata__=expected_tangent,
    __coerce_same_metadata_as_tangent__=as_tangent,
    detach_=_detach_in_place,
)
