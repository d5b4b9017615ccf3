"""Generated kernels in use. A build takes seconds, so the tests share a few classes and shapes."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import subclasskit as sk
from subclasskit.codegen import building
from subclasskit.formats import MXFP8, NF4, Int4, Int8

SHAPE = 256, 320
aten = torch.ops.aten


def close(got, wanted):
    """Within the rounding of a sum whose terms come in another order."""
    eps = 2e-2 if wanted.dtype == torch.bfloat16 else 1e-5
    assert_close(got, wanted, rtol=eps, atol=eps * wanted.abs().max().item())


@pytest.fixture
def w():
    return Int4.encode(torch.randn(SHAPE))


@pytest.fixture
def no_builds(monkeypatch):
    """Call it, and any later build or load from disk fails the test."""

    def key_of(*args):
        pytest.fail("a kernel was prepared")

    return lambda: monkeypatch.setattr(building, "key_of", key_of)


PRODUCTS = {
    "linear": lambda w, x, b: F.linear(x, w),
    "bias": lambda w, x, b: F.linear(x, w, b),
    "by name": lambda w, x, b: F.linear(x, weight=w, bias=b),
    "matmul": lambda w, x, b: x @ w.t(),
    "on the left": lambda w, x, b: w @ x.reshape(-1, SHAPE[1]).t(),
    "mv": lambda w, x, b: w @ x.reshape(-1, SHAPE[1])[0],
    "addmm": lambda w, x, b: torch.addmm(b, x.reshape(-1, SHAPE[1]), w.T),
    "addmm on the left": lambda w, x, b: torch.addmm(b[:, None], w, x.reshape(-1, SHAPE[1]).T),
    "strided": lambda w, x, b: F.linear(torch.stack([x, x], -1)[..., 1], w, b),
    "transposed batch": lambda w, x, b: F.linear(torch.stack([x, x]).movedim(0, -2), w),
    "Conv1D": lambda w, x, b: torch.addmm(x.flatten()[:320], x.reshape(-1, 320)[:, :256], w),
    "transposed on the left": lambda w, x, b: w.t() @ x.reshape(-1, 320)[:, :256].t(),
}


@pytest.mark.parametrize("batch", [(), (1,), (3,), (40,), (2, 1), (2, 3, 5)], ids=str)
@pytest.mark.parametrize("product", PRODUCTS.values(), ids=PRODUCTS)
@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
def test_each_spelling_of_a_product(w, product, batch, context):
    x, bias = torch.randn(*batch, SHAPE[1]), torch.randn(SHAPE[0])
    wanted = product(sk.materialize(w), x, bias)
    with context(), sk.strict():
        got = product(w, x, bias)
    close(got, wanted)
    assert type(got) is torch.Tensor and got.is_contiguous() == wanted.is_contiguous()


@pytest.mark.parametrize("rows", [1, 20])
def test_gradients(w, rows):
    def gradients(weight):
        torch.manual_seed(1)
        leaves = torch.randn(rows, SHAPE[1]), nn.Parameter(weight), torch.randn(SHAPE[0])
        F.linear(*[t.requires_grad_() for t in leaves]).square().sum().backward()
        return [t.grad for t in leaves]

    wanted = gradients(sk.materialize(w))
    with sk.strict():
        got = gradients(w)
    for pair in zip(got, wanted, strict=True):
        close(*pair)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_model_calls_the_kernel(backend):
    model = sk.wrap(nn.Sequential(nn.Linear(*SHAPE[::-1]), nn.Identity()), Int4.encode, "*weight")
    compiled = torch.compile(model.requires_grad_(False), fullgraph=True, backend=backend)
    for rows in (1, 5, 30):
        x = torch.randn(rows, SHAPE[1], requires_grad=True)
        wanted = F.linear(x, sk.materialize(model[0].weight), model[0].bias)
        with sk.strict():
            got = compiled(x)
        close(got, wanted)
        close(*[torch.autograd.grad(y, x, wanted)[0] for y in (got, wanted)])
    with torch.profiler.profile() as profile:
        compiled(x)
    assert "subclasskit::product" in {event.name for event in profile.events()}


@pytest.mark.parametrize("cls", [Int8, Int4, NF4, MXFP8])
def test_a_small_matrix_builds_nothing_and_is_no_fallback(cls, no_builds):
    no_builds()
    w, x, bias = cls.encode(torch.randn(64, 128)), torch.randn(3, 128), torch.randn(64)
    with sk.strict(), sk.fallbacks() as seen:
        got = F.linear(x, w, bias)
    assert torch.equal(got, F.linear(x, sk.materialize(w), bias)) and not seen
