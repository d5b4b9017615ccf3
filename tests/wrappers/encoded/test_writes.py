"""Every kind of write keeps every layer, and is made wholly or not at all."""

import pytest
import torch
from torch import nn
from torch.nn.utils import vector_to_parameters
from torch.testing import assert_close

import subclasskit as sk
from tests.samples import Flipped, Tagged, Traced
from tests.wrappers.encoded.encodings import Halves
from tests.wrappers.kinds import KINDS, assert_same


@sk.parameter
class Role:
    role: str


STACKS = KINDS | {
    "encoded-over-encoded": lambda t: Halves(Flipped.encode(t / 2), t / 2),
    "four-layers": lambda t: Traced(Halves(Tagged(Flipped.encode(t / 2), "x"), t / 2)),
}


def set_data(p, value):
    p.data = value


def fused_step(p, value):
    p.grad = sk.materialize(p) - sk.materialize(value)
    torch.optim.SGD([p], lr=1, fused=True).step()


WRITES = {
    "data": set_data,
    "data of itself": lambda p, value: set_data(p, p.data * 0 + value),
    "set_": lambda p, value: p.set_(value),
    "copy_": lambda p, value: p.copy_(value),
    "out": lambda p, value: torch.mul(value, 1, out=p),
    "setitem": lambda p, value: [p.__setitem__(i, row) for i, row in enumerate(value)],
    "foreach": lambda p, value: torch._foreach_copy_([p], [value]),
    "fused": fused_step,
    "vector": lambda p, value: vector_to_parameters(value.flatten(), [p]),
}
SOURCES = {"plain": torch.clone, "flipped": Flipped.encode, "halves": Halves.encode}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("make", STACKS.values(), ids=STACKS)
def test_a_write_keeps_every_layer(make, write):
    for source in (*SOURCES.values(), make):
        p, value = Role(make(torch.randn(3, 4)), role="kept"), torch.randn(3, 4)
        before = sk.layers(p)
        with torch.no_grad():
            write(p, source(value.clone()))
        assert_same(p, value)
        # A transparent wrapper around a plain tensor takes an encoded value as it is.
        assert sk.layers(p)[: len(before)] == before and p.role == "kept"
        assert sk.layers(p) == before or source is not torch.clone


def test_layers_in_another_order_are_not_doubled():
    w = Tagged(Traced(torch.zeros(2)), "old")
    w.data = Traced(Tagged(torch.ones(2), "new"))
    assert sk.layers(w) == [Tagged, Traced] and w.label == "new"


def test_an_inner_layer_takes_the_static_fields_of_the_new_value():
    w = Flipped.encode(Tagged(torch.zeros(2), "old"))
    w.data = Tagged(torch.ones(2), "new")
    assert (w + 1).label == "new"


@pytest.mark.parametrize("make", STACKS.values(), ids=STACKS)
def test_a_resized_out_keeps_every_layer(make):
    out, value = make(torch.zeros(0, 4)), torch.randn(3, 4)
    before = sk.layers(out)
    torch.neg(value, out=out)
    assert sk.layers(out) == before
    assert_same(out, -value)


@sk.tensor
class Frozen:
    stored: torch.Tensor

    def materialize(self):
        return self.stored * 1


@pytest.mark.parametrize("write", [set_data, torch.Tensor.copy_])
def test_a_field_that_refuses_leaves_the_others_as_they_were(write):
    w = Halves(torch.ones(2), Frozen(torch.ones(2)))
    with pytest.raises(sk.SubclassError, match="Frozen cannot be written to"):
        write(w, torch.zeros(2))
    assert w.tolist() == [2, 2] and sk.layers(w) == [Halves, Frozen]


def test_an_expanded_field_is_written():
    w = Halves(torch.ones(3), torch.ones(1).expand(3))
    alias = w.detach()
    w += torch.arange(3.0)
    assert w.tolist() == alias.tolist() == [2, 3, 4]


@pytest.mark.parametrize("at", range(4))
def test_an_interrupt_leaves_no_mixture_of_fields(at):
    calls = []

    @sk.tensor
    class Interrupting:
        elem: torch.Tensor

    @Interrupting.implements(torch.ops.aten.copy_.default)
    def _(target, source, non_blocking):
        if any(target is field for field in fields):
            calls.append(target)
            if len(calls) == at + 1:
                raise KeyboardInterrupt
        return NotImplemented

    fields = [Interrupting(torch.zeros(2)) for _ in range(4)]
    w = Halves(Halves(*fields[:2]), Halves(*fields[2:]))
    with pytest.raises(KeyboardInterrupt):
        w.add_(4)
    assert [field.tolist() for field in fields] == [[1, 1]] * 4


def test_a_write_reaches_a_parameter_that_post_init_has_copied():
    @sk.tensor
    class Clamped:
        unit: torch.Tensor
        scale: torch.Tensor

        def __post_init__(self):
            self.scale = self.scale.clamp(min=1e-12)

        def materialize(self):
            return self.unit * self.scale

        @classmethod
        def encode(cls, dense):
            return cls(dense / dense.norm(), dense.norm())

    layer, value = sk.wrap(nn.Linear(3, 2), Clamped.encode, "weight"), torch.randn(2, 3)
    sk.expose(layer)
    loss = sum(p.square().sum() for name, p in layer.named_parameters() if "scale" in name)
    with torch.no_grad():
        layer.weight.copy_(value)
    assert_close(sk.materialize(layer.weight).detach(), value)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()
