import gc
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import subclasskit as sk
from subclasskit.modes import probes
from tests.device import DEVICE
from tests.modes.examples import aten, log, peak, scaled_sin


@sk.probe(ops=[aten.sin, aten.exp])
def first(op, args, kwargs, out, *, count=1):
    return out[:count]


def test_records_in_order_with_modules():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh()).to(DEVICE)
    x = torch.randn(2, 4, device=DEVICE)
    with peak() as seen:
        out = model(x)
        out.sum().backward()
    found = [r for r in seen.records if r.op in (aten.tanh.default, aten.tanh_backward.default)]
    assert [r.module for r in found] == [("Sequential.1", False), ("Sequential.1", True)]
    assert_close([value for _, _, value in found], [out.abs().max(), (1 - out**2).max()])
    assert not any(r.value.requires_grad for r in seen.records)
    seen.clear()
    assert seen.records == []


def test_a_record_keeps_no_activation_and_does_not_change_with_it():
    x = torch.ones(1000, device=DEVICE, requires_grad=True)
    with first(count=2) as seen:
        out = x.sin()
        out.detach().zero_()
    tensor, memory = weakref.ref(out), StorageWeakRef(out.untyped_storage())
    del out
    gc.collect()
    assert tensor() is None and memory.expired()
    ((op, module, value),) = seen.records
    assert op is aten.sin.default and module is None
    assert_close(value, x[:2].sin())


@pytest.mark.parametrize("fused", [False, True])
def test_other_modes_neither_see_nor_change_a_measurement(fused):
    sine = sk.probe(lambda op, args, kwargs, out: out.sin())
    x, ops = torch.ones(2, device=DEVICE), []
    modes = scaled_sin(), log(sink=ops), sine(), sine()
    if fused:
        sk.fuse(*modes)(torch.sin)(x)
    else:
        with modes[0], modes[1], modes[2], modes[3]:
            x.sin()
    assert ops == [aten.sin.default]
    for probe in modes[2:]:
        assert_close([r.value for r in probe.records], [(2 * x.sin()).sin()])


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_is_not_recorded_again(reentrant):
    x = torch.ones(2, device=DEVICE, requires_grad=True)
    with first() as seen:
        checkpoint(lambda x: x.sin().exp(), x, use_reentrant=reentrant).sum().backward()
    assert [r.op for r in seen.records] == [aten.sin.default, aten.exp.default]


def test_a_wrapper_is_recorded_as_its_value():
    @sk.tensor
    class Tagged:
        elem: torch.Tensor

    with first() as seen:
        Tagged(torch.zeros(2, device=DEVICE)).exp()
    assert type(seen.records[0].value) is torch.Tensor and seen.records[0].value == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("limit", "value"), [("MOST_RECORDS", 3), ("MOST_BYTES", 12)])
def test_growth_is_reported_unless_the_records_are_cleared(monkeypatch, limit, value):
    monkeypatch.setattr(probes, limit, value)
    x = torch.ones(2, device=DEVICE)
    with first() as seen:
        for _ in range(3):
            seen.clear()
            x.sin().sin().sin()
        with pytest.warns(sk.SubclassWarning, match="4 records of 16 bytes"):
            x.sin()


def test_a_number_is_refused():
    reading = sk.probe(lambda op, args, kwargs, out: out.sum().item())
    with pytest.raises(sk.DispatchError, match="returned a float"), reading():
        torch.ones(1)


def test_a_pickle_keeps_the_options():
    with pickle.loads(pickle.dumps(first(count=2))) as seen:
        torch.ones(3).sin()
    assert seen.records[0].value.shape == (2,)
