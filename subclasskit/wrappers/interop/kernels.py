"""Finding a product with an encoded matrix in a call, for a class that has generated kernels."""

from __future__ import annotations

import enum
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from ... import _compat
from ..._core.op_schema import Args, Kwargs, OpSchema
from ..._core.protocols import Products
from ..._core.warn import warn_once
from ...errors import DefinitionError
from ..containers import tensor_paths
from ..dispatch.dense_linear import in_one_piece
from ..dispatch.resolution import ABOVE, GENERAL, Step, register_steps
from ..encoded import fallback
from ..encoded.fallback_tracking import is_strict, untracked
from ..encoded.locking import Claim
from ..encoded.meta_inference import decode, shapeless
from ..encoded.rowwise_views import narrowed
from ..encoded.views import transposed
from ..saved_versions import track_fields
from ..spec import LINEAR, WrapperSpec, clear_routes, enable_torch_function
from ..wrapper import extend_wrapper
from ..wrapper_base import (
    TensorMeta,
    WrapperBase,
    can_wrap,
    is_encoded,
    is_traced,
    make_wrapper,
    meta_of,
    view_base,
)

Tensor = torch.Tensor
aten = torch.ops.aten
_MULTIPLY = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.mv.default)
_TRANSPOSE = (aten.t.default, aten.transpose.int, aten.expand.default)
_NO_DISPATCH = Tensor.__torch_dispatch__
_CONSTANTS = (
    *(int, float, str, bytes, type(None), enum.Enum, type, types.FunctionType),
    *(torch.dtype, torch.device, types.BuiltinFunctionType),
)


class _Unsupported(Exception):
    """Says why no kernel can be made for a wrapper."""


class _Decoder(NamedTuple):
    spec: WrapperSpec
    dtype: torch.dtype
    statics: tuple[Any, ...]
    # For each tensor field: its path, and True if it is a leaf, None, or the wrapper that it holds.
    tensors: tuple[tuple[str, Any], ...]

    @property
    def cls(self) -> type:
        return self.spec.cls

    def __call__(self, *leaves: Tensor) -> Tensor:
        dense = decode(shapeless(self.spec, self.fields(iter(leaves))))
        return dense.to(self.dtype)

    def fields(self, leaves: Iterator[Tensor]) -> dict[str, Any]:
        values = dict(zip(self.spec.static_names, map(_thawed, self.statics), strict=True))
        for path, held in self.tensors:
            if isinstance(held, tuple):
                inner, meta, base = held
                values[path] = make_wrapper(inner.spec, meta, inner.fields(leaves), base)
            else:
                values[path] = held and next(leaves)
        return values


def _frozen(value: Any) -> tuple[type, Any]:
    """A static field as a key, with its type, since 1 == 1.0 == True."""
    if isinstance(value, _CONSTANTS):
        return type(value), value
    if type(value) in (tuple, list, torch.Size):
        return type(value), tuple(map(_frozen, value))
    if type(value) is dict:
        return dict, tuple(map(_frozen, value.items()))
    # Such as a frozen dataclass. One that is compared by identity could change unnoticed.
    if type(value).__hash__ not in (None, object.__hash__) and _can_hash(value):
        return type(value), value
    raise _Unsupported(f"a static field holds a {type(value).__name__}, which may change")


def _can_hash(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def _thawed(frozen: Any) -> Any:
    kind, value = frozen
    return kind(map(_thawed, value)) if kind in (tuple, list, torch.Size, dict) else value


def _is_plain(t: Tensor) -> bool:
    """Whether a kernel may read the memory of `t`, or of the tensor that it is traced for."""
    if type(t).__torch_dispatch__ is _NO_DISPATCH:
        return can_wrap(t) and not t.is_neg()
    return _compat.is_fake(t) and not hasattr(t, "__tensor_flatten__")


def _flatten(w: WrapperBase, leaves: list[Tensor]) -> _Decoder:
    spec, state = w._sk_spec, w.__dict__
    if spec.has_tensor_meta:
        raise _Unsupported("it has tensor_meta, so its value may not come from its tensors")
    tensors: list[tuple[str, Any]] = []
    for path in tensor_paths(spec, state) if spec.containers else spec.tensor_names:
        if (t := state[path]) is None:
            tensors.append((path, None))
        elif _is_plain(t):
            leaves.append(t)
            tensors.append((path, True))
        elif is_encoded(t) and _can_hash(meta := meta_of(t)):
            tensors.append((path, (_flatten(t, leaves), meta, t._sk_base)))
        else:
            raise _Unsupported(f"its field {path} is neither a plain tensor nor an encoded one")
    statics = tuple([_frozen(state[name]) for name in spec.static_names])
    return _Decoder(spec, w.dtype, statics, tuple(tensors))


def _product(x: Tensor, w: Any, dim: int) -> Tensor | None:
    leaves: list[Tensor] = []
    try:
        decoder = _flatten(w, leaves)
    except _Unsupported as reason:
        warn_once(
            ("no kernel", w._sk_spec.cls),
            f"{w._sk_spec.name} is decoded for each product, as it can have no kernel: {reason}.\n"
            "Change that field, or write a rule for F.linear.",
        )
        return None
    return w._sk_products(x, decoder, leaves, dim, w.shape[1 - dim], is_strict())


def _is_small(w: Any) -> bool:
    """Whether a kernel is not worth its build."""
    with _compat.DisableTorchFunctionSubclass():
        return w.is_meta or w.numel() < max(w._sk_min_numel, 1)


def _affine(x: Tensor, w: WrapperBase, dim: int, bias: Tensor | None) -> Any:
    """`x` times a whole wrapper, plus `bias`. What torch would refuse is left to the fallback."""
    with _compat.DisableTorchFunctionSubclass():
        shape = w.shape
        if len(shape) != 2 or w._sk_base is not None or not _is_plain(x) or x.dim() == 0:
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
        return t, False
    meta: TensorMeta = meta_of(t)
    if len(meta.shape) == 3 and (meta.stride[0] == 0 or meta.shape[0] == 1):
        meta = meta._replace(shape=meta.shape[1:], stride=meta.stride[1:])
    if meta not in (t._sk_base, transposed(t._sk_base)):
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
    x, found = (a, _as_matrix(b)) if _is_plain(a) else (b, _as_matrix(a))
    if found is None or not _is_plain(x) or any(map(is_encoded, bias)):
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
    if function is F.linear:
        x, w, bias = (*args, None)[:3]
        dim = 1
    else:
        bias, x, w = args
        dim = 0
    if type(x) is not Tensor or not isinstance(w, WrapperBase) or isinstance(bias, WrapperBase):
        return NotImplemented
    if (dim == 0 and x.dim() != 2) or (bias is not None and bias.dim() != 1) or is_traced(w):
        return NotImplemented
    if _is_small(w):
        with _compat.DisableTorchFunctionSubclass():
            out = in_one_piece(x, w, bias) if dim == 1 else None
        return NotImplemented if out is None else out
    out = _affine(x, w, dim, bias)
    track_fields(args)
    return out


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
    cls._sk_products, cls._sk_min_numel = staticmethod(products), min_numel
    enable_torch_function(cls._sk_spec)
    clear_routes()


extend_wrapper(_sk_products=None, _sk_use_products=classmethod(_use_products))
register_steps(Step("early kernel", ABOVE, _takes_function, _function), before="cached rule")
register_steps(Step("kernel", GENERAL, _takes_operator, _operator), before="structural")
