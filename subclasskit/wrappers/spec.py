"""What is known about a wrapper class, as opposed to its instances."""

from __future__ import annotations

from typing import Any, Literal, get_args

from .._core.fields import Field
from .._core.protocols import OperatorRunner

Hook = Literal["encode", "encode_grad", "merge", "dispatch", "__post_init__"]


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
        spec.cls.__torch_function__ = classmethod(spec.cls._sk_on_functions)
        for other in SPECS:
            if spec in other.inner_specs or issubclass(other.cls, spec.cls):
                enable_torch_function(other)
