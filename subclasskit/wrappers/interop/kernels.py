"""Finding a product with an encoded matrix in a call, for a class that has generated kernels."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from ... import _compat
from ..._core.op_schema import Args, Kwargs, OpSchema
from ..._core.protocols import Products, RowKernel
from ..._core.warn import warn_once
from ...errors import DefinitionError
from ..dispatch.dense_linear import in_one_piece
from ..dispatch.resolution import ABOVE, GENERAL, Step, register_steps
from ..encoded import fallback
from ..encoded.decoders import NoDecoder, frozen, is_plain, take_apart
from ..encoded.fallback_tracking import is_strict, untracked
from ..encoded.locking import Claim
from ..encoded.rowwise_views import narrowed
from ..encoded.views import transposed
from ..saved_versions import track_fields
from ..spec import LINEAR, WrapperSpec, clear_routes, enable_torch_function
from ..wrapper import extend_wrapper
from ..wrapper_base import (
    TensorMeta,
    WrapperBase,
    is_encoded,
    is_traced,
    meta_of,
    view_base,
)

Tensor = torch.Tensor
aten = torch.ops.aten
_MULTIPLY = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.mv.default)
_TRANSPOSE = (aten.t.default, aten.transpose.int, aten.expand.default)
# Finding the kernel for one row takes longer than running it, so the last few are kept at hand.
_SHORTCUTS: dict[tuple[Any, type, int], tuple[_Shortcut, ...]] = {}
_MOST_SHORTCUTS = 16


class _Shortcut(NamedTuple):
    """A kernel, and all that a call must have in common with the one for which it was found."""

    # The fields that are tensors, and those that are static or None with their values as keys.
    tensors: tuple[str, ...]
    others: tuple[str, ...]
    values: list[Any]
    # It takes the weight, the row, the tensors, and the bias if there is one.
    fits: Callable[..., bool]
    arity: int
    kernel: RowKernel
    # The sizes and strides of the result.
    layout: tuple[tuple[int, ...], tuple[int, ...]]


def _product(x: Tensor, w: Any, dim: int) -> Tensor | None:
    leaves: list[Tensor] = []
    try:
        decoder = take_apart(w, leaves)
    except NoDecoder as reason:
        warn_once(
            ("no kernel", w._sk_spec.cls),
            f"{w._sk_spec.name} is decoded for each product, as it can have no kernel: {reason}.\n"
            "Change that field, or write a rule for F.linear.",
        )
        return None
    return w._sk_products.product(x, decoder, leaves, dim, w.shape[1 - dim], is_strict())


def _is_small(w: Any) -> bool:
    """Whether a kernel is not worth its build."""
    with _compat.DisableTorchFunctionSubclass():
        return w.is_meta or w.numel() < max(w._sk_min_numel, 1)


def _affine(x: Tensor, w: WrapperBase, dim: int, bias: Tensor | None) -> Any:
    """`x` times a whole wrapper, plus `bias`. What torch would refuse is left to the fallback."""
    with _compat.DisableTorchFunctionSubclass():
        shape = w.shape
        if len(shape) != 2 or w._sk_base is not None or not is_plain(x) or x.dim() == 0:
            return NotImplemented
        if x.dtype != w.dtype or x.device != w.device or x.shape[-1] != shape[dim]:
            return NotImplemented
        if bias is not None and not _fits(bias, x, shape[1 - dim]):
            return NotImplemented
        out = Claim((w,)).run(_product, x, w, dim)
    if out is None:
        return NotImplemented
    return out if bias is None else out.add_(bias) if type(bias) is Tensor else out + bias


def _fits(bias: Tensor, x: Tensor, width: int) -> bool:
    shapes = ((width,), (*x.shape[:-1], width), (1, width), (1,), ())
    return bias.dtype == x.dtype and bias.device == x.device and bias.shape in shapes


def _as_matrix(t: Tensor) -> tuple[WrapperBase, bool] | None:
    """The wrapper that `t` shows whole, perhaps once for each batch, and if it is transposed."""
    if not is_encoded(t) or t._sk_products is None:  # type: ignore[attr-defined]
        return None
    t = narrowed(t)
    if t._sk_base is None:
        return (t, False) if t.dim() == 2 else None
    meta: TensorMeta = meta_of(t)
    if len(meta.shape) == 3 and (meta.stride[0] == 0 or meta.shape[0] == 1):
        meta = meta._replace(shape=meta.shape[1:], stride=meta.stride[1:])
    if len(meta.shape) != 2 or meta not in (t._sk_base, transposed(t._sk_base)):
        return None
    return view_base(t), meta != t._sk_base


def _operator(spec: WrapperSpec, schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    if schema.op is LINEAR:
        return _linear(*args)
    *bias, a, b = args
    ranks = {"bmm": (3, 3), "mv": (2, 1)}.get(schema.name, (2, 2))
    if (a.dim(), b.dim()) != ranks or a.shape[:-2] != b.shape[:-2]:
        return NotImplemented
    if any(scale != 1 for scale in kwargs.values()) or any(t.dtype != a.dtype for t in bias):
        return NotImplemented
    x, found = (a, _as_matrix(b)) if is_plain(a) else (b, _as_matrix(a))
    if found is None or not is_plain(x) or any(map(is_encoded, bias)):
        return NotImplemented
    w, flipped = found
    if _is_small(w):
        # It counts as a kernel, so that a test on a small model tells what a large one will do.
        with untracked():
            return fallback.run(spec, schema, args, kwargs)
    if x is a:
        return _affine(x, w, int(flipped), bias[0] if bias else None)
    if x.dim() == 1:
        return _affine(x, w, 1 - flipped, None)
    out = _affine(x.mT, w, 1 - flipped, None)
    if out is NotImplemented:
        return out
    return out.mT.contiguous() + bias[0].expand(out.mT.shape) if bias else out.mT.contiguous()


def _linear(x: Tensor, w: Any, bias: Tensor | None = None) -> Any:
    if getattr(w, "_sk_products", None) is None or (bias is not None and bias.dim() != 1):
        return NotImplemented
    return NotImplemented if _is_small(w) else _affine(x, w, 1, bias)


def _function(function: Any, types: Any, args: Args, kwargs: Kwargs) -> Any:
    """The same from above dispatch, whose two trips would take longer than many a kernel."""
    if kwargs or len(types) > 1 or not _compat.is_plain_eager(args) or torch.jit.is_tracing():
        return NotImplemented
    if dim := int(function is F.linear):
        x, w, bias = args if len(args) == 3 else (*args, None)
    else:
        bias, x, w = args if len(args) == 3 else (None, None, None)
    if type(x) is not Tensor or not isinstance(w, WrapperBase) or w._sk_base is not None:
        return NotImplemented
    key = function, type(w), x.numel()
    shortcuts = _SHORTCUTS.get(key, ())
    out = Claim((w,)).run(_by_shortcut, shortcuts, x, w, bias) if shortcuts else None
    if out is None:
        if (dim == 0 and x.dim() != 2) or (bias is not None and not _is_vector(bias)):
            return NotImplemented
        if is_traced(w):
            return NotImplemented
        if _is_small(w):
            with _compat.DisableTorchFunctionSubclass():
                out = in_one_piece(x, w, bias) if dim == 1 else None
            return NotImplemented if out is None else out
        out = _affine(x, w, dim, bias)
        if out is not NotImplemented and (new := _shortcut(x, w, dim, bias, out)):
            _SHORTCUTS[key] = (new, *shortcuts)[:_MOST_SHORTCUTS]
    track_fields(args)
    return out


def _is_vector(bias: Tensor) -> bool:
    return is_plain(bias) and bias.dim() == 1


def _by_shortcut(shortcuts: tuple[_Shortcut, ...], x: Tensor, w: Tensor, bias: Any) -> Any:
    field = w.__dict__.get
    for tensors, others, values, fits, arity, kernel, layout in shortcuts:
        leaves: list[Any] = [*map(field, tensors)]
        given = (w, x, *leaves) if bias is None else (w, x, *leaves, bias)
        alike = len(given) == arity and fits(*given)
        alike = alike and (not others or _have_values(map(field, others), values))
        if alike and (out := kernel(x, leaves)) is not None:
            return _compat.reinterpret_tensor(out if bias is None else out.add_(bias), *layout)
    return None


def _have_values(fields: Iterable[Any], values: list[Any]) -> bool:
    try:
        return [*map(frozen, fields)] == values
    except NoDecoder:
        return False


def _shortcut(x: Tensor, w: Any, dim: int, bias: Any, out: Tensor) -> _Shortcut | None:
    if x.numel() != x.shape[-1] or not x.is_contiguous():
        return None
    leaves: list[Tensor] = []
    decoder = take_apart(w, leaves)
    kernel = w._sk_products.for_one_row(decoder, leaves, dim)
    if kernel is None or any(isinstance(held, tuple) for _, held in decoder.tensors):
        return None
    tensors = tuple(path for path, held in decoder.tensors if held)
    others = (*w._sk_spec.static_names, *(path for path, held in decoder.tensors if not held))
    values = [frozen(w.__dict__[name]) for name in others]
    given = [w, x, *leaves] if bias is None else [w, x, *leaves, bias]
    fits, layout = _compat.tensor_guards(given), (tuple(out.shape), out.stride())
    return _Shortcut(tensors, others, values, fits, len(given), kernel, layout)


def _has_kernels_alone(spec: WrapperSpec) -> bool:
    """Whether no rule of the class could take the product, or a part of it, later."""
    ruled = any(map(spec.has_rule, (LINEAR, *_MULTIPLY, *_TRANSPOSE)))
    return spec.cls._sk_products is not None and not ruled


def _takes_function(spec: WrapperSpec, function: Any) -> bool:
    return (function is F.linear or function is torch.addmm) and _has_kernels_alone(spec)


def _takes_operator(spec: WrapperSpec, schema: OpSchema) -> bool:
    if schema.op is LINEAR:
        return _has_kernels_alone(spec)
    return spec.cls._sk_products is not None and schema.op in _MULTIPLY


def _use_products(cls: Any, products: Products, min_numel: int) -> None:
    if "_sk_spec" not in vars(cls) or not cls._sk_spec.encoded:
        raise DefinitionError(
            f"{cls.__name__} is not an encoded wrapper, so no kernel can be made for it.\n"
            "Define materialize(self), and put @sk.autokernel above @sk.tensor."
        )
    cls._sk_products, cls._sk_min_numel = products, min_numel
    enable_torch_function(cls._sk_spec)
    clear_routes()
    _SHORTCUTS.clear()


extend_wrapper(_sk_products=None, _sk_use_products=classmethod(_use_products))
register_steps(Step("early kernel", ABOVE, _takes_function, _function), before="cached rule")
register_steps(Step("kernel", GENERAL, _takes_operator, _operator), before="structural")
