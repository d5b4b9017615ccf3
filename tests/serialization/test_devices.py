"""Checkpoints of tensors that the host cannot read as they are."""

import weakref

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import subclasskit as sk
from tests.device import DEVICE, needs_accelerator
from tests.samples import Int8
from tests.serialization.stored import holding


@sk.tensor(name="devices.Offloaded")
class Offloaded:
    host: torch.Tensor
    scale: torch.Tensor

    def materialize(self):
        return self.host.to(self.scale.device) * self.scale


def values(model):
    return {name: sk.materialize(t).cpu() for name, t in model.state_dict().items()}


def mixed(device):
    model = nn.Sequential(*[nn.Linear(8, 8, device=device) for _ in range(3)])
    table = torch.randn(4, 6).to(device)
    parts = {
        "left": table[:, :4],
        "right": table[1:, 2:],
        "turned": torch.randn(3, 5).to(device).t(),
    }
    return model.append(holding(**parts))


@pytest.mark.parametrize("target", [DEVICE, "cpu", "meta"])
def test_a_round_trip(tmp_path, target):
    source = sk.wrap(mixed(DEVICE), Int8.encode, "1.weight")
    sk.save(source, tmp_path / "model")
    model = sk.load(mixed(target), tmp_path / "model", device=DEVICE)
    torch.testing.assert_close(values(model), values(source), rtol=0, atol=0)
    assert model[1].weight.codes.device == (torch.device("cpu") if target == "cpu" else DEVICE)
    model[3].left.zero_()
    assert not model[3].right.cpu()[:, :2].any() and model[3].right.cpu()[:, 2:].all()


class LiveCopies(TorchDispatchMode):
    """The most bytes that the new CPU tensors of the block hold at one time."""

    def __init__(self):
        super().__init__()
        self.made, self.peak = [], 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **(kwargs or {}))
        is_new = not any(result.alias_info for result in op._schema.returns)
        if is_new and isinstance(out, torch.Tensor) and out.is_cpu:
            self.made.append(weakref.ref(out.untyped_storage()))
            self.peak = max(
                self.peak, sum(ref().nbytes() for ref in self.made if ref() is not None)
            )
        return out


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.randn(32, 32).to(DEVICE).t(),
        lambda: torch.randn(32, 16, dtype=torch.complex64).conj(),
        lambda: torch.randn(32, 8, dtype=torch.complex128).t(),
    ],
)
def test_saving_copies_one_tensor_at_a_time(tmp_path, make):
    source, model = (holding(**{f"t{i}": make() for i in range(6)}) for _ in range(2))
    with LiveCopies() as seen:
        sk.save(source, tmp_path / "model")
    assert 4096 <= seen.peak <= 2 * 4096
    sk.load(model, tmp_path / "model")
    torch.testing.assert_close(values(model), values(source), rtol=0, atol=0)


def offloaded(dtype=torch.float32):
    model = nn.Linear(4, 4, bias=False, device=DEVICE, dtype=dtype)
    return sk.wrap(model, lambda w: Offloaded(w.cpu(), torch.ones(4, 1, dtype=dtype).to(DEVICE)))


@needs_accelerator
@pytest.mark.filterwarnings("ignore:sk.load makes new parameters")
@pytest.mark.parametrize("exposed", [False, True])
@pytest.mark.parametrize(
    "target",
    [
        offloaded,
        lambda: offloaded(torch.float64),
        lambda: nn.Linear(4, 4, bias=False, device=DEVICE),
        lambda: nn.Linear(4, 4, bias=False, device="meta"),
    ],
)
def test_an_offloaded_field_stays_on_the_cpu(tmp_path, target, exposed):
    source = sk.expose(offloaded()) if exposed else offloaded()
    sk.save(source, tmp_path / "model")
    weight = sk.load(target(), tmp_path / "model", device=DEVICE).weight
    assert weight.host.is_cpu and weight.scale.device == weight.device == DEVICE
    assert torch.equal(sk.materialize(weight).cpu(), sk.materialize(source.weight).cpu())
