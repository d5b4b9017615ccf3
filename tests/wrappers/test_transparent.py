import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import subclasskit as sk
from tests.samples import Flipped, Tagged, Traced
from tests.wrappers.kinds import assert_same


@sk.tensor
class Sourced:
    elem: torch.Tensor
    sources: frozenset = frozenset()

    def merge(self, other):
        return {"sources": self.sources | other.sources}


def test_results_are_wrapped_again_with_the_static_fields():
    t = torch.randn(4, 3)
    calls = [
        lambda x: [t + x],
        lambda x: [torch.cat([t, x])],
        lambda x: x.max(0),
        lambda x: x.split(2),
        lambda x: [torch.searchsorted(t[0], t[1], sorter=x[0].argsort())],
    ]
    for call in calls:
        results = call(Tagged(t, "x"))
        assert {(type(r), r.label) for r in results} == {(Tagged, "x")}
        assert_same(results, call(t))


def test_it_shares_the_memory_of_its_tensor():
    t = torch.zeros(3)
    w = Tagged(t)
    assert w.add_(1) is w and t.tolist() == [1, 1, 1]
    t[0] = 5
    assert w.tolist() == [5, 1, 1]


def test_changing_its_shape_in_place_leaves_the_tensor_alone():
    t = torch.randn(2, 3)
    w = Tagged(t).t_()
    assert (w.shape, w.elem.shape, t.shape) == ((3, 2), (3, 2), (2, 3))
    out = Tagged(torch.empty(0))
    assert torch.add(t, t, out=out) is out
    assert_same(out, t + t)


def test_unequal_static_fields_raise_before_anything_is_written():
    a, b = Tagged(torch.zeros(2), "a"), Tagged(torch.ones(2), "b")
    for call in (lambda: a + b, lambda: a.add_(b), lambda: torch.stack([a, a, b])):
        with pytest.raises(
            sk.SubclassError, match=r"Tagged\.label = 'a' with 'b'.\nDefine .*merge"
        ):
            call()
    assert a.tolist() == [0, 0]


def test_merge_gives_the_fields_of_the_result():
    a, b, c = (Sourced(torch.ones(2), frozenset(name)) for name in "abc")
    assert torch.addcmul(a, b, c).sources == set("abc")
    assert a.add_(b).sources == {"a"}


def test_a_bad_merge():
    @sk.tensor
    class Confused(Tagged):
        def merge(self, other):
            return {"name": "x"}

    with pytest.raises(sk.SubclassError, match="static fields: label"):
        Confused(torch.ones(1), "a") + Confused(torch.ones(1), "b")


stacks = st.lists(st.sampled_from([Tagged, Traced, Sourced]), unique=True)


@given(st.lists(st.tuples(stacks, st.booleans()), min_size=3, max_size=3))
def test_classes_meet_in_one_order_with_each_once(operands):
    plain = [torch.randn(2) for _ in operands]
    wrapped = []
    for t, (stack, encoded) in zip(plain, operands, strict=True):
        t = Flipped.encode(t) if encoded else t
        for cls in stack:
            t = cls(t)
        wrapped.append(t)
    orders = set()
    for a, b, c in itertools.permutations(wrapped):
        for result in (a + b + c, torch.stack([a, b, c]).sum(0)):
            assert_same(result, sum(plain))
            orders.add(tuple(sk.layers(result)))
    (order,) = orders
    assert sorted(map(id, order)) == sorted({id(cls) for stack, _ in operands for cls in stack})


def test_a_class_that_comes_out_of_an_encoding_is_there_once():
    t = torch.randn(2)
    assert sk.layers(Tagged(t) + Flipped.encode(Tagged(t))) == [Tagged]


def test_foreach_keeps_each_tensors_own_fields():
    tensors = [Tagged(torch.ones(1), "a"), torch.ones(1), Tagged(torch.ones(1), "b")]
    results = torch._foreach_mul(tensors, 2)
    assert [getattr(t, "label", None) for t in results] == ["a", None, "b"]
    assert [t.item() for t in results] == [2, 2, 2]


@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
def test_the_function_rules_of_another_librarys_tensor_fire_under_it(context):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    @sk.tensor
    class Outer(Tagged):
        pass

    @sk.tensor
    class Inner(Traced):
        pass

    layer, x = torch.nn.Linear(32, 4), torch.randn(2, 32, requires_grad=True)
    quantize_(layer, Int8WeightOnlyConfig(version=2))
    wanted = layer(x)
    sk.wrap(layer, lambda t: Outer(Inner(t), "x"), "weight")
    with context():
        found = layer(x)
    assert sk.layers(found) == [Outer, Inner] and found.label == "x"
    assert_same(found, wanted)
    if found.requires_grad:
        assert_same(*(torch.autograd.grad(out.sum(), x) for out in (found, wanted)))


def test_it_nests_over_another_librarys_dispatch():
    from torch.testing._internal.two_tensor import TwoTensor

    a, b = torch.randn(2), torch.randn(2)
    result = Tagged(TwoTensor(a, b), "x") * 2
    assert result.label == "x" and torch.equal(result.elem.b, b * 2)
