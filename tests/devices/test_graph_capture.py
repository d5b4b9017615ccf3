"""A captured training step trains as the eager step does.

CUDA captures a real graph. Elsewhere `Recording` stands in for one, with the same two demands: the
step never waits for the device, and its state stays in the same memory from step to step.
"""

import copy

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import subclasskit as sk
from tests.device import DEVICE, host_syncs, needs_accelerator
from tests.devices.stacks import Training, assert_same_weights, every_stack, mlp, sgd

WARM_UP = 3


class Recording(TorchDispatchMode):
    """Notes the device's kernels, to run them again on the same memory with no other Python."""

    def __init__(self):
        super().__init__()
        # In a slot of torch's own modes, it also sees what flat parameters hide from users' modes.
        self._mode_key = torch._C._TorchDispatchModeKey.FUNCTIONAL
        self.kernels = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for cls in types):
            return NotImplemented
        out = op(*args, **kwargs or {})
        call = (args, kwargs or {}, out)
        on_device = any(t.device == DEVICE for t in _tensors(call))
        if on_device and not op.is_view and torch.Tag.inplace_view not in op.tags:
            self.kernels.append((op, *tree_map_only(torch.Tensor, torch.Tensor.detach, call)))
        return out

    @torch.no_grad()
    def replay(self):
        for op, args, kwargs, out in self.kernels:
            for old, new in zip(_tensors(out), _tensors(op(*args, **kwargs)), strict=True):
                old.copy_(new)


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def capture(step):
    """Runs the step `WARM_UP + 1` times, and returns the function that replays it."""
    if DEVICE.type == "cuda":
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(WARM_UP):
                step()
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        # Capturing runs no kernel.
        graph.replay()
        return graph.replay
    for _ in range(WARM_UP - 1):
        step()
    if DEVICE.type == "cpu":
        step()
    else:
        with host_syncs() as waits:
            step()
        assert not waits
    with Recording() as recording:
        step()
    return recording.replay


def assert_replays_train(ours, plain):
    first, *batches = torch.randn(4, 4, 8, device=DEVICE)
    static = first.clone()
    replay = capture(lambda: ours.step(static))
    for _ in range(WARM_UP + 1):
        plain.step(first)
    for x in batches:
        static.copy_(x)
        replay()
        plain.step(x)
    assert_same_weights(ours, plain)


def adamw(params):
    return torch.optim.AdamW(params, lr=0.01, eps=1e-4, capturable=True)


@every_stack
@pytest.mark.parametrize("factory", [sgd, pytest.param(adamw, marks=needs_accelerator)])
def test_a_replayed_step_trains(stack, factory):
    model = mlp()
    plain = Training("plain", copy.deepcopy(model), DEVICE, factory)
    assert_replays_train(Training(stack, model, DEVICE, factory), plain)


class Blocks(nn.Module):
    def __init__(self, product):
        super().__init__()
        self.product = product
        self.weight, self.bias = nn.Parameter(torch.randn(2, 4, 4)), nn.Parameter(torch.randn(8))

    def forward(self, x):
        return self.product(self.bias, x, self.weight)


def test_a_replayed_block_diagonal_step_trains():
    ours = Blocks(sk.block_diag_addmm)
    plain = copy.deepcopy(ours)
    plain.product = lambda bias, x, blocks: bias + x @ torch.block_diag(*blocks)
    assert_replays_train(Training("plain", ours, DEVICE), Training("plain", plain, DEVICE))


def test_state_that_moves_to_new_memory_is_not_replayed():
    state = [torch.zeros(1, device=DEVICE), torch.zeros(1, device=DEVICE)]
    old = []

    def step():
        old.append(state[1])
        state[0].add_(1)
        state[1] = state[1] + 1

    capture(step)()
    assert [t.item() for t in state] == [WARM_UP + 2, WARM_UP + 1]
