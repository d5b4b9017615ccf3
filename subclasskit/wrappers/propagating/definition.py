"""What a class with `sk.field(follows=True)` must look like, and what it is given."""

from __future__ import annotations

import inspect
from typing import Any

from ..._core.fields import Field
from ...errors import DefinitionError
from .per_field import per_field


def check_definition(cls: type, declared: tuple[Field, ...]) -> None:
    name = cls.__name__
    for field in declared:
        if field.follows and not field.is_tensor:
            raise DefinitionError(
                f"{name}.{field.name} has follows=True, but is not a tensor field.\n"
                "Declare it as torch.Tensor, or remove the option: results keep static fields."
            )
        if field.container:
            raise DefinitionError(
                f"{name}.{field.name} holds several tensors, but operators run on one value and "
                "its companions.\nGive each tensor a field of its own, with follows=True."
            )
    value, *companions = (field for field in declared if field.is_tensor)
    if hasattr(cls, "materialize"):
        first = next(field for field in declared if field.follows)
        raise DefinitionError(
            f"{name}.{first.name} has follows=True, but {name} has materialize, and the fields of "
            "an encoded wrapper do not go through operators.\nRemove one of the two, or nest a "
            "propagating wrapper and an encoded one."
        )
    if value.follows or value.keep_dtype:
        raise DefinitionError(
            f"{name}.{value.name} has {'follows' if value.follows else 'keep_dtype'}=True, but as "
            "the first tensor field it is the value.\nDeclare the value first, with no such "
            "option, and its companions after it."
        )
    for field in companions:
        if not field.follows:
            raise DefinitionError(
                f"{name}.{field.name} is neither the value nor a companion, so operators would "
                "leave it behind.\nDeclare it with sk.field(follows=True)."
            )
    for field in (value, *companions):
        if field.is_optional:
            raise DefinitionError(
                f"{name}.{field.name} may be None, but operators run on every field of a "
                f"propagating wrapper.\nDeclare it as torch.Tensor, and let {name}.lift supply "
                "the companions of a plain tensor."
            )
        if field.shared or not field.persistent:
            raise DefinitionError(
                f"{name}.{field.name} has {'shared=True' if field.shared else 'persistent=False'}, "
                "but every tensor of a propagating wrapper goes wherever its elements go.\n"
                "Remove the option."
            )
    _check_members(cls, declared)


def _check_members(cls: type, declared: tuple[Field, ...]) -> None:
    name = cls.__name__
    for field in declared:
        if field.name in ("lift", "per_field"):
            raise DefinitionError(
                f"The field {name}.{field.name} would hide the method `{field.name}` of a "
                "propagating wrapper.\nGive it another name."
            )
    if inspect.isfunction(inspect.getattr_static(cls, "lift", None)):
        raise DefinitionError(
            f"{name}.lift is an instance method, but is called for a tensor that is no {name}.\n"
            "Make it a classmethod: lift(cls, plain)."
        )
    if hasattr(cls, "encode_grad"):
        raise DefinitionError(
            f"{name} has encode_grad, which only an encoded wrapper is asked for.\n"
            "Remove it: the rules of the backward operators give the gradient its companions."
        )


def add_per_field(cls: Any) -> None:
    """Only a propagating class gets the method, as any other may use the name for its own ends."""
    if not hasattr(cls, "per_field"):
        cls.per_field = classmethod(per_field)
