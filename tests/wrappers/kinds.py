"""The lossless wrappers that most tests run over, and a way to compare them with plain torch."""

import pytest
import torch

import subclasskit as sk
from tests.samples import Flipped, Tagged, Traced

KINDS = {
    "transparent": lambda t: Tagged(t, "x"),
    "encoded": Flipped.encode,
    "transparent-over-encoded": lambda t: Tagged(Flipped.encode(t), "x"),
    "encoded-over-transparent": lambda t: Flipped.encode(Tagged(t, "x")),
    "two-transparent": lambda t: Tagged(Traced(t), "x"),
}
MAIN = ["transparent", "encoded", "transparent-over-encoded"]

every_kind = pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
main_kinds = pytest.mark.parametrize("make", [KINDS[name] for name in MAIN], ids=MAIN)


def assert_same(ours, plain, **tolerances):
    """The dense values of a tensor, or of a sequence of them, are the plain ones."""
    if isinstance(plain, (list, tuple)):
        for a, b in zip(ours, plain, strict=True):
            assert_same(a, b, **tolerances)
    elif isinstance(plain, torch.Tensor):
        torch.testing.assert_close(sk.materialize(ours.detach()), plain.detach(), **tolerances)
    else:
        assert ours == plain


def leaves(make, *shape, dtype=torch.float32):
    """A wrapper and a plain tensor with one value, both requiring grad."""
    plain = torch.randn(*shape, dtype=dtype)
    return make(plain.clone()).requires_grad_(), plain.requires_grad_()
