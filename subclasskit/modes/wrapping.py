"""Where modes and wrappers meet: a mode that wraps tensors, and a wrapper that carries a mode."""

from __future__ import annotations

from typing import Any

import torch

from .. import _compat
from .._compat import callers
from .._core.op_schema import Args, Kwargs, schema_of
from .._core.protocols import OperatorRunner
from .._core.pytree import map_tensors, tensors_in
from .._core.warn import warn_once
from ..errors import ArgumentError, DispatchError
from ..wrappers import Wrapper, is_transparent, layers, tensor
from ..wrappers.autograd import unwrap
from ..wrappers.transparent import has_layer, move_outermost, sort_layers
from ..wrappers.wrapper import extend_wrapper
from ..wrappers.wrapper_base import (
    as_view_of,
    can_wrap,
    inner_of,
    is_wrapper,
    static_fields,
    wrap_transparent,
)
from .compose import merge_observers, require_mode, run_under, unfused
from .mode import Mode
from .stack import entered_modes

_REBUILDING = frozenset({"empty", "empty_strided", "new_empty", "clone", "_conj_physical", "neg"})


class _Wrapping(Mode):
    _sk_keeps_values = True

    def __init__(self, example: Any) -> None:
        self.spec, self.statics = example._sk_spec, static_fields(example)

    def dispatch(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        schema = schema_of(op)
        out = schema.call(*args, **kwargs)
        # torch itself detaches a tensor to read its memory or to save it, and expects its class.
        if schema.name == "detach" or (schema.is_view and not can_wrap(args[0])):
            return out
        # `deepcopy` and `torch.load` need a plain tensor, and a copy must not gain a layer.
        if schema.name in _REBUILDING and callers.in_tensor_rebuild():
            return out

        def wrapped(t: torch.Tensor) -> torch.Tensor:
            if not can_wrap(t):
                return t
            if has_layer(t, self.spec):
                if any(self.spec.cls in layers(given) for given in tensors_in(args, kwargs)):
                    return t
                # An enclosing block wrapped it, and the innermost decides.
                t = inner_of(move_outermost(t, self.spec))
            made = sort_layers(wrap_transparent(self.spec, t, self.statics))
            return as_view_of(made, args[0]) if schema.is_view else made

        if not schema.written:
            return map_tensors(wrapped, out)
        targets = schema.targets(args, kwargs)
        return map_tensors(lambda t: t if any(t is old for old in targets) else wrapped(t), out)

    def __repr__(self) -> str:
        fields = "".join(f", {name}={value!r}" for name, value in self.statics.items())
        return f"wrapping({self.spec.name}{fields})"


def wrapping(cls: type, /, **fields: Any) -> Mode:
    """A mode under which every new tensor is a `cls`, a transparent wrapper, with these fields.

    A result that is a `cls` because an operand was keeps the fields that it got from there.
    """
    if not (isinstance(cls, type) and is_transparent(cls)):
        raise ArgumentError(
            f"sk.wrapping was given {getattr(cls, '__name__', cls)!r}, which is not a transparent "
            "wrapper class.\nPass an @sk.tensor class with no materialize; to encode the "
            "parameters of a model, use sk.wrap."
        )
    inner = cls._sk_spec.inner  # type: ignore[attr-defined]
    if inner in fields:
        raise ArgumentError(
            f"sk.wrapping was given `{inner}`, the field of {cls.__name__} that holds each new "
            "tensor.\nPass only its static fields."
        )
    _compat.allow_in_flex_attention(cls)
    # The constructor checks the fields and fills in their defaults.
    return _Wrapping(cls(**{inner: torch.empty(0)}, **fields))


def _as_subclass(self: Any, cls: type) -> torch.Tensor:
    """`Tensor.as_subclass`, which can only give another class to a tensor that is no wrapper."""
    if isinstance(self, cls):
        return torch.Tensor.as_subclass(self, cls)  # type: ignore[arg-type]
    # The next operator puts these layers on again.
    automatic = [mode.spec for mode in entered_modes() if isinstance(mode, _Wrapping)]
    t = self
    with _compat.disable_current_modes():
        while is_wrapper(t):
            if t._sk_spec not in automatic:
                raise DispatchError(
                    f"as_subclass({cls.__name__}) would drop the {t._sk_spec.name} of this tensor."
                    f"\nCall sk.materialize on it first, or put the {cls.__name__} inside the "
                    "wrapper."
                )
            t = unwrap(t)
        return t.as_subclass(cls)


extend_wrapper(as_subclass=_as_subclass)


@tensor(name="subclasskit.ModeTensor")
class ModeTensor(Wrapper, OperatorRunner):
    """A transparent wrapper whose operators run under a mode, once, inside or outside its block."""

    elem: torch.Tensor
    under: Mode

    def __post_init__(self) -> None:
        require_mode(self.under, "sk.ModeTensor")
        if any(mode._sk_on_functions for mode in unfused(self.under)):
            raise ArgumentError(
                f"sk.ModeTensor was given {self.under!r}, but a wrapper gets operators and not "
                "functions.\nEnter the function mode in a block, or give a wrapper class a rule."
            )

    def merge(self, other: ModeTensor) -> dict[str, Any]:
        raise DispatchError(
            f"An operator mixes a ModeTensor under {self.under!r} with one under another mode, "
            f"{other.under!r}.\nGive both the same mode object, such as sk.fuse of the two."
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        # With a mode of its own, the copy could not meet the original in an operator.
        memo.setdefault(id(self.under), self.under)
        return super().__deepcopy__(memo)

    def _sk_run_operator(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        # Modes run before tensor subclasses, so each mode that is entered has seen this operator.
        entered = set(map(id, entered_modes()))
        modes = [mode for mode in unfused(self.under) if id(mode) not in entered]
        if _compat.is_being_traced() and any(mode._sk_observes for mode in modes):
            warn_once(
                ("compiled observer", *map(type, modes)),
                f"A ModeTensor under {self.under!r} is being compiled, so it is observed only "
                "while it is traced.\nCall the function in the mode's block, where it is eager.",
            )
        return run_under(merge_observers(modes), op, args, kwargs)
