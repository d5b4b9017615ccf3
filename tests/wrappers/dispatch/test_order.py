"""Which rule gets a call that several could take, and how often each is asked."""

import torch
import torch.nn.functional as F
from torch.testing import assert_close

import subclasskit as sk


def encoded_class():
    @sk.tensor
    class Halved:
        stored: torch.Tensor

        def materialize(self):
            return self.stored * 2

    return Halved


def test_a_rule_for_the_product_comes_before_another_operands_rule_for_linear():
    @sk.tensor
    class Marked:
        elem: torch.Tensor

    Halved, asked = encoded_class(), []
    Halved.implements(torch.mm)(lambda a, b: asked.append("mm") or NotImplemented)
    Marked.implements(F.linear)(lambda x, w, bias=None: asked.append("linear") or NotImplemented)
    x, w = torch.randn(2, 3), torch.randn(4, 3)
    assert_close(sk.materialize(torch.mm(Halved(x), Marked(w).t())), 2 * x @ w.t())
    assert asked[:2] == ["mm", "linear"]


def test_a_rule_that_declines_is_asked_once_before_another_librarys_class():
    class Foreign(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return (
                "foreign"
                if func is F.linear
                else super().__torch_function__(func, types, args, kwargs)
            )

    Halved, asked = encoded_class(), []
    Halved.implements(F.linear)(lambda x, w, bias=None: asked.append("linear") or NotImplemented)
    assert F.linear(Halved(torch.ones(2, 3)), torch.ones(4, 3).as_subclass(Foreign)) == "foreign"
    assert asked == ["linear"]
