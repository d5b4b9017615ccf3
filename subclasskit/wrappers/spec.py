"""What is known about wrapper classes, as opposed to their instances: fields, hooks and rules."""

from __future__ import annotations

import inspect
from typing import Any, ClassVar, Literal, get_args

import torch

from .._core.fields import Field
from .._core.protocols import OperatorRunner
from .._core.rules import RuleTable

Hook = Literal["encode", "encode_grad", "merge", "dispatch", "lift", "__post_init__"]
aten = torch.ops.aten

# Fields that only some classes have, and that the user never sees: an empty tensor for a wrapper
# that has no other, and the names of the fields whose values a state dict has left out.
ANCHOR, LEFT_OUT = "_sk_anchor", "_sk_left_out"
# A slice of a row-wise wrapper shows sliced fields, and has those of its base under this prefix.
BASE_PREFIX = "_sk_base_"

RULES = RuleTable()
LINEAR = aten.linear.default
# What `F.linear` is replaced by before dispatch sees it, with the position of the weight.
PRODUCTS = {id(aten.mm.default): 1, id(aten.addmm.default): 2, id(aten.bmm.default): 1}


def has_tensor_meta(cls: type, fields: tuple[Field, ...]) -> bool:
    """Whether `tensor_meta` may be the hook. A class is free to use the name for anything else."""
    member = inspect.getattr_static(cls, "tensor_meta", None)
    if not inspect.isfunction(member) or any(field.name == "tensor_meta" for field in fields):
        return False
    return hasattr(cls, "materialize") and len(inspect.signature(member).parameters) == 1


class WrapperSpec:
    """The fields and hooks of one `@sk.tensor` class, and what dispatch has cached for it."""

    # Until a propagating class is defined, no call spends time looking for companions.
    any_has_companions: ClassVar[bool] = False

    def __init__(
        self, cls: Any, fields: tuple[Field, ...], transparent: bool, rowwise: bool
    ) -> None:
        self.cls = cls
        self.name: str = cls.__name__
        self.fields = fields
        self.containers = {field.name: field.container for field in fields if field.container}
        self.keep_dtype = frozenset(field.name for field in fields if field.keep_dtype)
        self.non_persistent = tuple(field for field in fields if not field.persistent)
        self.has_tensor_meta = has_tensor_meta(cls, fields)
        # The hidden fields, with the values that they usually have.
        self.hidden: dict[str, Any] = {LEFT_OUT: ()} if self.non_persistent else {}
        if self.has_tensor_meta or any(f.is_tensor or f.container for f in self.non_persistent):
            self.hidden[ANCHOR] = None
        self.names = (*(field.name for field in fields), *self.hidden)
        single = {ANCHOR, *(field.name for field in fields if field.is_tensor)}
        self.tensor_names = tuple(name for name in self.names if name in single)
        # A container is among these, for its keys. Its items are found by `tensor_paths`.
        self.static_names = tuple(name for name in self.names if name not in single)
        self.tensor_holders = tuple(n for n in self.names if n in single or n in self.containers)
        self.transparent = transparent
        # A class is transparent, encoded or, if it has any of these, propagating.
        self.companions = tuple(field.name for field in fields if field.follows)
        self.encoded = not (transparent or self.companions)
        WrapperSpec.any_has_companions |= bool(self.companions)
        self.inner = self.tensor_holders[0]
        self.rowwise = rowwise
        self.shared_names = tuple(field.name for field in fields if field.shared)
        # Whether `materialize` has been seen to return a value on another device than the fields'.
        self.changes_device = False
        # Whether ranks that each write to a copy have to draw the same numbers as they encode.
        self.seeds_from_value = False
        # Whether an instance has been given a wrapper for a field.
        self.has_held_wrappers = False

        self.hooks = frozenset(name for name in get_args(Hook) if hasattr(cls, name))
        self.runs_operators = issubclass(cls, OperatorRunner)
        self.has_rules = "dispatch" in self.hooks
        self.has_torch_function = False
        # The classes that this transparent class has been wrapped around.
        self.inner_specs: set[WrapperSpec] = set()
        # The steps of `dispatch/resolution.py` that apply, by an operator's id and by function.
        self.routes: dict[int, Any] = {}
        self.function_routes: dict[Any, Any] = {}

    def field(self, name: str) -> Field:
        return self.fields[self.names.index(name)]

    def defines(self, hook: Hook) -> bool:
        """Whether the class has this hook. One that it lacked may have been assigned since."""
        return hook in self.hooks or hasattr(self.cls, hook)

    def has_rule(self, op: object) -> bool:
        """Whether the class has a rule for this operator overload or Python function."""
        return self.has_rules and any(issubclass(self.cls, r.classes) for r in RULES.rules(op))

    def has_rule_or_linear(self, op: object) -> bool:
        """Like `has_rule`, but a rule for `F.linear` counts for the products that replace it."""
        return self.has_rule(op) or (id(op) in PRODUCTS and self.has_rule(LINEAR))


SPECS: list[WrapperSpec] = []


def clear_routes() -> None:
    for spec in SPECS:
        spec.routes.clear()
        spec.function_routes.clear()


def enable_torch_function(spec: WrapperSpec) -> None:
    """Gives `__torch_function__` to a class, its subclasses and the classes wrapped around it.

    A class has none until it needs one, because torch calls it for every attribute read.
    """
    if not spec.has_torch_function:
        spec.has_torch_function = True
        spec.routes.clear()
        spec.cls.__torch_function__ = classmethod(spec.cls._sk_torch_function)
        for other in SPECS:
            if spec in other.inner_specs or issubclass(other.cls, spec.cls):
                enable_torch_function(other)
