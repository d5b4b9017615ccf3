"""What the rewrites ask about the nodes of a traced graph."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import GraphModule, Node

# These keep the elements in their row-major order.
RESHAPES = frozenset(
    ["view", "_unsafe_view", "reshape", "squeeze", "unsqueeze", "clone", "alias", "detach"]
)
MOVES = RESHAPES | {"expand", "permute", "cat", "slice", "select", "repeat"}
CAST, BITCAST = "convert_element_type", "bitcast"


def name_of(node: Node) -> str:
    """The operator's name without its namespace and overload. Only ATen's and prims' have one."""
    target: Any = node.target
    if getattr(target, "namespace", None) not in ("aten", "prims"):
        return ""
    return BITCAST if target is torch.ops.aten.view.dtype else target.overloadpacket.__name__


def meta(node: Any) -> torch.Tensor:
    """A fake tensor with the node's sizes, strides and dtype."""
    return node.meta["val"]


def is_tensor(arg: Any) -> bool:
    return isinstance(arg, Node) and isinstance(arg.meta.get("val"), torch.Tensor)


def is_pointwise(node: Node) -> bool:
    if name_of(node) == BITCAST:
        return meta(node).shape == meta(node.args[0]).shape
    tagged = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return is_tensor(node) and (tagged or name_of(node) == CAST)


def lookup_of(node: Any) -> tuple[Node, Node] | None:
    """The table and the index, if the node is `table[index]` with a table of one dimension."""
    if name_of(node) not in ("index", "_unsafe_index"):
        return None
    table, (index, *_) = node.args
    is_mask = index is not None and meta(index).dtype in (torch.bool, torch.uint8)
    return (table, index) if meta(table).dim() == 1 and not is_mask else None


def inputs_of(graph: GraphModule) -> list[Node]:
    return list(graph.graph.find_nodes(op="placeholder"))


def result_of(graph: GraphModule) -> Node:
    return graph.graph.output_node().all_input_nodes[0]
