import copy
import functools
import io

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn, optim
from torch.testing import assert_close

import subclasskit as sk
from subclasskit import BlockDiagonal
from tests.linalg.oracles import allocated_bytes, randn
from tests.samples import Flipped, Int8, Tagged

aten = torch.ops.aten


@sk.parameter
class Group(nn.Parameter):
    rate: float = 1.0


def dense(blocks, off_block=0.0):
    outside = torch.block_diag(*torch.ones_like(blocks)) == 0
    return torch.block_diag(*blocks).masked_fill(outside, off_block)


def pair(*shape, off_block=0.0):
    blocks = randn(*shape)
    return BlockDiagonal(blocks, blocks.new_tensor(off_block)), dense(blocks, off_block)


def layer_over(weight):
    layer = nn.Linear(*weight.shape[::-1], dtype=weight.dtype)
    layer.weight = nn.Parameter(weight)
    return layer


@given(st.tuples(st.integers(1, 3), st.integers(0, 3), st.integers(0, 3)))
def test_stands_for_block_diag(shape):
    blocks = randn(*shape)
    expected = torch.block_diag(*blocks)
    assert_close(BlockDiagonal(blocks).materialize(), expected)
    assert_close(BlockDiagonal.from_dense(expected, len(blocks)).blocks, blocks)


# For a (6, 12) matrix `w`, and `x(...)` a plain tensor of that shape.
PRODUCTS = {
    "linear": lambda w, x: F.linear(x(5, 2, 12), w, x(6)),
    "linear on a vector": lambda w, x: F.linear(x(12), w),
    "linear on no rows": lambda w, x: F.linear(x(0, 12), w),
    "on the right": lambda w, x: x(2, 5, 6) @ w,
    "on the left": lambda w, x: w @ x(2, 12, 5),
    "times a vector": lambda w, x: w @ x(12),
    "vector times": lambda w, x: torch.matmul(x(6), w),
    "mm": lambda w, x: w.mm(x(12, 5)),
    "mv": lambda w, x: w.mv(x(12)),
    "addmm": lambda w, x: torch.addmm(x(5, 1), x(5, 6), w),
    "t": lambda w, x: x(5, 12) @ w.t(),
    "T": lambda w, x: w.T @ x(6, 5),
    "mT": lambda w, x: F.linear(x(5, 6), w.mT),
    "scaled": lambda w, x: F.linear(x(5, 12), -2 * w / 3),
    "sum": lambda w, x: F.linear(x(5, 12), w + w),
    "used twice": lambda w, x: F.linear(x(5, 12), w).sin() @ w,
    "flexible_gemm": lambda w, x: sk.flexible_gemm(x(2, 5, 6), w, x(12)),
}
ONLY_AT_ZERO = {"product of two": lambda w, x: x(5, 6) @ (w @ w.t())}


def outcome(use, weight, leaf):
    """The result, and the gradients of the leaf and of the plain operands."""
    torch.manual_seed(1)
    inputs = []

    def x(*shape):
        inputs.append(randn(*shape, grad=True))
        return inputs[-1]

    result = use(weight, x)
    result.sin().sum().backward()
    return result, leaf.grad, [t.grad for t in inputs]


@pytest.mark.parametrize("off_block", [0.0, 0.5])
@pytest.mark.parametrize("name", PRODUCTS)
def test_products_of_a_leaf_never_go_dense(name, off_block):
    w, plain = (t.requires_grad_() for t in pair(3, 2, 4, off_block=off_block))
    with sk.strict():
        result, grad, others = outcome(PRODUCTS[name], w, w)
    expected, dense_grad, expected_others = outcome(PRODUCTS[name], plain, plain)
    assert result.is_contiguous()
    assert_close((result, others), (expected, expected_others))
    assert_close(grad.materialize(), dense_grad * dense(torch.ones(3, 2, 4)))


@pytest.mark.parametrize("name", PRODUCTS | ONLY_AT_ZERO)
def test_gradients_reach_the_blocks_it_was_built_from(name):
    use, blocks = (PRODUCTS | ONLY_AT_ZERO)[name], randn(3, 2, 4, grad=True)
    twin = blocks.detach().clone().requires_grad_()
    with sk.strict():
        actual = outcome(use, BlockDiagonal(blocks), blocks)
    assert_close(actual, outcome(use, torch.block_diag(*twin), twin))


@pytest.mark.parametrize("name", PRODUCTS | ONLY_AT_ZERO)
def test_products_in_inference_mode(name):
    results = []
    for w in pair(3, 2, 4):
        torch.manual_seed(1)
        with torch.inference_mode(), sk.strict():
            results.append((PRODUCTS | ONLY_AT_ZERO)[name](w, randn))
    assert_close(*results)


@pytest.mark.parametrize(
    "use",
    [
        lambda w, x: x(5, 6) @ (w + x()),
        lambda w, x: x(5, 6) @ (w + 0 * x()),
        lambda w, x: x(5, 6) @ (w * x()),
        lambda w, x: x(5, 6) @ ((w + 1) * (x() - 1).relu()),
        lambda w, x: x(5, 6) @ w.clone().mul_(x()),
        lambda w, x: x(5, 6) @ ((w + 1) * x()),
        lambda w, x: x(5, 6) @ (w * x(6, 12)),
        lambda w, x: x(5, 6) @ (w + x().expand(6, 12)),
        lambda w, x: x(5, 6) @ ((w + 1) @ w.t()),
        lambda w, x: x(5, 6) @ w + w.square().sum(),
        lambda w, x: x(5, 6) @ (w / torch.linalg.vector_norm(w)),
        lambda w, x: x(5, 6) @ (w @ BlockDiagonal.from_dense(torch.eye(12).double(), 2)),
        lambda w, x: torch.addmm(x(12), x(5, 6), w, beta=2, alpha=3),
        lambda w, x: F.linear(w, x(5, 12)),
        lambda w, x: w[1:, ::2] * x(6),
    ],
)
def test_gradients_are_right_where_a_rule_must_decline(use):
    w, plain = (t.requires_grad_() for t in pair(3, 2, 4))
    result, grad, others = outcome(use, w, w)
    expected, dense_grad, expected_others = outcome(use, plain, plain)
    assert_close((result, others), (expected, expected_others))
    assert_close(grad.materialize(), dense_grad * dense(torch.ones(3, 2, 4)))


test_check = sk.check_suite(
    lambda dense: BlockDiagonal.from_dense(dense, 2), structured=True, isolate=False
)


def test_second_derivatives():
    def loss(x, blocks):
        return F.linear(x, BlockDiagonal(blocks))

    assert torch.autograd.gradgradcheck(loss, (randn(2, 4, grad=True), randn(2, 1, 2, grad=True)))


@pytest.mark.parametrize(
    "fn",
    [
        lambda a, b: a + b,
        lambda a, b: a - 2 * b + 1e-3,
        lambda a, b: 1 - b,
        lambda a, b: torch.tensor(3).double().expand(6, 12) * b.float(),
        lambda a, b: a * b / (b.abs().sqrt() + 1),
        lambda a, b: torch.maximum(a, b).clamp(-0.3, 0.3) ** 2,
        lambda a, b: a.lerp_(b, 0.3).addcmul_(b, b, value=2).addcdiv_(b, b.abs().add_(1)),
        lambda a, b: torch.maximum(a, b, out=a),
        lambda a, b: a.float() * torch.tensor(3, dtype=torch.float64),
        lambda a, b: torch.full_like(a, 3, dtype=torch.float32) + torch.zeros_like(b),
        lambda a, b: a.zero_().t(),
    ],
)
def test_pointwise_arithmetic_is_exact_and_keeps_the_class(fn):
    (a, plain_a), (b, plain_b) = pair(3, 2, 4), pair(3, 2, 4, off_block=0.5)
    with sk.strict():
        result = fn(a, b)
    assert isinstance(result, BlockDiagonal)
    assert_close((result.materialize(), a.materialize()), (fn(plain_a, plain_b), plain_a))


@pytest.mark.parametrize("ord", [2, 1, 3.5, -1, torch.inf, -torch.inf])
@pytest.mark.parametrize("count, off_block", [(3, 0.0), (3, -2.5), (1, 9.0)])
def test_norms(ord, count, off_block):
    w, plain = pair(count, 2, 4, off_block=off_block)
    with sk.strict():
        norm = torch.linalg.vector_norm(w, ord, keepdim=True)
    assert_close(norm, torch.linalg.vector_norm(plain, ord, keepdim=True))


@pytest.mark.parametrize("shape", [(3, 2, 4), (3, 1, 1)])
def test_a_transpose_is_a_view(shape):
    w, plain = pair(*shape)
    view = w.t()
    view.mul_(2).add_(1)
    w.neg_()
    assert_close((w.materialize(), view.materialize()), (-2 * plain - 1, -2 * plain.t() - 1))


def test_a_dense_write_keeps_what_the_encoding_can_hold():
    w, _ = pair(3, 2, 4)
    exact, noise = dense(randn(3, 2, 4), 0.25), randn(6, 12)
    assert torch.equal(w.copy_(exact).materialize(), exact)
    assert torch.equal(w.copy_(noise).materialize(), noise * dense(torch.ones(3, 2, 4)))
    assert w.copy_(noise * torch.nan).materialize().isnan().all()


def test_a_non_finite_input_stays_in_its_block_when_traced_too():
    x, (w, _) = randn(1, 12), pair(3, 2, 4)
    x[0, 0] = torch.inf
    torch.compiler.reset()
    traced = torch.compile(F.linear, backend="aot_eager", fullgraph=True)
    for result in (F.linear(x, w), traced(x, w)):
        assert result.isfinite().tolist() == [[False] * 2 + [True] * 4]


OPTIMIZERS = {
    "SGD": functools.partial(optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1, nesterov=True),
    "AdamW": functools.partial(optim.AdamW, lr=0.1),
    "amsgrad": functools.partial(optim.AdamW, lr=0.1, amsgrad=True, maximize=True),
    "Adagrad": optim.Adagrad,
    "NAdam": optim.NAdam,
    "RMSprop": functools.partial(optim.RMSprop, centered=True, momentum=0.5),
}


def train(parameters, forward, make_optimizer, foreach=False):
    torch.manual_seed(1)
    optimizer = make_optimizer(parameters, foreach=foreach)
    for step in range(3):
        optimizer.zero_grad(set_to_none=step == 1)
        for _ in range(2):
            forward(randn(5, 12)).square().sum().backward()
        nn.utils.clip_grad_norm_(parameters, 1.0, foreach=foreach)
        nn.utils.clip_grad_value_(parameters, 0.2, foreach=foreach)
        optimizer.step()
    return optimizer


def train_blocks(blocks, bias, make_optimizer, foreach=False):
    direct = [nn.Parameter(t.detach().clone()) for t in (blocks, bias)]

    def forward(x):
        return F.linear(x, torch.block_diag(*direct[0]), direct[1])

    return direct, train(direct, forward, make_optimizer, foreach).state[direct[0]]


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_trains_like_its_blocks_and_stays_block_sized(name, foreach):
    layer = layer_over(BlockDiagonal(randn(3, 2, 4)))
    direct, expected_state = train_blocks(
        layer.weight.blocks, layer.bias, OPTIMIZERS[name], foreach
    )
    with sk.strict():
        optimizer = train(list(layer.parameters()), layer, OPTIMIZERS[name], foreach)
    assert_close([layer.weight.blocks, layer.bias], direct, rtol=1e-12, atol=1e-12)
    assert_close(layer.weight.grad.blocks, direct[0].grad)
    assert layer.weight.off_block == 0
    for key, value in optimizer.state[layer.weight].items():
        assert_close(value.blocks if value.dim() else value, expected_state[key])


@pytest.mark.parametrize("name", ["SGD", "AdamW", "amsgrad"])
@pytest.mark.parametrize("lr", [0.1, torch.tensor(0.1)])
def test_fused_optimizers_stay_block_sized(name, lr):
    def fused(parameters, foreach):
        return OPTIMIZERS[name](parameters, lr=lr, fused=True)

    layer = layer_over(BlockDiagonal(randn(3, 2, 4)))
    direct, expected_state = train_blocks(layer.weight.blocks, layer.bias, fused)
    with sk.strict():
        optimizer = train(list(layer.parameters()), layer, fused)
    assert_close([layer.weight.blocks, layer.bias], direct, rtol=1e-12, atol=1e-12)
    assert layer.weight.off_block == 0
    for key, value in optimizer.state[layer.weight].items():
        assert_close(value.blocks if value.dim() else value, expected_state[key])


def test_a_fused_step_is_right_on_strided_blocks():
    def fused(parameters, foreach):
        return optim.AdamW(parameters, lr=0.1, fused=True)

    layer = layer_over(BlockDiagonal(randn(3, 2, 4, layout="transposed")))
    direct, _ = train_blocks(layer.weight.blocks.contiguous(), layer.bias, fused)
    train(list(layer.parameters()), layer, fused)
    assert_close([layer.weight.blocks, layer.bias], direct)


@pytest.mark.parametrize("count, off_block", [(3, 0.0), (3, -2.5), (1, 9.0)])
def test_a_penalty_on_the_weights_needs_no_dense_matrix(count, off_block):
    w, plain = (t.requires_grad_() for t in pair(count, 2, 4, off_block=off_block))
    with sk.strict():
        penalty = w.square().sum()
        penalty.backward()
    assert_close(penalty, plain.square().sum())
    assert_close(w.grad.blocks, 2 * w.blocks)


def test_a_large_half_precision_matrix_has_a_finite_sum_and_norm():
    w = BlockDiagonal(torch.ones(256, 2, 2, dtype=torch.float16))
    norms = [torch.linalg.vector_norm(w, ord).item() for ord in (1, 2)]
    assert [w.sum().item(), *norms] == [1024, 1024, 32]


def test_a_step_allocates_far_less_than_the_dense_matrix():
    layer = layer_over(BlockDiagonal(randn(256, 4, 4)))
    optimizer, x = optim.AdamW(layer.parameters()), randn(2, 1024)

    def step():
        layer(x).sum().backward()
        nn.utils.clip_grad_norm_(layer.parameters(), 1.0)
        optimizer.step()

    assert allocated_bytes(step) < 8 * layer.weight.numel() / 10


@pytest.mark.parametrize(
    "make, layers",
    [
        (lambda t: Group(BlockDiagonal(t), rate=2.0), [BlockDiagonal]),
        (lambda t: BlockDiagonal(Flipped.encode(t)), [BlockDiagonal, Flipped]),
        (lambda t: BlockDiagonal(Tagged(t, "a")), [BlockDiagonal, Tagged]),
        (lambda t: Tagged(BlockDiagonal(t), "a"), [Tagged, BlockDiagonal]),
    ],
)
def test_trains_when_annotated_or_nested(make, layers):
    blocks = randn(3, 2, 4)
    layer = layer_over(make(blocks.clone()))
    annotations = sk.annotations_of(layer.weight)
    direct, _ = train_blocks(blocks, layer.bias, OPTIMIZERS["AdamW"])
    train(list(layer.parameters()), layer, OPTIMIZERS["AdamW"])
    assert_close(sk.materialize(layer.weight), torch.block_diag(*direct[0]))
    assert sk.layers(layer.weight) == layers
    assert sk.annotations_of(layer.weight) == annotations
    assert BlockDiagonal in sk.layers(layer.weight.grad)


def test_the_operator_reaches_a_rule_of_the_inner_wrapper():
    @sk.tensor
    class Quantized(Int8):
        pass

    @Quantized.implements(sk.block_diag_addmm)
    def _(bias, X, W):
        return sk.block_diag_addmm(bias, X, W.codes.to(X.dtype) * W.scale)

    @Quantized.implements(aten.transpose.int)
    def _(w, dim0, dim1):
        return Quantized(w.codes.transpose(dim0, dim1), w.scale.transpose(dim0, dim1))

    blocks, x = Quantized.encode(randn(3, 2, 4)), randn(5, 12)
    weight = BlockDiagonal(blocks)
    with sk.strict():
        result = F.linear(x, weight)
    assert_close(result, F.linear(x, torch.block_diag(*blocks.materialize())))


@pytest.mark.parametrize("wrap", [Flipped.encode, Tagged])
def test_the_operator_works_on_wrappers_with_no_rule(wrap):
    plain = [randn(6, grad=True), randn(4, 8, grad=True), randn(2, 4, 3, grad=True)]
    wrapped = [wrap(t.detach().clone()).requires_grad_() for t in plain]
    outcomes = []
    for inputs in (wrapped, plain):
        result = sk.block_diag_addmm(*inputs, W_identity=True)
        grads = torch.autograd.grad(result.square().sum(), inputs)
        outcomes.append([sk.materialize(t) for t in (result, *grads)])
    assert_close(*outcomes)


def test_exposed_blocks_train_and_the_rest_stays_zero():
    layer = layer_over(BlockDiagonal(randn(3, 2, 4)))
    direct, _ = train_blocks(layer.weight.blocks, layer.bias, OPTIMIZERS["AdamW"])
    sk.expose(layer)
    with sk.strict():
        train(list(layer.parameters()), layer, OPTIMIZERS["AdamW"])
    assert_close(layer.weight.materialize(), torch.block_diag(*direct[0]))


def test_training_resumes_from_copies_and_checkpoints():
    layer = layer_over(BlockDiagonal(randn(3, 2, 4)))
    optimizer = train(list(layer.parameters()), layer, OPTIMIZERS["AdamW"])
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    twin = copy.deepcopy(layer).to("cpu")
    resumed = OPTIMIZERS["AdamW"](twin.parameters())
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    for model, stepper in [(layer, optimizer), (twin, resumed)]:
        with sk.strict():
            stepper.zero_grad()
            model(torch.ones(12).double()).sum().backward()
            stepper.step()
    assert torch.equal(twin.weight.blocks, layer.weight.blocks)


def test_autocast():
    layer, x = layer_over(BlockDiagonal(torch.randn(3, 2, 4))), torch.randn(5, 12)
    with torch.autocast(torch.get_default_device().type, torch.bfloat16), sk.strict():
        result = layer(x)
    result.sum().backward()
    assert_close(result, layer(x).bfloat16(), rtol=0.05, atol=0.05)
    assert layer.weight.grad.blocks.dtype == torch.float32


@pytest.mark.parametrize("off_block", [0.0, 0.5])
def test_a_compiled_layer_trains_without_the_dense_matrix(off_block):
    layer, x = layer_over(pair(64, 4, 4, off_block=off_block)[0]), randn(2, 256, grad=True)
    torch.compiler.reset()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    outcomes = []
    for model in (compiled, layer):
        result = model(x)
        dx, dw = torch.autograd.grad(result.square().sum(), (x, layer.weight))
        outcomes.append((result, dx, dw.blocks, dw.off_block))
    assert_close(*outcomes)
    assert allocated_bytes(lambda: compiled(x).sum().backward()) < 8 * layer.weight.numel() / 2


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: BlockDiagonal(randn(4, 4)), r"shape \(4, 4\)"),
        (lambda: BlockDiagonal([randn(4, 4)]), "list"),
        (lambda: BlockDiagonal(randn(2, 2, 2).to_sparse()), "sparse"),
        (lambda: BlockDiagonal(randn(2, 2, 2), randn(1)), r"shape \(1,\)"),
        (lambda: BlockDiagonal(randn(2, 2, 2), torch.zeros(())), "torch.float32"),
        (lambda: BlockDiagonal.from_dense(randn(4, 6), 4), r"4 equal blocks from \(4, 6\)"),
        (lambda: BlockDiagonal.from_dense(randn(4, 6), 0), "0 equal blocks"),
        (lambda: BlockDiagonal.from_dense(randn(4), 2), r"from \(4,\)"),
        (lambda: pair(2, 2, 2)[0].add_(randn(grad=True)), "not in place"),
        (lambda: F.linear(randn(3, 5), BlockDiagonal(randn(2, 2, 2))), r"\(3, 5\)"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(sk.SubclassError, match=message):
        call()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "use",
    [
        lambda x, w: torch.tensordot(x, w, 1),
        lambda x, w: torch.linalg.matmul(x, w),
        lambda x, w: torch.rnn_tanh_cell(x, x, w, w, x[0], x[1]),
    ],
    ids=["tensordot", "linalg.matmul", "RNN cell"],
)
def test_a_product_inside_another_call_has_the_right_gradient_and_no_warning(use):
    x, w = torch.randn(3, 4), torch.nn.Parameter(sk.BlockDiagonal(torch.randn(2, 2, 2)))
    dense = sk.materialize(w).detach().requires_grad_()
    for weight in (w, dense):
        use(x, weight).square().sum().backward()
    torch.testing.assert_close(w.grad.blocks, sk.BlockDiagonal.from_dense(dense.grad, 2).blocks)
