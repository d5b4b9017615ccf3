import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn.attention.flex_attention import flex_attention
from torch.testing import assert_close

import subclasskit as sk
from tests.modes.examples import aten, log, scaled_sin, shifted_sin

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


@pytest.fixture(autouse=True, scope="module")
def _fresh_compiler():
    # A hand-written mode in an earlier test may have left torch.cond uncaptured for good.
    torch.compiler.reset()


def choose(x):
    return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))


@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
def test_the_taken_branch_runs_under_every_mode_in_order(context):
    x = torch.rand(3)
    with context(), scaled_sin(), shifted_sin(), log(sink=(seen := [])):
        out = choose(x)
    assert_close(out, 2 * x.sin() + 1)
    assert seen.count(aten.sin.default) == 1
    assert aten.cos.default not in seen
    assert_close(choose(x), x.sin())


def test_cond_is_captured_once():
    x, frames = torch.rand(3), torch._dynamo.utils.counters["stats"]
    choose(x)
    before = frames["unique_graphs"]
    with scaled_sin():
        choose(x), choose(x)
    assert before > 0
    assert frames["unique_graphs"] == before


def weighted(x, w):
    return torch.cond(x.sum() > 0, lambda x: x.sin() * w, lambda x: x * w, (x,))


def test_backward_through_cond_reaches_what_the_branches_close_over():
    x, w = torch.rand(3, requires_grad=True), torch.rand(3, requires_grad=True)
    with scaled_sin():
        weighted(x, w).sum().backward()
    assert_close((x.grad, w.grad), (x.cos() * w, 2 * x.sin()))


def test_backward_through_cond_after_the_block_is_refused():
    x, w = torch.rand(3, requires_grad=True), torch.rand(3, requires_grad=True)
    with scaled_sin():
        loss = weighted(x, w).sum()
    with pytest.raises(sk.SubclassError, match="inside the block"):
        loss.backward()


def test_a_mode_inside_a_branch_of_a_constant_cond():
    x = torch.rand(3)
    assert_close(torch.cond(True, scaled_sin()(torch.sin), torch.cos, (x,)), 2 * x.sin())


def test_cond_on_fake_tensors():
    with FakeTensorMode(), log(sink=(seen := [])):
        out = choose(torch.rand(3))
    assert out.shape == (3,)
    assert {aten.sin.default, aten.cos.default} <= set(seen)


def test_while_loop():
    from torch._higher_order_ops import while_loop

    x = torch.rand(2)
    with scaled_sin():
        _, out = while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, x.sin()), (torch.tensor(0), x))
    assert_close(out, 2 * (2 * x.sin()).sin())


def test_flex_attention_shows_its_products_and_its_score_function():
    q, k, v = torch.randn(3, 1, 2, 4, 8)
    bias = torch.randn(4)
    with scaled_sin(), log(sink=(seen := [])):
        out = flex_attention(q, k, v, lambda score, b, h, i, j: score.sin() + bias[j])
    assert_close(out, (2 * (q @ k.mT / 8**0.5).sin() + bias).softmax(-1) @ v)
    assert seen.count(aten.bmm.default) == 2
