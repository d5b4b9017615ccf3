"""The parametrization that holds the fields of an exposed wrapper, and builds it at each use."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from .. import _compat
from .._core.fields import equal
from .._core.warn import warn_once
from ..errors import ArgumentError, DispatchError
from ..wrappers import autograd, is_wrapper, materialize, wrapper_state
from ..wrappers.companions import require_no_companions
from ..wrappers.containers import field_of, flattened, tensors_among
from ..wrappers.encoded.field_options import follows_casts
from ..wrappers.encoded.meta_inference import infer
from ..wrappers.encoded.mutation import encoded_like, mark_borrowed
from ..wrappers.wrapper_base import (
    field_values,
    is_encoded,
    set_data_from,
    tensor_fields,
    view_base,
)
from .held import Holder, Items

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
    """A field that is not persistent is left out, since a state dict has every parameter."""
    left_out = [field.name for field in w._sk_spec.non_persistent]
    for name, value in tensor_fields(w).items():
        if field_of(name) in left_out:
            continue
        if is_wrapper(value):
            yield from floating_paths(value, f"{prefix}{name}.")
        elif follows_casts(value):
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


def _require_free(holder: Holder, key: str, path: str, name: str) -> None:
    if hasattr(holder, key):
        raise ArgumentError(
            f"sk.expose: the field `{path}` of {name} is also an attribute of nn.Module.\n"
            "Rename the field."
        )


class Fields(Holder):
    """A parametrization that holds a wrapper's tensors under the names of its fields."""

    # The fields that `__post_init__` only clones. Their originals are used, which a write reaches.
    _sk_cloned: Collection[str] = ()
    # Where some fields keep their dtype: the dtype that the fields gave when they were exposed,
    # and any other that a cast has asked the wrapper to show.
    _sk_inferred: torch.dtype | None = None
    _sk_dtype: torch.dtype | None = None
    # For `sk.unexpose`: the wrapper's `requires_grad`, and the order of its module's keys.
    _sk_was_frozen = False
    _sk_order: Sequence[str] = ()

    def __init__(
        self, w: Any, chosen: set[str], made: Made, name: str, prefix: str = "", kept: bool = False
    ) -> None:
        """`kept` says that `w` is itself in a field with `keep_dtype`."""
        super().__init__()
        self._sk_registered = False
        self._sk_class, values, form = wrapper_state(w)
        spec = w._sk_spec
        given = [field for field in spec.fields if field.init]
        _, first = made.modules.setdefault((id(w), prefix), (w, self))
        self._sk_tensors = [
            f.name for f in given if f.name in spec.tensor_holders and values[f.name] is not None
        ]
        self._sk_statics = {f.name: values[f.name] for f in given if f.name not in self._sk_tensors}
        self._sk_keep_dtype = [key for key in self._sk_tensors if kept or key in spec.keep_dtype]

        def hold(holder: Holder, twin: Holder, key: str, path: str) -> None:
            value, persistent = vars(w)[path], spec.field(field_of(path)).persistent
            keeps, path = key in holder._sk_keep_dtype, prefix + path
            if is_wrapper(value) and chosen.intersection(floating_paths(value, f"{path}.")):
                holder.add_module(key, Fields(value, chosen, made, name, f"{path}.", keeps))
            elif path in chosen:
                _, param = made.parameters.setdefault(
                    id(value), (value, nn.Parameter(value.detach()))
                )
                holder.register_parameter(key, param)
            else:
                buffer = value.detach() if twin is holder else getattr(twin, key)
                holder.register_buffer(key, buffer, persistent)

        for key in self._sk_tensors:
            _require_free(self, key, key, name)
            if key not in spec.containers:
                hold(self, first, key, key)
                continue
            self.add_module(key, items := Items(spec.containers[key], vars(w)[key]))
            items._sk_keep_dtype = items._sk_tensors if key in self._sk_keep_dtype else ()
            for item in items._sk_tensors:
                _require_free(items, item, f"{key}.{item}", name)
                hold(items, getattr(first, key), item, f"{key}.{item}")
            if first is not self:
                items._sk_tie_to(getattr(first, key))
        if spec.keep_dtype and is_encoded(w) and not kept:
            self._sk_inferred = infer(spec, field_values(w)).dtype
            self._sk_show(w.dtype)
        if first is not self:
            self._sk_statics, self._sk_cloned = first._sk_statics, first._sk_cloned
            self._sk_tie_to(first)
            return
        with torch.no_grad():
            again = self()
        if "base_shape" in form or again.dtype != w.dtype:
            raise ArgumentError(
                f"sk.expose: {name} is a view or a cast that its fields alone do not give.\n"
                "Encode its value afresh with sk.wrap first."
            )
        rebuilt = field_values(again) if hasattr(w, "__post_init__") else {}
        for key, value in rebuilt.items():
            if not _is_close(vars(w).get(key), value):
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
        built, values = _fields_with_history(w), flattened(w._sk_spec, values)
        given = tensors_among(w._sk_spec, values)
        replaced = [key for key in given if built[key] is not values[key]]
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
            values[key] = self._sk_value(key)
        return values

    def _sk_held(self) -> dict[str, Any]:
        """Each tensor, or the module that builds it, by its path in the wrapper."""
        found: dict[str, Any] = {}
        for key in self._sk_tensors:
            if isinstance(held := getattr(self, key), Items):
                found |= {f"{key}.{item}": getattr(held, item) for item in held._sk_tensors}
            else:
                found[key] = held
        return found

    def forward(self) -> torch.Tensor:
        values = self._sk_values()
        if torch.compiler.is_compiling():
            built = self._sk_class(**values)
            return built if self._sk_dtype is None else built.to(self._sk_dtype)
        with building.get()():
            w: Any = self._sk_class(**values)
            values = flattened(w._sk_spec, values)
            if self._sk_cloned or self._sk_dtype is not None:
                originals = {key: values[key] for key in self._sk_cloned}
                w = autograd.build(w._sk_spec, _fields_with_history(w) | originals, self._sk_dtype)
        mark_borrowed(w, values)
        self._sk_follow(w)
        return w

    def _sk_follow(self, w: Any) -> None:
        """Has an assignment to `w`, or to a wrapper inside it, reach the model's tensors."""
        vars(w)["_sk_on_assign"] = self._sk_assign
        for path, held in self._sk_held().items():
            inner = vars(w)[path]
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
            require_no_companions(new, f"Assigning a view to an exposed {name}")
            new = encoded_like(view_base(new), materialize(new.detach()))
        values, tensors = field_values(new), self._sk_held()
        is_cast = not new._sk_spec.transparent and new.dtype != self().dtype
        if is_cast and self._sk_inferred is not None:
            tied: Any = self._sk_tied or [self]
            yield from (functools.partial(each._sk_show, new.dtype) for each in tied)
        elif is_cast and infer(new._sk_spec, values).dtype != new.dtype:
            raise DispatchError(
                f"An exposed {name} cannot become {new.dtype}, which its fields alone do not "
                "give.\nCast the model before calling sk.wrap."
            )
        for key in new._sk_spec.containers.keys() & {*self._sk_statics, *self._sk_tensors}:
            keys = getattr(self, key)._sk_keys if key in self._sk_tensors else None
            if values[key] != keys:
                raise DispatchError(
                    f"An assignment would change the keys of {name}.{key} from {keys} to "
                    f"{values[key]}, but the model holds each item.\nMake the change before "
                    "calling sk.expose."
                )
        for key in (*self._sk_statics, *tensors):
            value, held = values[key], tensors.get(key)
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
                if not is_wrapper(held):
                    require_no_companions(value, f"An assignment to the exposed {name}.{key}")
                data = value.detach() if is_wrapper(held) else materialize(value.detach())
                yield functools.partial(setattr, held, "data", data)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        if self._sk_inferred is not None:
            probe = torch.empty(0, dtype=self._sk_dtype or self._sk_inferred, device="cpu")
            self._sk_show(fn(probe).dtype)
        return self

    def _sk_show(self, dtype: torch.dtype) -> None:
        self._sk_dtype = None if dtype == self._sk_inferred else dtype

    def right_inverse(self, value: torch.Tensor) -> tuple[()]:
        """`module.weight = value` writes to the fields. No tensor is left for `parametrize`."""
        if self._sk_registered:
            with torch.no_grad():
                w: Any = self().copy_(value)
                if w._sk_spec.transparent and w._sk_spec.defines("__post_init__"):
                    # Its tensor may be one that `__post_init__` has computed.
                    self._sk_values()[w._sk_spec.inner].copy_(vars(w)[w._sk_spec.inner])
        return ()
