"""`@sk.autokernel`, and the operator through which a compiled graph calls a kernel."""

from __future__ import annotations

import functools
import uuid
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, overload

import torch

from .. import _compat
from .._compat import inductor
from .._core.protocols import Decoder, WrapperTensor
from ..errors import DefinitionError, DispatchError
from . import cache, replay

Tensor = torch.Tensor
C = TypeVar("C", bound=type)
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


@overload
def autokernel(cls: C, /, *, min_numel: int = ..., pure: bool = ...) -> C: ...
@overload
def autokernel(*, min_numel: int = ..., pure: bool = ...) -> Callable[[C], C]: ...
def autokernel(cls: Any = None, /, *, min_numel: int = 0, pure: bool = False) -> Any:
    """Gives an encoded class kernels for products with its matrices, made from `materialize`.

    A kernel is built when a shape is first used, which takes seconds, and is then kept on disk. A
    matrix with fewer than `min_numel` elements is spared the build, and decoded by `materialize`.

    Before each product the Python of `materialize` is run, to see that it still makes the same
    calls. `pure=True` saves that time, for a class that reads only its fields and constants.
    """
    if cls is None:
        return functools.partial(autokernel, min_numel=min_numel, pure=pure)
    if not (isinstance(cls, type) and issubclass(cls, WrapperTensor)):
        raise DefinitionError(
            f"sk.autokernel was applied to {cls!r}, which is not a wrapper class.\n"
            "Put @sk.autokernel above @sk.tensor."
        )
    if type(min_numel) is not int or min_numel < 0:
        raise DefinitionError(
            f"sk.autokernel({cls.__name__}) got min_numel={min_numel!r}.\n"
            "Pass a number of elements, which may be 0."
        )
    if type(pure) is not bool:
        raise DefinitionError(
            f"sk.autokernel({cls.__name__}) got pure={pure!r}.\nPass True or False."
        )
    cls._sk_use_products(_Products(), min_numel)
    if pure:
        replay.PURE.add(cls)
    elif cls in replay.PURE:
        replay.PURE.remove(cls)
        cache.forget_entries()
    return cls


class _Products:
    for_one_row = staticmethod(cache.for_one_row)

    def product(
        self,
        x: Tensor,
        decoder: Decoder,
        leaves: Sequence[Tensor],
        dim: int,
        width: int,
        required: bool,
    ) -> Tensor | None:
        if x.dtype not in _DTYPES:
            return None
        if not (_compat.is_being_traced() or _compat.is_fake(x) or _compat.is_fake(leaves[0])):
            return cache.product(x, decoder, leaves, dim, required)
        if not inductor.in_torch_compile():
            # An exported program is to run without this process's kernels.
            return _dense_product(x, decoder, leaves, dim)
        key = _KEYS.setdefault(decoder, f"{decoder.cls.__name__} {uuid.uuid4().hex}")
        _DECODERS[key] = decoder
        return torch.ops.subclasskit.product(x, leaves, key, dim, width)


def _dense_product(x: Tensor, decoder: Decoder, leaves: Sequence[Tensor], dim: int) -> Tensor:
    matrix = decoder(*leaves)
    return x @ (matrix.t() if dim else matrix)


_KEYS: dict[Decoder, str] = {}
_DECODERS: dict[str, Decoder] = {}
_library = torch.library.Library("subclasskit", "FRAGMENT")
_library.define("product(Tensor x, Tensor[] leaves, str key, int dim, SymInt width) -> Tensor")


def _decoder(key: str) -> Decoder:
    if key not in _DECODERS:
        raise DispatchError(
            f"This graph calls a kernel of {key.split()[0]}, but was compiled in another process."
            "\nCompile it again with TORCHINDUCTOR_AUTOGRAD_CACHE=0, or use torch.export."
        )
    return _DECODERS[key]


@_compat.never_compiled(callees=True)
def _run(x: Tensor, leaves: Sequence[Tensor], key: str, dim: int, width: int) -> Tensor:
    out = cache.product(x, _decoder(key), leaves, dim, False)
    return _dense_product(x, _decoder(key), leaves, dim).contiguous() if out is None else out


def _infer(x: Tensor, leaves: Sequence[Tensor], key: str, dim: int, width: int) -> Tensor:
    return x.new_empty((*x.shape[:-1], width))


_library.impl("product", _run, "CompositeExplicitAutograd")
_library.impl("product", _infer, "Meta")
