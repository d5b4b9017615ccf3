"""The rules of every wrapper class."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from ..._core.rules import RuleTable
from ..spec import WrapperSpec
from ..wrapper_base import iter_layers

aten = torch.ops.aten

RULES = RuleTable()
LINEAR = aten.linear.default
# What `F.linear` is replaced by before dispatch sees it, with the position of the weight.
PRODUCTS = {id(aten.mm.default): 1, id(aten.addmm.default): 2, id(aten.bmm.default): 1}


def has_rule(spec: WrapperSpec, key: object) -> bool:
    return spec.has_rules and any(issubclass(spec.cls, rule.classes) for rule in RULES.rules(key))


def has_rule_for_operator(spec: WrapperSpec, op: object) -> bool:
    """Like `has_rule`, but a rule for `F.linear` counts for the products that replace it."""
    return has_rule(spec, op) or (id(op) in PRODUCTS and has_rule(spec, LINEAR))


def any_layer_has_rule(tensors: Iterable[torch.Tensor], key: object) -> bool:
    return any(has_rule(layer._sk_spec, key) for t in tensors for layer in iter_layers(t))
