import contextlib
import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.modules import module as torch_module
from torch.utils.checkpoint import checkpoint

import subclasskit as sk
from tests.modes.examples import aten, log


@sk.observer(modules=True)
def places(op, args, kwargs, out, *, found):
    found.setdefault(op.overloadpacket, []).append(tuple(sk.current_module()))


class Apply(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, x):
        return self.fn(x)


@dataclasses.dataclass
class Output:
    values: dict


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(4, 3)
        self.branches = nn.ModuleList([Apply(torch.tanh), Apply(torch.sigmoid)])

    def forward(self, ids):
        x = self.embed(ids).relu()
        return Output({"y": self.branches[0](x=x) * self.branches[1](x)})


def test_each_operator_is_placed_in_forward_and_backward():
    net, ids = Net(), torch.tensor([1, 2])
    with places(found=(found := {})):
        net(ids).values["y"].softmax(0).sum().backward()
        torch.optim.SGD(net.parameters()).step()
    for forward, backward, name in [
        (aten.embedding, aten.embedding_dense_backward, "Net.embed"),
        (aten.relu, aten.threshold_backward, "Net"),
        (aten.tanh, aten.tanh_backward, "Net.branches.0"),
        (aten.sigmoid, aten.sigmoid_backward, "Net.branches.1"),
        (aten._softmax, aten._softmax_backward_data, ""),
    ]:
        assert (found[forward], found[backward]) == ([(name, False)], [(name, True)])
    assert found[aten.add_] == [("", False)]


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_recomputed_forward_counts_as_backward(reentrant):
    model = Apply(None)
    model.inner = nn.Tanh()
    model.fn = lambda x: checkpoint(model.inner, x, use_reentrant=reentrant)
    with places(found=(found := {})):
        model(torch.ones(2, requires_grad=True)).sum().backward()
    assert found[aten.tanh] == [("Apply.inner", False), ("Apply.inner", True)]
    assert found[aten.tanh_backward] == [("Apply.inner", True)]


def test_gradients_of_leaves_can_be_asked_for():
    x = torch.ones(2, requires_grad=True)
    with places(found=(found := {})):
        torch.autograd.grad(nn.Tanh()(x).sum(), x)
    assert found[aten.tanh_backward] == [("Tanh", True)]


def test_a_module_that_raises_is_left():
    with places(found=(found := {})):
        with pytest.raises(RuntimeError):
            nn.Sequential(nn.Linear(2, 2))(torch.ones(3))
        torch.zeros(1)
    assert found[aten.zeros] == [("", False)]


def test_a_block_inside_a_forward_and_a_module_made_on_the_spot():
    found = {}
    inner = Apply(lambda x: nn.Tanh()(x))
    Apply(places(found=found)(inner))(torch.ones(1))
    assert found[aten.tanh] == [("Apply.Tanh", False)]


def test_threads_have_their_own_place():
    with places(found=(found := {})), ThreadPoolExecutor(1) as pool:
        work = sk.carry(lambda x: nn.Tanh()(x.neg()))
        Apply(lambda x: pool.submit(work, x).result().exp())(torch.ones(1))
    assert [found[op][0][0] for op in (aten.neg, aten.tanh, aten.exp)] == ["", "Tanh", "Apply"]


def test_only_a_mode_that_asks_pays():
    hooks = torch_module._global_forward_hooks
    before = len(hooks)
    with log(sink=[]):
        assert len(hooks) == before
        with sk.fuse(places(found={}), places(found={})):
            assert len(hooks) == before + 1


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("change", ["added", "removed"])
def test_the_hooks_may_come_and_go_during_another_threads_forward(change, fails):
    started, resume = threading.Event(), threading.Event()

    def paused(x):
        started.set()
        resume.wait(10)
        return {}["own error"] if fails else nn.Tanh()(x)

    model, x = Apply(paused), torch.ones(1)
    model.register_forward_hook(lambda module, args, out: out, always_call=True)
    with ThreadPoolExecutor(1) as pool, contextlib.ExitStack() as block:
        if change == "removed":
            block.enter_context(places(found={}))
        running = pool.submit(model, x)
        assert started.wait(10)
        block.enter_context(places(found={})) if change == "added" else block.close()
        resume.set()
        if fails:
            assert isinstance(running.exception(), KeyError)
        else:
            assert torch.equal(running.result(), x.tanh())


def test_the_hooks_leave_another_threads_modules_alone():
    class Unhashable(nn.Tanh):
        __hash__ = None

    x = torch.ones(1)
    with places(found={}), ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(Unhashable(), x).result(), x.tanh())
