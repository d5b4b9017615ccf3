"""Running one operator on each field of its propagating operands, and joining the results."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ... import _compat
from ..._core.op_schema import Args, Kwargs, OpSchema, packet_of_builtin, schema_of
from ..._core.pytree import map_tensors, tensors_in
from ...errors import ArgumentError, DispatchError
from .. import autograd
from ..companions import aligned, lifted, may_overlap, would_drop, wrap_propagating
from ..encoded.field_options import follows_casts
from ..spec import WrapperSpec
from ..transparent import merged_statics
from ..wrapper_base import (
    WrapperBase,
    as_view_of,
    field_values,
    inner_of,
    is_traced,
    meta_of,
    set_data_from,
    tensor_fields,
)

Tensor = torch.Tensor
aten = torch.ops.aten
NUMBER = aten._local_scalar_dense.default

# The names that torch gives to the integer and boolean arguments that say which elements to use.
_SELECTOR = re.compile(
    "index|indices|condition|mask|target|offset|pivots|lengths|repeats|sorter|bag|sizes"
)
_RANDOM_FILLS = frozenset(
    [f"{kind}_" for kind in ("uniform", "normal", "log_normal", "exponential", "geometric")]
    + ["cauchy_", "bernoulli_", "random_", "rand_like", "randn_like", "randint_like"]
)


def per_field(cls: Any, op: Any, args: Args, kwargs: Kwargs | None = None) -> Any:
    """Runs the operator once for each field, and returns what `dispatch` or a rule should.

    Plain tensors go through `lift`, except indices and conditions. Numbers are passed as they are.
    It declines, with NotImplemented, a call whose fields could not be kept in step.
    """
    kwargs = kwargs or {}
    op = _compat.custom_overload(op) or packet_of_builtin(op) or op
    if isinstance(op, _compat.OpOverloadPacket):
        op = _compat.resolve_overload(op, args, kwargs)
    if not isinstance(op, _compat.OpOverload):
        raise ArgumentError(
            f"{cls.__name__}.per_field was given {op!r}, which has no schema to tell what it "
            "writes to.\nPass an operator, such as torch.ops.aten.relu.default."
        )
    return run_per_field(cls._sk_spec, schema_of(op), args, kwargs)


def is_of(t: object, spec: WrapperSpec) -> bool:
    return isinstance(t, WrapperBase) and t._sk_spec is spec


def selectors(schema: OpSchema, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """The operands that choose elements, as opposed to supplying them."""
    named = (*zip(schema.names, args, strict=False), *kwargs.items())
    return [t for name, arg in named for t in tensors_in(arg) if _selects(name, t)]


def _selects(name: str, t: Tensor) -> bool:
    return not (t.is_floating_point() or t.is_complex()) and _SELECTOR.search(name) is not None


def is_random_fill(schema: OpSchema) -> bool:
    """Whether the operator draws numbers that depend on the values of no tensor."""
    return schema.name in _RANDOM_FILLS and schema.types.count("Tensor") == 1


def require_room(spec: WrapperSpec, schema: OpSchema, targets: list[Tensor]) -> None:
    """Refuses a write to a tensor that has nowhere to keep the companions."""
    for t in targets:
        if not is_of(t, spec):
            raise would_drop(
                spec,
                f"{schema.op} writes to a {type(t).__name__}, and so",
                f"Make that tensor a {spec.name} too, as sk.wrap does for parameters, or call "
                "sk.materialize on the source to write only its value.",
            )


def run_per_field(spec: WrapperSpec, schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    if _needs_one_tensor(schema, args):
        return NotImplemented
    targets: list[Any] = schema.targets(args, kwargs)
    require_room(spec, schema, targets)
    given: list[Any] = [t for t in tensors_in(args, kwargs) if is_of(t, spec)]
    if not given:
        raise ArgumentError(
            f"{spec.name}.per_field was given no {spec.name} for {schema.op}.\n"
            "Call the operator itself, or lift an operand first."
        )
    statics = merged_statics(given, schema.op)
    statics = {name: statics[name] for name in spec.static_names}

    def lift(name: str, arg: Any) -> Any:
        def one(t: Tensor) -> Tensor:
            return t if is_of(t, spec) or _selects(name, t) else lifted(spec, t, schema.op)

        return map_tensors(one, arg)

    args = [lift(name, arg) for name, arg in zip(schema.names, args, strict=False)]
    kwargs = {name: lift(name, arg) for name, arg in kwargs.items()}
    operands = tensors_in(args, kwargs)
    # Only a differentiable rule is recorded. `.data` reaches `detach` with autograd still on.
    recorded = schema.op is not aten.detach.default and autograd.is_recorded(operands)
    if recorded and targets:
        raise DispatchError(
            f"{spec.name}.per_field cannot run {schema.op} while autograd records, which would "
            "miss the write.\nCall it from dispatch, or from a rule without differentiable=True."
        )
    read = autograd.differentiable_fields if recorded else field_values
    ours: list[Any] = [t for t in operands if is_of(t, spec)]
    fields = {id(w): _fields_for(schema, w, read(w), targets) for w in ours}

    def run(name: str) -> Any:
        own_args, own_kwargs = map_tensors(
            lambda t: fields[id(t)][name] if id(t) in fields else t, (args, kwargs)
        )
        if name != spec.inner:
            _adapt(spec, schema, name, args[0] if args else None, own_args, own_kwargs)
        # A differentiable rule may have saved a field, and must hear of a write to its view.
        with _compat.enable_view_tracking() if schema.is_view else contextlib.nullcontext():
            return schema.call(*own_args, **own_kwargs)

    if not _draws(schema, args, kwargs):
        results = [run(name) for name in spec.tensor_names]
    elif is_random_fill(schema):
        results = _draw_once(spec, schema, args[0], kwargs, run)
    elif _can_draw_again(spec, list(fields.values())):
        results = _draw_again(spec, given[0].device, kwargs.get("generator"), run)
    else:
        return NotImplemented

    for w in targets:
        _follow_fields(schema, w, fields[id(w)])
    written = {id(fields[id(w)][spec.inner]): w for w in targets}
    columns = [iter(tensors_in(result)) for result in results]

    def join(value: Tensor) -> Tensor:
        parts = dict(zip(spec.tensor_names, map(next, columns), strict=True))
        if id(value) in written:
            return written[id(value)]
        return _joined(spec, statics, parts, given[0] if schema.is_view else None, recorded)

    # A result that is not a tensor is the value's.
    return map_tensors(join, results[0])


def _needs_one_tensor(schema: OpSchema, args: Args) -> bool:
    """Raw memory, a collective and a number that torch goes on to compute with take one field."""
    if schema.op is NUMBER:
        fields = tensor_fields(args[0]).values()
        return is_traced(args[0]) or len({schema.call(t) for t in fields}) > 1
    return "Storage" in schema.types or schema.qualified_name.startswith("c10d::")


def _fields_for(
    schema: OpSchema, w: WrapperBase, values: Mapping[str, Any], targets: list[WrapperBase]
) -> dict[str, Tensor]:
    """The tensors that stand for one operand in the call for each field."""
    spec = w._sk_spec
    fields = {name: values[name] for name in spec.tensor_names}
    if any(w is target for target in targets):
        # Other wrappers, and the user, may hold the same tensors.
        if schema.changes_metadata or (schema.has_out and not w.numel()):
            return {name: aten.alias.default(t) for name, t in fields.items()}
        return fields
    for index, name in enumerate(spec.companions, 1):
        # The fields are written one after the other, so this one could change before it is read.
        earlier = (t.__dict__[other] for t in targets for other in spec.tensor_names[:index])
        if not schema.changes_metadata and any(may_overlap(fields[name], t) for t in earlier):
            fields[name] = fields[name].clone()
    return fields


def _adapt(
    spec: WrapperSpec, schema: OpSchema, name: str, w: Any, args: list[Any], kwargs: dict[str, Any]
) -> None:
    """Turns the arguments that speak of the value's dtype or memory into those of a companion."""
    if not is_of(w, spec):
        return
    if kwargs.get("dtype") is not None:
        kwargs["dtype"] = _dtype_after_cast(w, name, kwargs["dtype"])
    if schema.name.startswith("as_strided") and "storage_offset" in schema.names:
        index = schema.names.index("storage_offset")
        if index < len(args) and args[index] is not None:
            args[index] += w.__dict__[name].storage_offset() - w.storage_offset()
            if args[index] < 0:
                raise would_drop(spec, f"{schema.op} reaches before the first element, and so")


def _dtype_after_cast(w: WrapperBase, name: str, dtype: torch.dtype) -> torch.dtype:
    spec, companion = w._sk_spec, w.__dict__[name]
    keeps = name in spec.keep_dtype
    if dtype == w.dtype or (companion.dtype != w.dtype and not follows_casts(companion)):
        return companion.dtype
    if not follows_casts(companion) and spec.defines("lift"):
        # Beside a boolean value, a boolean companion may be a mask or the result of a comparison.
        probe = torch.zeros((), dtype=dtype, device=w.device)
        return lifted(spec, probe, "A cast").__dict__[name].dtype
    return companion.dtype if keeps else dtype


def _draws(schema: OpSchema, args: Args, kwargs: Kwargs) -> bool:
    if torch.Tag.nondeterministic_seeded not in schema.op.tags:
        return False
    switches = [name for name in ("dropout_p", "training", "train") if name in schema.names]
    return all(schema.get(name, args, kwargs) not in (0, False) for name in switches)


def _draw_once(
    spec: WrapperSpec, schema: OpSchema, w: WrapperBase, kwargs: Kwargs, run: Callable[[str], Any]
) -> list[Tensor]:
    """Gives every field the value's numbers, as each dtype would draw different ones."""
    drawn = run(spec.inner)
    if schema.written:
        return [drawn, *(w.__dict__[name].copy_(drawn) for name in spec.companions)]
    dtypes = (_dtype_after_cast(w, name, drawn.dtype) for name in spec.companions)
    return [drawn, *(drawn.to(dtype, copy=True) for dtype in dtypes)]


def _can_draw_again(spec: WrapperSpec, operands: list[dict[str, Tensor]]) -> bool:
    """One seed gives the same numbers only in one dtype, and a traced graph keeps no seed."""
    if any(_compat.is_fake(fields[spec.inner]) for fields in operands):
        return False
    return all(len({t.dtype for t in fields.values()}) == 1 for fields in operands)


def _draw_again(
    spec: WrapperSpec, device: torch.device, generator: Any, run: Callable[[str], Any]
) -> list[Any]:
    """Runs every field from the same random state, and leaves that as the value's run does."""
    results = []
    devices = [] if device.type in ("cpu", "meta") else [device]
    for name in spec.companions:
        state = generator and generator.get_state()
        with torch.random.fork_rng(devices, device_type=device.type if devices else "cpu"):
            results.append(run(name))
        if generator is not None:
            generator.set_state(state)
    return [run(spec.inner), *results]


def _follow_fields(schema: OpSchema, w: WrapperBase, fields: Mapping[str, Tensor]) -> None:
    """Gives a written wrapper the sizes and strides that its fields have now."""
    spec = w._sk_spec
    if fields[spec.inner] is inner_of(w) and meta_of(w) == meta_of(inner_of(w)):
        return
    new = wrap_propagating(spec, aligned(spec, {**field_values(w), **fields}))
    keeps_storage = schema.changes_metadata and schema.name not in ("set_", "resize_", "resize_as_")
    set_data_from(w, as_view_of(new, w) if keeps_storage else new)


def _joined(
    spec: WrapperSpec,
    statics: Mapping[str, Any],
    fields: Mapping[str, Tensor],
    base: WrapperBase | None,
    recorded: bool,
) -> Tensor:
    """One result of the operator, which is a view if it has a `base`."""
    if not recorded:
        w = wrap_propagating(spec, aligned(spec, {**statics, **fields}))
        return w if base is None else as_view_of(w, base)
    if base is not None:
        # Autograd would not know that the wrapper shares the memory of its operand.
        fields = {name: t.clone() for name, t in fields.items()}
    return autograd.build(spec, aligned(spec, {**statics, **fields}))
