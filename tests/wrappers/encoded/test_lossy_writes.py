"""The warning for a first write that is mostly discarded, and its silence for healthy ones."""

import gc
import warnings

import pytest
import torch
from torch import nn

import subclasskit as sk
from subclasskit.wrappers.encoded import lossy_writes
from tests.samples import Flipped, Tagged
from tests.wrappers.encoded.encodings import Grid, Halves, Rounded


@sk.tensor
class Pruned:
    kept: torch.Tensor
    mask: torch.Tensor

    def materialize(self):
        return self.kept * self.mask

    def reencode(self, dense):
        return Pruned(dense, self.mask)


@sk.tensor
class Stochastic:
    steps: torch.Tensor

    def materialize(self):
        return self.steps / 64

    @classmethod
    def encode(cls, dense):
        return cls((dense * 64 + torch.rand_like(dense)).floor())


ROUNDING = {
    "int8": Rounded.encode,
    "int4": lambda t: Rounded.encode(t, 7),
    "grid": Grid.encode,
    "tagged": lambda t: Tagged(Rounded.encode(t), "x"),
    "nested": lambda t: Flipped(Rounded.encode(Flipped.encode(t).backwards)),
}
SPARSE = {
    "blocks": lambda t: sk.BlockDiagonal.from_dense(t, 8),
    "pruned": lambda t: Pruned(t, torch.rand_like(t) < 0.3),
}
OPTIMIZERS = {
    "sgd": torch.optim.SGD,
    "adamw": torch.optim.AdamW,
    "foreach": lambda params, lr: torch.optim.AdamW(params, lr, foreach=True),
    "fused": lambda params, lr: torch.optim.AdamW(params, lr, fused=True),
}


def each(name, table):
    return pytest.mark.parametrize(name, table.values(), ids=table)


@pytest.fixture(autouse=True)
def quiet(monkeypatch):
    # Off the CPU, a class is checked less once a wrapper of an earlier test has been freed.
    monkeypatch.setattr(lossy_writes, "_short_lived", set())
    with warnings.catch_warnings():
        warnings.simplefilter("error", sk.SubclassWarning)
        yield


def layer_of(encode):
    return sk.wrap(nn.Linear(32, 32, bias=False), encode, "weight")


def train(layer, optimizer):
    for _ in range(3):
        optimizer.zero_grad()
        for _ in range(2):
            layer(torch.randn(4, 32)).square().sum().div(8).backward()
        optimizer.step()


def add_in_place(p, delta):
    p.data += delta


def add_to_a_copy(p, delta):
    p.data = p.data + delta


@pytest.mark.parametrize("merge", [add_in_place, add_to_a_copy])
@each("encode", ROUNDING | SPARSE)
def test_a_merged_adapter_that_is_discarded_warns(encode, merge):
    layer = layer_of(encode)
    layer.load_state_dict({"weight": sk.materialize(layer.weight.detach())})
    with pytest.warns(sk.SubclassWarning, match="merged adapter"):
        merge(layer.weight, torch.randn(32, 32) * 1e-4)


def test_the_way_out_keeps_the_adapter():
    layer, delta = layer_of(Rounded.encode), torch.randn(32, 32) * 1e-4
    wanted = sk.materialize(layer.weight) + delta
    sk.wrap(layer, sk.materialize)
    add_in_place(layer.weight, delta)
    assert torch.equal(layer.weight, wanted)


@each("optimizer", OPTIMIZERS)
@each("encode", ROUNDING)
def test_steps_that_round_away_warn_once(encode, optimizer):
    layer = layer_of(encode)
    with pytest.warns(sk.SubclassWarning, match="sk.expose") as seen:
        train(layer, optimizer(layer.parameters(), lr=1e-5))
    assert len(seen) == 1


@each("optimizer", OPTIMIZERS)
@each("encode", SPARSE | {"int8": Rounded.encode, "grid": Grid.encode, "exact": Halves.encode})
def test_steps_that_are_kept_are_quiet(encode, optimizer):
    layer = layer_of(encode)
    before = sk.materialize(layer.weight.detach()).clone()
    train(layer, optimizer(layer.parameters(), lr=0.1))
    assert (layer.weight - before).abs().max() > 0.05


def test_weight_decay_is_not_taken_for_the_update():
    w = Grid.encode(torch.randn(8, 8))
    w.add_(w, alpha=-1e-4)
    with pytest.warns(sk.SubclassWarning):
        w.add_(torch.randn(8, 8), alpha=1e-4)


def test_stochastic_rounding_is_quiet():
    w = Stochastic.encode(torch.zeros(64, 64))
    assert w.add_(1e-3).mean().item() == pytest.approx(1e-3, rel=0.3)


@each("encode", SPARSE)
def test_a_dense_checkpoint_that_does_not_fit_warns(encode):
    state = nn.Linear(32, 32, bias=False).state_dict()
    with pytest.warns(sk.SubclassWarning, match="cannot hold"):
        layer_of(encode).load_state_dict(state)
    with pytest.warns(sk.SubclassWarning, match="cannot hold"):
        layer_of(encode).weight.data = state["weight"]


@each("encode", ROUNDING)
def test_a_dense_checkpoint_that_is_only_rounded_is_quiet(encode):
    source = torch.randn(32, 32)
    for value in (source, source + 1e-4 * torch.randn(32, 32), torch.randn(32, 32)):
        copied, assigned = encode(source), encode(source)
        copied.copy_(value)
        assigned.data = value
        assert torch.equal(copied, encode(value)) and torch.equal(assigned, copied)


@each("encode", ROUNDING | SPARSE)
def test_initializing_is_quiet(encode):
    inits = ("kaiming_uniform_", "xavier_normal_", "trunc_normal_", "zeros_", "ones_", "eye_")
    for name in inits:
        weight = layer_of(encode).weight
        before = sk.materialize(weight.detach()).clone()
        assert not torch.equal(getattr(nn.init, name)(weight), before)


def test_only_the_first_writes_are_looked_at_and_it_is_no_fallback():
    decodes = []

    @sk.tensor
    class Counted:
        stored: torch.Tensor

        def materialize(self):
            decodes.append(self.stored.device.type)
            return self.stored * 1

        @classmethod
        def encode(cls, dense):
            return cls(dense)

    def step():
        decodes.clear()
        w.data.add_(torch.randn(4))
        w.data = torch.randn(4)
        return decodes.count(w.device.type)

    w = Counted(torch.randn(4))
    with sk.fallbacks() as seen:
        assert step() > 1
    assert seen == {torch.ops.aten.add_.Tensor: 1}
    assert step() == 1


@pytest.mark.parametrize("write", [torch.Tensor.add_, lambda w, t: setattr(w, "data", w + t)])
def test_looking_at_a_first_write_draws_no_random_numbers(write):
    @sk.tensor
    class Dithered:
        steps: torch.Tensor

        def materialize(self):
            return (self.steps + torch.rand_like(self.steps) / 1e6) / 64

        @classmethod
        def encode(cls, dense):
            torch.rand(1)
            return cls((dense * 64).round())

    torch.manual_seed(0)
    w, step, states = Dithered.encode(torch.randn(8, 8)), torch.randn(8, 8) / 1000, []
    with pytest.warns(sk.SubclassWarning, match="discarded"):
        for _ in range(3):
            torch.manual_seed(1)
            write(w, step)
            states.append(torch.get_rng_state())
    assert torch.equal(states[0], states[-1])


def test_a_second_model_is_checked_after_the_first_is_freed():
    first = layer_of(Rounded.encode)
    train(first, torch.optim.SGD(first.parameters(), lr=0.1))
    del first
    gc.collect()
    layer = layer_of(Rounded.encode)
    with pytest.warns(sk.SubclassWarning, match="sk.expose"):
        train(layer, torch.optim.SGD(layer.parameters(), lr=1e-5))
