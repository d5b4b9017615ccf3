import itertools
import shutil
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import subclasskit as sk
from tests.linalg.oracles import (
    ACTIVATIONS,
    LAYOUTS,
    allocated_bytes,
    assert_same_gradients,
    bias_shapes,
    dense_addmm,
    plus_eye,
    randn,
)

ADDMM = sk.block_diag_addmm.operator
OUTER = torch.ops.subclasskit.block_diag_outer.default
DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]
sizes = st.sampled_from([2, 3, 1, 0])


def operands(**options):
    return randn(6, **options), randn(4, 8, **options), randn(2, 4, 3, **options)


class Log(TorchDispatchMode):
    def __init__(self):
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.append(op)
        return op(*args, **(kwargs or {}))


@given(st.data(), st.lists(sizes, max_size=3), sizes, sizes, sizes)
def test_values_and_gradients_equal_the_dense_product(data, batch, blocks, k, n):
    dtype = data.draw(st.sampled_from([torch.float64, torch.complex128]))

    def make(*shape):
        return randn(*shape, dtype=dtype, layout=data.draw(LAYOUTS), grad=data.draw(st.booleans()))

    X, W = make(*batch, blocks * k), make(blocks, k, n)
    bias = make(*data.draw(bias_shapes((*batch, blocks * n))))
    bias = data.draw(st.sampled_from([bias, None, 1.5]))
    result = sk.block_diag_addmm(bias, X, W)
    assert result.is_contiguous()
    assert_same_gradients(result, dense_addmm(bias, X, W), [bias, X, W])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "rows, blocks, k, n",
    [(520, 32, 4, 4), (500, 37, 3, 2), (8200, 2, 1, 1), (600, 101, 2, 3), (1400, 3, 40, 70)],
    ids=["merged", "merged with a rest", "merged into one", "merged and in bands", "wide in bands"],
)
def test_every_kernel(device, rows, blocks, k, n):
    biases = [None, (), (blocks * n,), (rows, 1), (rows, blocks * n), (2, 1, blocks * n)]
    layouts = itertools.cycle(["contiguous", "transposed", "sliced", "expanded"])
    for shape, layout in zip(biases, layouts, strict=False):
        batch = (2, rows // 2) if shape and len(shape) == 3 else (rows,)
        X = randn(*batch, blocks * k, layout=layout, grad=True).to(device)
        W = randn(blocks, k, n, layout=layout, grad=True).to(device)
        bias = None if shape is None else randn(*shape, grad=True).to(device)
        result = sk.block_diag_addmm(bias, X, W)
        assert_same_gradients(result, dense_addmm(bias, X, W), [bias, X, W])


@pytest.mark.parametrize(
    "blocks, k, n",
    [(342, 3, 3), (1024, 1, 1), (256, 4, 4), (15, 20, 70), (1, 1, 1024), (64, 5, 16)],
)
def test_large_float32_products_are_exact_and_keep_blocks_apart(blocks, k, n):
    def by_blocks(bias, X, W):
        return torch.einsum("...bk,bkn->...bn", X.unflatten(-1, (blocks, k)), W).flatten(-2) + bias

    def integers(*shape):
        return torch.randint(-3, 4, shape).float()

    X, W, grad = integers(2, 257, blocks * k), integers(blocks, k, n), integers(2, 257, blocks * n)
    X[0, 5, k - 1], X[1, 7, -k], W[blocks // 2, 0, 0] = torch.inf, torch.nan, torch.inf
    for bias in (integers(blocks * n, 2)[:, 0], integers(257, 1)):
        inputs = [t.requires_grad_() for t in (bias, X, W)]
        results = [product(*inputs).mul_(2) for product in (sk.block_diag_addmm, by_blocks)]
        assert results[0].is_contiguous()
        outcomes = [(result, *torch.autograd.grad(result, inputs, grad)) for result in results]
        assert_close(*outcomes, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.int64, torch.bfloat16, torch.float16, torch.complex64])
@pytest.mark.parametrize("rows", [3, 3000])
def test_other_dtypes_are_exact_on_small_integers(dtype, rows):
    bias, X, W = (torch.randint(-3, 4, s).float() for s in [(60,), (rows, 40), (20, 2, 3)])
    result = sk.block_diag_addmm(bias.to(dtype), X.to(dtype), W.to(dtype))
    assert torch.equal(result, dense_addmm(bias, X, W).to(dtype))


@pytest.mark.parametrize("rows", [2, 1000])
@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
@pytest.mark.parametrize("where", ["X", "W", "grad"])
def test_a_non_finite_value_stays_in_its_block(rows, poison, where):
    t = {"X": randn(rows, 64), "W": randn(32, 2, 2), "grad": randn(rows, 64)}
    t[where].view(-1)[5] = poison
    X, W = t["X"].requires_grad_(), t["W"].requires_grad_()
    result = sk.block_diag_addmm(None, X, W)
    expected = torch.cat([x @ w for x, w in zip(X.split(2, 1), W, strict=True)], 1)
    assert_close(
        (result, *torch.autograd.grad(result, (X, W), t["grad"])),
        (expected, *torch.autograd.grad(expected, (X, W), t["grad"])),
        equal_nan=True,
    )


@pytest.mark.parametrize("f_act", ACTIVATIONS)
@pytest.mark.parametrize("X_identity, W_identity", [(True, False), (False, True), (True, True)])
def test_identities_and_activations(f_act, X_identity, W_identity):
    inputs = bias, X, W = operands(grad=True)
    before = [t.detach().clone() for t in inputs]
    result = sk.block_diag_addmm(*inputs, X_identity=X_identity, W_identity=W_identity, f_act=f_act)
    assert_close(list(inputs), before, rtol=0, atol=0)
    X, W = plus_eye(X) if X_identity else X, plus_eye(W) if W_identity else W
    assert_same_gradients(result, ACTIVATIONS[f_act](dense_addmm(bias, X, W)), inputs)


@pytest.mark.parametrize("layout", ["contiguous", "transposed", "sliced", "empty"])
@pytest.mark.parametrize("f_act", [None, "relu"])
def test_out(layout, f_act):
    row, X, W = operands()
    for bias in (row, 2, None):
        out = randn(0) if layout == "empty" else randn(4, 6, layout=layout).fill_(torch.nan)
        assert sk.block_diag_addmm(bias, X, W, out, f_act=f_act) is out
        assert_close(out, ACTIVATIONS[f_act](dense_addmm(bias, X, W)))


@pytest.mark.parametrize("alias", [0, 1])
def test_out_may_be_an_operand(alias):
    inputs = randn(2100, 80), randn(2100, 80), randn(2, 40, 40)
    expected = dense_addmm(*inputs)
    assert_close(sk.block_diag_addmm(*inputs, out=inputs[alias]), expected)


def test_the_result_can_be_changed_in_place():
    inputs = randn(2, 1, 6, grad=True), randn(2, 4, 8, grad=True), randn(2, 4, 3, grad=True)
    result = sk.block_diag_addmm(*inputs, f_act=torch.relu_)
    assert_same_gradients(result, dense_addmm(*inputs).relu(), inputs)


def test_out_needs_no_temporary():
    bias, X, W, out = randn(80), randn(2100, 80), randn(2, 40, 40), randn(2100, 80)
    assert allocated_bytes(lambda: sk.block_diag_addmm(bias, X, W)) >= out.nbytes
    assert allocated_bytes(lambda: sk.block_diag_addmm(bias, X, W, out)) < out.nbytes / 10


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_gradcheck(dtype):
    inputs = [randn(*shape, dtype=dtype, grad=True) for shape in [(2, 1), (2, 4), (2, 2, 1)]]
    options = {"check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(ADDMM, inputs, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(ADDMM, inputs, check_fwd_over_rev=True, **options)


@pytest.mark.parametrize("inner", [torch.func.jacfwd, torch.func.jacrev])
@pytest.mark.parametrize("outer", [torch.func.jacfwd, torch.func.jacrev])
def test_second_derivatives_by_torch_func(outer, inner):
    def second(product):
        first = inner(lambda *args: product(*args).sin().sum(), (0, 1, 2))
        return outer(first, (0, 1, 2))(*inputs)

    inputs = operands()
    assert_close(second(sk.block_diag_addmm), second(dense_addmm))


@pytest.mark.parametrize("bias_shape", [(), (6,), (4, 1)])
def test_vmap_over_any_inputs_runs_one_product(bias_shape):
    shapes = [bias_shape, (4, 8), (2, 4, 3)]
    for dims in list(itertools.product([None, 0, -1], repeat=3))[1:]:
        inputs = [
            randn(*shape) if dim is None else randn(5, *shape).movedim(0, dim)
            for shape, dim in zip(shapes, dims, strict=True)
        ]
        with Log() as log:
            result = torch.vmap(sk.block_diag_addmm, dims)(*inputs)
        assert log.ops.count(ADDMM) == 1
        assert_close(result, torch.vmap(dense_addmm, dims)(*inputs))


def test_a_mode_sees_one_operator_and_two_in_backward():
    inputs = operands(grad=True)
    with Log() as forward:
        result = sk.block_diag_addmm(*inputs)
    with Log() as backward:
        result.sum().backward()
    out = randn(4, 6)
    with torch.no_grad(), Log() as written:
        sk.block_diag_addmm(*inputs, out)
    with torch.inference_mode(), Log() as inference:
        sk.block_diag_addmm(*inputs)
    assert forward.ops == inference.ops == [ADDMM]
    assert written.ops == [ADDMM, torch.ops.aten.copy_.default]
    assert [op for op in backward.ops if op.namespace == "subclasskit"] == [ADDMM, OUTER]


def test_a_frozen_weight_keeps_no_input():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape), lambda t: t):
        sk.block_diag_addmm(None, randn(4, 8, grad=True), randn(2, 4, 3))
    assert saved == [(2, 4, 3)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(device, dtype):
    bias, X, W = (t.to(device).requires_grad_() for t in operands(dtype=torch.float32))
    with torch.autocast(device, dtype):
        result = sk.block_diag_addmm(bias, X.to(dtype), W)
        mapped = torch.vmap(sk.block_diag_addmm, (None, None, 0))(bias, X, W[None])
        assert sk.block_diag_addmm(None, X.double(), W.double()).dtype == torch.float64
    expected = sk.block_diag_addmm(bias.to(dtype), X.to(dtype), W.to(dtype))
    assert_close(mapped[0], expected)
    assert_same_gradients(result, expected, [bias, X, W])


def test_flops_count_the_blocks_only():
    inputs = operands(grad=True)
    with FlopCounterMode(display=False) as counter:
        result = sk.block_diag_addmm(*inputs)
        assert counter.get_total_flops() == 2 * 4 * (2 * 4 * 3)
        result.sum().backward()
    assert counter.get_total_flops() == 3 * 2 * 4 * (2 * 4 * 3)


def test_eager_use_imports_nothing_slow_and_a_later_counter_has_the_formula():
    script = """
import sys, torch, subclasskit as sk
X, W = torch.ones(2, 4), torch.ones(2, 2, 2, requires_grad=True)
sk.block_diag_addmm(X, X, W, W_identity=True).sum().backward()
sk.flexible_gemm(X[:, :2], W, 1.0, colmajor_output=True).sum().backward()
print([m for m in ("torch._dynamo", "sympy", "torch.utils.flop_counter") if m in sys.modules])
from torch.utils.flop_counter import FlopCounterMode
with torch.inference_mode(), FlopCounterMode(display=False) as counter:
    torch.ops.subclasskit.block_diag_addmm(None, X, W)
print(counter.get_total_flops())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.split() == ["[]", "32"], done.stderr


def test_opcheck():
    torch.library.opcheck(ADDMM, operands(grad=True, layout="transposed"))
    torch.library.opcheck(OUTER, (randn(2, 3, 8, grad=True), randn(2, 3, 6, grad=True), 4, 3))


def test_one_graph_serves_every_shape():
    def fn(bias, X, W):
        return sk.block_diag_addmm(bias, X, W, W_identity=True, f_act="gelu")

    compiled = torch.compile(fn, backend="aot_eager", fullgraph=True, dynamic=True)
    for step, (rows, blocks, k, n) in enumerate([(5, 2, 4, 3), (11, 3, 5, 7)]):
        inputs = [randn(*s, grad=True) for s in [(blocks * n,), (rows, blocks * k), (blocks, k, n)]]
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            assert_same_gradients(compiled(*inputs), fn(*inputs), inputs)


@pytest.mark.skipif(not shutil.which("g++"), reason="inductor needs a C++ compiler")
def test_inductor_writes_out_narrow_blocks_and_calls_the_kernel_for_wide_ones():
    def integers(*shape, dtype=torch.float32):
        return torch.randint(-3, 4, shape).to(dtype)

    def fn(cases):
        return [sk.block_diag_addmm(bias, X * 2, W.mT) for bias, X, W in cases]

    cases = [
        (integers(15), integers(2, 7, 18), integers(3, 5, 6)),
        (integers(7, 1), integers(8, 7).t(), integers(4, 1, 2)),
        (None, integers(4, dtype=torch.bfloat16), integers(2, 3, 2, dtype=torch.bfloat16)),
        (integers(6), integers(7, 34), integers(2, 3, 17)),
    ]
    cases[0][1][0, 0, 0] = torch.inf
    torch._dynamo.mark_dynamic(cases[0][1], 1)
    inputs = [t.requires_grad_() for t in cases[0]]
    outcomes = []
    for each in (torch.compile(fn, fullgraph=True), fn):
        results = each(cases)
        assert all(result.is_contiguous() for result in results)
        outcomes.append((results, torch.autograd.grad(results[0], inputs, torch.ones(2, 7, 15))))
        if each is not fn:
            with torch.profiler.profile() as profile:
                each(cases)
    assert_close(*outcomes, rtol=0, atol=0, equal_nan=True)
    assert [event.name for event in profile.events()].count(ADDMM.name()) == 1


def test_out_and_a_number_compile():
    _, X, W = operands()
    out = randn(4, 6)
    torch.compile(sk.block_diag_addmm, backend="aot_eager", fullgraph=True)(0.5, X, W, out)
    assert_close(out, dense_addmm(0.5, X, W))


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_the_operator(strict):
    layer = sk.FlexiLinear(8, 6, bias=True, num_subspaces=2, f_act="silu")
    dynamic = [{0: torch.export.Dim("rows")}]
    program = torch.export.export(
        layer, (torch.randn(4, 8),), dynamic_shapes=dynamic, strict=strict
    )
    assert ADDMM in [node.target for node in program.graph.nodes]
    X = torch.randn(9, 8)
    assert_close(program.module()(X), layer(X))


@pytest.mark.parametrize(
    "change, message",
    [
        ({"X": randn(4, 7)}, r"\(4, 7\).*\(2, 4, 3\)"),
        ({"X": randn()}, r"X of shape \(\)"),
        ({"X": [1.0]}, "tensor for X, but got list"),
        ({"X": randn(4, 8).to_sparse()}, "X is torch.sparse_coo"),
        ({"W": randn(8, 6)}, r"\(blocks, k, n\), but got \(8, 6\)"),
        ({"W": randn(2, 4, 3).float()}, "torch.float64 and W is torch.float32"),
        ({"W": randn(2, 4, 3).to("meta")}, "cpu and W is on meta"),
        ({"bias": randn(5)}, r"\(5,\) to the result's \(4, 6\)"),
        ({"bias": randn(1, 4, 6)}, r"\(1, 4, 6\) to the result's \(4, 6\)"),
        ({"bias": randn(6).float()}, "bias is torch.float32"),
        ({"bias": 1j}, "bias=1j to a torch.float64"),
        ({"bias": "1"}, "tensor for bias, but got str"),
        ({"f_act": "tanh"}, "f_act='tanh'"),
        ({"f_act": torch.nn.ReLU}, "module instance"),
        ({"f_act": lambda t: None}, "got back NoneType"),
        ({"f_act": torch.sum}, r"got back \(\)"),
        ({"f_act": torch.nn.PReLU().double()}, "f_act requires grad"),
        ({"X": randn(8), "X_identity": True, "out": None}, r"identity to X of shape \(8,\)"),
        ({"out": randn(6, 4)}, r"\(4, 6\), but out has shape \(6, 4\)"),
        ({"out": randn(4, 6).float()}, "out is torch.float32"),
        ({"W": randn(2, 4, 3, grad=True)}, "out=, but W requires grad"),
        ({"out": randn(4, 6, grad=True)}, "out=, but out requires grad"),
    ],
)
def test_bad_arguments_raise_and_leave_out_alone(change, message):
    out = torch.zeros(4, 6, dtype=torch.float64)
    arguments = dict(zip(["bias", "X", "W"], operands(), strict=True), out=out) | change
    with pytest.raises(sk.SubclassError, match=message):
        sk.block_diag_addmm(**arguments)
    assert not out.any()


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_the_bare_operators_check_their_arguments(device):
    X = torch.ones(4, 8, device=device)
    with pytest.raises(sk.SubclassError, match=r"\(4, 8\)"):
        ADDMM(None, X, X.new_ones(2, 3, 3))
    with pytest.raises(sk.SubclassError, match=r"\(4, 3\) blocks"):
        OUTER(X, X, 4, 3)
