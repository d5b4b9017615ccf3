"""Rules see inside torch's Python functions, whether or not this torch can redispatch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import subclasskit as sk


@sk.tensor
class Uniform:
    elem: torch.Tensor


@Uniform.implements(F.softmax)
def _(input, dim=None):
    return Uniform(torch.full_like(input.elem, 1 / input.shape[dim]))


@pytest.fixture(params=["as it is", "without redispatch_function"], autouse=True)
def _torch_version(request, monkeypatch):
    if request.param != "as it is":
        monkeypatch.delattr(torch.overrides, "redispatch_function", raising=False)


@torch.no_grad()
def test_a_rule_fires_inside_attention():
    attention, x = nn.MultiheadAttention(8, 2), torch.randn(3, 2, 8)
    out, weights = attention(Uniform(x), x, x)
    values = F.linear(x, attention.in_proj_weight[16:], attention.in_proj_bias[16:])
    torch.testing.assert_close(sk.materialize(weights), torch.full((2, 3, 3), 1 / 3))
    expected = attention.out_proj(values.mean(0)).expand_as(x)
    torch.testing.assert_close(sk.materialize(out), expected)


@pytest.mark.parametrize(
    "call",
    [
        lambda t: F.max_pool1d(t, 2),
        lambda t: F.normalize(t),
        lambda t: torch.einsum("ij,kj", t, t),
        lambda t: torch.unique(t),
        lambda t: torch.split(t, 2, 1)[1],
        lambda t: torch.norm(t),
        lambda t: nn.init.constant_(t, 2.0),
        lambda t: 2 - t,
    ],
)
def test_a_function_with_no_rule_runs_as_on_a_plain_tensor(call):
    x = torch.randn(3, 4)
    torch.testing.assert_close(sk.materialize(call(Uniform(x.clone()))), call(x))
