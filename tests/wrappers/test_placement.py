"""Where a wrapper and its fields are."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.optim.optimizer import _default_to_fused_or_foreach
from torch.testing import assert_close

import subclasskit as sk
from tests.device import DEVICE, OTHER_DEVICE, host_syncs, needs_accelerator, needs_two_devices

pytestmark = needs_accelerator


@sk.tensor
class FollowsScale:
    host: torch.Tensor
    scale: torch.Tensor

    def materialize(self):
        return self.host.to(self.scale.device, non_blocking=True) * self.scale


@sk.tensor
class NamesDevice:
    host: torch.Tensor
    target: torch.device

    def materialize(self):
        return self.host.to(self.target, non_blocking=True) * 2


@sk.tensor
class FixedDevice:
    host: torch.Tensor

    def materialize(self):
        return self.host.to(DEVICE) * 2


@sk.tensor
class Doubled:
    stored: torch.Tensor

    def materialize(self):
        return self.stored * 2

    @classmethod
    def encode(cls, dense):
        return cls(dense / 2)


@sk.tensor
class Marked:
    elem: torch.Tensor
    label: str = ""


@sk.parameter
class Grouped(nn.Parameter):
    group: str = ""


def compiled_clone(w):
    torch.compiler.reset()
    return torch.compile(lambda t: t.clone(), backend="aot_eager", fullgraph=True)(w)


HOST = torch.arange(12.0).view(3, 4)
MOVABLE = {
    "scale": lambda: FollowsScale(HOST, torch.full((3, 1), 2.0, device=DEVICE)),
    "0-d scale": lambda: FollowsScale(HOST, torch.full((), 2.0, device=DEVICE)),
    "static": lambda: NamesDevice(HOST, DEVICE),
}
OFFLOADED = MOVABLE | {"fixed": lambda: FixedDevice(HOST)}
KEEPS_PLACES = {
    "itself": lambda w: w,
    "cast": lambda w: w.double(),
    "clone": torch.clone,
    "deepcopy": copy.deepcopy,
    "pickle": lambda w: pickle.loads(pickle.dumps(w)),
    "view": lambda w: w.t().t(),
    "parameter": lambda w: nn.ParameterList([w]).to(DEVICE).double()[0].detach(),
    "compiled": lambda w: torch.compile(lambda t: t.clone(), backend="aot_eager", fullgraph=True)(
        w
    ),
}


@pytest.mark.parametrize("make", OFFLOADED.values(), ids=OFFLOADED)
@pytest.mark.parametrize("change", KEEPS_PLACES.values(), ids=KEEPS_PLACES)
def test_an_offloaded_field_stays_on_the_host(make, change):
    w = change(make())
    assert w.device == DEVICE and w.host.is_cpu
    assert_close((w + torch.ones(4, device=DEVICE)).cpu().float(), HOST * 2 + 1)


@pytest.mark.parametrize("make", OFFLOADED.values(), ids=OFFLOADED)
def test_to_empty_leaves_an_offloaded_field_on_the_host(make):
    w = nn.ParameterList([make()]).to_empty(device=DEVICE)[0]
    assert w.device == DEVICE and w.host.is_cpu


@needs_two_devices
@pytest.mark.parametrize("make", MOVABLE.values(), ids=MOVABLE)
def test_a_move_takes_the_value_and_leaves_what_is_offloaded(make):
    w = make().to(OTHER_DEVICE)
    assert w.device == w.materialize().device == OTHER_DEVICE and w.host.is_cpu
    assert type(w.cpu()) is type(w) and w.to("meta").host.is_meta
    assert_close(w.cpu().materialize(), HOST * 2)


def test_a_value_that_cannot_move_is_decoded():
    assert_close(FixedDevice(HOST).cpu(), HOST * 2)


def test_construction_does_not_wait_for_the_device():
    scale = torch.ones(5, 1, device=DEVICE)
    with host_syncs() as seen:
        FollowsScale(torch.ones(5, 7), scale).double()
        Marked(Doubled(scale))
    assert not seen


def test_a_mixed_group_takes_foreach_and_steps_as_a_plain_one():
    makers = [torch.clone, Marked, Doubled.encode, lambda t: Marked(Doubled.encode(t))]
    ours = [nn.Parameter(make(HOST.to(DEVICE))) for make in makers]
    ours.append(sk.annotate(nn.Parameter(Doubled.encode(HOST.to(DEVICE))), Grouped))
    plain = [nn.Parameter(HOST.to(DEVICE)) for _ in ours]
    assert _default_to_fused_or_foreach(ours, False) == (False, True)
    for group in (ours, plain):
        optimizer = torch.optim.AdamW(group, lr=0.1)
        for _ in range(2):
            sum((i + 1) * p.sin().sum() for i, p in enumerate(group)).backward()
            nn.utils.clip_grad_norm_(group, 1.0)
            optimizer.step()
    assert_close([sk.materialize(p).cpu() for p in ours], [p.cpu() for p in plain])


@pytest.mark.parametrize(
    "make", [lambda: Doubled(HOST.to(DEVICE)), lambda: Marked(HOST.to(DEVICE)), MOVABLE["scale"]]
)
def test_record_stream_is_no_write(make):
    w = make()
    tensors = [w, *(t for t in sk.fields_of(w).values() if isinstance(t, torch.Tensor))]
    before = [t._version for t in tensors]
    w.record_stream(torch.accelerator.current_stream())
    assert [t._version for t in tensors] == before


@pytest.mark.parametrize("make", [Doubled, Marked, lambda t: Marked(Doubled(t), "a")])
def test_a_pinned_wrapper_is_whole_and_moves_without_a_wait(make):
    w = make(HOST)
    (pinned,) = torch.utils.data.DataLoader([w], batch_size=None, pin_memory=True)
    assert pinned.is_pinned() and not w.is_pinned() and pinned.pin_memory() is pinned
    with host_syncs() as seen:
        moved = pinned.to(DEVICE, non_blocking=True)
    assert not seen and sk.layers(moved) == sk.layers(w) and not moved.is_pinned()
    assert_close(sk.materialize(moved).cpu(), sk.materialize(w))
