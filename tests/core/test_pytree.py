import collections
import dataclasses
from typing import Any

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.fx.immutable_collections import immutable_list

from subclasskit._core.fields import equal
from subclasskit._core.pytree import map_tensors, tensors_by_path, tensors_in, tree_map

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Box:
    item: Any


class Output(dict):
    pass


LEAVES = st.one_of(st.none(), st.floats(), st.integers(0, 9).map(torch.tensor))
TREES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.lists(inner, max_size=3).map(immutable_list),
        st.builds(Pair, inner, inner),
        st.builds(Box, inner),
        st.dictionaries(st.sampled_from("ab"), inner),
        st.dictionaries(st.sampled_from("ab"), inner).map(Output),
    ),
)


@given(TREES)
def test_the_quick_walkers_agree_with_the_general_ones(tree):
    visited = []
    copied = map_tensors(lambda t: visited.append(t) or t.clone(), tree)
    general = list(map(id, tensors_by_path(tree).values()))
    assert list(map(id, visited)) == list(map(id, tensors_in(tree))) == general
    assert equal(copied, tree, exact=True)
    assert equal(copied, tree, exact=True, tensors_by_identity=True) == (not visited)
    assert equal(map_tensors(lambda t: t + 1, tree), tree, exact=True) == (not visited)


def test_a_container_that_holds_itself_is_entered_once():
    tree = Output(a=torch.ones(1))
    tree["self"] = tree
    assert len(tensors_in(tree)) == 1
    assert tree_map(torch.neg, tree)["a"] == -1


def test_only_exact_equality_tells_types_apart():
    assert equal([1], [1.0]) and not equal([1], [1.0], exact=True)


def test_an_object_whose_tensors_stay_is_not_copied():
    box = Box(torch.ones(1))
    assert map_tensors(lambda t: t, [box])[0] is box
