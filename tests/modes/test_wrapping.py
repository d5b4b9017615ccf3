import contextlib
import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import subclasskit as sk
from tests.modes.examples import aten, log, scaled_sin, shifted_sin
from tests.samples import Flipped, Int8, Tagged, Traced


@sk.parameter
class Sharded(nn.Parameter):
    shard_dim: int = 0


CALLS = {
    "factory": lambda x: [torch.zeros(2), torch.randn(2), torch.arange(3), torch.eye(2)],
    "literal": lambda x: [torch.tensor([1.0, 2.0]), torch.from_numpy(np.ones(2))],
    "like": lambda x: [torch.ones_like(x), x.new_full((2,), 3)],
    "list in": lambda x: [torch.cat([x, torch.ones(1, 3)])],
    "list out": lambda x: torch._foreach_add([x, x.sin()], 1),
    "keyword": lambda x: [torch.searchsorted(x[0], x[1], sorter=x[0].argsort())],
    "several": lambda x: [*x.max(0), *torch.linalg.qr(x)],
    "views": lambda x: [x.t(), *x.split(1), x.to(torch.complex64).conj()],
    "out": lambda x: [torch.add(x, 1, out=torch.empty(0))],
    "statistics": lambda x: [nn.BatchNorm1d(3)(x)],
}


@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", CALLS)
def test_every_new_tensor_is_wrapped(name, context):
    x = torch.randn(2, 3)
    torch.manual_seed(1)
    expected = CALLS[name](x)
    torch.manual_seed(1)
    with context(), sk.wrapping(Tagged, label="x"):
        results = CALLS[name](x)
    assert [(sk.layers(t), t.label) for t in results] == [([Tagged], "x")] * len(expected)
    assert_close([sk.materialize(t) for t in results], list(expected))


def test_older_tensors_stay_plain_and_usable():
    x, out = torch.zeros(2, 2), torch.empty(2, 2)
    with sk.wrapping(Tagged):
        assert x.add_(torch.ones(2)) is x
        x[0].mul_(3)
        assert torch.neg(x, out=out) is out
        assert x.tolist() == x.numpy().tolist() == [[3, 3], [1, 1]]
        assert "3., 3." in repr(x)
        assert (x + 1).tolist() == (x + 1).numpy().tolist() == [[4, 4], [2, 2]]
    assert type(x) is type(out) is torch.Tensor
    assert_close(out, -x)


def test_gradients_reach_older_tensors_through_views_and_writes():
    def loss(w):
        y = w * 2
        y[0].mul_(w[1])
        return y.t().square().sum()

    w = torch.randn(2, 2, requires_grad=True)
    with sk.wrapping(Tagged):
        (gradient,) = torch.autograd.grad(loss(w), w)
    assert_close(sk.materialize(gradient), torch.autograd.grad(loss(w), w)[0])


def test_copies_and_loaded_tensors_keep_their_layers():
    tensors = [torch.ones(2), Tagged(torch.ones(2), "old"), torch.empty(2, device="meta")]
    torch.save(tensors, file := io.BytesIO())
    file.seek(0)
    with sk.wrapping(Tagged):
        for twins in (copy.deepcopy(tensors), torch.load(file)):
            assert [sk.layers(t) for t in twins] == [[], [Tagged], []]
            assert twins[0].tolist() == twins[1].tolist() == [1, 1]


def test_a_lazy_module_works_and_keeps_plain_parameters():
    with sk.wrapping(Tagged):
        layer = nn.LazyLinear(2)
        out = layer(torch.ones(3))
    assert type(layer.weight) is nn.Parameter
    assert_close(out.elem, layer(torch.ones(3)))


def test_blocks_nest():
    with sk.wrapping(Tagged, label="outer"):
        first = torch.ones(1)
        with sk.wrapping(Traced), sk.wrapping(Tagged, label="inner"):
            second, third = torch.ones(1), first + 1
    with sk.wrapping(Traced), sk.wrapping(Tagged):
        other_order = torch.ones(1)
    assert sk.layers(second) == sk.layers(third) == sk.layers(other_order) == [Tagged, Traced]
    assert [t.label for t in (first, second, third)] == ["outer", "inner", "outer"]


@pytest.mark.parametrize("cls", [Int8, Flipped])
def test_encoded_wrappers_work_inside(cls):
    w, x = torch.randn(3, 3), torch.randn(3)
    older = cls.encode(w)
    expected = older @ x
    with sk.wrapping(Tagged):
        results = [older @ x, cls.encode(w) @ x, nn.Parameter(older) @ x]
    assert all(sk.layers(t) == [Tagged] for t in results)
    assert_close([sk.materialize(t) for t in results], [expected] * 3)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.offset = Sharded(torch.randn(8), shard_dim=-1)
        layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.1, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)
        for param in self.encoder.parameters():
            if param.dim() > 1:
                nn.init.xavier_uniform_(param)
        sk.annotate(self, Sharded, where="*linear1.weight", shard_dim=1)

    def forward(self, x):
        return self.encoder(x + self.offset, mask=torch.ones(4, 4).triu(1).bool())


@pytest.mark.parametrize("foreach", [False, True])
def test_a_transformer_is_built_and_trained_to_the_plain_numbers(foreach):
    def run(block):
        torch.manual_seed(0)
        losses = []

        def step():
            optimizer.zero_grad()
            losses.append((model(torch.randn(2, 4, 8)) - torch.randn(8)).square().mean())
            losses[-1].backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()

        with block:
            model = Encoder()
            optimizer = torch.optim.AdamW(model.parameters(), foreach=foreach)
            step()
            step()
        step()
        with torch.no_grad():
            losses.append(model.eval()(torch.randn(2, 4, 8)))
        return model, losses

    plain, expected = run(contextlib.nullcontext())
    model, losses = run(sk.wrapping(Tagged, label="x"))
    assert_close([sk.materialize(t) for t in losses], expected)
    assert_close([sk.materialize(p) for p in model.parameters()], list(plain.parameters()))
    assert all(isinstance(p, Tagged) and isinstance(p, nn.Parameter) for p in model.parameters())
    for param, dim in ((model.offset, -1), (model.encoder.layers[1].linear1.weight, 1)):
        assert isinstance(param, Sharded)
        assert (param.shard_dim, param.label) == (dim, "x")


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_may_be_recomputed_after_wrapping_ends(reentrant):
    with sk.wrapping(Tagged):
        x = torch.randn(3, requires_grad=True)
        loss = checkpoint(torch.exp, x, use_reentrant=reentrant).sum()
    loss.backward()
    assert_close(sk.materialize(x.grad), sk.materialize(x).exp())


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_higher_order_operators_under_wrapping():
    torch.compiler.reset()
    with sk.wrapping(Tagged):
        x = torch.rand(1, 1, 4, 8)
        attended = flex_attention(x, x, x)
        (chosen,) = torch.ops.higher_order.cond(
            x.sum() > 0, lambda t: (t.sin(),), lambda t: (t.cos(),), (x,)
        )
    assert sk.layers(attended) == sk.layers(chosen) == [Tagged]
    assert_close(attended.elem, nn.functional.scaled_dot_product_attention(*[x.elem] * 3))
    assert_close(chosen.elem, x.elem.sin())


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (lambda: sk.wrapping(Int8), "Int8.*not a transparent"),
        (lambda: sk.wrapping(Sharded), "not a transparent"),
        (lambda: sk.wrapping(Tagged(torch.ones(1))), "not a transparent"),
        (lambda: sk.wrapping(Tagged, colour=1), "colour"),
        (lambda: sk.wrapping(Tagged, elem=torch.ones(1)), "static fields"),
        (lambda: sk.ModeTensor(torch.ones(1), scaled_sin), "Call it first"),
        (lambda: sk.ModeTensor(torch.ones(1), "mode"), "not an sk.Mode"),
        (
            lambda: torch.add(*[sk.ModeTensor(torch.ones(1), scaled_sin()) for _ in "ab"]),
            "same mode",
        ),
    ],
)
def test_mistakes_are_named(bad, message):
    with pytest.raises(sk.SubclassError, match=message):
        bad()


class TestModeTensor:
    @pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
    @pytest.mark.parametrize("block", ["none", "whole", "part", "other"])
    def test_each_operator_runs_under_the_mode_once(self, block, context):
        x, part = torch.randn(3), scaled_sin()
        mode = sk.fuse(part, log(sink=(a := [])), log(sink=(b := [])))
        t = sk.ModeTensor(x, mode)
        blocks = {"none": sk.fuse(), "whole": mode, "part": part, "other": log(sink=[])}
        with context(), blocks[block]:
            out = t.sin().reshape(3, 1)
        # A mode that was entered alone comes first, so the others see its own product.
        own = [aten.mul.Tensor] * (block == "part")
        assert a == b == [aten.sin.default, *own, aten.view.default]
        assert isinstance(out, sk.ModeTensor)
        assert out.under is mode
        assert_close(out.elem, 2 * x.sin()[:, None])

    def test_another_threads_block_does_not_count(self):
        t = sk.ModeTensor(torch.ones(()), scaled_sin())
        with t.under, ThreadPoolExecutor(1) as pool:
            out = pool.submit(t.sin).result()
        assert_close(out.elem, 2 * t.elem.sin())

    def test_two_modes_nest(self):
        x = torch.randn(2)
        t = sk.ModeTensor(sk.ModeTensor(x, scaled_sin()), shifted_sin())
        assert_close(sk.materialize(t.sin()), 2 * x.sin() + 1)

    @pytest.mark.parametrize("reentrant", [True, False])
    def test_backward_and_recomputation_run_under_the_mode(self, reentrant):
        x = torch.randn(3, requires_grad=True)
        t = sk.ModeTensor(x, sk.fuse(scaled_sin(), log(sink=(seen := []))))
        checkpoint(lambda t: t.sin().exp(), t, use_reentrant=reentrant).sum().backward()
        assert_close(sk.materialize(x.grad), (2 * x.sin()).exp() * x.cos())
        assert aten.cos.default in seen

    def test_a_type_error_is_not_swallowed(self):
        t = sk.ModeTensor(torch.ones(1), scaled_sin(by=None))
        with pytest.raises(TypeError, match="NoneType"):
            t.sin()
        t = sk.ModeTensor(torch.ones(1), sk.mode(lambda op, args, kwargs: len(op))())
        with pytest.raises(sk.SubclassError, match="raised TypeError"):
            t == t  # noqa: B015

    def test_copies(self):
        x = torch.randn(2)
        t = Sharded(sk.ModeTensor(x, scaled_sin(by=3)))
        assert copy.deepcopy(t).under is t.under
        assert_close(sk.materialize(pickle.loads(pickle.dumps(t)).sin()), 3 * x.sin())

    def test_compiled(self):
        t = sk.ModeTensor(torch.randn(2), scaled_sin())
        out = torch.compile(lambda t: t.sin() + 1, backend="aot_eager", fullgraph=True)(t)
        assert_close(out.elem, 2 * t.elem.sin() + 1)

    def test_a_mode_runs_once_in_backward_too(self):
        x, mode = torch.ones(2, requires_grad=True), log(sink=(seen := []))
        out = sk.ModeTensor(x, mode).sin().sum()
        with mode:
            out.backward()
        assert seen.count(aten.cos.default) == 1


class Picture(torch.Tensor):
    pass


@sk.tensor
class Marked:
    elem: torch.Tensor


def test_as_subclass_keeps_memory_and_gradients_under_wrapping():
    x = torch.ones(2, requires_grad=True)
    with sk.wrapping(Marked):
        y = x * 3
        picture = y.as_subclass(Picture)
        assert type(picture) is type(picture + 1) is Picture
        assert picture.data_ptr() == y.data_ptr()
        picture.sum().backward()
    assert x.grad.tolist() == [3, 3]


def test_as_subclass_does_not_drop_a_wrapper_that_was_asked_for():
    with pytest.raises(sk.SubclassError, match="would drop the Marked"):
        Marked(torch.ones(2)).as_subclass(Picture)
