"""The training tools on a model whose parameters live in flat buffers."""

import copy

import pytest
import torch

import subclasskit as sk
from tests.training.models import Net, adam, assert_same_weights, reused

pytestmark = pytest.mark.parametrize("leaf", ["members", "flat"])


def test_module_optimizer_gives_the_plain_weights(leaf):
    plain = Net(reused)
    flat = sk.FlattenParamsWrapper(copy.deepcopy(plain), leaf=leaf)
    ours, theirs = sk.ModuleOptimizer(flat, adam), adam(plain.parameters())
    for x in torch.randn(3, 2, 4):
        ours.backward(flat(x).square().mean())
        plain(x).square().mean().backward()
        theirs.step()
        theirs.zero_grad()
    assert_same_weights(flat, plain)


def test_a_clone_of_a_model_with_a_flattened_part(leaf):
    model = torch.nn.Sequential(sk.FlattenParamsWrapper(Net(reused), leaf=leaf))
    place = model[0].a.weight.data_ptr()
    clone = sk.module_clone(model)
    assert clone[0].a.weight is model[0].a.weight and clone[0].a is not model[0].a
    assert model[0].a.weight.data_ptr() == place


@pytest.mark.parametrize("by", ["reference", "copy", "deepcopy"])
@pytest.mark.parametrize("whole", [True, False])
def test_a_clone_leaves_the_original_in_its_buffer(leaf, by, whole):
    plain, x = Net(reused), torch.randn(2, 4)
    flat = sk.FlattenParamsWrapper(copy.deepcopy(plain), leaf=leaf)
    places = [param.data_ptr() for param in flat.parameters()]
    clone = sk.module_clone(flat if whole else flat.module, by=by)
    for model in (clone, plain):
        model(x).sum().backward()
    trained = clone if by == "deepcopy" else flat
    assert torch.equal(trained.a.weight.grad, plain.a.weight.grad)
    assert (flat.a.weight.grad is None) == (by == "deepcopy")
    assert isinstance(clone, sk.FlattenParamsWrapper) == (whole and by == "deepcopy")
    assert places == [param.data_ptr() for param in flat.parameters()]
    flat.flat_param0.data.zero_()
    assert not flat.a.weight.any()
    assert bool(clone.a.weight.any()) == (by != "reference")
