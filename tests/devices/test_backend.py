"""The device has the traits that the other tests rely on to find faults."""

import gc
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.device import (
    DEVICE,
    HANDLES,
    OTHER_DEVICE,
    host_syncs,
    needs_accelerator,
    needs_second,
    needs_two_devices,
)

pytestmark = needs_accelerator


def test_backward_gives_real_values_on_another_thread():
    x = torch.arange(6.0).view(2, 3).to(DEVICE).requires_grad_()
    threads = []
    x.register_hook(lambda grad: threads.append(threading.get_ident()))
    (x @ x.T).sum().backward()
    assert x.grad.device == DEVICE
    assert x.grad.tolist() == [[6, 10, 14]] * 2
    assert len(threads) == 1 and threads != [threading.get_ident()]


@pytest.mark.parametrize("other", ["cpu", pytest.param(OTHER_DEVICE, marks=needs_two_devices)])
def test_mixed_devices_are_refused(other):
    x = torch.ones(2, device=DEVICE)
    with pytest.raises(RuntimeError, match="same device"):
        x + x.to(other)


def test_only_waits_are_counted():
    x = torch.ones(2, device=DEVICE)
    with host_syncs() as quiet:
        total = (x * 2).sum()
    with host_syncs() as seen:
        total.item()
        x.cpu()
    assert not quiet
    assert seen.total() == 2


def test_memory_can_be_pinned():
    x = torch.ones(2)
    assert x.pin_memory().is_pinned() and not x.is_pinned()


@needs_second
def test_only_handles_make_separate_tensors_seem_to_overlap():
    tensors = [torch.empty(1024, device=DEVICE) for _ in range(3)]
    a, b, c = sorted(t.data_ptr() for t in tensors)
    assert (min(b - a, c - b) < tensors[0].nbytes) == HANDLES


def test_sparse_gradients_match_the_cpu():
    def gradient(device):
        weight = torch.ones(4, 2, device=device, requires_grad=True)
        for rows in ([1, 1, 3], [0, 1]):
            F.embedding(torch.tensor(rows, device=device), weight, sparse=True).sum().backward()
        assert weight.grad.is_sparse and weight.grad.device == weight.device
        return weight.grad.to_dense().tolist()

    assert gradient(DEVICE) == gradient("cpu")


def test_the_peak_of_memory_is_recorded():
    gc.collect()
    torch.accelerator.reset_peak_memory_stats()
    before = torch.accelerator.memory_allocated()
    torch.empty(1024, device=DEVICE)
    assert torch.accelerator.memory_allocated() == before
    assert torch.accelerator.max_memory_allocated() == before + 4096


@pytest.mark.parametrize("cls", [nn.LSTMCell, nn.GRUCell])
def test_rnn_cells_match_the_cpu(cls):
    cell, x = cls(3, 4), torch.randn(2, 3)
    expected = cell(x, cell(x))
    cell, x = cell.to(DEVICE), x.to(DEVICE)
    torch.testing.assert_close(cell(x, cell(x)), expected, check_device=False)


def test_conjugate_and_negative_views_are_resolved():
    x = torch.tensor([1 + 2j], device=DEVICE).conj()
    assert (x * 2).tolist() == [2 - 4j]
    assert (x.imag * 2).tolist() == [-4]
