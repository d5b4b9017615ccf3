import weakref

import pytest
import torch

import subclasskit as sk
from tests.samples import Flipped, Int8, LowRank, Tagged
from tests.wrappers.kinds import assert_same


@sk.tensor
class Grid:
    steps: torch.Tensor
    step: float = 1.0

    def materialize(self):
        return self.steps.float() * self.step

    @classmethod
    def encode(cls, dense, step=1.0):
        return cls((dense / step).round().int(), step)


def test_an_operator_without_a_rule_gives_a_plain_tensor():
    w = Int8.encode(torch.randn(3, 4))
    assert type(w.exp()) is torch.Tensor and torch.equal(w.exp(), w.materialize().exp())


@pytest.mark.parametrize(
    "call",
    [
        torch.detach,
        torch.clone,
        torch.t,
        lambda t: t[1:],
        lambda t: t.view(-1),
        lambda t: t.t().clone(),
        lambda t: t.to("cpu", copy=True),
        lambda t: t.double(),
    ],
)
def test_structural_operators_keep_the_encoding(call):
    w = Int8.encode(torch.randn(3, 4))
    with sk.strict():
        result = call(w)
    assert type(result) is Int8 and result.codes.dtype == torch.int8
    assert_same(result, call(w.materialize()), rtol=1e-6, atol=0)


def test_a_clone_is_independent():
    w = Flipped.encode(torch.zeros(2))
    w.clone().add_(1)
    assert w.tolist() == [0, 0]


def test_a_cast_converts_floating_fields_and_the_value():
    assert Int8.encode(torch.randn(2, 2)).half().scale.dtype == torch.float16
    w = Grid.encode(torch.arange(3.0)).double()
    assert (w.steps.dtype, w.materialize().dtype, w.exp().dtype) == (
        torch.int32,
        *[torch.float64] * 2,
    )
    assert type(w.long()) is torch.Tensor and w.long().tolist() == [0, 1, 2]


def test_meta_and_back():
    module = torch.nn.Linear(4, 3)
    sk.wrap(module, Int8.encode, "weight").to("meta")
    assert module.weight.codes.is_meta
    module.to_empty(device="cpu").reset_parameters()
    assert isinstance(module.weight, Int8) and module.weight.abs().sum() > 0


def test_to_empty_keeps_the_encoding_but_scratch_space_does_not():
    module = sk.wrap(torch.nn.Linear(4, 3), Int8.encode, "weight").to_empty(device="cpu")
    w = module.weight.detach()
    state, update = w.new_zeros(2, 4), torch.randn(2, 4)
    state += update
    assert type(w) is Int8 and type(state) is torch.Tensor and torch.equal(state, update)
    assert w.new_zeros(2, 0).shape == (2, 0)
    assert {type(torch.empty_like(w, device="cpu")), type(torch.zeros_like(w))} == {torch.Tensor}


def test_a_write_passes_the_static_fields_and_rounds():
    w = Grid.encode(torch.zeros(2), step=0.5)
    w += torch.tensor([0.6, 0.1])
    assert (type(w), w.step, w.tolist()) == (Grid, 0.5, [0.5, 0])


def test_reencode_sees_the_old_fields():
    @sk.tensor
    class Masked:
        dense: torch.Tensor
        mask: torch.Tensor

        def materialize(self):
            return self.dense * self.mask

        def reencode(self, dense):
            assert not dense.requires_grad
            return Masked(dense * self.mask, self.mask)

    w = Masked(torch.zeros(2), torch.tensor([True, False]))
    assert w.add_(torch.ones(2, requires_grad=True)).dense.tolist() == [1, 0]


WRITES = {
    "in place": lambda w: w.add_(1),
    "view": lambda w: w.t()[0].zero_(),
    "item": lambda w: w.__setitem__((0, 0), 1.0),
    "out": lambda w: torch.ones(3, 3, out=w),
    "copy": lambda w: w.copy_(torch.ones(3, 3)),
    "data": lambda w: setattr(w, "data", torch.ones(3, 3)),
    "foreach": lambda w: torch._foreach_add_([w], 1),
    "undeclared": lambda w: torch.nn.functional.batch_norm(
        torch.ones(2, 3), w[0], w[1], training=True
    ),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("cover", [lambda w: w, Tagged], ids=["bare", "covered"])
def test_a_write_with_no_encode_raises(write, cover):
    w = cover(LowRank(torch.randn(3, 2), torch.randn(2, 3)))
    before = sk.materialize(w)
    with pytest.raises(
        sk.SubclassError, match=r"LowRank cannot be written to(.|\n)*LowRank\.encode"
    ):
        write(w)
    assert_same(w, before)


def test_a_write_never_changes_a_field_that_materialize_returns_as_it_is():
    @sk.tensor
    class Clamped:
        kept: torch.Tensor

        def materialize(self):
            return self.kept

        @classmethod
        def encode(cls, dense):
            if dense.max() > 1:
                raise ValueError("too large")
            return cls(dense)

    w = Clamped(torch.zeros(2))
    with pytest.raises(ValueError, match="too large"):
        w.add_(2)
    assert w.tolist() == [0, 0]


def test_a_write_that_would_change_a_static_field_raises():
    @sk.tensor
    class Ranged(Grid):
        @classmethod
        def encode(cls, dense):
            return super().encode(dense, dense.abs().max().item())

    w = Ranged.encode(torch.ones(2))
    with pytest.raises(sk.SubclassError, match=r"Ranged\.step from 1\.0 to 2\.0"):
        w.mul_(2)
    assert w.tolist() == [1, 1]


def test_an_encoding_whose_size_depends_on_the_values():
    @sk.tensor
    class Sparse:
        where_: torch.Tensor
        what: torch.Tensor
        length: int

        def materialize(self):
            return self.what.new_zeros(self.length).index_put((self.where_,), self.what)

        @classmethod
        def encode(cls, dense):
            return cls(dense.nonzero()[:, 0], dense[dense != 0], len(dense))

    w = Sparse.encode(torch.tensor([0.0, 1, 0]))
    earlier = w[1:]
    w[2] = 5
    assert (w.what.tolist(), earlier.tolist()) == ([1, 5], [1, 5])


def test_one_class_copies_its_fields_without_encoding():
    a, b = (LowRank(torch.randn(3, 2), torch.randn(2, 3)) for _ in range(2))
    assert torch.equal(a.copy_(b).left, b.left) and a.left is not b.left


def test_no_dense_copy_outlives_its_operator():
    copies = []

    @sk.tensor
    class Watched(Flipped):
        def materialize(self):
            dense = super().materialize()
            copies.append(weakref.ref(dense.untyped_storage()))
            return dense

    w = Watched.encode(torch.randn(4, 4)).requires_grad_()
    loss = (torch.randn(2, 4, requires_grad=True) @ w).sum() + w[1].square().sum()
    assert len(copies) > 1 and not any(ref() for ref in copies)
    loss.backward()
    torch.optim.Adam([w]).step()
    assert not any(ref() for ref in copies)
