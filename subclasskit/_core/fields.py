"""Fields that a class declares, as a dataclass does."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import re
import sys
import types
import typing
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import MISSING
from typing import Any

import torch

from ..errors import ArgumentError, DefinitionError
from . import registered_values
from .pytree import children

_OPTIONS_KEY = "subclasskit"


def field(
    *,
    default: Any = MISSING,
    default_factory: Any = MISSING,
    init: bool = True,
    persistent: bool = True,
    follows: bool = False,
    shared: bool = False,
    keep_dtype: bool = False,
) -> Any:
    """Stands where `dataclasses.field` does, and also says how the field behaves.

    Args:
        persistent: False leaves the field out of `state_dict()`, `sk.save` and manifests.
        follows: An annotation's tensor goes where its parameter goes. A wrapper's tensor is a
            companion of the value, which makes the wrapper a propagating one.
        shared: The tensor belongs to all the rows of a row-wise wrapper, as a codebook does.
        keep_dtype: Casts and autocast leave the tensor's dtype alone.
    """
    options = {
        "persistent": persistent,
        "follows": follows,
        "shared": shared,
        "keep_dtype": keep_dtype,
    }
    for name, value in {"init": init, **options}.items():
        if not isinstance(value, bool):
            raise DefinitionError(f"sk.field was given {name}={value!r}.\nPass True or False.")
    if default is not MISSING and default_factory is not MISSING:
        raise DefinitionError("sk.field was given a default and a default_factory.\nPass one.")
    return dataclasses.field(
        default=default,
        default_factory=default_factory,
        init=init,
        metadata={_OPTIONS_KEY: options},
    )


@dataclasses.dataclass(frozen=True)
class Field:
    name: str
    # A class, a typing construct, or the source text if that could not be evaluated.
    type: Any
    default: Any
    default_factory: Any
    init: bool = True
    kw_only: bool = False
    # The options of `sk.field`.
    persistent: bool = True
    follows: bool = False
    shared: bool = False
    keep_dtype: bool = False

    @property
    def has_default(self) -> bool:
        return self.default is not MISSING or self.default_factory is not MISSING

    def make_default(self) -> Any:
        if self.default_factory is not MISSING:
            return self.default_factory()
        # A write to one instance goes into its tensors, and must not reach the others.
        return self.default.clone() if isinstance(self.default, torch.Tensor) else self.default

    @functools.cached_property
    def is_tensor(self) -> bool:
        """Whether the type is `Tensor`, a subclass of it, or a union of those and None."""
        options = [option for option in _options(self.type) if option not in _NONE]
        return bool(options) and all(map(_is_tensor_type, options))

    @functools.cached_property
    def container(self) -> type | None:
        """`list`, `tuple` or `dict` if the type is such a container of tensors, or that or None."""
        options = [option for option in _options(self.type) if option not in _NONE]
        origin, items = _generic(options[0]) if len(options) == 1 else ("", [])
        kind = _CONTAINERS.get(origin.lower())
        items = items[1:] if kind is dict else [item for item in items if item not in (..., "...")]
        members = [option for item in items for option in _options(item)]
        return kind if members and all(map(_is_tensor_type, members)) else None

    @property
    def is_optional(self) -> bool:
        return self.default is None or any(option in _NONE for option in _options(self.type))

    def contradicts(self, value: object) -> bool:
        """Whether a builtin value is plainly not of the type. Other values and types never do."""
        options = [option for option in _options(self.type) if option not in _NONE]
        kinds = [typing.get_origin(option) or option for option in options]
        if not kinds or not all(kind in _ACCEPTED or _is_tensor_type(kind) for kind in kinds):
            return False
        if value is None:
            return not self.is_optional
        accepted = [other for kind in kinds for other in _ACCEPTED.get(kind, ())]
        return type(value) in _ACCEPTED and type(value) not in accepted

    @property
    def mentions_tensor(self) -> bool:
        return re.search(r"\bTensor\b", str(self.type)) is not None


_NONE = (None, type(None), "None")
# For a builtin type, the types of the values that can pass for it.
_ACCEPTED: dict[Any, tuple[type, ...]] = {
    bool: (bool, int),
    int: (bool, int),
    float: (bool, int, float),
    str: (str,),
    list: (list, tuple),
    tuple: (list, tuple),
    dict: (dict,),
}
_CONTAINERS = {"list": list, "tuple": tuple, "sequence": tuple, "dict": dict, "mapping": dict}


def _generic(hint: Any) -> tuple[str, list[Any]]:
    """The name and the arguments of a type such as `list[int]`."""
    if not isinstance(hint, str):
        return getattr(typing.get_origin(hint), "__name__", ""), list(typing.get_args(hint))
    match = re.fullmatch(r"(?:\w+\.)*(\w+)\[([^[]*)\]( *\| *None)?", hint)
    return (match[1], [part.strip() for part in match[2].split(",")]) if match else ("", [])


def _options(hint: Any) -> list[Any]:
    """The members of a union."""
    if isinstance(hint, str):
        optional = re.fullmatch(r"(?:typing\.)?Optional\[(.*)\]", hint)
        if optional:
            return [*_options(optional[1]), None]
        return [hint] if "[" in hint else [part.strip() for part in hint.split("|")]
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Annotated:
        return _options(arguments[0])
    if origin in (typing.Union, types.UnionType):
        return [option for argument in arguments for option in _options(argument)]
    return [hint.__forward_arg__ if isinstance(hint, typing.ForwardRef) else hint]


def _is_tensor_type(hint: Any) -> bool:
    if isinstance(hint, str):
        # A name that the module cannot resolve, most often a class defined inside a function.
        return hint.rpartition(".")[2] in _subclass_names(torch.Tensor)
    return isinstance(hint, type) and issubclass(hint, torch.Tensor)


def _subclass_names(cls: type) -> set[str]:
    return {cls.__name__}.union(*map(_subclass_names, cls.__subclasses__()))


def _evaluated(hint: Any, cls: type) -> Any:
    scope = getattr(sys.modules.get(cls.__module__), "__dict__", {})
    # Twice, for a quoted annotation under `from __future__ import annotations`.
    for _ in range(2):
        if isinstance(hint, str):
            try:
                hint = eval(hint, scope)
            except (NameError, AttributeError, TypeError, SyntaxError):
                break
    return hint


def _is_marker(hint: Any, marker: Any, name: str) -> bool:
    if isinstance(hint, str):
        return re.match(rf"(\w+\.)?{name}\b", hint) is not None
    return hint is marker or typing.get_origin(hint) is marker or type(hint) is marker


def _own_fields(cls: type) -> Iterable[Field]:
    kw_only = False
    for name, written in inspect.get_annotations(cls).items():
        hint = _evaluated(written, cls)
        if _is_marker(hint, typing.ClassVar, "ClassVar"):
            continue
        if _is_marker(hint, dataclasses.KW_ONLY, "KW_ONLY"):
            kw_only = True
            continue
        if _is_marker(hint, dataclasses.InitVar, "InitVar"):
            raise DefinitionError(
                f"{cls.__name__}.{name} is an InitVar, which a copy could not repeat.\n"
                "Make it an ordinary field, or take it in a classmethod."
            )
        value = vars(cls).get(name, MISSING)
        if isinstance(value, dataclasses.Field):
            keyword = kw_only if value.kw_only is MISSING else value.kw_only
            options = value.metadata.get(_OPTIONS_KEY, {})
            defaults = value.default, value.default_factory
            yield Field(name, hint, *defaults, value.init, keyword, **options)
        else:
            yield Field(name, hint, value, MISSING, kw_only=kw_only)


def declared(cls: type, reserved: Collection[str] = ()) -> tuple[Field, ...]:
    """The fields of `cls` and of its bases, base first. Keep the result as `cls._sk_fields`."""
    found: dict[str, Field] = {}
    for base in reversed(cls.__mro__[1:]):
        if "_sk_fields" in vars(base):
            found.update((field.name, field) for field in vars(base)["_sk_fields"])
        elif not issubclass(base, torch.Tensor):
            found.update((field.name, field) for field in _own_fields(base))
    found.update((field.name, field) for field in _own_fields(cls))

    for name, field in found.items():
        if hasattr(torch.Tensor, name) or name in reserved or name.startswith("_sk_"):
            owner = "Tensor" if hasattr(torch.Tensor, name) else "subclasskit"
            raise DefinitionError(
                f"The field {cls.__name__}.{name} would hide {owner}'s own `{name}`.\n"
                f"Give it another name, such as `{cls.__name__.lower()}_{name.strip('_')}`."
            )
        if field.default is not MISSING and type(field.default).__hash__ is None:
            raise DefinitionError(
                f"The default of {cls.__name__}.{name} is a {type(field.default).__name__}, "
                "which every instance would share.\nUse dataclasses.field(default_factory=...)."
            )
    return tuple(found.values())


def bind(
    owner: str, fields: Sequence[Field], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """The value of each field in a constructor call, in declared order, with defaults filled in.

    A field with `init=False` and no default is left out, for `__post_init__` to set.
    """
    by_position = [field.name for field in fields if field.init and not field.kw_only]
    if len(args) > len(by_position):
        raise ArgumentError(
            f"{owner} takes {len(by_position)} fields by position ({', '.join(by_position)}), "
            f"but was given {len(args)}.\nRemove the extra arguments."
        )
    given = dict(zip(by_position, args, strict=False))
    accepted = [field.name for field in fields if field.init]
    for name, value in kwargs.items():
        if name not in accepted:
            raise ArgumentError(
                f"{owner} has no field `{name}` to set.\n"
                f"Its fields are: {', '.join(accepted) or 'none'}."
            )
        if name in given:
            raise ArgumentError(f"{owner} was given `{name}` twice.\nPass it by name only.")
        given[name] = value

    values = {}
    for field in fields:
        if field.name in given:
            values[field.name] = given[field.name]
        elif field.has_default:
            values[field.name] = field.make_default()
        elif field.init:
            raise ArgumentError(
                f"{owner} needs a value for `{field.name}`.\n"
                f"Pass {field.name}=..., or give the field a default."
            )
    return values


def equal(a: Any, b: Any, *, exact: bool = False, tensors_by_identity: bool = False) -> bool:
    """Whether two field values are the same. NaN equals NaN, and a tensor may be on any device.

    With `exact` the types must be the same too, and dataclasses are compared field by field,
    and registered values by their state.
    With `tensors_by_identity` no values are read: a tensor or an array equals only itself.
    """
    if a is b:
        return True
    if tensors_by_identity and (hasattr(a, "shape") or hasattr(b, "shape")):
        return False
    if isinstance(a, torch.Tensor) or isinstance(b, torch.Tensor):
        return isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor) and _equal_values(a, b)
    same_type = type(a) is type(b)
    if exact and not same_type:
        return False
    if exact and type(a) in registered_values.BY_CLASS:
        a, b = (registered_values.to_state(value, "A field")[1] for value in (a, b))
        return equal(a, b, exact=True, tensors_by_identity=tensors_by_identity)
    is_record = isinstance(a, list | tuple) or (exact and dataclasses.is_dataclass(a))
    if (same_type and is_record) or (isinstance(a, Mapping) and isinstance(b, Mapping)):
        ours, theirs = children(a), children(b)
        if ours is not None and theirs is not None:
            same = functools.partial(equal, exact=exact, tensors_by_identity=tensors_by_identity)
            return ours.keys() == theirs.keys() and all(same(ours[k], theirs[k]) for k in ours)
    # `==` would broadcast two arrays of different shapes, or raise.
    if hasattr(a, "all") and hasattr(b, "all") and getattr(a, "shape", 0) != getattr(b, "shape", 0):
        return False
    result = a == b
    return bool(result.all() if hasattr(result, "all") else result) or (a != a and b != b) is True


def _equal_values(a: torch.Tensor, b: torch.Tensor) -> bool:
    if (a.shape, a.dtype, a.is_meta) != (b.shape, b.dtype, b.is_meta):
        return False
    if a.is_meta:
        return True
    b = b.to(a.device)
    return torch.equal(a, b) or bool(((a == b) | ((a != a) & (b != b))).all())
