"""Generated classes: any number of annotations on at most one tensor class."""

from __future__ import annotations

import copyreg
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from .. import _compat
from .._core import registry
from .._core.fields import Field
from .._core.process_state import ForkSafeLock
from .._core.protocols import OWN_METHODS, AnnotatedTensor, ManagedTensor
from ..errors import ArgumentError, DefinitionError


@dataclasses.dataclass(frozen=True)
class ClassParts:
    """The bases that a parameter's class combines."""

    # The tensor class under the annotations, or None for a plain parameter.
    host: Any
    annotations: tuple[Any, ...] = ()

    @functools.cached_property
    def field_names(self) -> frozenset[str]:
        return frozenset(field.name for cls in self.annotations for field in declared_fields(cls))

    @functools.cached_property
    def with_options(self) -> dict[str, Field]:
        """The fields that follow the parameter or are not persistent, by name."""
        fields = (field for cls in self.annotations for field in declared_fields(cls))
        return {field.name: field for field in fields if field.follows or not field.persistent}

    @functools.cached_property
    def following(self) -> dict[str, Field]:
        return {name: field for name, field in self.with_options.items() if field.follows}

    @functools.cached_property
    def non_persistent(self) -> frozenset[str]:
        return frozenset(name for name, field in self.with_options.items() if not field.persistent)

    @functools.cached_property
    def has_registered(self) -> bool:
        return any(map(is_registered, self.annotations))


# Later modules fill the body of a generated class: each takes it so far, and returns it extended.
BODY_HOOKS: list[Callable[[ClassParts, dict[str, Any]], dict[str, Any]]] = []

_PLAIN = ClassParts(None)
_PARTS: dict[type, ClassParts] = dict.fromkeys([torch.Tensor, nn.Parameter, type(None)], _PLAIN)
_REGISTERED: set[type] = set()
_GENERATED: dict[tuple[Any, frozenset[type]], type] = {}
_LOCK = ForkSafeLock()


def add_annotation(cls: type, name: str | None, *, registered: bool) -> None:
    registry.add(cls, "annotation", name)
    if registered:
        _REGISTERED.add(cls)
    _PARTS[cls] = ClassParts(None, (cls,))
    if inspect.getattr_static(cls, "__torch_function__") is _compat.disabled_torch_function_impl:
        _compat.allow_foreach(cls, like=nn.Parameter)


def is_registered(cls: type) -> bool:
    """Whether this is a third party's class, whose fields are whatever its instances hold."""
    return cls in _REGISTERED


def stands_for(cls: type) -> type | None:
    """The unregistered class whose place this annotation takes on a wrapper. No file holds it."""
    return vars(cls).get("_sk_stands_for")


def declared_fields(cls: type) -> tuple[Field, ...]:
    return getattr(cls, "_sk_fields", ())


def parts_of(cls: type) -> ClassParts:
    parts = _PARTS.get(cls)
    if parts is not None:
        return parts
    parent = next((base for base in cls.__mro__ if _PARTS.get(base, _PLAIN).annotations), None)
    if parent is None:
        # Only wrappers are cached: another class may yet gain a registered base, or be collected.
        if registry.kind_of(cls) == "wrapper":
            _PARTS[cls] = ClassParts(cls)
        return ClassParts(cls)
    if not is_registered(parent):
        raise DefinitionError(
            f"{cls.__name__} derives from the annotation {parent.__name__} but is not one.\n"
            f"Decorate {cls.__name__} with @sk.parameter."
        )
    # The third party's own subclasses worked before their base was registered, and must go on.
    add_annotation(cls, None, registered=True)
    return _PARTS[cls]


def combine(*classes: type) -> type[Any]:
    """The class that is all of `classes`: any annotations, and at most one tensor class.

    The order does not matter, and the same classes always give the same object.
    """
    if not classes:
        raise ArgumentError("sk.combine was given no class.\nPass at least one annotation.")
    for cls in classes:
        if not (isinstance(cls, type) and issubclass(cls, torch.Tensor)):
            raise ArgumentError(
                f"sk.combine was given {describe(cls)}.\n"
                "Pass annotations defined with @sk.parameter, and at most one tensor class."
            )
    parts = [parts_of(cls) for cls in classes]
    hosts = list(dict.fromkeys(part.host for part in parts if part.host is not None))
    if len(hosts) > 1:
        first, second = (host.__name__ for host in hosts[:2])
        raise ArgumentError(
            f"{first} and {second} are both tensor classes, and a parameter has only one.\n"
            f"Nest them instead, as in {first}({second}(...)), "
            "or admit a third party's parameter class with sk.register."
        )
    return class_for(hosts[0] if hosts else None, (a for part in parts for a in part.annotations))


def describe(thing: object) -> str:
    """How an error message refers to a wrong argument."""
    if isinstance(thing, type):
        return f"the class {thing.__name__}"
    return f"an instance of {type(thing).__name__}"


def class_for(host: Any, annotations: Iterable[type]) -> type:
    key = (host, frozenset(annotations))
    if key not in _GENERATED:
        _LOCK.run(lambda: key in _GENERATED or _GENERATED.setdefault(key, _generate(*key)))
    return _GENERATED[key]


def _generate(host: Any, given: frozenset[type]) -> type:
    kept = {cls for cls in given if not any(issubclass(other, cls) for other in given - {cls})}
    if kept != given:
        return class_for(host, kept)
    annotations = tuple(sorted(kept, key=lambda cls: (registry.name_of(cls), id(cls))))
    bases: tuple[Any, ...] = annotations if host is None else (host, *annotations)
    if len(bases) <= 1:
        return bases[0] if bases else nn.Parameter
    _refuse_shared_names(bases)

    parts = ClassParts(host, annotations)
    body: dict[str, Any] = {"__module__": __package__}
    for hook in BODY_HOOKS:
        body = hook(parts, body)
    if host is not None and issubclass(host, ManagedTensor):
        body = {name: value for name, value in body.items() if name not in OWN_METHODS}
    try:
        metaclass = _metaclass(frozenset(map(type, bases)))
        generated = metaclass("_".join(base.__name__ for base in bases), bases, body)
    except TypeError as error:
        raise DefinitionError(
            f"Python cannot combine {', '.join(base.__name__ for base in bases)}: {error}\n"
            "List the bases that they share in the same order."
        ) from error
    _PARTS[generated] = parts
    _compat.allow_foreach(generated, like=host or nn.Parameter)
    return generated


@functools.cache
def _metaclass(of_bases: frozenset[type]) -> type:
    needed = [meta for meta in of_bases if not any(issubclass(m, meta) for m in of_bases - {meta})]
    metaclass = type("Combined", tuple(sorted(needed, key=lambda meta: meta.__name__)), {})
    # No module holds a generated class, yet the compile cache pickles it.
    copyreg.pickle(metaclass, lambda cls: (combine, cls.__bases__))
    return metaclass


def definitions(cls: type) -> dict[str, type]:
    """Each name that `cls` adds to a parameter, with the class in its MRO that defines it."""
    found = {}
    field_names = {field.name for field in declared_fields(cls)}
    for base in reversed(cls.__mro__):
        if base in nn.Parameter.__mro__ or AnnotatedTensor in base.__bases__:
            continue
        for name in (*vars(base), *field_names.intersection(inspect.get_annotations(base))):
            if not name.startswith(("__", "_sk_", "_abc_")):
                found[name] = base
    return found


def _refuse_shared_names(bases: tuple[type, ...]) -> None:
    seen: dict[str, list[tuple[type, type]]] = {}
    for cls in bases:
        for name, owner in definitions(cls).items():
            for other, other_owner in seen.setdefault(name, []):
                if not (issubclass(owner, other_owner) or issubclass(other_owner, owner)):
                    raise name_clash(other, cls, name)
            seen[name].append((cls, owner))


def name_clash(first: type, second: type, name: str) -> DefinitionError:
    if (first.__module__, first.__qualname__) == (second.__module__, second.__qualname__):
        return DefinitionError(
            f"{first.__name__} has been defined again, and the old and the new class both define "
            f"`{name}`.\nBuild the model again, or remove the old annotation with sk.strip."
        )
    return DefinitionError(
        f"{first.__name__} and {second.__name__} both define `{name}`, so one would hide the "
        f"other.\nRename it in {second.__name__}, or move it to a base class that they share."
    )
