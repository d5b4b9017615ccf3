"""Wrappers that state their metadata, and need hold no tensor."""

import copy
import io

import pytest
import torch
from torch import Tensor, nn
from torch.testing import assert_close

import subclasskit as sk
from tests.device import DEVICE


@sk.tensor(name="declared.Seeded")
class Seeded:
    seed: int
    sizes: tuple[int, ...] = (3, 4)

    def tensor_meta(self):
        return self.sizes, torch.float32, "cpu"

    def materialize(self):
        return noise(self.seed, self.sizes)


@sk.tensor(name="declared.OnDisk")
class OnDisk:
    path: str

    def tensor_meta(self):
        return (3, 4), torch.float32, "cpu"

    def materialize(self):
        return torch.load(self.path)


def noise(seed, sizes=(3, 4)):
    return torch.randn(sizes, generator=torch.Generator().manual_seed(seed), device="cpu")


def reloaded(value):
    torch.save(value, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()))


def test_nothing_is_read_until_the_value_is_needed(tmp_path):
    w = OnDisk(str(tmp_path / "later")).to(DEVICE).double().t()[1:]
    assert sk.fields_of(w) == {"path": str(tmp_path / "later")}
    torch.save(noise(0), tmp_path / "later")
    assert_close(w + 0, noise(0).to(DEVICE).double().t()[1:])


def test_copies_and_moves():
    w = Seeded(1).to(DEVICE).half()
    for same in (w.clone(), copy.copy(w), copy.deepcopy(w), reloaded(w)):
        assert type(same) is Seeded
        assert_close(sk.materialize(same), noise(1).to(DEVICE).half())
    assert type(on_meta := w.to("meta")) is Seeded and (on_meta + 1).is_meta
    assert reloaded(on_meta).is_meta
    assert repr(w) == "Seeded(seed=1, sizes=(3, 4))"


def test_as_a_parameter(tmp_path):
    model, x = nn.Linear(4, 3, bias=False), torch.randn(2, 4, device=DEVICE)
    model.weight = nn.Parameter(Seeded(2))
    model.to("meta").to_empty(device=DEVICE)
    sk.save(model, tmp_path / "file")
    sk.load(again := nn.Linear(4, 3, bias=False, device=DEVICE), tmp_path / "file")
    assert type(again.weight) is Seeded and sk.summary(again).stored_bytes == 0
    assert_close(out := again(x), x @ noise(2).to(DEVICE).t())
    out.sum().backward()
    assert_close(again.weight.grad, x.sum(0).expand(3, 4))
    program = torch.export.export(model.requires_grad_(False), (x,))
    assert_close(program.run_decompositions().module()(x), out)


def test_compiled_code_materializes_at_each_call(tmp_path):
    torch.compiler.reset()
    fn = torch.compile(lambda x, w: x @ w.t(), backend="aot_eager", fullgraph=True)
    x, path = torch.randn(2, 4, device=DEVICE, requires_grad=True), str(tmp_path / "weight")
    for seed in (0, 0, 1):
        torch.save(noise(seed), path)
        for w in (Seeded(seed), OnDisk(path)):
            assert_close(out := fn(x, w.to(DEVICE)), x @ noise(seed).to(DEVICE).t())
            [grad] = torch.autograd.grad(out.sum(), x)
            assert_close(grad[0], noise(seed).to(DEVICE).sum(0))


@pytest.mark.parametrize(
    ("stored", "part"),
    [(torch.ones(4, 3), "shape"), (torch.ones(3, 4).double(), "dtype"), (None, "device")],
)
def test_a_value_that_disagrees_raises(stored, part, tmp_path):
    torch.save(torch.ones(3, 4, device="meta") if stored is None else stored, tmp_path / "file")
    with pytest.raises(sk.SubclassError, match=rf"OnDisk\.tensor_meta gives the {part}"):
        OnDisk(str(tmp_path / "file")) + 1


def test_it_takes_the_place_of_inference_for_tensor_fields_too():
    calls = []

    @sk.tensor
    class Doubled:
        part: Tensor

        def tensor_meta(self):
            return self.part.shape, torch.float32, self.part.device

        def materialize(self):
            calls.append(self)
            return self.part * 2

    part = torch.randn(3, device=DEVICE, requires_grad=True)
    w = Doubled(part).half()
    assert not calls
    w.sum().backward()
    assert_close(part.grad, torch.full_like(part, 2))


@pytest.mark.parametrize(
    "member",
    [
        "a label",
        property(lambda self: 1),
        lambda self: {"bits": 8},
        lambda self, key: key,
        lambda self: (self.shape, self.dtype, self.device),
    ],
)
def test_the_name_may_mean_something_else(member):
    body = {"__annotations__": {"a": Tensor}, "materialize": lambda self: -self.a}
    cls = sk.tensor(type("Other", (), {**body, "tensor_meta": member}))
    a = torch.randn(3, device=DEVICE)
    assert_close(cls(a).double() + 0, -a.double())


def test_a_class_with_no_tensor_needs_a_proper_answer():
    body = {"materialize": lambda self: torch.ones(3), "tensor_meta": lambda self: (3,)}
    with pytest.raises(sk.SubclassError, match=r"Bad\.tensor_meta returned \(3,\)"):
        sk.tensor(type("Bad", (), body))()
