"""A hook that is assigned after `@sk.tensor` has run works like one in the class body."""

import pytest
import torch
from torch.testing import assert_close

import subclasskit as sk


def test_encode_assigned_after_a_refused_write():
    @sk.tensor
    class Halved:
        stored: torch.Tensor

        def materialize(self):
            return self.stored * 2

    w = Halved(torch.ones(3))
    with pytest.raises(sk.SubclassError, match="cannot be written to"):
        w.add_(1)
    Halved.encode = classmethod(lambda cls, dense: cls(dense / 2))
    assert_close(w.add_(1).stored, torch.full((3,), 1.5))


def test_merge_post_init_and_dispatch_assigned_after_definition():
    @sk.tensor
    class Ranked:
        elem: torch.Tensor
        rank: int = 0

    seen = []
    Ranked.merge = lambda self, other: {"rank": max(self.rank, other.rank)}
    Ranked.__post_init__ = lambda self: seen.append(self.rank)
    Ranked.dispatch = classmethod(lambda cls, op, args, kwargs: seen.append(op) or NotImplemented)
    assert (Ranked(torch.ones(2), 1) + Ranked(torch.ones(2), 2)).rank == 2
    assert seen == [1, 2, torch.ops.aten.add.Tensor]


def test_a_replaced_materialize_is_refused_and_not_ignored():
    @sk.tensor
    class Doubled:
        stored: torch.Tensor

        def materialize(self):
            return self.stored * 2

    w = Doubled(torch.ones(3))
    Doubled.materialize = lambda self: self.stored * 3
    with pytest.raises(sk.SubclassError, match="materialize was replaced"):
        w + 1
