"""Reading and writing the annotations of one tensor. Fields live in its `__dict__`."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from .. import _compat
from .._core import registry
from .._core.fields import Field
from .._core.protocols import ManagedTensor
from ..errors import ArgumentError, DefinitionError
from .class_cache import class_for, declared_fields, describe, is_registered, name_clash, parts_of

Annotations = dict[type, dict[str, Any]]

# Set by `strip`, so that a preserved module does not put the annotations back.
STRIPPED = "_sk_stripped"
# The fields that a library's `type(p)(data, requires_grad=...)` left at their defaults, or that
# `detach` left out. A parameter that this tensor replaces keeps its own values for them.
UNSET = "_sk_unset"
# Set on what `detach` returns for an annotated wrapper, which is its entry in a `state_dict`.
DETACHED = "_sk_detached"
# The keys of `__dict__` that belong to the tensor class, and so are no registered class's fields.
HOST_KEYS = "_sk_host_keys"


def is_bookkeeping(key: str) -> bool:
    # accelerate writes "requires_grad" into the `__dict__` of a parameter that it replaces.
    return key.startswith(("_sk_", "__", *_compat.BOOKKEEPING)) or key == "requires_grad"


def require_tensor(t: object, caller: str, argument: str) -> None:
    if not isinstance(t, torch.Tensor):
        raise ArgumentError(f"{caller}: `{argument}` is {describe(t)}.\nPass a tensor.")


def require_annotation(cls: Any, caller: str) -> None:
    is_tensor_class = isinstance(cls, type) and issubclass(cls, torch.Tensor)
    if not (is_tensor_class and parts_of(cls).annotations):
        is_wrapper = isinstance(cls, type) and registry.kind_of(cls) == "wrapper"
        raise ArgumentError(
            f"{caller} was given {describe(cls)}, which is not an annotation.\n"
            + (
                "Apply a wrapper with sk.wrap."
                if is_wrapper
                else "Pass a class defined with @sk.parameter or admitted by sk.register."
            )
        )
    # A decorator that is applied after ours can only be noticed here.
    if "__dataclass_params__" in vars(cls) and not is_registered(cls):
        raise DefinitionError(
            f"{cls.__name__} is also a dataclass, which replaces its constructor and `==`.\n"
            "Remove @dataclass; @sk.parameter declares the fields."
        )


def annotations_of(t: torch.Tensor) -> Annotations:
    """Each annotation of `t` with the values of its fields; empty if it has none."""
    require_tensor(t, "sk.annotations_of", "t")
    state = vars(t)
    found = {}
    for cls in parts_of(type(t)).annotations:
        found[cls] = {f.name: state[f.name] for f in declared_fields(cls) if f.name in state}
        if is_registered(cls):
            found[cls].update(undeclared_attributes(t))
    return found


def undeclared_attributes(t: torch.Tensor) -> dict[str, Any]:
    """The attributes that no class of `t` declares, which are a registered class's fields."""
    state = vars(t)
    taken = parts_of(type(t)).field_names.union(state.get(HOST_KEYS, ()))
    return {k: v for k, v in state.items() if k not in taken and not is_bookkeeping(k)}


def unannotated_class(tensor: torch.Tensor) -> type:
    """The class of a tensor without its annotations."""
    host = parts_of(type(tensor)).host
    # The class of a flat buffer's member says where the data lies, and nothing about the data.
    plain = host is None or (issubclass(host, ManagedTensor) and host._sk_holds_plain_data)
    return torch.Tensor if plain else host


def has_dispatch(cls: Any) -> bool:
    return cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def set_class(t: torch.Tensor, cls: type) -> None:
    # An ordinary assignment would be taken for a swap, which keeps the present annotations.
    object.__setattr__(t, "__class__", cls)


def without_annotations(t: torch.Tensor) -> torch.Tensor:
    """A new tensor on the memory of `t`, detached and without its annotations."""
    parts = parts_of(type(t))
    host = parts.host
    if host is None:
        return torch.Tensor.detach(t)
    if isinstance(t, ManagedTensor):
        # Its `detach` returns a plain tensor, which would lose the class.
        return t._sk_without_annotations()
    if has_dispatch(host):
        out = host.detach(t)
        if out is t or not isinstance(out, host):
            raise ArgumentError(
                f"{host.__name__}.detach() does not return a new {host.__name__}, so it cannot "
                "be a parameter.\nMake its __torch_dispatch__ wrap the result of aten.detach."
            )
        return out
    # Such a class is only Python state on an ordinary tensor, and may refuse `detach`.
    with _compat.DisableTorchFunctionSubclass():
        out = torch.Tensor.detach(t)
    set_class(out, host)
    ours = parts.field_names.union(undeclared_attributes(t) if parts.has_registered else ())
    vars(out).update((k, v) for k, v in vars(t).items() if k not in ours and not is_bookkeeping(k))
    return out


def extra_attributes(t: torch.Tensor, unannotated: torch.Tensor) -> dict[str, Any]:
    """What was set on `t` besides its fields, by `__post_init__` or by anyone later."""
    if parts_of(type(t)).has_registered:
        return {}
    return {k: v for k, v in undeclared_attributes(t).items() if k not in vars(unannotated)}


def set_requires_grad(t: torch.Tensor, requires_grad: bool) -> None:
    # An uninitialized parameter refuses `requires_grad_`, but not the attribute.
    if t.requires_grad != requires_grad:
        t.requires_grad = requires_grad


def strip(t: torch.Tensor) -> nn.Parameter:
    """A new parameter on the same memory, with the same wrappers and no annotation."""
    require_tensor(t, "sk.strip", "t")
    out: Any = without_annotations(t)
    set_requires_grad(out, t.requires_grad)
    if type(out) is torch.Tensor:
        set_class(out, nn.Parameter)
    else:
        _compat.flag_as_parameter(out)
    vars(out)[STRIPPED] = True
    return out


def add_classes(t: torch.Tensor, classes: Iterable[type]) -> None:
    """Makes `t` an instance of `classes` as well, in place. The caller sets their fields."""
    before = parts_of(type(t))
    cls = class_for(before.host, (*before.annotations, *classes))
    if cls is type(t):
        return
    after, state = parts_of(cls), vars(t)
    if before.host is not None:
        for added in after.annotations:
            _refuse_host_attributes(t, added, parts_of(added).field_names - before.field_names)
        if after.has_registered and not before.has_registered:
            state[HOST_KEYS] = frozenset(state) - before.field_names
    set_class(t, cls)


def apply_annotations(
    param: torch.Tensor, annotations: Mapping[type, Mapping[str, Any]], unset: Collection[str] = ()
) -> None:
    """Puts what `annotations_of` returned on `param`, in place and beside what it already has.

    `__post_init__` does not run. A field that is not given keeps its value or takes its default.
    Only those in `unset` may have neither. If this raises, `param` is as it was.
    """
    if not annotations:
        return
    state, present = vars(param), parts_of(type(param)).field_names
    values: dict[str, Any] = {}
    for cls, given in annotations.items():
        require_annotation(cls, "Restoring a parameter")
        if is_registered(cls):
            _refuse_host_attributes(param, cls, given)
        elif unknown := given.keys() - parts_of(cls).field_names:
            raise ArgumentError(
                f"{cls.__name__} has no field `{min(unknown, key=str)}` to restore.\n"
                "Declare it again, or remove it from what is being restored."
            )
        for field in declared_fields(cls):
            if field.name in given or field.name in values or field.name in present:
                continue
            if field.has_default:
                values[field.name] = field.make_default()
            elif field.init and field.name not in unset:
                raise ArgumentError(
                    f"There is no value to restore for {cls.__name__}.{field.name}.\n"
                    "Give the field a default, or annotate the model with a value first."
                )
        values.update(given)
    add_classes(param, annotations)
    state.update(values)
    state.pop(UNSET, None)


def fallback_value(field: Field, owner: str) -> Any:
    """What loading gives a field that neither the checkpoint nor the model has a value for."""
    if not field.has_default:
        cause = "the checkpoint lacks it" if field.persistent else "it is not persistent"
        raise ArgumentError(
            f"There is no value to load for `{field.name}` of {owner}: {cause}, and the model has "
            "none, or only a meta tensor.\nGive the field a default, or annotate the model with "
            "a value first."
        )
    return field.make_default()


def _refuse_host_attributes(t: torch.Tensor, cls: type, names: Iterable[str]) -> None:
    # Another library's class does not declare what its instances hold, so look at an instance.
    host = parts_of(type(t)).host
    for name in vars(t).keys() & names:
        if host is not None and has_dispatch(host) and name in vars(without_annotations(t)):
            raise name_clash(host, cls, name)
