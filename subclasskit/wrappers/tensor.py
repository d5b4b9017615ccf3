"""The `@sk.tensor` decorator."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, TypeVar, dataclass_transform, overload

import torch

from .. import _compat
from .._core import fields, registry
from ..errors import DefinitionError
from . import autograd
from .containers import ContainerAttribute
from .encoded.meta_inference import decode
from .encoded.rowwise_fields import check_declaration
from .encoded.rowwise_views import add_field_attributes
from .propagating.definition import add_per_field, check_definition
from .spec import SPECS, WrapperSpec, enable_torch_function, has_tensor_meta
from .state_dict import watch_modules
from .wrapper import Wrapper
from .wrapper_base import WrapperBase

C = TypeVar("C", bound=type)

_RESERVED = ("materialize", "encode", "reencode", "encode_grad", "merge", "dispatch", "implements")
_DERIVED = {
    "__dataclass_fields__": "Remove @dataclass: the fields work without it.",
    "__init__": "Use __post_init__, or a classmethod that calls cls(...).",
    "__new__": "Use __post_init__, or a classmethod that calls cls(...).",
    "__torch_dispatch__": "Write rules with @Cls.implements(op).",
    "__torch_function__": "Write rules with @Cls.implements(function).",
    "__slots__": "Remove it: torch cannot move a parameter that has slots.",
}


@overload
def tensor(cls: C, /) -> C: ...
@overload
def tensor(*, name: str | None = None, rowwise: bool | None = None) -> Callable[[C], C]: ...
@dataclass_transform(eq_default=False, field_specifiers=(dataclasses.field, fields.field))
def tensor(cls: Any = None, /, *, name: str | None = None, rowwise: bool | None = None) -> Any:
    """Defines a wrapper tensor from the class's fields.

    With one tensor field and no `materialize` it is transparent: operators run on that field and
    their results are wrapped again. With `materialize` it is encoded, and stands for the tensor
    which that returns. With fields of `sk.field(follows=True)` it is propagating: those go with the
    value through every operator. `name` is what checkpoints call the class; by default, its import
    path.

    `rowwise=True` declares that each vector along the last dimension is encoded alone, so that
    slices, lookups and writes touch only their rows. By default a subclass is as its parent.
    """
    if cls is None:
        return functools.partial(tensor, name=name, rowwise=rowwise)
    _check_class(cls)
    declared = fields.declared(cls, _RESERVED)
    encoded, propagating = hasattr(cls, "materialize"), any(field.follows for field in declared)
    transparent = not (encoded or propagating)
    _check_fields(cls, declared, transparent)
    if propagating:
        check_definition(cls, declared)
    if rowwise is None:
        rowwise = hasattr(cls, "_sk_spec") and cls._sk_spec.rowwise
    check_declaration(cls, declared, rowwise)

    made: Any = cls
    if not issubclass(cls, Wrapper):
        # The user's class stays as a base, so that `super()` in its methods keeps working.
        copied = {key: getattr(cls, key) for key in ("__module__", "__qualname__", "__doc__")}
        made = types.new_class(cls.__name__, (cls, Wrapper), exec_body=lambda ns: ns.update(copied))
    registry.add(made, "wrapper", name)
    for field in declared:
        if isinstance(vars(cls).get(field.name), dataclasses.Field):
            delattr(cls, field.name)
    if encoded and not hasattr(made.materialize, "_sk_public"):
        made.materialize = _public(made.materialize)
    if propagating:
        add_per_field(made)

    parents = [base._sk_spec for base in made.__mro__[1:] if "_sk_spec" in vars(base)]
    made._sk_fields = declared
    made.__signature__ = _signature(declared)
    made._sk_spec = spec = WrapperSpec(made, declared, transparent, rowwise)
    made._sk_names = () if spec.containers or rowwise else tuple(f.name for f in declared)
    for field_name in spec.containers:
        setattr(made, field_name, ContainerAttribute(field_name))
    if spec.non_persistent:
        watch_modules()
    if not (transparent or hasattr(made, "_sk_one_dtype")):
        # Only a class that may hold integer fields or round at random needs these global hooks.
        # Those that `import subclasskit` defines do neither, so importing it adds no hook.
        made._sk_prepare_export()
        made._sk_prepare_parallel()
    if rowwise:
        add_field_attributes(spec)
    spec.has_rules |= any(parent.has_rules for parent in parents)
    SPECS.append(spec)
    _compat.allow_foreach(made, like=torch.Tensor)
    if any(parent.has_torch_function for parent in parents):
        enable_torch_function(spec)
    return made


def _signature(declared: tuple[fields.Field, ...]) -> inspect.Signature:
    """What `help` and editors show for the constructor."""
    P = inspect.Parameter
    shown, after_default = [], False
    for field in declared:
        if field.init:
            default = ... if field.default is dataclasses.MISSING else field.default
            kind = P.KEYWORD_ONLY if field.kw_only else P.POSITIONAL_OR_KEYWORD
            # Python has no way to write a required argument after an optional one.
            optional = field.has_default or (after_default and not field.kw_only)
            after_default |= optional and not field.kw_only
            default = default if optional else P.empty
            shown.append(P(field.name, kind, default=default, annotation=field.type))
    return inspect.Signature(sorted(shown, key=lambda parameter: parameter.kind))


def _public(user: Callable[..., Any]) -> Callable[..., Any]:
    """The user's `materialize`, made differentiable and right for views and casts."""

    @functools.wraps(user)
    def materialize(self: WrapperBase) -> torch.Tensor:
        # A subclass's `materialize` is asking its parent's, through `super()`.
        if type(self).materialize is not materialize:  # type: ignore[attr-defined]
            return user(self)
        return decode(self) if self._sk_under_construction else autograd.decoded(self)

    materialize._sk_public = True  # type: ignore[attr-defined]
    return materialize


def _check_class(cls: Any) -> None:
    if not isinstance(cls, type):
        raise DefinitionError(
            f"@sk.tensor was applied to {cls!r}.\n"
            'Apply it to a class; a stable name is passed as @sk.tensor(name="...").'
        )
    if "_sk_spec" in vars(cls):
        raise DefinitionError(f"{cls.__name__} is a wrapper already.\nUse @sk.tensor once.")
    for base in cls.__mro__[1:]:
        ours = issubclass(base, WrapperBase) or any(base in spec.cls.__bases__ for spec in SPECS)
        if issubclass(base, torch.Tensor) and base is not torch.Tensor and not ours:
            raise DefinitionError(
                f"The wrapper {cls.__name__} derives from {base.__name__}.\n"
                "Derive from torch.Tensor or from nothing. To combine the two, nest one in the "
                "other, or put an annotation on an instance."
            )
    if sum(issubclass(base, WrapperBase) and base is not Wrapper for base in cls.__bases__) > 1:
        raise DefinitionError(
            f"{cls.__name__} derives from two wrappers.\nNest one in a field of the other instead."
        )
    for member, way_out in _DERIVED.items():
        if member in vars(cls):
            raise DefinitionError(f"{cls.__name__} defines {member}, which is derived.\n{way_out}")
    if not callable(getattr(cls, "materialize", decode)) or (
        hasattr(cls, "materialise") and not hasattr(cls, "materialize")
    ):
        raise DefinitionError(
            f"{cls.__name__}.materialize is not a method.\nDefine it as `def materialize(self):`."
        )
    if inspect.isfunction(inspect.getattr_static(cls, "encode", None)):
        raise DefinitionError(
            f"{cls.__name__}.encode is an instance method.\n"
            "Make it a classmethod, or name it reencode if it needs the old fields."
        )
    if hasattr(cls, "dispatch") and hasattr(cls, "materialize"):
        raise DefinitionError(
            f"{cls.__name__} has materialize, so its dispatch would never be called.\n"
            f"Keep one of the two, or write rules with @{cls.__name__}.implements(op)."
        )
    if inspect.isfunction(inspect.getattr_static(cls, "dispatch", None)):
        raise DefinitionError(
            f"{cls.__name__}.dispatch is an instance method, but a call may have several operands "
            "of the class.\nMake it a classmethod: dispatch(cls, op, args, kwargs)."
        )


def _check_field(cls: type, field: fields.Field, transparent: bool) -> None:
    name = f"{cls.__name__}.{field.name}"
    if field.mentions_tensor and not (field.is_tensor or field.container):
        raise DefinitionError(
            f"{name} has the type {field.type}, whose tensors a cast would miss.\nDeclare it as "
            "torch.Tensor, as one list, tuple or dict of those, or as either or None."
        )
    if field.container and transparent:
        raise DefinitionError(
            f"{name} is a container of tensors, which only an encoded wrapper can have.\n"
            "Define materialize(self) to return the tensor that the fields stand for."
        )
    if field.keep_dtype and not (field.is_tensor or field.container):
        raise DefinitionError(
            f"{name} has keep_dtype=True, but is a static field, which no cast changes.\n"
            "Remove keep_dtype=True, or declare it as torch.Tensor."
        )
    if transparent and field.is_tensor and (field.keep_dtype or not field.persistent):
        option = "keep_dtype=True" if field.keep_dtype else "persistent=False"
        raise DefinitionError(
            f"{name} has {option}, but with no materialize it is the wrapper's own value.\n"
            f"Remove {option}, or define materialize(self)."
        )


def _check_fields(cls: type, declared: tuple[fields.Field, ...], transparent: bool) -> None:
    name = cls.__name__
    tensors = [field for field in declared if field.is_tensor]
    for field in declared:
        _check_field(cls, field, transparent)
    if not (tensors or any(f.container for f in declared) or has_tensor_meta(cls, declared)):
        found = ", ".join(f"{f.name}: {getattr(f.type, '__name__', f.type)}" for f in declared)
        raise DefinitionError(
            f"{name} has no tensor field (its fields: {found or 'none'}).\n"
            "Declare one, such as `elem: torch.Tensor`, define materialize(self) and "
            "tensor_meta(self), or use @sk.parameter for data alone."
        )
    if not transparent:
        return
    if len(tensors) > 1:
        raise DefinitionError(
            f"{name} has several tensor fields ({', '.join(f.name for f in tensors)}) and no "
            "materialize.\nDefine materialize(self) to return the tensor that they stand for, or "
            "declare all but the first with sk.field(follows=True)."
        )
    if tensors[0].is_optional:
        raise DefinitionError(
            f"{name}.{tensors[0].name} may be None, but is all that operators have to run on.\n"
            "Declare it as torch.Tensor, or define materialize(self)."
        )
    for hook in ("encode", "encode_grad"):
        if hasattr(cls, hook):
            raise DefinitionError(
                f"{name} has {hook} but no materialize, so operators would run on "
                f"`{tensors[0].name}` as it is stored.\nDefine materialize(self) to decode it."
            )
