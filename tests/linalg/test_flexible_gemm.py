import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import forward_ad
from torch.testing import assert_close

import subclasskit as sk
from tests.linalg.oracles import (
    ACTIVATIONS,
    LAYOUTS,
    allocated_bytes,
    assert_same_gradients,
    bias_shapes,
    plus_eye,
    randn,
)

sizes = st.sampled_from([2, 3, 1, 0])


@st.composite
def products(draw, grad=False):
    """Operands of any shapes that fit, in any layout."""
    dtype = draw(st.sampled_from([torch.float64, torch.complex128]))
    batch, (m, k, n) = draw(st.lists(sizes, max_size=2)), draw(st.tuples(sizes, sizes, sizes))

    def make(*shape):
        return randn(*shape, dtype=dtype, layout=draw(LAYOUTS), grad=grad)

    X = make(*draw(bias_shapes(batch)), m, k) if draw(st.integers(0, 4)) < 4 else make(k)
    W = make(*draw(bias_shapes(batch)), k, n)
    bias = make(*draw(bias_shapes((X @ W).shape)))
    return X, W, draw(st.sampled_from([bias, None, 1.5]))


def matmul(X, W, bias):
    return X @ W if bias is None else X @ W + bias


def is_laid_out(t, colmajor):
    return (t.mT if colmajor and t.dim() > 1 else t).is_contiguous()


@given(products(grad=True), st.booleans())
def test_values_gradients_and_layout(inputs, colmajor):
    result = sk.flexible_gemm(*inputs, colmajor_output=colmajor)
    assert is_laid_out(result, colmajor)
    assert_same_gradients(result, matmul(*inputs), inputs)
    assert inputs[0].grad is None and inputs[1].grad is None


@given(products(), st.sampled_from(["contiguous", "transposed", "sliced"]), st.booleans())
def test_out_keeps_its_strides(inputs, layout, colmajor):
    expected = matmul(*inputs)
    out = randn(*expected.shape, dtype=expected.dtype, layout=layout).fill_(torch.nan)
    strides = out.stride()
    assert sk.flexible_gemm(*inputs, out, colmajor) is out
    assert out.stride() == strides
    assert_close(out, expected)


@pytest.mark.parametrize("alias", [0, 1, 2])
def test_out_may_be_an_operand(alias):
    inputs = [randn(40, 40) for _ in range(3)]
    expected = matmul(*inputs)
    assert_close(sk.flexible_gemm(*inputs, out=inputs[alias]), expected)


@pytest.mark.parametrize("f_act", [*ACTIVATIONS, torch.Tensor.contiguous])
@pytest.mark.parametrize("colmajor", [False, True])
def test_identities_and_activations(f_act, colmajor):
    X, W = randn(2, 3, 4, grad=True), randn(2, 4, 5, grad=True)
    options = {"X_identity": True, "W_identity": True, "colmajor_output": colmajor}
    expected = ACTIVATIONS.get(f_act, f_act)(plus_eye(X) @ plus_eye(W))
    result = sk.flexible_gemm(X, W, f_act=f_act, **options)
    assert is_laid_out(result, colmajor)
    assert_same_gradients(result, expected, [X, W])


@settings(max_examples=150)
@given(products(grad=True), st.booleans(), st.sampled_from(["X", "W", "XW"]), st.data())
def test_buffers_get_the_gradient_in_place_of_autograd(inputs, colmajor, buffered, data):
    named = {n: t for n, t in zip("XWb", inputs, strict=True) if isinstance(t, torch.Tensor)}
    layout = data.draw(st.sampled_from(["contiguous", "transposed", "sliced"]))
    buffers = {n: randn(*named[n].shape, dtype=named[n].dtype, layout=layout) for n in buffered}
    before = {n: buffer.clone() for n, buffer in buffers.items()}
    expected = matmul(*inputs)
    seed = torch.randn_like(expected)
    gradients = torch.autograd.grad(expected, list(named.values()), seed)

    result = sk.flexible_gemm(*inputs, None, colmajor, buffers.get("X"), buffers.get("W"))
    assert is_laid_out(result, colmajor)
    assert_close(result, expected)
    result.backward(seed)
    for (name, t), gradient in zip(named.items(), gradients, strict=True):
        if name in buffers:
            assert t.grad is None
            assert_close(buffers[name], before[name] + gradient)
        else:
            assert_close(t.grad, gradient)


@pytest.mark.parametrize("batches", [((), ()), ((3,), ()), ((3,), (3,)), ((), (3,))])
@pytest.mark.parametrize("colmajor", [False, True])
def test_buffers_need_no_temporary(batches, colmajor):
    X, W = (randn(*batch, 32, 32, grad=True) for batch in batches)

    def cost(*buffers):
        result = sk.flexible_gemm(X, W, None, None, colmajor, *buffers)
        seed = torch.randn_like(result)
        return allocated_bytes(lambda: result.backward(seed))

    assert cost(torch.zeros_like(X), torch.zeros_like(W)) == 0
    assert cost() >= X.nbytes + W.nbytes


def test_a_buffer_is_filled_though_nothing_requires_grad():
    X, W, Wgrad = randn(3, 4), randn(4, 4), torch.zeros(4, 4).double()
    hidden = sk.flexible_gemm(X, W, colmajor_output=True, Wgrad=Wgrad, W_identity=True).relu_()
    sk.flexible_gemm(hidden, W, Wgrad=Wgrad, f_act="gelu").sum().backward()
    assert not W.requires_grad
    gelu = ACTIVATIONS["gelu"]
    assert_close(Wgrad, torch.func.grad(lambda W: gelu((X @ plus_eye(W)).relu() @ W).sum())(W))


def test_the_buffer_may_be_the_operands_own_grad():
    X, W = randn(3, 4), randn(4, 5, grad=True)
    W.grad = torch.ones_like(W)
    (sk.flexible_gemm(X, W, Wgrad=W.grad).sum() + W.sum()).backward()
    assert_close(W.grad, 2 + X.sum(0)[:, None].expand(4, 5))


def test_buffers_under_autocast():
    X, W, bias = (randn(*s, dtype=torch.float32, grad=True) for s in [(3, 4), (4, 5), (5,)])
    Wgrad = torch.zeros_like(W)
    with torch.autocast(torch.get_default_device().type, torch.bfloat16):
        result, expected = sk.flexible_gemm(X, W, bias, Wgrad=Wgrad), torch.addmm(bias, X, W)
    assert_close(result, expected)
    result.sum().backward()
    assert W.grad is None
    assert_close((X.grad, Wgrad, bias.grad), torch.autograd.grad(expected.sum(), (X, W, bias)))


def test_buffers_refuse_a_second_derivative():
    X, W, Wgrad = randn(3, 4, grad=True), randn(4, 5), torch.zeros(4, 5).double()
    with pytest.raises(sk.SubclassError, match="create_graph"):
        torch.autograd.grad(sk.flexible_gemm(X, W, Wgrad=Wgrad).sum(), X, create_graph=True)
    assert not Wgrad.any()


def test_buffers_refuse_forward_mode_and_torch_func():
    X, W, Wgrad = randn(3, 4), randn(4, 5), randn(4, 5)

    def loss(W):
        return sk.flexible_gemm(X, W, Wgrad=Wgrad).sum()

    with forward_ad.dual_level(), pytest.raises(sk.SubclassError, match="forward mode"):
        loss(forward_ad.make_dual(W, W))
    with pytest.raises(sk.SubclassError, match="forward mode"):
        torch.func.grad(loss)(W)


def test_compiles_whole():
    inputs = randn(2, 3, 4, grad=True), randn(4, 5, grad=True), randn(5, grad=True)
    compiled = torch.compile(sk.flexible_gemm, backend="aot_eager", fullgraph=True)
    result = compiled(*inputs, colmajor_output=True)
    assert result.mT.is_contiguous()
    assert_same_gradients(result, matmul(*inputs), inputs)


def test_buffers_work_inside_a_compiled_function():
    X, W, Wgrad = randn(3, 4, grad=True), randn(4, 5, grad=True), torch.ones(4, 5).double()

    @torch.compile(backend="aot_eager")
    def loss(X):
        return sk.flexible_gemm(X.sin(), W, Wgrad=Wgrad).sum()

    loss(X).backward()
    assert W.grad is None
    assert_close((X.grad, Wgrad - 1), torch.autograd.grad((X.sin() @ W).sum(), (X, W)))


@pytest.mark.parametrize(
    "change, message",
    [
        ({"W": randn(2, 5, 5)}, r"\(2, 3, 4\) by W of shape \(2, 5, 5\)"),
        ({"W": randn(3, 4, 5)}, r"\(2, 3, 4\) by W of shape \(3, 4, 5\)"),
        ({"W": randn(4)}, r"W of shape \(4,\)"),
        ({"W": randn(4, 5).float()}, "W is torch.float32"),
        ({"bias": randn(3)}, r"\(3,\) to the result's \(2, 3, 5\)"),
        ({"f_act": 3}, "f_act=3"),
        ({"out": randn(3, 5)}, r"out has shape \(3, 5\)"),
        ({"out": randn(2, 3, 5), "bias": randn(5, grad=True)}, "bias requires grad"),
        ({"out": randn(2, 3, 5), "Wgrad": randn(4, 5)}, "out=, but was given Xgrad or Wgrad"),
        ({"Xgrad": randn(3, 4)}, r"Xgrad of shape \(3, 4\) for X of shape \(2, 3, 4\)"),
        ({"Wgrad": randn(4, 5).float()}, "Wgrad is torch.float32"),
        ({"Wgrad": randn(4, 5, grad=True)}, "Wgrad during backward, but it requires grad"),
        (dict(zip(["W", "Wgrad"], randn(4, 5).expand(2, 4, 5), strict=True)), "is W itself"),
        (dict.fromkeys(["X", "Wgrad"], randn(4, 4)) | {"W": randn(4, 4)}, "is X itself"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(sk.SubclassError, match=message):
        sk.flexible_gemm(**{"X": randn(2, 3, 4), "W": randn(4, 5)} | change)
