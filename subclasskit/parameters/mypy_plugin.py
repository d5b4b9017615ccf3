"""A mypy plugin that gives each annotation its constructor, `Cls(data, requires_grad, **fields)`.

mypy ignores what a class decorator returns, and `dataclass_transform` cannot describe the two
arguments that come before the fields.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mypy import nodes, types
from mypy.plugin import ClassDefContext, Plugin
from mypy.plugins.common import add_method_to_class

from .. import _compat

_DECORATOR = "subclasskit.parameters.parameter.parameter"
_KEY = "subclasskit"
_FIELD_SPECIFIERS = ("dataclasses.field", "subclasskit._core.fields.field")


class AnnotationPlugin(Plugin):
    def get_class_decorator_hook_2(self, fullname: str) -> Callable[[ClassDefContext], bool] | None:
        return _add_constructor if fullname == _DECORATOR else None


def plugin(version: str) -> type[Plugin]:
    return AnnotationPlugin


def _add_constructor(ctx: ClassDefContext) -> bool:
    info = ctx.cls.info
    # Kept in the cache, from which a subclass in another module reads it.
    info.metadata[_KEY] = _own_fields(ctx.cls)
    kinds: dict[str, Any] = {}
    for base in reversed(info.mro):
        kinds.update(base.metadata.get(_KEY, {}))

    flag = types.UnionType([ctx.api.named_type("builtins.bool"), types.NoneType()])
    parameters: list[tuple[str, types.Type | None, nodes.ArgKind]] = [
        ("data", ctx.api.named_type(f"{_compat.TENSOR_MODULE}.Tensor"), nodes.ARG_OPT),
        ("requires_grad", flag, nodes.ARG_OPT),
    ]
    for name, kind in kinds.items():
        if kind != "derived":
            by_name = nodes.ARG_NAMED if kind == "required" else nodes.ARG_NAMED_OPT
            parameters.append((name, info[name].type, by_name))
    arguments = [nodes.Argument(nodes.Var(n, hint), hint, None, k) for n, hint, k in parameters]
    add_method_to_class(ctx.api, ctx.cls, "__init__", arguments, types.NoneType())
    return True


def _own_fields(cls: nodes.ClassDef) -> dict[str, str]:
    kinds = {}
    for statement in cls.defs.body:
        if isinstance(statement, nodes.AssignmentStmt) and statement.new_syntax:
            field = getattr(statement.lvalues[0], "node", None)
            if isinstance(field, nodes.Var) and not field.is_classvar and field.name != "_":
                kinds[field.name] = _kind(statement.rvalue)
    return kinds


def _kind(value: nodes.Expression) -> str:
    if isinstance(value, nodes.TempNode):
        return "required"
    if isinstance(value, nodes.CallExpr) and _fullname(value.callee) in _FIELD_SPECIFIERS:
        options = dict(zip(value.arg_names, value.args, strict=True))
        if _fullname(options.get("init")) == "builtins.False":
            return "derived"
        return "optional" if {"default", "default_factory"} & options.keys() else "required"
    return "optional"


def _fullname(expression: nodes.Expression | None) -> str | None:
    return expression.fullname if isinstance(expression, nodes.RefExpr) else None
