import contextlib
import functools

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import (
    CheckpointFunction,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import subclasskit as sk
from tests.modes.examples import aten, log, scaled_sin

KINDS = {
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "plain": functools.partial(checkpoint, use_reentrant=False),
    "selective": functools.partial(
        checkpoint,
        use_reentrant=False,
        context_fn=lambda: create_selective_checkpoint_contexts([aten.mm.default]),
    ),
}


@pytest.fixture(params=KINDS)
def saved(request):
    return KINDS[request.param]


@pytest.fixture
def x():
    return torch.randn(3, requires_grad=True)


def block(x):
    return x.sin().exp()


def assert_right_gradient(x):
    # The mode doubles the value of sin, and leaves its derivative alone.
    assert_close(x.grad, (2 * x.sin()).exp() * x.cos())


@pytest.mark.parametrize("bind", [lambda fn: fn, sk.carry])
def test_backward_inside_the_block(saved, x, bind):
    with scaled_sin():
        saved(bind(block), x).sum().backward()
    assert_right_gradient(x)


def test_backward_after_the_block_is_refused(saved, x):
    with scaled_sin():
        loss = saved(block, x).sum()
    with pytest.raises(sk.SubclassError, match=r"under scaled_sin.*\n.*sk.carry"):
        loss.backward()
    assert x.grad is None


def test_carry_is_the_way_out(saved, x):
    with scaled_sin():
        loss = saved(sk.carry(block), x).sum()
    loss.backward()
    assert_right_gradient(x)


def test_so_is_entering_the_mode_again(saved, x):
    with scaled_sin():
        loss = saved(block, x).sum()
    with scaled_sin():
        loss.backward()
    assert_right_gradient(x)


class Scale(sk.Mode, ops=aten.sin):
    def __init__(self, by):
        self.by = by

    def dispatch(self, op, args, kwargs):
        return op(*args, **kwargs) * self.by


@pytest.mark.parametrize("kind", [scaled_sin, Scale])
def test_the_same_class_with_other_options_is_refused(saved, x, kind):
    with kind(by=2.0):
        loss = saved(block, x).sum()
    with pytest.raises(sk.SubclassError, match="recomputed without it"), kind(by=3.0):
        loss.backward()


@pytest.mark.parametrize("inner", [None, "reentrant", "plain"])
def test_a_mode_around_backward_alone_is_refused(saved, x, inner):
    loss = saved(functools.partial(KINDS[inner], block) if inner else block, x).exp().sum()
    with pytest.raises(sk.SubclassError, match="ran without scaled_sin"), scaled_sin():
        loss.backward()


def test_a_mode_around_backward_may_change_what_is_not_recomputed(saved, x):
    @sk.mode(ops=[aten.cos, aten.add, aten.add_])
    def doubled(op, args, kwargs):
        return op(*args, **kwargs) * 2

    def gradient(run):
        leaf = x.detach().requires_grad_()
        hidden = leaf * 3
        loss = (run(block, hidden) * run(block, hidden)).sum()
        with doubled(), log(sink=[]):
            loss.backward()
        return leaf.grad

    assert_close(gradient(saved), gradient(lambda fn, x: fn(x)))


def test_a_mode_inside_the_checkpoint_needs_nothing(saved, x):
    def own(x):
        with sk.fuse(scaled_sin()):
            return block(x)

    saved(own, x).sum().backward()
    assert_right_gradient(x)


@pytest.mark.parametrize(
    "partly",
    [
        lambda: lambda x: sk.carry(block)(x),
        lambda: functools.partial(lambda carried, x: block(carried(x)), sk.carry(block)),
    ],
    ids=["carried too late", "carried in part"],
)
def test_a_carry_that_does_not_cover_the_checkpoint_is_refused(saved, x, partly):
    with scaled_sin():
        loss = saved(partly(), x).sum()
    with pytest.raises(sk.SubclassError, match="recomputed without it"):
        loss.backward()


def test_modes_that_changed_nothing_may_end_first(saved, x):
    with log(sink=[]), scaled_sin():
        loss = saved(torch.exp, x).sum()
    loss.backward()
    assert_close(x.grad, x.exp())


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("outer", ["reentrant", "plain"])
@pytest.mark.parametrize("inner", ["reentrant", "plain"])
@pytest.mark.parametrize("carried", ["outer", "inner", "neither"])
def test_nested_checkpoints_are_right_or_refused(outer, inner, carried, x):
    with scaled_sin():
        body = sk.carry(block) if carried == "inner" else block
        middle = functools.partial(KINDS[inner], body)
        loss = KINDS[outer](sk.carry(middle) if carried == "outer" else middle, x).sum()
    refusal = pytest.raises(sk.SubclassError, match="recomputed")
    with contextlib.nullcontext() if carried == "inner" else refusal:
        loss.backward()
        assert_right_gradient(x)


def test_a_checkpoint_is_seen_beneath_other_saved_tensor_hooks(saved, x):
    def offloaded(x):
        with torch.autograd.graph.save_on_cpu():
            x = x.sin()
        return x.exp()

    with scaled_sin():
        loss = saved(offloaded, x).sum()
    with pytest.raises(sk.SubclassError, match="recomputed without it"):
        loss.backward()


class Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx, fn, x):
        ctx.fn = fn
        ctx.save_for_backward(x)
        return fn(x)

    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            return None, *torch.autograd.grad(ctx.fn(x), x, grad)


class CarriesByItself(Recompute):
    @staticmethod
    def forward(ctx, fn, x):
        return Recompute.forward(ctx, sk.carry(fn), x)


@pytest.mark.parametrize(
    "run",
    [lambda x: Recompute.apply(sk.carry(block), x), lambda x: CarriesByItself.apply(block, x)],
    ids=["by the caller", "by the function"],
)
def test_carry_serves_any_function_that_recomputes(run, x):
    with scaled_sin():
        loss = run(x).sum()
    loss.backward()
    assert_right_gradient(x)


def test_such_a_function_may_run_backward_inside_the_block(x):
    with scaled_sin():
        Recompute.apply(block, x).sum().backward()
    assert_right_gradient(x)


def test_such_a_function_is_refused_without_the_mode(x):
    with scaled_sin():
        loss = Recompute.apply(block, x).sum()
    with pytest.raises(sk.SubclassError, match="recomputed without it"):
        loss.backward()


def test_a_subclass_of_torchs_checkpoint_is_recognized_under_any_name(x):
    class Renamed(CheckpointFunction):
        pass

    loss = Renamed.apply(block, False, x).sum()
    with pytest.raises(sk.SubclassError, match="ran without scaled_sin"), scaled_sin():
        loss.backward()


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_function_that_is_only_named_a_checkpoint_is_left_alone(x, create_graph):
    class SinCheckpoint(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.derivative = torch.cos
            ctx.save_for_backward(x)
            return x.sin()

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.derivative(*ctx.saved_tensors)

    with scaled_sin():
        loss = SinCheckpoint.apply(x).exp().sum()
    (x.grad,) = torch.autograd.grad(loss, x, create_graph=create_graph)
    assert_right_gradient(x)
