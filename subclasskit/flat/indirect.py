"""A parameter whose value and gradient live somewhere else."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .. import _compat
from .._core.protocols import ManagedTensor
from ..errors import ArgumentError, DispatchError
from ..parameters import annotations_of
from .buffer import require_like
from .unwrapping import location, plain_data, set_annotated_class


class IndirectParameter(nn.Parameter, ManagedTensor):
    """A parameter with no memory of its own: each use of it is a use of `indir()`.

    Args:
        indir: returns the value, usually as a view of another parameter. Gradients flow to
            whatever it is computed from, and in-place writes reach the memory that it views.
        grad_indir: returns the gradient, usually the same view of that parameter's gradient,
            or None while there is none. It is what `.grad` reads and writes.
    """

    _sk_indir: Callable[[], torch.Tensor]
    _sk_grad_indir: Callable[[], torch.Tensor | None]
    _sk_cleared: bool
    _sk_writes_when_cleared: object = None

    def __new__(
        cls, indir: Callable[[], torch.Tensor], grad_indir: Callable[[], torch.Tensor | None]
    ) -> IndirectParameter:
        for name, given in ("indir", indir), ("grad_indir", grad_indir):
            if not callable(given):
                raise ArgumentError(
                    f"IndirectParameter: `{name}` is a {type(given).__name__}.\n"
                    "Pass a function without arguments, such as `lambda: flat[:4]`."
                )
        with torch.enable_grad():
            value = _call(indir)
        # C++ that goes round dispatch is to raise rather than crash. `torch.jit.save` follows a
        # null pointer on the CPU, but refuses a meta storage.
        on_meta = value.is_cpu and not _compat.is_fake(value)
        self = _compat.make_wrapper_subclass(
            cls,
            value.shape,
            strides=value.stride(),
            dtype=value.dtype,
            device=value.device,
            requires_grad=value.requires_grad,
            storage_size=0 if on_meta else None,
        )
        self._sk_indir, self._sk_grad_indir, self._sk_cleared = indir, grad_indir, False
        with _compat.DisableTorchFunctionSubclass():
            if on_meta:
                _compat.move_storage_to_meta(self, value.numel() * value.itemsize)
            _compat.set_throw_on_mutable_data_ptr(self)
            _compat.post_accumulate_grad_hooks(self)[-1] = _pass_gradient_on
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(getattr(func, "__self__", None), "__name__", getattr(func, "__name__", ""))
        if name in _OWN_ATTRIBUTES:
            with _compat.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if name in _NEED_AUTOGRAD_TENSOR or (
            func is torch.autograd.backward and kwargs.get("inputs")
        ):
            raise DispatchError(
                f"`{name}` needs a tensor that autograd sees, and an IndirectParameter is a new "
                "one at each use.\nUse the tensor that `indir` reads instead."
            )
        if name == "data" and func.__name__ == "__set__":
            param, value = args
            advice = "Convert its source instead."
            require_like(param, value, "The data of an IndirectParameter", advice)
            with torch.no_grad():
                param.copy_(value)
            return None
        return _run(func, name, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        # Reached from C++ callers, which skip __torch_function__. Autograd has already run.
        with torch.no_grad():
            return _run(func, func.overloadpacket.__name__, args, kwargs or {})

    @property
    def indir(self) -> Callable[[], torch.Tensor]:
        return self._sk_indir

    @indir.setter
    def indir(self, indir: Callable[[], torch.Tensor]) -> None:
        self._sk_indir = indir

    @property
    def grad_indir(self) -> Callable[[], torch.Tensor | None]:
        return self._sk_grad_indir

    @grad_indir.setter
    def grad_indir(self, grad_indir: Callable[[], torch.Tensor | None]) -> None:
        self._sk_grad_indir = grad_indir

    @property
    def grad(self) -> torch.Tensor | None:
        grad = self._sk_grad_indir()
        if grad is None or (self._sk_cleared and self._sk_nothing_arrived(grad)):
            return None
        self._sk_cleared = False
        return grad

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        target = self._sk_grad_indir()
        if value is None:
            # The memory is someone else's, so it can be zeroed but not dropped.
            if target is not None:
                _require_stable(target, self._sk_grad_indir(), "grad_indir")
                target.detach().zero_()
                if not target.is_cpu:
                    storage = plain_data(target).untyped_storage()
                    _clearings[storage] = _clearings.get(storage, 0) + 1
                    self._sk_writes_when_cleared = _other_writes(target)
                self._sk_cleared = True
            return
        require_like(self, value, "The gradient of this IndirectParameter")
        if target is None:
            _backward(self, torch.zeros_like(value))  # This allocates the source's gradient.
            target = self._sk_grad_indir()
        if target is None:
            raise ArgumentError(
                "This IndirectParameter has nowhere to keep a gradient: `grad_indir` returns "
                "None.\nGive the tensor that it reads a gradient first."
            )
        target.detach().copy_(value.detach())
        _require_stable(target, self._sk_grad_indir(), "grad_indir")
        self._sk_cleared = False

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def _sk_nothing_arrived(self, grad: torch.Tensor) -> bool:
        """Reading values would wait for a device, so there any write to the source counts."""
        if grad.is_cpu:
            return not grad.any()
        return _other_writes(grad) == self._sk_writes_when_cleared

    def _sk_without_annotations(self) -> torch.Tensor:
        """A new parameter that resolves in the same way."""
        return IndirectParameter(self._sk_indir, self._sk_grad_indir).requires_grad_(False)

    def _sk_plain_copy(self) -> nn.Parameter:
        """Copies are ordinary parameters, as copied callables would still reach the original."""
        param = nn.Parameter(self.detach(), self.requires_grad)
        return set_annotated_class(param, nn.Parameter, annotations_of(self))

    def __copy__(self) -> nn.Parameter:
        return self._sk_plain_copy()

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return copy.deepcopy(self._sk_plain_copy(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._sk_plain_copy().__reduce_ex__(protocol)


# To optimizers and modules it is a leaf that can be frozen, whatever `indir` returns.
_OWN_ATTRIBUTES = frozenset(
    {"requires_grad", "requires_grad_", "is_leaf", "grad_fn", "retains_grad"}
)
_NEED_AUTOGRAD_TENSOR = frozenset({"register_hook", "register_post_accumulate_grad_hook", "grad"})


# For each gradient's storage, how often a part of it was zeroed by `.grad = None`.
_clearings: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def _other_writes(grad: torch.Tensor) -> object:
    """Changes when the gradient is replaced or written to, other than by clearing."""
    storage = plain_data(grad).untyped_storage()
    return weakref.ref(storage), _compat.version_of(grad) - _clearings.get(storage, 0)


def _call(indir: Callable[[], torch.Tensor]) -> torch.Tensor:
    value = indir()
    if not isinstance(value, torch.Tensor):
        raise ArgumentError(
            f"IndirectParameter: `indir` returned a {type(value).__name__}.\nReturn a tensor."
        )
    return value


def _resolve(param: IndirectParameter) -> torch.Tensor:
    value = _call(param._sk_indir)
    if not param.requires_grad:
        return value.detach()
    if param._sk_cleared and value.grad_fn is not None and torch.is_grad_enabled():
        # A gradient that happens to be all zeros is still one. The view is ours alone to hook.
        value = value.view_as(value)
        value.register_hook(lambda grad: setattr(param, "_sk_cleared", False))
    return value


def _run(func: Any, name: str, args: Any, kwargs: Any) -> Any:
    used: list[tuple[IndirectParameter, torch.Tensor, int]] = []

    def resolve(param: IndirectParameter) -> torch.Tensor:
        if not hasattr(param, "_sk_indir"):
            return param  # A member of a flat buffer, which is its own value.
        value = _resolve(param)
        used.append((param, value, _compat.version_of(value)))
        return value

    args, kwargs = _compat.tree_map_only(IndirectParameter, resolve, (args, kwargs))
    if not used:
        return NotImplemented
    out = func(*args, **kwargs)
    # Fused optimizers write without bumping the version counter.
    fused = args[0] if name.startswith("_fused_") and name.endswith("_") else ()
    for param, value, count in used:
        if _compat.version_of(value) != count or any(value is written for written in fused):
            _require_stable(value, _call(param._sk_indir), "indir")
            if out is value:
                out = param
    return out


def _require_stable(written: torch.Tensor, again: Any, source: str) -> None:
    if again is None or location(written) != location(again):
        raise DispatchError(
            f"A write to this IndirectParameter would be lost: `{source}` returns a new copy "
            "each time.\nReturn a view, or write to the tensor that it reads."
        )


def _backward(param: IndirectParameter, grad: torch.Tensor) -> None:
    graph = torch.is_grad_enabled() and grad.requires_grad
    with torch.enable_grad():
        value = _resolve(param)
    if value.requires_grad:
        torch.autograd.backward(value, grad, retain_graph=True, create_graph=graph)


def _pass_gradient_on(param: IndirectParameter) -> None:
    """`Function.apply` takes the parameter itself for its input, so the gradient stops here."""
    with _compat.DisableTorchFunctionSubclass():
        grad = _compat.raw_grad.__get__(param)
        _compat.raw_grad.__set__(param, None)
    _backward(param, grad)
