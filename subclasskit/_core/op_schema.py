"""Facts about an operator, read from its schema once and cached."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .. import _compat
from .pytree import tensors_in

Args = Sequence[Any]
Kwargs = Mapping[str, Any]

# These update their running statistics although their schemas declare no write.
_UPDATES_STATISTICS = frozenset(
    {
        "aten::native_batch_norm",
        "aten::cudnn_batch_norm",
        "aten::miopen_batch_norm",
        "aten::batch_norm_update_stats",
        "aten::batch_norm_gather_stats",
        "aten::batch_norm_gather_stats_with_counts",
    }
)

_SIMPLE = (
    *("add", "sub", "mul", "div", "neg", "sqrt", "lerp", "addcmul", "addcdiv", "mm", "addmm"),
    *("sum", "mean", "relu", "threshold_backward", "gelu", "gelu_backward"),
    *("native_layer_norm", "native_layer_norm_backward", "_softmax", "_softmax_backward_data"),
)

# torch's Python bindings reach these overloads with the same arguments, and without boxing them.
_BINDINGS: dict[str, Any] = {
    f"aten.{name}.{overload}": getattr(torch.Tensor, name)
    for overload, names in {
        "Tensor": "add add_ sub sub_ mul mul_ div div_",
        "default": "mm view t detach",
    }.items()
    for name in names.split()
}

_FOREACH_PREFIXES = (
    "aten::_foreach_",
    "aten::_amp_foreach_",
    "aten::_fused_ada",
    "aten::_fused_sgd",
)

# A schema gives the defaults of these types as integers.
_ENUM_DEFAULTS: dict[str, dict[int, Any]] = {
    "MemoryFormat": {0: torch.contiguous_format, 1: torch.preserve_format},
    "ScalarType": {4: torch.int64, 6: torch.float32},
    "Layout": {0: torch.strided},
}


def _default(argument: Any) -> Any:
    value = argument.default_value
    for kind, values in _ENUM_DEFAULTS.items():
        if type(value) is int and kind in str(argument.real_type):
            return values.get(value, value)
    return value


class OpSchema:
    """What dispatch needs to know about one operator overload. Get one from `schema_of`."""

    def __init__(self, op: _compat.OpOverload) -> None:
        parsed = _compat.function_schema(op)
        arguments = parsed.arguments
        self.op = op
        self.call = _compat.raw_call(op)
        # The same, for a call whose first argument is a plain tensor.
        self.call_plain = _BINDINGS.get(str(op), self.call)
        self.qualified_name: str = parsed.name
        self.name: str = parsed.name.partition("::")[2]
        self.decompose = _compat.composite_kernel(op)
        self.loop = _compat.foreach_slow_kernel(op)
        # These treat the tensors at one index of their lists apart from those at any other.
        self.is_foreach = parsed.name.startswith(_FOREACH_PREFIXES)

        self.names = tuple(a.name for a in arguments)
        self.types = tuple(str(a.type) for a in arguments)
        self.has_tensor_lists = any("List[" in kind and "Tensor" in kind for kind in self.types)
        self.list_sizes = tuple(a.N for a in arguments)
        self.positional = tuple(a.name for a in arguments if not a.kwarg_only)
        self.defaults = {a.name: _default(a) for a in arguments if a.has_default_value()}
        self.has_out = any(a.is_out for a in arguments)

        writes = [a for a in arguments if a.alias_info is not None and a.alias_info.is_write]
        # It only tells the allocator, and declares a write so that no compiler removes it.
        if parsed.name == "aten::record_stream":
            writes = []
        self.written = tuple(a.name for a in writes)
        self.updates_statistics = parsed.name in _UPDATES_STATISTICS
        self.changes_metadata = torch.Tag.inplace_view in op.tags
        self.is_view = not writes and any(r.alias_info is not None for r in parsed.returns)
        # Whether its kernel surely makes no lazily conjugated or negated tensor of its own, and
        # gives a strided result for strided operands.
        out_of_place = parsed.name.removeprefix("aten::").removesuffix("_")
        self.is_simple = self.is_view or out_of_place in _SIMPLE

        self.returns_tensors = any("Tensor" in str(r.type) for r in parsed.returns)
        self.returns_one_tensor = [str(r.type) for r in parsed.returns] == ["Tensor"]
        # For each result, the name of the argument that it hands back, if it is one.
        self.returned = tuple(self._handed_back(r.alias_info, writes) for r in parsed.returns)

    @staticmethod
    def _handed_back(alias: Any, writes: list[Any]) -> str | None:
        if alias is None or not alias.is_write:
            return None
        return next((a.name for a in writes if a.alias_info.before_set == alias.before_set), None)

    def get(self, name: str, args: Args, kwargs: Kwargs) -> Any:
        """The value of one argument in a call."""
        index = self.names.index(name)
        return args[index] if index < len(args) else kwargs.get(name, self.defaults.get(name))

    def filled(self, args: Args, kwargs: Kwargs) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The call with the defaults that torch leaves out put back."""
        rest = {n: kwargs[n] if n in kwargs else self.defaults[n] for n in self.names[len(args) :]}
        return (*args, *[rest.pop(n) for n in self.positional[len(args) :]]), rest

    def targets(self, args: Args, kwargs: Kwargs) -> list[torch.Tensor]:
        """The tensors that this call writes to."""
        names = self.written
        if self.updates_statistics and (
            "training" not in self.names or self.get("training", args, kwargs)
        ):
            names += ("running_mean", "running_var")
        return tensors_in(*[self.get(name, args, kwargs) for name in names]) if names else []


# Keyed by identity because an overload hashes in Python; its schema keeps it alive.
_SCHEMAS: dict[int, OpSchema] = {}


def schema_of(op: _compat.OpOverload) -> OpSchema:
    schema = _SCHEMAS.get(id(op))
    if schema is None:
        schema = _SCHEMAS[id(op)] = OpSchema(op)
    return schema


def overloads(target: object) -> tuple[_compat.OpOverload, ...] | None:
    """The overloads that `target` stands for, or None if it is not an operator.

    It may be an overload, a packet, a custom operator, one of torch's built-in functions or
    methods that is named after a packet, or a function whose `operator` attribute is any of those.
    """
    target = getattr(target, "operator", target) if inspect.isfunction(target) else target
    target = _compat.custom_overload(target) or packet_of_builtin(target) or target
    if isinstance(target, _compat.OpOverload):
        return (target,)
    if isinstance(target, _compat.OpOverloadPacket):
        every = (getattr(target, name) for name in target.overloads())
        return tuple(op for op in every if _compat.is_dispatched(op)) or None
    return None


def packet_of_builtin(function: object) -> _compat.OpOverloadPacket | None:
    """`aten.mm` for `torch.mm` and `Tensor.mm`; None for anything written in Python."""
    if type(function) is type(torch.Tensor.mm):
        ours = issubclass(torch.Tensor, function.__objclass__)  # type: ignore[attr-defined]
    else:
        module = getattr(function, "__module__", None) or ""
        ours = type(function) is type(torch.mm) and module.partition(".")[0] == "torch"
    packet = getattr(torch.ops.aten, getattr(function, "__name__", ""), None) if ours else None
    return packet if isinstance(packet, _compat.OpOverloadPacket) else None
