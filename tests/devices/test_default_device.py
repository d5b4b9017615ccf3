"""A listed file that names no device really runs on the device under test."""

import pytest
import torch
from torch import nn

from tests.device import DEVICE
from tests.samples import Int8

CONSTANT = torch.ones(2)


@pytest.fixture
def layer():
    return nn.Linear(2, 2)


def test_constants_fixtures_and_new_tensors_are_on_the_device(layer):
    seeded = torch.randn(2, generator=torch.Generator(), requires_grad=True)
    wrapper = Int8.encode(torch.randn(2, 2))
    layer(CONSTANT + seeded).sum().backward()
    made = [CONSTANT, torch.tensor([1.0]), seeded.grad, layer.weight.grad, wrapper, wrapper.codes]
    assert [t.device for t in made] == [DEVICE] * len(made)


def test_a_device_that_the_package_forgets_is_not_supplied():
    made = eval("torch.zeros(2)", {"torch": torch, "__name__": "subclasskit.flat"})
    assert made.device.type == "cpu"


def test_a_device_that_the_test_names_is_kept():
    with torch.device("meta"):
        assert torch.ones(2).is_meta
    assert torch.ones(2, device="cpu").is_cpu
    assert torch.ones(2).device == DEVICE
