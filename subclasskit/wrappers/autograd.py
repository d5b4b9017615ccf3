"""Where gradients cross between a wrapper and its fields.

Everywhere else autograd sees a wrapper as an ordinary tensor, and its fields not at all.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.nn import Parameter

from .. import _compat
from .._core.warn import warn_once
from ..errors import DispatchError
from .aliases import mark_alias
from .companions import lifted, propagating_spec, require_no_companions
from .containers import tensor_paths
from .encoded.meta_inference import infer
from .encoded.views import value_alone, value_of
from .saved_versions import track_fields, unread_fields
from .spec import RULES, WrapperSpec
from .transparent import has_layer
from .wrapper_base import (
    WrapperBase,
    can_wrap,
    field_values,
    inner_of,
    is_encoded,
    is_propagating,
    is_traced,
    iter_layers,
    make_wrapper,
    meta_of,
    static_fields,
    tensor_fields,
    unwrap_transparent,
    view_base,
    with_fields,
    with_meta,
    wrap_transparent,
)

Tensor = torch.Tensor
_detach = torch.ops.aten.detach.default
# The key of our hook among a tensor's; torch numbers its own from zero.
ENCODING_HOOK = -1


def is_recorded(tensors: Iterable[Tensor]) -> bool:
    """Whether autograd would record an operator on these tensors now."""
    backward = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
    return (backward or _compat.in_forward_ad()) and not _compat.below_autograd()


def _from_fields(
    spec: WrapperSpec, values: Mapping[str, Any], dtype: torch.dtype | None
) -> WrapperBase:
    """A wrapper over these fields, outside autograd."""
    if spec.transparent:
        return wrap_transparent(spec, values[spec.inner], values)
    meta = infer(spec, values)
    return make_wrapper(spec, meta if dtype is None else meta._replace(dtype=dtype), values)


def build(
    spec: WrapperSpec, values: Mapping[str, Any], dtype: torch.dtype | None = None
) -> WrapperBase:
    """A wrapper over these fields, through which gradients reach them.

    An encoded one shows `dtype`, if that is given, as it would after a cast.
    """
    names = [name for name in tensor_paths(spec, values) if values[name] is not None]
    tensors = [values[name] for name in names]
    if is_recorded(tensors):
        statics = {name: value for name, value in values.items() if name not in names}
        w: WrapperBase = _Build.apply(spec, (statics, dtype), names, *tensors)
        w.__dict__["_sk_fields_with_history"] = dict(zip(names, tensors, strict=True))
        return w
    attached = [n for n in names if values[n].requires_grad or isinstance(values[n], Parameter)]
    return _from_fields(
        spec, {**values, **{name: _detach(values[name]) for name in attached}}, dtype
    )


def recompute_inputs(tensors: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor]:
    """Aliases of saved tensors, to differentiate against without running their hooks."""
    again = torch.is_grad_enabled()
    return [
        t.view_as(t) if again and needed else _detach(t).requires_grad_(needed)
        for t, needed in zip(tensors, wanted, strict=True)
    ]


def input_gradients(
    outputs: Sequence[Tensor], grads: Sequence[Tensor | None], inputs: Sequence[Tensor]
) -> list[Tensor | None]:
    """The gradient of each input that requires one, inside a backward pass."""
    pairs = [(out, g) for out, g in zip(outputs, grads, strict=True) if g is not None]
    pairs = [(out, g) for out, g in pairs if out.requires_grad]
    wanted = [t for t in inputs if t.requires_grad]
    if not pairs:
        return [None] * len(inputs)
    outs, seeds = zip(*pairs, strict=True)
    again = torch.is_grad_enabled()
    found = iter(torch.autograd.grad(outs, wanted, seeds, create_graph=again, allow_unused=True))
    return [next(found) if t.requires_grad else None for t in inputs]


class _Build(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, spec: WrapperSpec, untracked: Any, names: list[str], *tensors: Tensor
    ) -> Tensor:
        statics, dtype = untracked
        ctx.spec, ctx.statics, ctx.names = spec, statics, names
        detached = dict(zip(names, map(_detach, tensors), strict=True))
        w = _from_fields(spec, statics | detached, dtype)
        if spec.companions:
            ctx.leaves = [name for name, t in zip(names, tensors, strict=True) if t.is_leaf]
        elif spec.encoded:
            ctx.meta = meta_of(w)
            # A rule may go on updating a field that the value does not depend on.
            unread = unread_fields(w) if spec.has_rules and not is_traced(w) else ()
            ctx.unread = {i: t for i, t in enumerate(tensors) if names[i] in unread}
            ctx.save_for_backward(*(None if i in ctx.unread else t for i, t in enumerate(tensors)))
        return w

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        spec, wanted = ctx.spec, ctx.needs_input_grad[3:]
        if spec.transparent:
            return None, None, None, without_layer(grad, spec)
        if spec.companions:
            # The wrapper stands for its value, which does not depend on the companions.
            for name, need in zip(ctx.names[1:], wanted[1:], strict=True):
                if need and name in ctx.leaves:
                    _warn_no_gradient(spec, name)
            return None, None, None, _without_companions(grad, spec), *[None] * len(spec.companions)
        saved = [ctx.unread.get(i, t) for i, t in enumerate(ctx.saved_tensors)]
        core = unwrap_transparent(grad)
        if spec.defines("encode_grad") and _is_encoded_as(core, spec, ctx.names, saved):
            grads = field_values(with_differentiable_fields(core))
            found = [grads[n] if need else None for n, need in zip(ctx.names, wanted, strict=True)]
            return None, None, None, *found
        inputs = recompute_inputs(saved, wanted)
        with torch.enable_grad():
            fields = dict(zip(ctx.names, inputs, strict=True))
            dense = value_of(make_wrapper(spec, ctx.meta, {**ctx.statics, **fields}))
        found = input_gradients([dense], [grad], inputs)
        for name, field, need, reached in zip(ctx.names, saved, wanted, found, strict=True):
            if need and reached is None and field.is_leaf:
                _warn_no_gradient(spec, name)
        return None, None, None, *found

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        if not ctx.spec.transparent:
            raise DispatchError(
                f"Forward-mode derivatives cannot pass from the fields of {ctx.spec.name} to its "
                "value.\nMake the wrapper itself the dual tensor, or use reverse mode."
            )
        return tangents[3]


def _warn_no_gradient(spec: WrapperSpec, name: str) -> None:
    rules = (rule for _, known in RULES.entries.values() for rule in known)
    if not any(rule.differentiable and issubclass(spec.cls, rule.classes) for rule in rules):
        warn_once(
            ("no gradient", spec, name),
            f"{spec.name}.{name} requires grad but gets no gradient: neither materialize nor a "
            "rule is differentiable in it.\nPass differentiable=True to the rule that reads it, "
            "or leave it out with sk.expose(model, fields=...).",
        )


def _without_companions(t: Tensor, spec: WrapperSpec) -> Tensor:
    """`t` with its value in place of its layer of this propagating class, if it has one."""
    if not has_layer(t, spec):
        return t
    w: Any = t
    if w._sk_spec is spec:
        return decoded(w)
    return with_layer(_without_companions(unwrap(w), spec), w._sk_spec, static_fields(w))


def _is_encoded_as(
    grad: Tensor, spec: WrapperSpec, names: list[str], fields: Sequence[Tensor]
) -> bool:
    if not isinstance(grad, WrapperBase) or grad._sk_spec is not spec or grad._sk_base is not None:
        return False
    shapes = {name: field.shape for name, field in zip(names, fields, strict=True)}
    return {name: t.shape for name, t in tensor_fields(grad).items()} == shapes


class _Unwrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, w: WrapperBase) -> Tensor:
        ctx.spec, ctx.statics = w._sk_spec, static_fields(w)
        return _detach(_inner_with_shared_version(w))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return with_layer(grad, ctx.spec, ctx.statics)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return without_layer(tangents[0], ctx.spec)


def unwrap(w: WrapperBase) -> Tensor:
    """The inner tensor of a transparent wrapper, differentiably."""
    if is_recorded([w]):
        return _Unwrap.apply(w)
    # Even a tensor that needs no gradient is saved for those of the other operands.
    may_be_saved = torch.is_grad_enabled() and not _compat.below_autograd()
    return _inner_with_shared_version(w) if may_be_saved else getattr(w, w._sk_spec.inner)


def _inner_with_shared_version(w: WrapperBase) -> Tensor:
    """The inner tensor with the version counter of `w`, so that backward notices a write to `w`.

    Autograd gives a view or a `detach` of a wrapper its base's counter, but not the tensor inside.
    """
    inner = getattr(w, w._sk_spec.inner)
    ours = isinstance(inner, WrapperBase)
    if not (ours or type(inner) is Tensor) or w.is_inference() or _compat.is_being_traced():
        return inner
    with _compat.DisableTorchDispatch(), _compat.DisableTorchFunctionSubclass():
        alias = _compat.make_subclass(inner._sk_spec.cls if ours else Tensor, w)
        _compat.set_data(alias, inner)
    if ours:
        alias.__dict__.update(field_values(inner), _sk_base=inner._sk_base)
        mark_alias(alias, inner, temporary=True)
    return alias


def without_layer(t: Tensor, spec: WrapperSpec) -> Tensor:
    """`t` without its layer of this transparent class, if it has one."""
    if not has_layer(t, spec):
        return t
    w: Any = t
    if w._sk_spec is spec:
        return unwrap(w)
    return with_layer(without_layer(unwrap(w), spec), w._sk_spec, static_fields(w))


def with_layer(t: Tensor, spec: WrapperSpec, statics: Mapping[str, Any]) -> Tensor:
    """`t` inside a layer of this transparent class, unless it has one already or is sparse."""
    if not can_wrap(t) or has_layer(t, spec):
        return t
    return build(spec, {**statics, spec.inner: t})


class _Decode(torch.autograd.Function):
    """The value of an encoded or propagating wrapper, which has the wrapper's own gradient."""

    @staticmethod
    def forward(ctx: Any, w: WrapperBase) -> Tensor:
        dense = _value(w)
        # An alias of a field could be changed in place behind autograd's back.
        base = _compat.view_base(dense)
        fields = tensor_fields(w).values()
        # A compiled backward is traced for a gradient with companions, and takes no other.
        lifts = is_propagating(w) and w._sk_spec.defines("lift") and _compat.is_compiled(w.grad_fn)
        ctx.lifts = (w._sk_spec, static_fields(w)) if lifts else None
        return dense.clone() if base is not None or any(dense is t for t in fields) else dense

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        if ctx.lifts is None or has_layer(grads[0], ctx.lifts[0]):
            return grads[0]
        return with_fields(lifted(ctx.lifts[0], grads[0], "A compiled backward"), ctx.lifts[1])

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return tangents[0]


def _value(w: WrapperBase) -> Tensor:
    return value_of(w) if w._sk_spec.encoded else inner_of(w)


def _is_opaque_to_tracer(w: WrapperBase) -> bool:
    """`torch.func`, export and `make_fx` follow operators on a wrapper, but not its fields."""
    return _compat.in_func_transform() or _compat.is_exporting() or _compat.is_tracked_by_make_fx(w)


def _not_followed(spec: WrapperSpec, part: str, caller: str) -> DispatchError:
    return DispatchError(
        f"torch.func, torch.export and make_fx cannot follow the {part} out of a {spec.name}.\n"
        f"Return the wrapper, and call {caller} outside."
    )


def decoded(w: WrapperBase) -> Tensor:
    """The value of one encoded or propagating wrapper, differentiably."""
    if _is_opaque_to_tracer(w):
        return _copied(w)
    track_fields((w,))
    return _Decode.apply(w) if is_recorded([w]) else _value(w)


def _copied(w: WrapperBase) -> Tensor:
    """The dense value by way of ordinary operators."""
    if spec := propagating_spec(w):
        raise _not_followed(spec, "value", "sk.materialize")
    if is_encoded(w) and w._sk_base is None:
        return torch.empty_strided(w.shape, w.stride(), dtype=w.dtype, device=w.device).copy_(w)
    return torch.empty(w.shape, dtype=w.dtype, device=w.device).copy_(w)


def materialized(t: Tensor) -> Tensor:
    """The value through all of our layers."""
    if isinstance(t, WrapperBase) and _is_opaque_to_tracer(t):
        return _copied(t)
    if not is_recorded([t]):
        track_fields((t,))
        while isinstance(t, WrapperBase) and t._sk_spec.transparent:
            t = unwrap(t)
        return value_alone(t)
    shared = False
    while isinstance(t, WrapperBase):
        shared = t._sk_spec.transparent
        t = unwrap(t) if shared else decoded(t)
    # Autograd does not know that the two share memory, so a write to one would be missed.
    return t.clone() if shared else t


class _Unpack(torch.autograd.Function):
    """The floating fields of a wrapper whose class keeps gradients in its own encoding."""

    @staticmethod
    def forward(ctx: Any, w: WrapperBase, names: list[str]) -> Any:
        ctx.spec, ctx.names, ctx.values = w._sk_spec, names, field_values(w)
        return tuple(_detach(w.__dict__[name]) for name in names)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return build(ctx.spec, {**ctx.values, **dict(zip(ctx.names, grads, strict=True))}), None


def can_differentiate_fields(w: Tensor) -> bool:
    """Whether the gradients of the fields would have anywhere to go, if a rule is to see any."""
    if not (is_encoded(w) or is_propagating(w)) or w._sk_base is not None or not is_recorded([w]):
        return True
    return is_as_built(w) or w._sk_spec.defines("encode_grad")


def is_as_built(w: WrapperBase) -> bool:
    """Whether `w` came straight from `build`, which kept the fields with their history."""
    return "_sk_fields_with_history" in w.__dict__ and type(w.grad_fn).__name__ == "_BuildBackward"


def with_differentiable_fields(w: Tensor) -> Any:
    """An alias of a wrapper, which is no lazy view, whose fields are in the autograd graph."""
    if not isinstance(w, WrapperBase) or not is_recorded([w]):
        return w
    if w._sk_spec.transparent:
        fields = {w._sk_spec.inner: unwrap(w)}
    elif is_as_built(w):
        fields = w.__dict__["_sk_fields_with_history"]
    else:
        names = [n for n, t in tensor_fields(w).items() if t.is_floating_point() or t.is_complex()]
        fields = dict(zip(names, _Unpack.apply(w, names), strict=True))
    # Operators on the alias itself, as opposed to its fields, must still reach the wrapper.
    # A propagating one is built again, so that the rule can hand it to other differentiable rules.
    alias = build(w._sk_spec, field_values(w) | fields) if is_propagating(w) else _Alias.apply(w)
    alias.__dict__.update(fields)
    return mark_alias(alias, w, temporary=True)


def differentiable_fields(w: WrapperBase) -> dict[str, Any]:
    """The fields with their history. It raises where autograd has followed only the value."""
    if _is_opaque_to_tracer(w):
        raise _not_followed(w._sk_spec, "fields", "sk.fields_of")
    if is_recorded([w]) and (w._sk_base is not None or not can_differentiate_fields(w)):
        name = w._sk_spec.name
        origin = "is a leaf" if w.grad_fn is None else f"comes from {w.grad_fn.name()}"
        raise DispatchError(
            f"The fields of this {name} have no history: it {origin}, so autograd has followed "
            f"only its value.\nBuild the {name} from tensors that require grad, as sk.expose does, "
            "and give each operator since then a rule with differentiable=True."
        )
    return field_values(with_differentiable_fields(w))


def cloned(w: WrapperBase) -> Tensor:
    """`w.clone()`, in which the fields of a propagating wrapper keep their history."""
    if not (is_propagating(w) and is_as_built(w)):
        return w.clone()
    fields = {name: t.clone() for name, t in w.__dict__["_sk_fields_with_history"].items()}
    return build(w._sk_spec, field_values(w) | fields)


class _Alias(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, w: WrapperBase) -> Tensor:
        with _compat.DisableTorchFunctionSubclass():
            return with_fields(w, {})

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return grads[0]


def keep_gradient_encoded(w: WrapperBase) -> None:
    """Has autograd pass the gradient of a leaf through its class's `encode_grad`."""
    core = unwrap_transparent(w)
    encodes = is_encoded(core) and core._sk_spec.defines("encode_grad") and core._sk_base is None
    if encodes and w.requires_grad and w.is_leaf:
        # The hook holds an alias: a tensor that its own hook holds waits for the garbage collector.
        hook = functools.partial(_encode_gradient, with_fields(w, {}))
        _compat.set_first_hook(w, ENCODING_HOOK, torch.utils.hooks.unserializable_hook(hook))


def _encode_gradient(w: WrapperBase, grad: Tensor | None) -> Tensor | None:
    if grad is None:
        return None
    *layers, core = iter_layers(w)
    if not can_wrap(grad):
        raise DispatchError(
            f"{core._sk_spec.name} encodes its gradient, but got a {grad.layout} one, whose layout "
            "torch lets no hook change.\nBuild the embedding with sparse=False."
        )
    while isinstance(grad, WrapperBase) and grad._sk_spec.transparent:
        grad = unwrap(grad)
    fields = tensor_fields(core)
    if not _is_encoded_as(grad, core._sk_spec, list(fields), list(fields.values())):
        require_no_companions(grad, f"{core._sk_spec.name}.encode_grad")
        grad = view_base(core).encode_grad(materialized(grad))  # type: ignore[attr-defined]
    if is_encoded(grad) and not grad.requires_grad and grad.stride() != core.stride():
        grad = with_meta(grad, stride=core.stride())
    for layer in reversed(layers):
        grad = with_layer(grad, layer._sk_spec, static_fields(layer))
    return grad
