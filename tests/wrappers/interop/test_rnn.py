"""Recurrent layers with wrapped weights, moved to a device and asked to flatten them for cuDNN."""

import contextlib
import copy
import pickle

import pytest
import torch
import torch.backends.cudnn.rnn
from torch import nn
from torch.testing import assert_close

import subclasskit as sk
from tests.device import DEVICE
from tests.wrappers.interop.test_data_parallel import Labelled, Noted, Scaled

MODELS = {
    "encoded": lambda m: sk.wrap(m, Scaled.encode, "weight_*"),
    "one encoded": lambda m: sk.wrap(m, lambda w: Labelled(Scaled.encode(w)), "weight_hh*"),
    "transparent": lambda m: sk.wrap(m, Labelled, "weight_*"),
    "exposed": lambda m: sk.expose(sk.wrap(m, Scaled.encode, "weight_*")),
}


@pytest.fixture
def as_if_cudnn(monkeypatch):
    """Has `flatten_parameters` go all the way, to an operator that has no kernel but CUDA's."""

    def start():
        if DEVICE.type != "cuda":
            monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda t: True), raising=False)
            monkeypatch.setattr(torch.backends.cudnn, "is_acceptable", lambda t: True)
            monkeypatch.setattr(torch.backends.cudnn.rnn, "get_cudnn_mode", lambda mode: 0)
            monkeypatch.setattr(torch.cuda, "device_of", contextlib.nullcontext)
            monkeypatch.setattr(torch, "_use_cudnn_rnn_flatten_weight", lambda: True)

    return start


@pytest.mark.filterwarnings("ignore:RNN module weights are not part")
@pytest.mark.parametrize("cls", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("name", MODELS)
def test_it_moves_flattens_and_runs(name, cls, as_if_cudnn):
    torch.manual_seed(0)
    model, plain, x = MODELS[name](cls(4, 3)), cls(4, 3), torch.randn(5, 2, 4)
    sk.annotate(model, Noted, "bias_*", note="n")
    layers = sk.layers(model.weight_hh_l0)
    plain.load_state_dict({k: sk.materialize(getattr(model, k)) for k in plain.state_dict()})
    as_if_cudnn()
    model.to(DEVICE).flatten_parameters()
    assert (sk.layers(model.weight_hh_l0), model.bias_hh_l0.note) == (layers, "n")
    out, expected = sk.materialize(model(x.to(DEVICE))[0]), plain(x)[0]
    out.sum().backward()
    expected.sum().backward()
    close = {"atol": 1e-3, "rtol": 1e-3}
    assert_close(out.cpu(), expected, **close)
    assert_close(sk.materialize(model.bias_hh_l0.grad).cpu(), plain.bias_hh_l0.grad, **close)


def test_a_weight_that_is_assigned_and_then_copied(as_if_cudnn):
    model = nn.LSTM(4, 3)
    model.weight_ih_l0 = nn.Parameter(Scaled.encode(model.weight_ih_l0.detach()))
    as_if_cudnn()
    for twin in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert sk.layers(twin.to(DEVICE).weight_ih_l0) == sk.layers(model.weight_ih_l0)


def test_the_pointer_that_it_was_given_is_no_number(as_if_cudnn):
    w = Scaled.encode(torch.ones(2, 2, device=DEVICE))
    as_if_cudnn()
    for use in (int, bool, lambda pointer: pointer == 0, lambda pointer: 8 + pointer):
        with pytest.raises(sk.SubclassError, match="only has their encoding"):
            use(w.data_ptr())
