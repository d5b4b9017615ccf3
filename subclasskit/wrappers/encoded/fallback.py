"""Running any operator on the dense values of its encoded operands, and writing changes back."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch

from ..._core.op_schema import Args, Kwargs, OpSchema
from ..._core.pytree import leaf_tensors, map_tensors, tensors_in
from ...errors import DispatchError
from ..companions import propagating_spec
from ..spec import WrapperSpec
from ..wrapper_base import (
    WrapperBase,
    is_encoded,
    meta_of,
    tensor_fields,
    view_base,
    with_meta,
)
from . import lossy_writes
from .fallback_tracking import report_fallback
from .locking import Claim
from .mutation import (
    encoded_like,
    replace_data,
    replacement,
    require_fit,
    require_writable,
    store_all,
)
from .views import strided_copy, strided_view, value_of

Tensor = torch.Tensor

# These make a new tensor from the metadata of their first argument.
_READS_METADATA = frozenset(
    [f"aten::{kind}_like" for kind in ("empty", "zeros", "ones", "full", "rand", "randn")]
    + [f"aten::new_{kind}" for kind in ("empty", "empty_strided", "zeros", "ones", "full")]
)
# These never read what they overwrite, so a wrapper from `to_empty` need not be decoded.
OVERWRITES = frozenset(f"aten::{name}_" for name in ("copy", "fill", "zero", "uniform", "normal"))
# These address their argument's memory directly, so it must lie as the wrapper says.
_READS_MEMORY = frozenset(["aten::as_strided_copy", "aten::as_strided_scatter"])


def run(spec: WrapperSpec, schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    operands = list(filter(is_encoded, tensors_in(*args, *kwargs.values())))
    targets = list(filter(is_encoded, schema.targets(args, kwargs)))
    for w in targets:
        require_writable(w, schema.op)
    report_fallback(schema, operands[0])
    if targets:
        return Claim(writes=targets).run(_write, schema, args, kwargs, operands, targets)

    def dense(t: Tensor) -> Tensor:
        if not is_encoded(t):
            return t
        if schema.qualified_name in _READS_METADATA:
            return blank(t)
        if schema.qualified_name in _READS_MEMORY:
            return strided_view(_private_copy(view_base(t)), meta_of(t))
        return value_of(t)

    return schema.call(*map_tensors(dense, args), **map_tensors(dense, kwargs))


def blank(w: WrapperBase) -> Tensor:
    # Over another library's tensor the value may be of that class too, and only decoding tells.
    leaves = leaf_tensors(w, through=WrapperBase)
    if propagating_spec(w) or any(hasattr(leaf, "__tensor_flatten__") for leaf in leaves):
        return _private_copy(w)
    return torch.empty_strided(w.shape, w.stride(), dtype=w.dtype, device=w.device)


def _private_copy(w: WrapperBase) -> Tensor:
    """The value in memory of its own, since `materialize` may return a field or a view of one."""
    return Claim((w,)).run(lambda: strided_copy(value_of(w), meta_of(w)))


def _identity(w: WrapperBase) -> Hashable:
    """The same for all the views and aliases of one wrapper."""
    base = w._sk_base or meta_of(w)
    return (w._sk_spec, base.dtype, *map(id, tensor_fields(w).values()))


def _write(
    schema: OpSchema,
    args: Args,
    kwargs: Kwargs,
    operands: list[WrapperBase],
    targets: list[WrapperBase],
) -> Any:
    # Operands that are views of one wrapper become views of one dense tensor, as in plain torch.
    bases: dict[Hashable, tuple[WrapperBase, Tensor]] = {}
    for w in targets:
        key, base = _identity(w), view_base(w)
        if key not in bases:
            alone = base is w and sum(_identity(other) == key for other in operands) == 1
            unread = alone and schema.qualified_name in OVERWRITES
            bases[key] = base, blank(w) if unread else _private_copy(base)

    replacements: dict[int, Tensor] = {}
    for w in operands:
        written = bases.get(_identity(w))
        if written is None or meta_of(written[0]) != (w._sk_base or meta_of(w)):
            if any(w is target for target in targets):
                raise DispatchError(
                    f"{schema.op} writes to one {w._sk_spec.name} through aliases that are laid "
                    "out differently.\nWrite to them one at a time."
                )
            replacements[id(w)] = value_of(w)
        else:
            dense = written[1]
            replacements[id(w)] = dense if w._sk_base is None else strided_view(dense, meta_of(w))

    def swap(t: Tensor) -> Tensor:
        return replacements.get(id(t), t)

    # An optimizer's state follows its parameters among the targets of a fused step.
    checked = targets[0]
    check = lossy_writes.before_operator(schema, args, kwargs, checked, replacements[id(checked)])
    result = schema.call(*map_tensors(swap, args), **map_tensors(swap, kwargs))
    if check is not None:
        check.expect(replacements[id(checked)])

    for w in targets:
        if w._sk_base is not None and replacements[id(w)].shape != w.shape:
            raise DispatchError(
                f"{schema.op} would resize a view of a {w._sk_spec.name} from {tuple(w.shape)} "
                f"to {tuple(replacements[id(w)].shape)}.\nPass an `out` of the result's shape."
            )
    # Nothing changes until every target has been encoded.
    updates, resized = [], []
    try:
        for base, dense in bases.values():
            if dense.shape == base.shape:
                updates.append((base, encoded_like(base, dense)))
            else:
                resized.append((base, with_meta(replacement(base, dense), stride=dense.stride())))
    except Exception as error:
        error.add_note(f"The write was made by {schema.op}.")
        raise
    for base, new in updates:
        require_fit(base, new)
    store_all(updates)
    for base, new in resized:
        replace_data(base, new)
    if check is not None:
        check.after_operator(checked)
    originals = {id(replacements[id(w)]): w for w in targets}
    return map_tensors(lambda t: originals.get(id(t), t), result)
