"""A kernel gets the strides, dtype and device that the wrapper shows."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import subclasskit as sk
from tests.samples import Tagged
from tests.wrappers.encoded.encodings import Halves


@sk.tensor
class Picked:
    stored: torch.Tensor
    how: str

    def materialize(self):
        if self.how == "gaps":
            return self.stored[..., 1::2]
        if self.how == "repeats":
            return self.stored[..., :1].expand(self.stored.shape)
        return self.stored


@torch.library.custom_op("test_strides::seen", mutates_args=())
def strides_seen(t: torch.Tensor) -> torch.Tensor:
    return torch.tensor(t.stride())


LAYOUTS = {
    "gaps": lambda: Picked(torch.randn(1, 2, 6, 16), "gaps"),
    "repeats": lambda: Picked(torch.randn(1, 2, 6, 8), "repeats"),
    "made contiguous": lambda: Halves.encode(torch.randn(1, 2, 8, 6).mT).contiguous(),
    "channels last": lambda: Halves.encode(torch.randn(1, 2, 6, 8)).to(
        memory_format=torch.channels_last
    ),
    "under a tag": lambda: Tagged(Picked(torch.randn(1, 2, 6, 16), "gaps"), "x"),
}


@pytest.mark.parametrize("make", LAYOUTS.values(), ids=LAYOUTS)
def test_attention_and_other_kernels_get_the_strides_shown(make):
    w, q = make(), torch.randn(1, 2, 6, 8)
    for t in (w, w.mT, w[0, 1], w[..., ::2]):
        assert tuple(strides_seen(t).tolist()) == t.stride() == sk.materialize(t).stride()
    dense = torch.tensor(w.tolist())
    wanted = (q @ dense.mT / 8**0.5).softmax(-1) @ dense
    assert_close(sk.materialize(F.scaled_dot_product_attention(q, w, w)), wanted)


def test_a_transposed_matrix_gets_the_strides_shown():
    w = Picked(torch.randn(3, 8), "gaps").t()
    assert tuple(strides_seen(w).tolist()) == w.stride() == (1, 4)


def test_nothing_is_copied_where_the_elements_already_lie_as_shown():
    for stored in (torch.randn(4, 3), torch.randn(3, 4).t(), torch.randn(1, 4).t()):
        w = Picked(stored, "whole")
        assert sk.materialize(w).data_ptr() == stored.data_ptr()
        assert sk.materialize(w).stride() == w.stride()
