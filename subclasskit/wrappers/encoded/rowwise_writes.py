"""Writing to some rows of a row-wise wrapper, which leaves the others bit for bit.

The rows that a write reaches are decoded, changed and encoded apart from the rest. Rows that are
in the encoding already are copied as they are.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from ... import _compat
from ..._core import fields
from ..._core.op_schema import Args, Kwargs, OpSchema
from ..._core.pytree import leaf_tensors, map_tensors
from ..._core.transaction import Step, Transaction
from ...errors import DispatchError
from ..companions import require_room_in_fields
from ..spec import WrapperSpec
from ..wrapper_base import (
    WrapperBase,
    is_empty,
    is_propagating,
    is_wrapper,
    meta_of,
    tensor_fields,
    view_base,
    with_fields,
)
from . import fallback, lossy_writes, mutation, structural_ops
from .fallback_tracking import report_fallback, untracked
from .locking import Claim
from .rowwise_check import encodes_at, require_rows_apart, verify
from .rowwise_fields import (
    beside,
    encoded_shape,
    false_declaration,
    is_rowwise,
    is_same_memory,
    map_rows,
    movable,
    require_leading_dims,
    row_fields,
    same_encoding,
    shared_fields,
)
from .rowwise_indexing import INDEX_WRITES, indexed_rows
from .rowwise_views import narrowed, repeats, row_slice, shows_all
from .views import dense_with_companions, fully_dense, strided_copy, strided_view, value_of

Tensor = torch.Tensor
# These may pass some rows of their target by.
_SELECTIVE = INDEX_WRITES | {
    *("masked_fill_", "masked_scatter_", "put_", "embedding_renorm_"),
    *("scatter_", "scatter_add_", "scatter_reduce_", "tril_", "triu_"),
}
# The memory of the shared fields that the host has compared with what `encode` returns.
_compared: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def applies(spec: WrapperSpec, schema: OpSchema) -> bool:
    # The class that torch has called may be that of the source, so any encoded one is asked.
    writes = (schema.written or schema.updates_statistics) and not schema.changes_metadata
    return bool(writes and not (spec.transparent or schema.decompose or schema.name == "set_"))


def run(spec: WrapperSpec, schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    targets = [t for t in schema.targets(args, kwargs) if is_rowwise(t)]
    if not targets:
        return NotImplemented
    return Claim(writes=targets).run(_write, schema, args, kwargs, targets)


def _write(schema: OpSchema, args: Args, kwargs: Kwargs, targets: list[WrapperBase]) -> Any:
    selective = schema.name in _SELECTIVE and not schema.has_out
    w = next((t for t in targets if selective or not _is_whole(t)), None)
    if w is None:
        return _write_all_rows(schema, args, kwargs)
    _prepare_fields(w)
    if schema.name == "copy_" and _copied_rows(w, args[1]):
        return w
    if selective and schema.name in INDEX_WRITES and _written_by_index(schema, args, kwargs):
        return w
    aliases = [t for t in targets if t is w or _is_alias(t, w)]
    return _write_dense(schema, args, kwargs, aliases, selective)


def _is_whole(w: WrapperBase) -> bool:
    base = w._sk_base
    return base is None or (w.numel() == math.prod(base.shape) and shows_all(meta_of(w), base))


def _is_alias(a: WrapperBase, b: WrapperBase) -> bool:
    same = [*map(id, row_fields(a).values())] == [*map(id, row_fields(b).values())]
    return same and (a._sk_base or meta_of(a)) == (b._sk_base or meta_of(b))


def _write_all_rows(schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    """No row is left to keep, so this is the usual write, which may change the shared fields."""
    if schema.qualified_name not in fallback.OVERWRITES or schema.has_out:
        return NotImplemented
    w, spec = args[0], args[0]._sk_spec
    if schema.name == "copy_" and is_wrapper(source := args[1]):
        if source._sk_spec is not spec:
            return NotImplemented
        rows = None if source._sk_base is None else row_slice(source)
        copied = structural_ops.run(spec, schema, (w, source if rows is None else rows), kwargs)
        if copied is not NotImplemented or _copied_rows(w, source):
            return w
    # Whether a slice happens to be all of its base must not decide if `sk.strict` refuses it.
    with untracked():
        return fallback.run(spec, schema, args, kwargs)


def _prepare_fields(w: WrapperBase) -> None:
    """Gives each row memory of its own in each field."""
    held = row_fields(w)
    for name, field in held.items():
        if (first := next(other for other in held if held[other] is field)) != name:
            cls = w._sk_spec.name
            raise DispatchError(
                f"{cls}.{first} and {cls}.{name} are one tensor, so a write to some rows of one "
                "would change the other.\nBuild the wrapper with a clone for one of them."
            )
        if type(field) is not Tensor:
            require_rows_apart(w, name, field)
    if spread := {name: t.contiguous() for name, t in held.items() if mutation.is_expanded(t)}:
        mutation.store(w, with_fields(w, spread))


def _writable_rows(w: WrapperBase) -> WrapperBase | None:
    return None if repeats(meta_of(w)) or is_empty(w) else row_slice(w)


def _alike(source: Any, rows: WrapperBase) -> WrapperBase | None:
    """The rows of `source`, if they can be copied among `rows` without decoding them."""
    if not is_wrapper(source) or source._sk_spec is not rows._sk_spec:
        return None
    given = row_slice(source)
    if given is None or not same_encoding(rows, given):
        return None
    require_room_in_fields(rows, given)
    return given


def _copied_rows(w: WrapperBase, source: Any) -> bool:
    rows = _writable_rows(w) if is_wrapper(source) else None
    given = None if rows is None else _alike(source, rows)
    if rows is None or given is None or given.dim() > rows.dim():
        return False
    if _is_compiled_update(w, source):
        _store(w, _copies(view_base(w), _with_rows_of_view(view_base(w), source)))
        return True
    leading, rank = rows.shape[:-1], given.dim() - 1
    # The source may be rows of the same base.
    new = Claim((given,)).run(map_rows, given, lambda t: t.clone().expand(leading + t.shape[rank:]))
    _store(w, _copies(rows, new))
    return True


def _is_compiled_update(w: WrapperBase, source: Any) -> bool:
    """A compiled graph ends by copying into the inputs that it wrote, and not into their views."""
    if w._sk_base is None or (meta_of(w), w._sk_base) != (meta_of(source), source._sk_base):
        return False
    return all(map(_compat.is_below_functionalization, leaf_tensors(source)))


def _with_rows_of_view(base: WrapperBase, view: WrapperBase) -> WrapperBase:
    """`base` with the rows that `view` shows of a wrapper like it, and with no write to make it."""
    # A factory function would return a functional tensor, which these cannot be mixed with.
    marks = leaf_tensors(base)[0].new_empty_strided(base.shape, base.stride(), dtype=torch.bool)
    layout = view.shape, view.stride(), view.storage_offset()
    marks = torch.zeros_like(marks).as_strided_scatter(marks.new_ones(view.shape), *layout)
    return _where(marks.any(-1), view_base(view), base)


def _written_by_index(schema: OpSchema, args: Args, kwargs: Kwargs) -> bool:
    """Runs an index operator on a copy of the rows that it names, and puts those back."""
    w = args[0]
    target = _writable_rows(w)
    found = None if target is None else indexed_rows(schema, args, kwargs, target)
    if target is None or found is None:
        return False
    rows = map_rows(target, found.gather)
    given = None if found.source is None else _alike(found.args[found.source], rows)
    if given is not None:
        for name, field in row_fields(rows).items():
            place = functools.partial(beside, field=field, w=w)
            where = map_tensors(place, found.args[: found.source])
            schema.call(movable(field), *where, movable(row_fields(given)[name]))
        new = rows
    else:
        mutation.require_writable(w, schema.op)
        dense = strided_copy(value_of(rows), meta_of(rows))
        check = lossy_writes.before_operator(schema, args, kwargs, w, dense)
        schema.call(dense, *map_tensors(_decoded, found.args), **map_tensors(_decoded, kwargs))
        new = _encoded(w, rows, dense)
        if check is not None:
            check.expect(dense)
            check.after_operator(new)
    values = row_fields(new)
    _store(w, [found.scatter(t, values[name]) for name, t in row_fields(target).items()])
    return True


def _decoded(t: Tensor) -> Tensor:
    return value_of(t) if is_rowwise(t) else t


def _write_dense(
    schema: OpSchema, args: Args, kwargs: Kwargs, aliases: list[WrapperBase], selective: bool
) -> Any:
    """Any other write. Targets that are not among `aliases` come through dispatch again."""
    w = aliases[0]
    mutation.require_writable(w, schema.op)
    if is_empty(w) and len(aliases) == 1:
        return _call_on(schema, args, kwargs, aliases, [value_of(w)])
    parts = [narrowed(w)] if len(aliases) == 1 else aliases
    rows = view_base(parts[0])
    if parts[0] is w:
        verify(w)
    everywhere = _is_whole(parts[0]) and not selective
    overwrites = schema.qualified_name in fallback.OVERWRITES
    # An update of every row is the dense fallback in all but name.
    updates = not overwrites and schema.name not in INDEX_WRITES
    if updates and rows.numel() == math.prod(encoded_shape(w)):
        report_fallback(schema, w)
    unread = everywhere and overwrites and not any(t is w for t in args[1:])
    dense = fallback.blank(rows) if unread else strided_copy(value_of(rows), meta_of(rows))
    before = None if everywhere else dense.clone()
    views = [dense if p._sk_base is None else strided_view(dense, meta_of(p)) for p in parts]

    check = lossy_writes.before_operator(schema, args, kwargs, w, views[0])
    result = _call_on(schema, args, kwargs, aliases, views)
    if check is not None:
        check.expect(views[0])
    new = _encoded(w, rows, dense)
    if before is not None:
        new = _where(_changed_rows(before, dense), new, rows)
    _store(w, _copies(rows, new))
    if check is not None:
        check.after_operator(w)
    return result


def _call_on(
    schema: OpSchema, args: Args, kwargs: Kwargs, targets: list[WrapperBase], views: list[Tensor]
) -> Any:
    """The call with `views` in place of `targets`, which its result names again."""
    replacements = dict(zip(map(id, targets), views, strict=True))
    written = set(map(id, schema.targets(args, kwargs)))

    def swap(t: Tensor) -> Tensor:
        if id(t) in replacements:
            return replacements[id(t)]
        return t if id(t) in written else _decoded(t)

    result = schema.call(*map_tensors(swap, args), **map_tensors(swap, kwargs))
    for w, view in zip(targets, views, strict=True):
        if view.shape != w.shape:
            raise DispatchError(
                f"{schema.op} would resize a view of a {w._sk_spec.name} from {tuple(w.shape)} "
                f"to {tuple(view.shape)}.\nPass an `out` of the result's shape."
            )
    originals = dict(zip(map(id, views), targets, strict=True))
    return map_tensors(lambda t: originals.get(id(t), t), result)


def _changed_rows(before: Tensor, after: Tensor) -> Tensor:
    before, after = dense_with_companions(before), dense_with_companions(after)
    if is_propagating(before) and is_propagating(after):
        pairs = zip(tensor_fields(before).values(), tensor_fields(after).values(), strict=True)
        return torch.stack([_changed_rows(*pair) for pair in pairs]).any(0)
    # As bytes, NaN equals itself and -0.0 does not equal 0.0.
    a, b = (t.unsqueeze(-1).view(torch.uint8) for t in (before, after))
    return (a != b).flatten(-2).any(-1)


def _where(changed: Tensor, new: WrapperBase, old: WrapperBase) -> WrapperBase:
    """The rows of `new` that have `changed`, and elsewhere those of `old`."""
    held, chosen = row_fields(old), {}
    for name, value in row_fields(new).items():
        mask = changed.to(value.device)[(..., *[None] * (value.dim() - changed.dim()))]
        if is_wrapper(value):
            # Unlike `where`, these keep the encoding of a field that is row-wise itself.
            both = torch.stack((held[name], value))
            chosen[name] = both.gather(0, mask.long().expand(1, *value.shape))[0]
        else:
            bits = torch.where(mask, movable(value), movable(held[name]))
            chosen[name] = bits if bits.dtype == value.dtype else bits.view(value.dtype)
    return with_fields(new, chosen)


def _encode_beside(rows: WrapperBase, dense: Tensor) -> WrapperBase:
    return mutation.encoded_like(rows, dense, shared_fields(rows))


def _encoded(w: WrapperBase, rows: WrapperBase, dense: Tensor) -> WrapperBase:
    """`dense` in fields that can take the place of those of `rows`, a part of `w`."""
    if is_empty(dense):
        return rows
    rank = len(encoded_shape(w)) - 1
    if encodes_at(w, rows.dim() - 1, _encode_beside):
        new = _encode_beside(rows, dense)
    else:
        # `encode` may have been written for the number of dimensions that the base has.
        leading, count = rows.shape[:-1], rows.dim() - 1
        flat = (*[1] * (rank - 1), math.prod(leading))
        reshaped = map_rows(rows, lambda t: t.reshape((*flat, *t.shape[count:])))
        new = _encode_beside(reshaped, dense.reshape(reshaped.shape))
        require_leading_dims(new)
        new = map_rows(new, lambda t: t.reshape((*leading, *t.shape[rank:])))
    mutation.require_fit(rows, new)
    require_room_in_fields(rows, new)
    for name, field in shared_fields(rows).items():
        _require_kept(rows, name, field, shared_fields(new)[name])
    held, values = row_fields(rows), row_fields(new)
    for name, old in held.items():
        if not mutation.fits(value := values[name], old):
            raise false_declaration(
                rows,
                f"a write to some rows would make {rows._sk_spec.name}.{name} {value.dtype} of "
                f"shape {tuple(value.shape)}, where it is {old.dtype} of shape {tuple(old.shape)}",
                f"Have encode give `{name}` the same dtype and size for every row",
            )
    # The wrapper may have been cast, or its fields offloaded, since it was encoded.
    cast = {name: t.to(held[name]) for name, t in values.items()}
    return new if all(cast[name] is t for name, t in values.items()) else with_fields(new, cast)


def _require_kept(w: WrapperBase, name: str, old: Tensor, new: Tensor) -> None:
    """Raises unless `encode` has used the shared field that the other rows were encoded with."""
    if is_same_memory(old, new) or old.is_meta:
        return
    cls = w._sk_spec.name
    error = false_declaration(
        w,
        f"a write to some rows would change {cls}.{name}, which all the other rows use too",
        f"Let {cls}.encode take `{name}` and keep it",
    )
    if not mutation.fits(new, old):
        raise error
    storage = leaf_tensors(old)[0].untyped_storage() if _compat.has_values(old) else None
    if storage is None or (not old.is_cpu and storage in _compared):
        # An answer would cost a wait at every write, so from now on the device compares them.
        a, b = fully_dense(old), fully_dense(new.to(old))
        _compat.assert_async(((a == b) | ((a != a) & (b != b))).all(), str(error))
    elif fields.equal(fully_dense(old), fully_dense(new.to(old))):
        _compared.add(storage)
    else:
        raise error


def _copies(rows: WrapperBase, new: WrapperBase) -> list[Step]:
    values = row_fields(new)
    return [(field.copy_, values[name]) for name, field in row_fields(rows).items()]


def _store(w: WrapperBase, steps: Sequence[Step]) -> None:
    """Runs steps that change the fields of `w`. An interrupt or another thread waits for all."""

    def finish() -> None:
        with Transaction() as transaction:
            transaction.finish([*steps, *mutation.steps_after_store(w)])

    Claim(stores=(w,)).run(finish)
