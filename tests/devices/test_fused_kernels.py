"""cuDNN's RNNs and the attention backends. Another device runs whichever kernels it has."""

import contextlib
import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import subclasskit as sk
from tests.device import DEVICE, needs_cuda
from tests.devices.stacks import Training, assert_same_weights, every_stack, unchanged
from tests.wrappers.kinds import KINDS, MAIN, assert_same

RNNS = {
    "rnn": functools.partial(nn.RNN, 8, 8),
    "gru": functools.partial(nn.GRU, 8, 8, bidirectional=True),
    "lstm": functools.partial(nn.LSTM, 8, 8, num_layers=2),
}
every_rnn = pytest.mark.parametrize("build", RNNS.values(), ids=RNNS)


@needs_cuda
@every_rnn
def test_the_rnns_here_use_cudnn(build):
    x = torch.randn(3, 2, 8, device=DEVICE)
    if torch.version.hip or not torch.backends.cudnn.is_acceptable(x):
        pytest.skip("this torch has no cuDNN")
    assert "Cudnn" in build().to(DEVICE)(x)[0].grad_fn.name()


@every_stack
@every_rnn
def test_an_rnn_trains_after_it_is_moved(build, stack):
    rnn = build()
    plain, ours = Training("plain", copy.deepcopy(rnn), DEVICE), Training(stack, rnn, DEVICE)
    classes = [type(param) for param in rnn.parameters()]
    for x in torch.randn(2, 3, 2, 8, device=DEVICE):
        # Many models call this in every forward. With cuDNN it moves the weights to one buffer.
        rnn.flatten_parameters()
        ours.step(x)
        plain.step(x)
    assert_same_weights(ours, plain)
    assert [type(param) for param in rnn.parameters()] == classes


NO_FLASH = pytest.mark.skipif(DEVICE.type == "second", reason="the second device has only MATH")
BACKENDS = [
    pytest.param(SDPBackend.MATH, id="math"),
    pytest.param(SDPBackend.FLASH_ATTENTION, id="flash", marks=NO_FLASH),
    pytest.param(SDPBackend.EFFICIENT_ATTENTION, id="efficient", marks=needs_cuda),
    pytest.param(SDPBackend.CUDNN_ATTENTION, id="cudnn", marks=needs_cuda),
]


def attend(make, inputs, grad, causal):
    leaves = [make(t.clone()).requires_grad_() for t in inputs]
    out = sk.materialize(F.scaled_dot_product_attention(*leaves, is_causal=causal))
    return [out, *torch.autograd.grad(out, leaves, grad)]


@pytest.mark.parametrize("kind", [*MAIN, "mode"])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("backend", BACKENDS)
def test_attention_and_its_gradients(backend, causal, kind):
    # The fused CUDA kernels need half precision, and their backward adds in no fixed order.
    half = DEVICE.type == "cuda"
    dtype, tolerances = (torch.float16, {"rtol": 1e-2, "atol": 1e-2}) if half else (None, {})
    # Heads are split off by a transpose, as in a model, so the inputs are not contiguous.
    *inputs, grad = torch.randn(4, 2, 64, 2, 64, device=DEVICE, dtype=dtype).transpose(2, 3)
    with sdpa_kernel(backend):
        try:
            plain = attend(torch.clone, inputs, grad, causal)
        except RuntimeError as error:
            if not half or not any(s in str(error) for s in ("No available", "No viable")):
                raise
            pytest.skip(f"this GPU has no {backend.name} for plain tensors")
        with unchanged() if kind == "mode" else contextlib.nullcontext():
            ours = attend(KINDS.get(kind, torch.clone), inputs, grad, causal)
    assert_same(ours, plain, **tolerances)
