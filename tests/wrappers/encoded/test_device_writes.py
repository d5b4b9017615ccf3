"""Writes to an encoded wrapper on a device."""

import pytest
import torch
from torch import nn

import subclasskit as sk
from tests.device import DEVICE, host_syncs, needs_accelerator
from tests.wrappers.encoded.encodings import Grid, Halves, Rounded

pytestmark = needs_accelerator


@sk.tensor
class Offloaded:
    near: torch.Tensor
    far: torch.Tensor

    def materialize(self):
        return self.near + self.far.to(self.near.device)

    @classmethod
    def encode(cls, dense):
        return cls(dense / 2, dense / 2)


@pytest.mark.parametrize(
    "write",
    [
        torch.Tensor.copy_,
        torch.Tensor.set_,
        lambda w, value: setattr(w, "data", value),
        lambda w, value: torch.mul(value, 1, out=w),
    ],
)
def test_a_write_leaves_each_field_on_its_device(write):
    w, value = Offloaded(torch.ones(3).to(DEVICE), torch.ones(3)), torch.randn(3)
    write(w, value.to(DEVICE))
    assert (w.device, w.near.device, w.far.device.type) == (DEVICE, DEVICE, "cpu")
    assert torch.equal(sk.materialize(w).cpu(), value)


def test_only_the_first_step_waits():
    value = torch.randn(4, 8).to(DEVICE)
    p, q = nn.Parameter(Rounded.encode(value)), Halves.encode(value)
    optimizer = torch.optim.AdamW([p], lr=0.1)

    def step():
        p.grad = value
        optimizer.step()
        q.data = q.data * 0.5
        Halves.encode(value).add_(value.sin())

    step()
    with host_syncs() as seen:
        step()
    assert not seen


def test_a_discarded_update_warns():
    w = Grid.encode(torch.randn(8, 8).to(DEVICE))
    with pytest.warns(sk.SubclassWarning, match="discarded"):
        w += torch.randn(8, 8).to(DEVICE) * 1e-5
