"""Changing what a wrapper holds."""

from __future__ import annotations

import contextlib
import inspect
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from ... import _compat
from ..._core import fields
from ..._core.pytree import leaf_tensors
from ..._core.transaction import Step, Transaction
from ...errors import DispatchError
from ..companions import aligned, lifted, require_room_in_fields
from ..containers import field_of
from ..transparent import has_layer, move_outermost
from ..wrapper_base import (
    WrapperBase,
    can_wrap,
    declared_statics,
    is_empty,
    is_encoded,
    is_propagating,
    meta_of,
    set_data_from,
    static_fields,
    tensor_fields,
    transparent_layers,
    unwrap_transparent,
    view_base,
    with_fields,
    with_meta,
    wrap_like,
    wrap_transparent,
)
from . import lossy_writes
from .field_options import follows_casts, widened, with_options_of
from .locking import Claim
from .views import fully_dense, strided_copy

Tensor = torch.Tensor
_COPY = torch.ops.aten.copy_.default
_COMPRESSED = (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
# Fields that are only aliases of a model's parameters, by id. Resizing one would not reach those.
_BORROWED: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
# For a field that `__post_init__` has computed from a model's parameter, by id: that parameter.
_SOURCES: dict[int, Tensor] = {}


def default_reencode(self: Any, dense: Tensor) -> Any:
    """The wrapper whose fields a write leaves behind: by default, `encode(dense, **statics)`."""
    require_writable(self, "reencode")
    return _encode(self, dense, {})


def _encode(w: Any, dense: Tensor, shared: Mapping[str, Tensor]) -> Any:
    offered = declared_statics(w) | {name: getattr(w, name) for name in map(field_of, shared)}
    if offered or w._sk_spec.shared_names:
        taken = inspect.signature(w.encode).parameters
        # A write to every row leaves `encode` free to choose a shared field, if it can.
        for name in w._sk_spec.shared_names:
            if name in taken and taken[name].default is inspect.Parameter.empty:
                offered[name] = getattr(w, name)
        if not any(p.kind is p.VAR_KEYWORD for p in taken.values()):
            offered = {name: value for name, value in offered.items() if name in taken}
    return w._sk_spec.cls.encode(dense, **offered)


def is_writable(w: WrapperBase) -> bool:
    return w._sk_spec.defines("encode") or has_own_reencode(w)


def has_own_reencode(w: WrapperBase) -> bool:
    return w._sk_spec.cls.reencode is not default_reencode


def require_writable(w: WrapperBase, writer: object) -> None:
    if not is_writable(w):
        name = w._sk_spec.name
        raise DispatchError(
            f"{name} cannot be written to: {writer} would change a temporary dense copy.\n"
            f"Define {name}.encode(dense), or train its fields with sk.expose(model)."
        )


def encoded_like(
    w: WrapperBase, dense: Tensor, shared: Mapping[str, Tensor] | None = None
) -> WrapperBase:
    """`dense` in the encoding of `w`, which is no lazy view, with the metadata of `dense`.

    `encode` is offered the `shared` fields, which it is to keep.
    """
    spec = w._sk_spec
    if is_empty(dense) and (dense.shape, dense.dtype) == (w.shape, w.dtype):
        return w
    drawing = _seeded_from(dense, w) if spec.seeds_from_value else contextlib.nullcontext()
    with torch.no_grad(), _compat.DisableAutocast(), drawing:
        given = widened(w, dense.detach() if dense.requires_grad else dense)
        kept = None if has_own_reencode(w) else shared
        new = _encode(w, given, kept) if kept else w.reencode(given)  # type: ignore[attr-defined]
    if not isinstance(new, WrapperBase) or new._sk_spec is not spec or new._sk_base is not None:
        raise DispatchError(
            f"Writing to {spec.name} encoded the new value as a {type(new).__name__}.\n"
            f"Make its encode return cls(...), a {spec.name} that is not a view."
        )
    if new.shape != dense.shape:
        raise DispatchError(
            f"{spec.name} encoded a value of shape {tuple(dense.shape)} as one of shape "
            f"{tuple(new.shape)}.\nMake its encode and materialize agree."
        )
    return with_meta(with_options_of(w, new, dense.dtype), dtype=dense.dtype)


@contextlib.contextmanager
def _seeded_from(dense: Tensor, w: WrapperBase) -> Iterator[None]:
    """Replicas are given the same value, so a seed that is made from it needs no communication."""
    if dense.is_meta:
        yield
        return
    if not _compat.has_values(dense):
        raise DispatchError(
            f"A traced write to a replicated {w._sk_spec.name} would draw other random numbers on "
            "each rank.\nLeave the optimizer's step out of torch.compile."
        )
    seed = abs(int(fully_dense(dense).detach().real.float().view(torch.int32).sum()))
    others = [] if dense.is_cpu else [dense.device]
    with torch.random.fork_rng(others, device_type=dense.device.type):
        # An enclosing `UndoingDraws` goes back to the state at the first draw, so that is this one.
        torch.rand(0, device=dense.device)
        torch.default_generator.manual_seed(seed)
        for device in others:
            state = torch.Generator(device).manual_seed(seed).get_state()
            torch.get_device_module(device).set_rng_state(state, device)
        yield


def mismatched_field(w: WrapperBase, new: WrapperBase) -> str | None:
    """The name of a field that keeps `new` from being stored in the memory of `w`."""
    old, now = w.__dict__, new.__dict__
    for name in w._sk_spec.static_names:
        if not fields.equal(old[name], now[name]):
            return name
    for name in w._sk_spec.tensor_names:
        if (old[name] is None) != (now[name] is None):
            return name
    return None


def require_fit(w: WrapperBase, new: WrapperBase) -> None:
    name = mismatched_field(w, new)
    if name is not None:
        cls = w._sk_spec.name
        if name in w._sk_spec.containers:
            raise DispatchError(
                f"A write would change the keys of {cls}.{name} from {w.__dict__[name]} to "
                f"{new.__dict__[name]}, which its views and aliases would not see.\nDefine "
                f"{cls}.reencode to keep them, or assign the new value to the wrapper's `.data`."
            )
        raise DispatchError(
            f"A write would change {cls}.{name} from {_brief(w.__dict__[name])} to "
            f"{_brief(new.__dict__[name])}, which its views and aliases would not see.\n"
            f"Let {cls}.encode take `{name}` and keep it, or make it a tensor that is always there."
        )


def _brief(value: Any) -> str:
    return "a tensor" if isinstance(value, Tensor) else repr(value)


def store(w: WrapperBase, new: WrapperBase, non_blocking: bool = False) -> None:
    """Copies the fields of `new` into those of `w`, which every view and alias of `w` holds too."""
    store_all([(w, new)], non_blocking)


def store_all(
    updates: Sequence[tuple[WrapperBase, WrapperBase]], non_blocking: bool = False
) -> None:
    """`store` for each pair. What can fail comes first, and an interrupt waits for the rest."""

    def run() -> None:
        _finish([step for w, new in updates for step in _steps_to_store(w, new, non_blocking)])

    Claim(reads=[new for _, new in updates], stores=[w for w, _ in updates]).run(run)


def _finish(steps: Sequence[Step]) -> None:
    with Transaction() as transaction:
        transaction.finish(steps)


def _steps_to_store(w: WrapperBase, new: WrapperBase, non_blocking: bool) -> Iterator[Step]:
    require_room_in_fields(w, new)
    held = tensor_fields(w)
    changed = {name: t for name, t in tensor_fields(new).items() if t is not held[name]}
    if len(held) > 1:
        changed = _safe_to_store(w, held, changed)
    for name, value in changed.items():
        old = held[name]
        same = fits(value, old)
        if id(old) in _BORROWED and not same:
            raise DispatchError(
                f"A write would make {w._sk_spec.name}.{name} {value.dtype} of shape "
                f"{tuple(value.shape)}, but it is exposed as {old.dtype} of shape "
                f"{tuple(old.shape)}.\nMake the write before calling sk.expose."
            )
        if old.layout in _COMPRESSED:
            # `copy_` needs as many stored elements, and assigning its `.data` does nothing.
            yield old.resize_as_sparse_, value
            yield old.copy_, value
        elif same and (id(old) in _BORROWED or not is_expanded(old)):
            yield old.copy_, _ready_to_copy(old, value), non_blocking
        elif isinstance(old, WrapperBase):
            yield set_data_from, old, converted(old, value.to(old.device, copy=True))
        else:
            yield _compat.set_data, old, fully_dense(value).to(old.device, copy=True)
        if id(old) in _SOURCES:
            yield _copy_to_source, old


def steps_after_store(w: WrapperBase) -> list[Step]:
    """What has to follow a change to the fields of `w` that was made through views of them."""
    return [(_copy_to_source, t) for t in tensor_fields(w).values() if id(t) in _SOURCES]


def _ready_to_copy(field: Tensor, value: Tensor) -> Tensor:
    """`value` in the encoding of a nested field, whose `encode` may raise."""
    core, given = unwrap_transparent(field), unwrap_transparent(value)
    if not is_encoded(core) or core._sk_base is not None or core._sk_spec.has_rule(_COPY):
        return value
    if is_encoded(given) and given._sk_spec is core._sk_spec:
        return value
    require_writable(core, _COPY)
    new = encoded_like(core, strided_copy(fully_dense(value).to(core), meta_of(core)))
    require_fit(core, new)
    return new


def fits(value: Tensor, field: Tensor) -> bool:
    # Casting the wrapper changes the precision of a field; any other change is the encoding's.
    alike = field.dtype == value.dtype or (follows_casts(field) and follows_casts(value))
    return alike and field.shape == value.shape


def is_expanded(field: Tensor) -> bool:
    """`copy_` refuses such a tensor, since its elements share memory."""
    if not can_wrap(field) or field.is_contiguous():
        return False
    return any(step == 0 and n > 1 for n, step in zip(field.shape, field.stride(), strict=True))


def mark_borrowed(w: WrapperBase, given: Mapping[str, Any]) -> None:
    """Says that `w` was built from `given` for one use, and that a write must reach those."""
    for name, field in tensor_fields(w).items():
        source = given.get(name, field)
        if field is not source or isinstance(field, WrapperBase):
            _BORROWED[id(field)] = field
        if field is not source and source is not None and _memory(field) != _memory(source):
            _SOURCES[id(field)] = source
            weakref.finalize(field, _SOURCES.pop, id(field), None)


def _memory(t: Tensor) -> list[int]:
    return [_compat.memory_key(leaf) for leaf in leaf_tensors(t, WrapperBase)]


def _copy_to_source(field: Tensor) -> None:
    source = _SOURCES[id(field)]
    with torch.no_grad():
        source.copy_(field)
    # Inside dispatch, `copy_` does not count itself.
    torch.autograd.graph.increment_version(source)


def _safe_to_store(
    w: WrapperBase, held: dict[str, Tensor], changed: dict[str, Tensor]
) -> dict[str, Tensor]:
    """The new values of fields, such that storing one of them cannot disturb another."""
    safe = dict(changed)
    for name, value in changed.items():
        for other, field in held.items():
            if other == name:
                continue
            if field is held[name] and changed.get(other) is not value:
                cls = w._sk_spec.name
                raise DispatchError(
                    f"{cls}.{name} and {cls}.{other} are one tensor, and a write gives them "
                    "different values.\nBuild the wrapper with a clone for one of them."
                )
            if other in changed and _compat.memory_key(value) == _compat.memory_key(field):
                safe[name] = value.clone()
    return safe


def converted(w: WrapperBase, value: Tensor) -> WrapperBase:
    """`value` with every layer of `w`, sharing its memory where that is possible."""
    spec = w._sk_spec
    if not can_wrap(value):
        raise DispatchError(
            f"{spec.name} cannot take a {value.layout} tensor as its data.\nMake it dense first."
        )
    if spec.transparent:
        if has_layer(value, spec):
            return with_layers_of(w, move_outermost(value, spec))
        return with_layers_of(w, wrap_transparent(spec, value, w.__dict__))
    core = unwrap_transparent(value)
    if isinstance(core, WrapperBase) and core._sk_spec is spec:
        return with_layers_of(w, core)
    if spec.companions:
        return with_layers_of(w, with_fields(lifted(spec, value, "`.data =`"), static_fields(w)))
    require_writable(w, "replacing its data")
    return replacement(view_base(w), wrap_like(fully_dense(value), transparent_layers(value)))


def replacement(w: WrapperBase, dense: Tensor) -> WrapperBase:
    """`dense` in new fields, with the layers of those of `w`, and offloaded as those are."""
    new = encoded_like(w, fully_dense(dense))
    held, layers, changes = tensor_fields(w), transparent_layers(dense), {}
    for name, field in tensor_fields(new).items():
        old = held.get(name, field)
        if old.device != w.device and not (old.is_meta or field.is_meta):
            field = field.to(old.device)
        # The static fields of a layer are those of the new value, where it has that layer.
        kept = [x for x in layers if has_layer(old, x._sk_spec)]
        changes[name] = wrap_like(field, [x for x in kept if not has_layer(field, x._sk_spec)])
    return with_layers_of(w, with_meta(with_fields(new, changes), device=dense.device))


def with_layers_of(w: WrapperBase, new: WrapperBase) -> WrapperBase:
    """`new`, of the class of `w`, with each field converted that is a wrapper in `w`."""
    held, changes = tensor_fields(w), {}
    for name, field in tensor_fields(new).items():
        old = held.get(name)
        if isinstance(old, WrapperBase) and (layered := converted(old, field)) is not field:
            changes[name] = layered
    if changes and is_propagating(new):
        changes = aligned(new._sk_spec, tensor_fields(new) | changes)
    return with_fields(new, changes) if changes else new


def assign(w: WrapperBase, value: Tensor) -> None:
    """What `w.data = value` does: `w` keeps its class and identity, and leaves its old memory."""
    Claim(writes=(w,)).run(_assign, w, torch.ops.aten.detach.default(value))


def _assign(w: WrapperBase, value: Tensor) -> None:
    check = lossy_writes.before_assignment(w, value)
    new = converted(w, value)
    if check is not None:
        check.after_assignment(new, lambda dense: converted(w, dense))
    lossy_writes.carry_over(w, new)
    replace_data(w, new)


def replace_data(w: WrapperBase, new: WrapperBase) -> None:
    """`set_data_from`, which neither another thread nor an interrupt finds half done."""
    Claim(stores=(w,)).run(_finish, [(set_data_from, w, new)])
