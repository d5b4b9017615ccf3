"""`sk.parameter`, which makes a class an annotation."""

from __future__ import annotations

import dataclasses
import inspect
import types
from collections.abc import Callable
from typing import Any, TypeVar, overload

import torch
from torch import nn

from .._core import fields, registry
from ..errors import DefinitionError
from .annotated_parameter import AnnotatedParameter, watched_attributes
from .class_cache import add_annotation, describe, is_registered

_Class = TypeVar("_Class", bound=type)

# Each is called with a class that is about to become an annotation.
DEFINITION_HOOKS: list[Callable[[type], None]] = []

_REFUSED = {
    "__new__": "Declare fields, and do the rest in __post_init__.",
    "__init__": "Declare fields, and do the rest in __post_init__.",
    "__torch_function__": "To change what operators do, define a wrapper with @sk.tensor.",
    "__torch_dispatch__": "To change what operators do, define a wrapper with @sk.tensor.",
}


@overload
def parameter(cls: _Class, /, *, name: str | None = None) -> _Class: ...
@overload
def parameter(*, name: str | None = None) -> Callable[[_Class], _Class]: ...
def parameter(cls: Any = None, /, *, name: str | None = None) -> Any:
    """Makes a class an annotation: fields and methods that go on any parameter.

    Checkpoints know the class by `name`, which defaults to its module and qualified name.
    """
    if cls is None:
        return lambda cls: parameter(cls, name=name)
    if not isinstance(cls, type):
        raise DefinitionError(
            f"sk.parameter was given {describe(cls)}.\n"
            'Decorate a class, as @sk.parameter or @sk.parameter(name="...").'
        )
    _check_definition(cls)
    declared = fields.declared(cls)
    _check_options(cls, declared)
    _set_class_defaults(cls, declared)
    for hook in DEFINITION_HOOKS:
        hook(cls)
    annotation = with_base(cls, AnnotatedParameter)
    annotation._sk_post_init = getattr(cls, "__post_init__", None)
    annotation._sk_fields = tuple(dataclasses.replace(field, kw_only=True) for field in declared)
    annotation._sk_watched = watched_attributes([f.name for f in declared if f.follows])
    add_annotation(annotation, name, registered=False)
    return annotation


def _check_definition(cls: type) -> None:
    if registry.kind_of(cls) is not None:
        raise DefinitionError(
            f"{cls.__name__} is already defined as an annotation or a wrapper.\n"
            "Use one decorator, once."
        )
    refuse_slots(cls)
    if not issubclass(cls, torch.Tensor) and type(cls) is not type:
        raise DefinitionError(
            f"The annotation {cls.__name__} has the metaclass {type(cls).__name__}, and a "
            "parameter has its own.\nRemove the metaclass, or the base that brings it."
        )
    for base in cls.__mro__:
        if base in AnnotatedParameter.__mro__:
            continue
        if is_registered(base) or (
            issubclass(base, torch.Tensor)
            and base is not cls
            and registry.kind_of(base) != "annotation"
        ):
            raise DefinitionError(
                f"The annotation {cls.__name__} derives from the tensor class {base.__name__}.\n"
                f"Derive it from nn.Parameter, and write {cls.__name__}({base.__name__}(...))."
            )
        for method, way_out in _REFUSED.items():
            if method in vars(base):
                raise DefinitionError(
                    f"The annotation {cls.__name__} cannot define {method}.\n{way_out}"
                )


def _check_options(cls: type, declared: tuple[fields.Field, ...]) -> None:
    for field in declared:
        if field.shared:
            raise DefinitionError(
                f"{cls.__name__}.{field.name} has shared=True, which only a row-wise wrapper's "
                "tensor can have.\nRemove the option."
            )
        if (field.follows or field.keep_dtype) and not field.is_tensor:
            option = "follows" if field.follows else "keep_dtype"
            raise DefinitionError(
                f"{cls.__name__}.{field.name} has {option}=True, but its type is not a tensor.\n"
                "Declare it as torch.Tensor or torch.Tensor | None, or remove the option."
            )


def refuse_slots(cls: type) -> None:
    if any(vars(base).get("__slots__") for base in cls.__mro__):
        raise DefinitionError(
            f"{cls.__name__} has __slots__, and torch cannot swap such a parameter.\nRemove them."
        )


def _set_class_defaults(cls: type, declared: tuple[fields.Field, ...]) -> None:
    """Replaces each `dataclasses.field(...)` by its default, as a dataclass does."""
    defaults = {field.name: field.default for field in declared}
    for name, value in list(vars(cls).items()):
        if name in inspect.get_annotations(cls) and name in defaults:
            # Dynamo would take a function on the class for a method, whatever the instance holds.
            if defaults[name] is dataclasses.MISSING or inspect.isfunction(defaults[name]):
                delattr(cls, name)
            else:
                setattr(cls, name, defaults[name])
        elif isinstance(value, dataclasses.Field) or name in defaults:
            raise DefinitionError(
                f"The field {cls.__name__}.{name} has no type here, so it would be ignored.\n"
                f"Write `{name}: type = ...`."
            )


def with_base(cls: type, base: type) -> Any:
    """`cls` with `base` in place of `nn.Parameter`, behind all that it defines or inherits."""
    if issubclass(cls, base):
        return cls
    if issubclass(cls, torch.Tensor):
        cls.__bases__ = (*(b for b in cls.__bases__ if b not in (nn.Parameter, torch.Tensor)), base)
        return cls
    # Python cannot make an existing class a tensor. Deriving keeps `super()` in its methods valid.
    body = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "__doc__": cls.__doc__}
    return types.new_class(cls.__name__, (cls, base), {}, lambda ns: ns.update(body))
