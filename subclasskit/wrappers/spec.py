"""What is known about wrapper classes, as opposed to their instances: fields, hooks and rules."""

from __future__ import annotations

from typing import Any, Literal, get_args

import torch

from .._core.fields import Field
from .._core.protocols import OperatorRunner
from .._core.rules import RuleTable

Hook = Literal["encode", "encode_grad", "merge", "dispatch", "__post_init__"]
aten = torch.ops.aten

RULES = RuleTable()
LINEAR = aten.linear.default
# What `F.linear` is replaced by before dispatch sees it, with the position of the weight.
PRODUCTS = {id(aten.mm.default): 1, id(aten.addmm.default): 2, id(aten.bmm.default): 1}


class WrapperSpec:
    """The fields and hooks of one `@sk.tensor` class, and what dispatch has cached for it."""

    def __init__(self, cls: Any, fields: tuple[Field, ...], transparent: bool) -> None:
        self.cls = cls
        self.name: str = cls.__name__
        self.fields = fields
        self.names = tuple(field.name for field in fields)
        self.tensor_names = tuple(field.name for field in fields if field.is_tensor)
        self.static_names = tuple(field.name for field in fields if not field.is_tensor)
        self.transparent = transparent
        self.inner = self.tensor_names[0]
        # Whether `materialize` has been seen to return a value on another device than the fields'.
        self.changes_device = False

        self.hooks = frozenset(name for name in get_args(Hook) if hasattr(cls, name))
        self.runs_operators = issubclass(cls, OperatorRunner)
        self.has_rules = "dispatch" in self.hooks
        self.has_torch_function = False
        # The classes that this transparent class has been wrapped around.
        self.inner_specs: set[WrapperSpec] = set()
        # The steps of `dispatch/resolution.py` that apply, by an operator's id and by function.
        self.routes: dict[int, Any] = {}
        self.function_routes: dict[Any, Any] = {}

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
