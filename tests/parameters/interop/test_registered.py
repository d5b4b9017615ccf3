import copy

import pytest
import torch
from torch import nn

import subclasskit as sk
from tests.parameters.annotations import Loaded, Sharded, saved_and_loaded
from tests.samples import Int8, Tagged

ROW = {"_output_dim": 1, "kind": "row"}


def test_the_class_keeps_its_own_body():
    class Theirs(nn.Parameter):
        def __new__(cls, data, scale):
            self = torch.Tensor._make_subclass(cls, data, False)
            self.factor = scale * 2
            return self

    class Child(Theirs):
        pass

    body = dict(vars(Theirs))
    assert sk.register(Theirs) is sk.register(Theirs) is Theirs and vars(Theirs) == body
    for cls in (Theirs, Child):
        p = copy.deepcopy(cls(torch.ones(1), 3))
        assert type(p) is cls and sk.annotations_of(p) == {cls: {"factor": 6}}


@pytest.mark.parametrize(
    "make",
    [
        lambda w: Loaded(w, output_dim=1),
        lambda w: sk.annotate(nn.Parameter(w), Loaded, output_dim=1),
        lambda w: sk.annotate(nn.Parameter(w), Loaded, **ROW),
        lambda w: sk.combine(Int8, Loaded)(w, output_dim=1),
    ],
)
def test_it_goes_on_a_wrapper(make):
    p = Sharded(make(Int8.encode(torch.randn(2, 2))), shard_dim=1)
    for q in (p, copy.deepcopy(p), saved_and_loaded(p), nn.Parameter(p)):
        assert type(q) is sk.combine(Int8, Loaded, Sharded) and q.output_dim == 1
        assert sk.annotations_of(q) == {Loaded: ROW, Sharded: {"shard_dim": 1}}
    assert not hasattr(sk.strip(p), "kind")


def test_its_constructor_does_not_run_again():
    p = nn.Parameter(Loaded(torch.ones(2), output_dim=1))
    assert type(p) is Loaded and sk.annotations_of(p) == {Loaded: ROW}


@pytest.mark.parametrize("host", [torch.clone, Tagged])
def test_what_its_own_code_builds_has_no_other_annotation(host):
    """bitsandbytes splits a weight so. `Sharded` would be there with the wrong field."""

    @sk.register
    class Splits(Loaded):
        def halves(self):
            return [type(self)(half, output_dim=self.output_dim) for half in self.data.chunk(2)]

    p = Sharded(Splits(host(torch.ones(2)), output_dim=1), shard_dim=1)
    assert [sk.annotations_of(half) for half in p.halves()] == [{Splits: ROW}] * 2


def test_an_attribute_set_later_is_a_field():
    model = nn.Linear(2, 2)
    model.weight = Loaded(Tagged(torch.ones(2, 2)), output_dim=1)
    model.weight.late = 5
    assert sk.annotations_of(model.double().weight) == {Loaded: ROW | {"late": 5}}


def test_an_attribute_cannot_replace_a_field_of_the_wrapper():
    class Scaled(nn.Parameter):
        def __init__(self, data):
            self.scale = 2.0

    w = nn.Parameter(Int8.encode(torch.ones(2, 2)))
    for call in (lambda: sk.register(Scaled)(w), lambda: sk.annotate(w, Scaled)):
        with pytest.raises(sk.SubclassError, match="Int8 and Scaled both define `scale`"):
            call()
    assert type(w) is Int8 and torch.equal(w, torch.ones(2, 2))


def test_an_unregistered_class_is_kept_as_the_tensor_class():
    class Unknown(nn.Parameter):
        pass

    p = Unknown(torch.ones(1))
    p.note = "kept"
    q = copy.copy(Sharded(p, shard_dim=1))
    assert type(q) is sk.combine(Unknown, Sharded) and (q.note, q.shard_dim) == ("kept", 1)
