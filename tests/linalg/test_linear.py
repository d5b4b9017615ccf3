import pytest
import torch
from torch import nn

import subclasskit as sk
from tests.linalg.oracles import assert_same_gradients, plus_eye, randn


@pytest.mark.parametrize("blocks", [-1, 1, 2])
@pytest.mark.parametrize("colmajor", [False, True])
@pytest.mark.parametrize("batch", [(), (5,), (2, 5), (0,)])
@pytest.mark.parametrize("bias", [False, True])
def test_equals_the_dense_layer(blocks, colmajor, batch, bias):
    layer = sk.FlexiLinear(8, 6, bias, torch.float64, None, True, colmajor, blocks, "pow2")
    X, accum = randn(*batch, 8, grad=True), randn(*batch, 6, grad=True)
    weight = plus_eye(layer.weight)
    weight = torch.block_diag(*weight) if blocks > 0 else weight
    expected = 2 ** (X @ weight + accum + (layer.bias if bias else 0))
    result = layer(X, accum)
    assert (result.mT if colmajor and batch else result).is_contiguous()
    assert_same_gradients(result, expected, [X, accum, *layer.parameters()])


@pytest.mark.parametrize("blocks, shape", [(-1, (64, 512)), (0, (64, 512)), (4, (4, 16, 128))])
def test_is_initialised_like_linear_on_one_block(blocks, shape):
    layer = sk.FlexiLinear(64, 512, bias=True, num_subspaces=blocks)
    assert layer.weight.shape == shape
    for ours, theirs in zip(
        layer.parameters(), nn.Linear(shape[-2], 512).parameters(), strict=True
    ):
        assert ours.max().item() == pytest.approx(theirs.max().item(), rel=0.03)
        assert ours.min().item() == pytest.approx(theirs.min().item(), rel=0.03)


def test_a_module_as_activation_is_a_child():
    layer = sk.FlexiLinear(4, 4, num_subspaces=2, f_act=nn.PReLU(), device="meta").to("meta")
    assert list(layer.state_dict()) == ["weight", "f_act.weight"]
    assert layer(torch.empty(3, 4, device="meta")).shape == (3, 4)
    assert "bias=False, num_subspaces=2\n" in repr(layer)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"num_subspaces": 4}, "in_features=8, out_features=6, num_subspaces=4"),
        ({"num_subspaces": 3}, "divides 2"),
        ({"num_subspaces": 2.0}, "integers"),
        ({"in_features": -8}, "not negative"),
        ({"f_act": "swish"}, "'swish'"),
    ],
)
def test_bad_options(change, message):
    with pytest.raises(sk.SubclassError, match=message):
        sk.FlexiLinear(**{"in_features": 8, "out_features": 6} | change)


@pytest.mark.parametrize("accum", [torch.ones(5), torch.ones(3, 6).half()])
def test_bad_accum(accum):
    with pytest.raises(sk.SubclassError, match="accum"):
        sk.FlexiLinear(8, 6, bias=True)(torch.ones(3, 8), accum)
