"""The steps below autograd that are neither a rule nor particular to encoded wrappers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ... import _compat
from ..._core.op_schema import Args, Kwargs, OpSchema
from ..._core.pytree import map_tensors, tensors_in
from ...errors import DispatchError
from .. import transparent
from ..spec import WrapperSpec
from ..wrapper_base import WrapperBase, is_encoded, is_wrapper, static_fields, unwrap_transparent
from .rule_call import operator_rule
from .rule_table import any_layer_has_rule

Tensor = torch.Tensor
Run = Callable[[WrapperSpec, OpSchema, Args, Kwargs], Any]


def is_metadata(spec: WrapperSpec, schema: OpSchema) -> bool:
    names = ("aten::is_same_size", "aten::_has_compatible_shallow_copy_type", "aten::set_")
    return schema.qualified_name in names


def metadata(spec: WrapperSpec, schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    """Answers the operators that read no values, and refuses a wrapper's storage as a source."""
    if schema.name == "is_same_size":
        return args[0].shape == args[1].shape
    if schema.name != "set_":
        # `plain.data = wrapper` asks this, but only below autograd does the question get here.
        return is_wrapper(args[0]) or not is_encoded(unwrap_transparent(args[1]))
    if "Storage" in schema.types:
        try:
            args[1].data_ptr()
        except RuntimeError as error:
            raise DispatchError(
                f"{schema.op} was given the storage of a wrapper, which holds no data.\n"
                "Pass the wrapper itself, or the storage of one of its fields."
            ) from error
    return NotImplemented


def decompose(spec: WrapperSpec, schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    """Runs a composite operator as the operators that it is made of, as autograd would have."""
    # It stays in one piece for an inner rule, unless the outer class has rules for the parts.
    passes_on = spec.transparent and not (spec.has_rules or schema.is_view)
    if passes_on and any_layer_has_rule(tensors_in(args, kwargs), schema.op):
        return NotImplemented
    return schema.decompose(*args, **kwargs)  # type: ignore[misc]


def outermost(run: Run) -> Run:
    """`run`, with its class moved outermost on each operand, and the results' layers sorted."""

    def step(spec: WrapperSpec, schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
        operands = tensors_in(args, kwargs)
        if not (schema.changes_metadata or schema.has_out):
            args, kwargs = map_tensors(
                lambda t: transparent.move_outermost(t, spec), (args, kwargs)
            )
        out = run(spec, schema, args, kwargs)
        if out is NotImplemented:
            return out
        if not schema.written:
            return map_tensors(transparent.sort_layers, out)
        originals = dict(zip(map(id, tensors_in(args, kwargs)), operands, strict=True))
        return map_tensors(lambda t: originals.get(id(t), t), out)

    return step


def foreach_in_place(spec: WrapperSpec, schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    """An optimizer's step, in one pass if its wrappers are all alike and around plain tensors."""
    first, unwrapped = None, []
    for arg in args:
        if isinstance(arg, (list, tuple)):
            arg = list(arg)
            for index, t in enumerate(arg):
                if isinstance(t, WrapperBase):
                    state = t.__dict__
                    first = first or state
                    if t._sk_spec is not spec or type(state[spec.inner]) is not Tensor:
                        return NotImplemented
                    for name in spec.static_names:
                        if state[name] is not first[name]:
                            return NotImplemented
                    arg[index] = state[spec.inner]
        unwrapped.append(arg)
    if any(map(is_wrapper, (*args, *kwargs.values()))):
        return NotImplemented
    with _compat.enable_conj_neg_keys():
        return schema.call(*unwrapped, **kwargs)


def split_foreach(spec: WrapperSpec, schema: OpSchema, args: Args, kwargs: Kwargs) -> Any:
    """Splits a foreach or fused operator, so that each tensor meets its own rules and fields.

    That also keeps no more than one dense copy alive. NotImplemented leaves it in one piece.
    """
    wrappers = list(filter(is_wrapper, tensors_in(args, kwargs)))
    spec, statics = wrappers[0]._sk_spec, static_fields(wrappers[0])
    if any_layer_has_rule(wrappers, schema.op):
        out = NotImplemented if spec.transparent else operator_rule(spec, schema, args, kwargs)
        if out is not NotImplemented or spec.transparent:
            return out
    lists = [arg for arg in args if isinstance(arg, (list, tuple)) and arg]
    alike = spec.transparent and not spec.has_rules
    alike = alike and all(
        w._sk_spec is spec and all(w.__dict__[name] is value for name, value in statics.items())
        for w in wrappers
    )
    # A result for a plain tensor in the list must stay plain.
    if alike and (schema.written or all(isinstance(t, WrapperBase) for t in lists[0])):
        return NotImplemented
    if schema.loop is not None:
        return schema.loop(*args, **kwargs)
    if len(lists[0]) == 1 or schema.returned:
        return NotImplemented
    for index in range(len(lists[0])):
        one = [arg[index : index + 1] if isinstance(arg, (list, tuple)) else arg for arg in args]
        schema.call(*one, **kwargs)
    return None
