"""Field values as JSON. Reading builds only built-in, declared and registered classes."""

from __future__ import annotations

import base64
import dataclasses
import enum
import functools
import math
import typing
from collections import OrderedDict
from collections.abc import Callable, Mapping, Set
from dataclasses import MISSING
from typing import Any, TypeVar

import torch

from .._core import registered_values
from .._core.pytree import tensors_in
from ..errors import ArgumentError, DefinitionError
from .files import expect
from .links import MAX_DEPTH, Link, is_record


def _torch_name(constant: object) -> str:
    return str(constant).removeprefix("torch.")


def _torch_constants(kind: type) -> dict[str, Any]:
    return {_torch_name(v): v for v in list(vars(torch).values()) if type(v) is kind}


DTYPES: dict[str, torch.dtype] = _torch_constants(torch.dtype)
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_MEMORY_FORMATS = _torch_constants(torch.memory_format)

# The enums, dataclasses and named tuples that a value may hold, by their own name.
Declared = Mapping[str, type]

# A value that JSON lacks is an object with one key, its tag. This table gives each type its tag
# and the functions that convert it to and from a string.
_TEXTS: dict[type, tuple[str, Callable[[Any], str], Callable[[str], Any]]] = {
    float: ("float", repr, float),
    complex: ("complex", repr, complex),
    bytes: (
        "bytes",
        lambda value: base64.b64encode(value).decode(),
        lambda text: base64.b64decode(text, validate=True),
    ),
    torch.dtype: ("dtype", _torch_name, DTYPES.__getitem__),
    torch.device: ("device", str, torch.device),
    torch.layout: ("layout", _torch_name, _torch_constants(torch.layout).__getitem__),
    torch.memory_format: ("memory_format", _torch_name, _MEMORY_FORMATS.__getitem__),
    Link: ("link", lambda link: link.name, Link),
}


def _slice_arguments(value: slice | range) -> Any:
    return value.start, value.stop, value.step


# These types are converted to and from a list of values instead.
_LISTS: dict[type, tuple[str, Callable[[Any], Any], Callable[[list[Any]], Any]]] = {
    tuple: ("tuple", iter, tuple),
    torch.Size: ("size", iter, torch.Size),
    # Sets are sorted, so that equal models give equal files.
    set: ("set", functools.partial(sorted, key=repr), set),
    frozenset: ("frozenset", functools.partial(sorted, key=repr), frozenset),
    slice: ("slice", _slice_arguments, lambda items: slice(*items)),
    range: ("range", _slice_arguments, lambda items: range(*items)),
}
_MAPPINGS: dict[type, str] = {dict: "dict", OrderedDict: "ordered_dict"}

_FROM_TEXT = {tag: read for tag, _, read in _TEXTS.values()}
_FROM_LIST = {tag: read for tag, _, read in _LISTS.values()}
_FROM_PAIRS = {tag: kind for kind, tag in _MAPPINGS.items()}

_PLAIN = (type(None), bool, int, str)

_Value = TypeVar("_Value")


def register_value(
    cls: type[_Value],
    name: str,
    to_state: Callable[[_Value], Any],
    from_state: Callable[[Any], _Value],
) -> None:
    """Lets files hold a field value whose class is exactly `cls`.

    `to_state(value)` returns anything that files hold already, and `from_state(state)` makes the
    value again. Loading finds the two by `name`, and imports nothing.
    """
    if not isinstance(cls, type):
        raise DefinitionError(f"sk.register_value: `cls` is {cls!r:.60}.\nPass a class.")
    if cls in (*_PLAIN, list, *_TEXTS, *_LISTS, *_MAPPINGS) or issubclass(cls, torch.Tensor):
        raise DefinitionError(
            f"sk.register_value was given {cls.__name__}, which files store in their own way.\n"
            "Leave it out, or register a class that holds it."
        )
    if not (isinstance(name, str) and name):
        raise DefinitionError(
            f"The name of {cls.__name__} is {name!r}.\nPass a string that is not empty."
        )
    for argument, function in {"to_state": to_state, "from_state": from_state}.items():
        if not callable(function):
            raise DefinitionError(
                f"sk.register_value: `{argument}` is {function!r:.60}.\nPass a function."
            )
    registered_values.add(registered_values.Registration(cls, name, to_state, from_state))


def declared_by(*hints: Any) -> Declared:
    """The classes that these types mention, and those that their fields mention in turn."""
    found: dict[str, type] = {}
    waiting = list(hints)
    while waiting:
        hint = waiting.pop()
        waiting += typing.get_args(hint)
        cls = typing.get_origin(hint) or (type(hint) if isinstance(hint, enum.Enum) else hint)
        if not isinstance(cls, type) or cls.__name__ in found:
            continue
        if issubclass(cls, enum.Enum):
            found[cls.__name__] = cls
        elif is_record(cls):
            found[cls.__name__] = cls
            try:
                waiting += typing.get_type_hints(cls).values()
            except (NameError, TypeError):
                waiting += getattr(cls, "__annotations__", {}).values()
    return found


def check_depth(depth: int, where: str) -> None:
    if depth > MAX_DEPTH:
        raise ArgumentError(
            f"{where:.120} is nested more than {MAX_DEPTH} levels deep, or holds itself.\n"
            "Use fewer levels of wrappers and containers."
        )


class Encoder:
    """Turns values into JSON. `where` names the value, in errors and in the keys of tensors."""

    # Whether a tensor came from a `to_state`, which may have made it for the purpose.
    has_state_tensors = False

    def tensor(self, tensor: torch.Tensor, where: str, depth: int) -> Any:
        raise NotImplementedError

    def value(self, value: Any, where: str, declared: Declared, depth: int = 0) -> Any:
        check_depth(depth, where)
        kind = type(value)
        if kind in _PLAIN or (kind is float and math.isfinite(value)):
            return value
        if kind in _TEXTS:
            tag, to_text, _ = _TEXTS[kind]
            return {tag: to_text(value)}
        if isinstance(value, torch.Tensor):
            return self.tensor(value, where, depth)

        def inner(item: Any, step: object) -> Any:
            return self.value(item, f"{where}.{step}", declared, depth + 1)

        if kind is list:
            return [inner(item, i) for i, item in enumerate(value)]
        if kind in _LISTS:
            tag, to_items, _ = _LISTS[kind]
            return {tag: [inner(item, i) for i, item in enumerate(to_items(value))]}
        if kind in _MAPPINGS:
            return {_MAPPINGS[kind]: [[inner(k, k), inner(v, k)] for k, v in value.items()]}

        if kind in registered_values.BY_CLASS:
            name, state = registered_values.to_state(value, where)
            self.has_state_tensors |= bool(tensors_in(state))
            return {"registered": [name, self.value(state, where, declared, depth + 1)]}

        name = kind.__name__
        if not (isinstance(value, enum.Enum) or is_record(kind)):
            raise ArgumentError(
                f"{where} cannot be stored: it is a {name}.\n"
                "Use numbers, strings, bytes, tensors, enums, dataclasses or containers of them, "
                "call sk.register_value for its class, or declare it sk.field(persistent=False)."
            )
        if declared.get(name) is not kind:
            raise ArgumentError(
                f"{where} cannot be stored: it is a {name}, which no field's type declares.\n"
                f"Define {name} at module level and name it in the type, so loading can find it."
            )
        if isinstance(value, enum.Enum):
            # Only a combination of flags has no name of its own.
            return {"enum": [name, value.name if value.name in kind.__members__ else value.value]}
        names = _field_names(kind)
        if strays := getattr(value, "__dict__", {}).keys() - names:
            raise ArgumentError(
                f"{where} cannot be stored: its attribute `{min(strays)}` is not a field.\n"
                f"Declare it in {name}, with field(init=False) if it is computed."
            )
        return {"record": [name, {key: inner(getattr(value, key), key) for key in names}]}


class Decoder:
    """The inverse of `Encoder`. Use it inside `files.parsing`."""

    def tensor(self, tag: str, body: Any, where: str, depth: int) -> torch.Tensor:
        raise NotImplementedError

    def value(self, node: Any, where: str, declared: Declared, depth: int = 0) -> Any:
        check_depth(depth, where)
        if type(node) in _PLAIN or type(node) is float:
            return node

        def inner(item: Any, step: object = None) -> Any:
            return self.value(
                item, where if step is None else f"{where}.{step}", declared, depth + 1
            )

        if type(node) is list:
            return [inner(item, i) for i, item in enumerate(node)]
        if len(node) != 1:
            raise ValueError(f"{where} should be an object with one key, but is {node!r:.60}")
        [(tag, body)] = node.items()
        if tag in _FROM_TEXT:
            return _FROM_TEXT[tag](expect(body, str, where))
        if tag in _FROM_LIST:
            return _FROM_LIST[tag](self.value(expect(body, list, where), where, declared, depth))
        if tag in _FROM_PAIRS:
            pairs = [(inner(key), item) for key, item in expect(body, list, where)]
            return _FROM_PAIRS[tag]((key, inner(item, key)) for key, item in pairs)
        if tag == "registered":
            name, state = expect(body, list, where)
            return registered_values.from_state(expect(name, str, where), inner(state), where)
        if tag not in ("enum", "record"):
            return self.tensor(tag, body, where, depth)

        name, content = expect(body, list, where)
        cls = declared.get(name)
        if cls is None or issubclass(cls, enum.Enum) != (tag == "enum"):
            raise ArgumentError(
                f"{where} holds the {tag} {name!r}, which the field's type does not declare.\n"
                "Name that class in the type."
            )
        if issubclass(cls, enum.Enum):
            return _member(cls, content, where)
        return _record(cls, {key: inner(item) for key, item in content.items()}, where)


def _member(cls: type[enum.Enum], name: str | int, where: str) -> enum.Enum:
    if issubclass(cls, enum.Flag) and type(name) is int:
        return cls(name)
    if isinstance(name, str) and name in cls.__members__:
        return cls[name]
    raise ArgumentError(
        f"{where} is {cls.__name__}.{name}, and that enum has no such member.\n"
        "Add it back, as an alias if it was renamed."
    )


def _field_names(cls: Any) -> list[str]:
    return [*cls._fields] if issubclass(cls, tuple) else [f.name for f in dataclasses.fields(cls)]


def check_fields(
    owner: type, given: Mapping[str, Any], names: Set[str], required: Set[str], where: str
) -> None:
    """Stored fields must suit their class as it is now, which may have gained optional ones."""
    if unknown := given.keys() - names:
        raise ArgumentError(
            f"{where} has a value for `{min(unknown)}`, which is not a field of {owner.__name__}.\n"
            "Use the version of the class that saved it, or add the field back."
        )
    if missing := required - given.keys():
        raise ArgumentError(
            f"{where} has no value for the field {owner.__name__}.{min(missing)}.\n"
            "Give the field a default, so that older files load."
        )


def _record(cls: Any, given: dict[str, Any], where: str) -> Any:
    names = _field_names(cls)
    if issubclass(cls, tuple):
        defaults = cls._field_defaults
    else:
        absent = [field for field in dataclasses.fields(cls) if field.name not in given]
        defaults = {f.name: f.default for f in absent if f.default is not MISSING}
        defaults |= {f.name: make() for f in absent if (make := f.default_factory) is not MISSING}
    check_fields(cls, given, set(names), set(names) - defaults.keys(), where)
    found = defaults | given
    # The constructor is not run: the values have been through __post_init__ once already.
    if issubclass(cls, tuple):
        return tuple.__new__(cls, [found[name] for name in names])
    record = object.__new__(cls)
    for name in names:
        object.__setattr__(record, name, found[name])
    return record
