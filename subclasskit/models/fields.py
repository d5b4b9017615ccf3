"""The parametrization that holds the fields of an exposed wrapper, and builds it at each use."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from .. import _compat
from .._core.fields import equal
from .._core.warn import warn_once
from ..errors import ArgumentError, DispatchError
from ..wrappers import autograd, is_wrapper, materialize, wrapper_state
from ..wrappers.encoded.meta_inference import infer
from ..wrappers.encoded.mutation import encoded_like, follows_casts, mark_borrowed
from ..wrappers.wrapper_base import field_values, set_data_from, view_base

# What a wrapper is built inside. A module that writes to its weight in `forward` sets it.
building: contextvars.ContextVar[Callable[[], Any]] = contextvars.ContextVar(
    "building", default=contextlib.nullcontext
)


class Made(NamedTuple):
    """What was made for each tensor so far, by its id, so that a shared one becomes a tie.

    The tensor is kept alive beside it, because a later one could otherwise be given its id.
    """

    parameters: dict[int, tuple[torch.Tensor, nn.Parameter]]
    modules: dict[tuple[int, str], tuple[torch.Tensor, Fields]]


def floating_paths(w: Any, prefix: str = "") -> Iterator[str]:
    for name, value in wrapper_state(w).values.items():
        if is_wrapper(value):
            yield from floating_paths(value, f"{prefix}{name}.")
        elif torch.is_tensor(value) and follows_casts(value):
            yield prefix + name


def _is_close(old: Any, new: Any) -> bool:
    """Like `equal`, but allows for the rounding of a cast or of normalizing a field twice."""
    if not (torch.is_tensor(old) and torch.is_tensor(new)):
        return equal(old, new)
    if (old.shape, old.dtype) != (new.shape, new.dtype):
        return False
    if old.is_meta or _compat.is_fake(old):
        return True
    if old.layout is not torch.strided:
        old, new = old.to_dense(), new.to_dense()
    if _compat.memory_key(old) == _compat.memory_key(new) and old.stride() == new.stride():
        return old.storage_offset() == new.storage_offset()
    slack = 8 * torch.finfo(old.dtype).eps if old.is_floating_point() or old.is_complex() else 0
    return torch.allclose(old, new, rtol=slack, atol=0, equal_nan=True)


def _fields_with_history(w: Any) -> dict[str, Any]:
    return field_values(w) | vars(w).get("_sk_fields_with_history", {})


def _is_clone(tensor: Any, source: torch.Tensor) -> bool:
    """Whether autograd has recorded nothing but `clone` between the two."""
    if not (torch.is_tensor(tensor) and source.requires_grad):
        return False
    node, end = tensor.grad_fn, torch.autograd.graph.get_gradient_edge(source).node
    while node is not None and node is not end and node.name() == "CloneBackward0":
        node = node.next_functions[0][0]
    return node is end


class Fields(nn.Module):
    """A parametrization that holds a wrapper's tensors under the names of its fields."""

    # The modules for the names of a tied wrapper, this one included. They hold the same tensors.
    _sk_tied: list[Fields] | None = None
    _sk_tensors: Collection[str] = ()
    # The fields that `__post_init__` only clones. Their originals are used, which a write reaches.
    _sk_cloned: Collection[str] = ()

    def __init__(self, w: Any, chosen: set[str], made: Made, name: str, prefix: str = "") -> None:
        super().__init__()
        self._sk_registered = False
        self._sk_class, values, form = wrapper_state(w)
        given = {field.name for field in w._sk_fields if field.init}
        _, first = made.modules.setdefault((id(w), prefix), (w, self))
        self._sk_statics: dict[str, Any] = {
            k: v for k, v in values.items() if k in given and not torch.is_tensor(v)
        }
        self._sk_tensors = [k for k, v in values.items() if k in given and torch.is_tensor(v)]
        for key in self._sk_tensors:
            value, path = values[key], prefix + key
            if hasattr(self, key):
                raise ArgumentError(
                    f"sk.expose: the field `{key}` of {name} is also an attribute of nn.Module.\n"
                    "Rename the field."
                )
            if is_wrapper(value) and chosen.intersection(floating_paths(value, f"{path}.")):
                self.add_module(key, Fields(value, chosen, made, name, f"{path}."))
            elif path in chosen:
                _, param = made.parameters.setdefault(
                    id(value), (value, nn.Parameter(value.detach()))
                )
                self.register_parameter(key, param)
            else:
                self.register_buffer(key, value.detach() if first is self else getattr(first, key))
        if first is not self:
            self._sk_statics, self._sk_cloned = first._sk_statics, first._sk_cloned
            self._sk_tied = first._sk_tied = first._sk_tied or [first]
            self._sk_tied.append(self)
            return
        with torch.no_grad():
            again = self()
        if "base_shape" in form or again.dtype != w.dtype:
            raise ArgumentError(
                f"sk.expose: {name} is a view or a cast that its fields alone do not give.\n"
                "Encode its value afresh with sk.wrap first."
            )
        rebuilt = wrapper_state(again).values if hasattr(w, "__post_init__") else {}
        for key, value in rebuilt.items():
            if not _is_close(values[key], value):
                raise ArgumentError(
                    f"sk.expose: {name} is built again from its fields at each use, and "
                    f"{self._sk_class.__name__}.__post_init__ then changes `{key}`.\n"
                    "Convert the fields in a classmethod such as encode instead."
                )

        if rebuilt and not torch.is_inference_mode_enabled():
            self._sk_cloned = self._sk_find_cloned(name)

    def _sk_find_cloned(self, name: str) -> list[str]:
        with torch.enable_grad():
            values = self._sk_values()
            w: Any = self._sk_class(**values)
        built = _fields_with_history(w)
        replaced = [key for key in self._sk_tensors if built[key] is not values[key]]
        cloned = [key for key in replaced if _is_clone(built[key], values[key])]
        if w._sk_spec.transparent and replaced != cloned:
            warn_once(
                ("exposed copy", self._sk_class),
                f"sk.expose: {self._sk_class.__name__}.__post_init__ computes a new "
                f"`{replaced[0]}` at each use, so an in-place write to {name} would be lost. "
                "Assign to its `.data`, or compute the field in a classmethod instead.",
            )
        return cloned

    def _sk_values(self) -> dict[str, Any]:
        values = dict(self._sk_statics)
        for key in self._sk_tensors:
            held = getattr(self, key)
            values[key] = held() if isinstance(held, Fields) else held
        return values

    def forward(self) -> torch.Tensor:
        values = self._sk_values()
        if torch.compiler.is_compiling():
            return self._sk_class(**values)
        with building.get()():
            w: Any = self._sk_class(**values)
            if self._sk_cloned:
                originals = {key: values[key] for key in self._sk_cloned}
                w = autograd.build(w._sk_spec, _fields_with_history(w) | originals)
        mark_borrowed(w, values)
        self._sk_follow(w)
        return w

    def _sk_follow(self, w: Any) -> None:
        """Has an assignment to `w`, or to a wrapper inside it, reach the model's tensors."""
        vars(w)["_sk_on_assign"] = self._sk_assign
        for key in self._sk_tensors:
            held, inner = getattr(self, key), vars(w)[key]
            if isinstance(held, Fields) and is_wrapper(inner):
                held._sk_follow(inner)
            elif is_wrapper(held) and is_wrapper(inner) and inner is not held:
                vars(inner)["_sk_on_assign"] = functools.partial(set_data_from, held)

    def _sk_assign(self, new: Any) -> None:
        """Gives the model's tensors the memory of the fields of `new`, as `.data =` does."""
        for assign in list(self._sk_assignments(new)):
            assign()

    def _sk_assignments(self, new: Any) -> Iterator[Callable[[], object]]:
        name = self._sk_class.__name__
        if not is_wrapper(new) or wrapper_state(new).cls is not self._sk_class:
            raise DispatchError(
                f"An exposed {name} cannot become a {type(new).__name__}, since its fields are the "
                f"model's parameters.\nAssign a {name}, or make the change before sk.expose."
            )
        if "base_shape" in wrapper_state(new).form:
            # The fields of a lazy view are those of its base.
            new = encoded_like(view_base(new), materialize(new.detach()))
        values = wrapper_state(new).values
        is_cast = not new._sk_spec.transparent and new.dtype != self().dtype
        if is_cast and infer(new._sk_spec, values).dtype != new.dtype:
            raise DispatchError(
                f"An exposed {name} cannot become {new.dtype}, which its fields alone do not "
                "give.\nCast the model before calling sk.wrap."
            )
        for key in (*self._sk_statics, *self._sk_tensors):
            value, held = values[key], getattr(self, key) if key in self._sk_tensors else None
            if torch.is_tensor(value) == (held is None) or (
                isinstance(held, nn.Parameter) and (is_wrapper(value) or not follows_casts(value))
            ):
                raise DispatchError(
                    f"An assignment would make {name}.{key} another kind of value, but the model "
                    "holds it as it is now.\nMake the change before calling sk.expose."
                )
            if held is None:
                yield functools.partial(self._sk_statics.__setitem__, key, value)
            elif isinstance(held, Fields):
                yield from held._sk_assignments(value)
            else:
                data = value.detach() if is_wrapper(held) else materialize(value.detach())
                yield functools.partial(setattr, held, "data", data)

    @contextlib.contextmanager
    def _sk_keeping_ties(self) -> Iterator[None]:
        """Hands each tensor that the block replaces to the modules that held the same one."""
        # A shallow copy, such as a replica of `DataParallel`, has the list but is not in it.
        tied = self._sk_tied if self in (self._sk_tied or ()) else None
        before = {key: getattr(self, key) for key in self._sk_tensors} if tied else {}
        yield
        for key, old in before.items():
            for other in tied or ():
                if isinstance(old, torch.Tensor) and getattr(other, key) is old:
                    table = _compat.tensor_table(other, key in _compat.tensor_table(other, True))
                    table[key] = getattr(self, key)

    def __setattr__(self, name: str, value: Any) -> None:
        is_tied = self._sk_tied and name in self._sk_tensors
        with self._sk_keeping_ties() if is_tied else contextlib.nullcontext():
            super().__setattr__(name, value)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        # torch gives each module a buffer of its own when it moves or casts a shared one.
        with self._sk_keeping_ties():
            return super()._apply(*args, **kwargs)

    def right_inverse(self, value: torch.Tensor) -> tuple[()]:
        """`module.weight = value` writes to the fields. No tensor is left for `parametrize`."""
        if self._sk_registered:
            with torch.no_grad():
                w: Any = self().copy_(value)
                if w._sk_spec.transparent and w._sk_spec.defines("__post_init__"):
                    # Its tensor may be one that `__post_init__` has computed.
                    self._sk_values()[w._sk_spec.inner].copy_(vars(w)[w._sk_spec.inner])
        return ()
