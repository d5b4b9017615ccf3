"""torch's own `replicate` and `Broadcast`, over a stand-in for the copy that only CUDA has."""

import copy

import pytest
import torch
from torch import nn
from torch._utils import _flatten_dense_tensors, _take_tensors, _unflatten_dense_tensors
from torch.nn.parallel import comm, parallel_apply, replicate
from torch.testing import assert_close

import subclasskit as sk
from tests.device import DEVICE, OTHER_DEVICE, needs_two_devices


@sk.tensor
class Labelled:
    elem: torch.Tensor
    label: str = ""


@sk.tensor
class Scaled:
    codes: torch.Tensor
    scale: torch.Tensor

    def materialize(self):
        return self.codes * self.scale

    @classmethod
    def encode(cls, dense):
        scale = dense.abs().amax(-1, keepdim=True) / 127
        return cls((dense / scale).round().to(torch.int8), scale)


@sk.parameter
class Noted(nn.Parameter):
    note: str = ""


def broadcast_coalesced(tensors, devices, buffer_size=2**20):
    """As in C++: the copies are new plain buffers, filled from the raw memory of the first."""
    copies = {}
    for chunk in _take_tensors(tensors, buffer_size):
        flat = _flatten_dense_tensors(chunk)
        assert type(flat) is torch.Tensor
        pieces = _unflatten_dense_tensors(flat.to(OTHER_DEVICE), chunk)
        copies.update(zip(map(id, chunk), map(torch.ops.aten.detach, pieces), strict=True))
    return [list(tensors), [copies[id(t)] for t in tensors]]


@pytest.fixture
def _broadcasting(monkeypatch):
    if DEVICE.type != "cuda":
        monkeypatch.setattr(comm, "broadcast_coalesced", broadcast_coalesced)
        monkeypatch.setattr(comm.nccl, "is_available", lambda tensors: False)


def labelled(model):
    sk.wrap(model, lambda w: Labelled(w, "a"), "0.weight")
    return sk.wrap(model, lambda w: Labelled(w, "a"), "1.bias")


def encoded(model):
    return sk.wrap(model, Scaled.encode, "*.weight")


def annotated(model):
    return sk.annotate(model, Noted, "*", note="n")


MODELS = {
    "transparent": labelled,
    "encoded": encoded,
    "nested": lambda m: labelled(encoded(m)),
    "annotated": lambda m: annotated(encoded(m)),
    "preserved": lambda m: sk.preserve(annotated(labelled(m))),
    "exposed": lambda m: sk.expose(annotated(encoded(m))),
}


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)).to(DEVICE)


@needs_two_devices
@pytest.mark.usefixtures("_broadcasting")
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", MODELS)
def test_replicas_keep_their_wrappers_and_return_their_gradients(name, training):
    model, x = MODELS[name](net()), torch.randn(6, 4).to(DEVICE)
    alone = copy.deepcopy(model)
    with torch.set_grad_enabled(training):
        replicas = replicate(model, [0, 1], detach=not training)
        outputs = parallel_apply(replicas, [x[:3], x[3:].to(OTHER_DEVICE)], devices=[0, 1])
    for replica, device in zip(replicas, (DEVICE, OTHER_DEVICE), strict=True):
        for ours, theirs in zip(replica, model, strict=True):
            assert ours.weight.device == device
            assert sk.layers(ours.weight) == sk.layers(theirs.weight)
            assert sk.layers(ours.bias) == sk.layers(theirs.bias)
    out = torch.cat([sk.materialize(y).to(DEVICE) for y in outputs])
    assert_close(out.cpu(), sk.materialize(alone(x)).cpu())
    if training:
        out.square().sum().backward()
        sk.materialize(alone(x)).square().sum().backward()
        for ours, theirs in zip(model.parameters(), alone.parameters(), strict=True):
            assert_close(sk.materialize(ours.grad).cpu(), sk.materialize(theirs.grad).cpu())


@needs_two_devices
@pytest.mark.usefixtures("_broadcasting")
def test_a_mode_that_the_replicas_will_not_see_warns():
    @sk.observer
    def looking(op, args, kwargs, out):
        pass

    model = net()
    with pytest.warns(sk.SubclassWarning, match="threads of their own"), looking():
        replicate(model, [0, 1])


def test_each_piece_of_a_buffer_gets_its_own_wrappers_back():
    values = torch.randn(4, 2, 3).to(DEVICE)
    weight = nn.Parameter(Scaled.encode(values[3]))
    tensors = [Labelled(values[0], "a"), values[1], Labelled(values[2], "b"), weight]
    flat = _flatten_dense_tensors(tensors)
    first, plain, second, same = _unflatten_dense_tensors(flat, tensors)
    assert (first.label, type(plain), second.label) == ("a", torch.Tensor, "b")
    assert torch.equal(same.codes, weight.codes)
    same.sum().backward()
    assert weight.grad.tolist() == [[1] * 3] * 2
    for piece, t in zip(_unflatten_dense_tensors(flat * 2, tensors), tensors, strict=True):
        assert torch.equal(sk.materialize(piece), sk.materialize(t) * 2)


@needs_two_devices
@pytest.mark.usefixtures("_broadcasting")
@pytest.mark.parametrize("leaf", ["members", "flat"])
def test_a_flattened_submodule_is_replicated(leaf):
    model, plain = nn.Sequential(sk.FlattenParamsWrapper(net(), leaf=leaf)), net()
    x = torch.randn(3, 4)
    replicate(model, [0, 1])[1](x.to(OTHER_DEVICE)).sum().backward()
    plain(x.to(DEVICE)).sum().backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert_close(ours.grad.cpu(), theirs.grad.cpu())


def test_a_write_to_the_piece_for_an_encoded_weight_reaches_the_buffer():
    parameters = list(encoded(net()).parameters())
    with torch.no_grad():
        flat = _flatten_dense_tensors(parameters)
        expected = flat * 2
        for piece in _unflatten_dense_tensors(flat, parameters):
            piece.mul_(2)
    assert torch.equal(flat, expected)
