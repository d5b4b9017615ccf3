"""A declaration that is false raises, and one that is true is not mistaken for it."""

import pytest
import torch

import subclasskit as sk
from tests.device import DEVICE, host_syncs

from .rowwise_kinds import Binary, Int8, UndeclaredBinary, _Int8, assert_same, randn, tensor

READS = [
    lambda w: w[1:3],
    lambda w: w.split(2),
    lambda w: w[tensor([0])],
    lambda w: torch.cat([w, w]),
    lambda w: torch.nn.functional.embedding(tensor([0]), w),
]
WRITES = [
    lambda w: w.__setitem__(1, randn(8)),
    lambda w: w[:2].add_(1),
    lambda w: w.index_copy_(0, tensor([0]), randn(1, 8)),
]


def assert_refused(w, calls, message):
    before = sk.materialize(w).clone()
    for call in calls:
        with pytest.raises(sk.SubclassError, match=rf"(?s){message}.*remove rowwise=True"):
            call(w)
    assert_same(w, before)


def positions(t):
    return torch.arange(t.shape[-2], device=t.device).unsqueeze(-1)


@pytest.mark.parametrize("shape", [(), (1, 1), (8,), (1, 8)])
def test_a_field_must_start_with_the_leading_dimensions(shape):
    w = Int8(randn(4, 8).to(torch.int8), torch.ones(shape, device=DEVICE))
    assert_refused(w, READS + WRITES, r"Int8\.scale has shape.*shared=True")


def test_a_scale_for_each_column_of_a_square_matrix():
    w = Int8(torch.zeros(8, 8, dtype=torch.int8, device=DEVICE), randn(8))
    assert_refused(w, READS + WRITES, "`scale`")


def test_a_scale_over_the_whole_tensor():
    @sk.tensor(rowwise=True)
    class Whole(_Int8):
        @classmethod
        def encode(cls, dense):
            scale = (dense.abs().max() / 127).expand(*dense.shape[:-1], 1).clone()
            return cls((dense / scale).round().to(torch.int8), scale)

    assert_refused(Whole.encode(randn(4, 8)), WRITES, r"Whole\.scale depends")


def test_a_shared_field_that_encode_fits_to_the_data():
    @sk.tensor(rowwise=True)
    class Fitted(_Int8):
        scale: torch.Tensor = sk.field(shared=True)

        @classmethod
        def encode(cls, dense):
            scale = dense.abs().max() / 127
            return cls((dense / scale).round().to(torch.int8), scale)

    w = Fitted.encode(randn(4, 8))
    assert_refused(w, WRITES, r"Fitted\.scale.*take `scale`")
    assert_same(w[1:3], sk.materialize(w)[1:3])
    w.fill_(300.0)
    torch.testing.assert_close(sk.materialize(w), torch.full((4, 8), 300.0, device=DEVICE))


@sk.tensor(rowwise=True)
class Constant:
    unit: torch.Tensor
    factor: torch.Tensor = sk.field(shared=True)

    def materialize(self):
        return self.unit * self.factor

    @classmethod
    def encode(cls, dense):
        return cls(dense / 2, dense.new_full((), 2.0))


def test_a_shared_field_that_encode_makes_anew_has_to_be_equal():
    w = Constant.encode(randn(4, 8))
    w[1] = 3.0
    assert w[1].tolist() == [3.0] * 8
    assert_refused(Constant(randn(4, 8), tensor(5.0)), WRITES, r"change Constant\.factor")

    fill = torch.compile(lambda t: t[2].fill_(1.0).sum(), backend="aot_eager", fullgraph=True)
    assert fill(w) == 8
    with pytest.raises(RuntimeError, match=r"change Constant\.factor"):
        fill(Constant(randn(4, 8), tensor(5.0)))


def test_comparing_a_shared_field_waits_only_at_first():
    w, x = Constant.encode(randn(4, 8)), randn(8)
    for _ in range(3):
        w[1] = x
    with host_syncs() as waits:
        w[1] = x
    assert not waits


def test_a_position_in_encode():
    @sk.tensor(rowwise=True)
    class Alternating(_Int8):
        @classmethod
        def encode(cls, dense):
            scale = (positions(dense) % 2 + 1) / 16
            return cls((dense / scale).round().to(torch.int8), scale)

    assert_refused(Alternating.encode(randn(4, 8)), WRITES, r"Alternating\.scale.*position")


@pytest.mark.parametrize(
    "decode", [lambda t: t * (positions(t) + 1), lambda t: t.cumsum(0), lambda t: t.flip(0)]
)
def test_a_position_in_materialize_shows_although_the_wrapper_is_all_zeros(decode):
    @sk.tensor(rowwise=True)
    class Placed:
        steps: torch.Tensor

        def materialize(self):
            return decode(self.steps)

    w = Placed(torch.zeros(4, 8, device=DEVICE))
    with pytest.raises(Exception, match="declared rowwise=True"):
        torch.compile(lambda t: t[1:] + 1, backend="aot_eager", fullgraph=True)(w)
    assert_refused(w, READS, r"Placed\.materialize.*`steps`.*position")


def test_a_static_field_that_holds_the_shape():
    @sk.tensor(rowwise=True)
    class Shaped:
        packed: torch.Tensor
        full_shape: tuple

        def materialize(self):
            return self.packed.view(self.full_shape)

    assert_refused(Shaped(randn(4, 2, 4), (4, 8)), READS, "another number of rows")


@pytest.mark.parametrize("inner", [Binary, UndeclaredBinary])
def test_a_field_whose_own_encoding_joins_the_rows(inner):
    @sk.tensor(rowwise=True)
    class Twice:
        unit: torch.Tensor
        scale: torch.Tensor

        def materialize(self):
            return self.unit * self.scale.unsqueeze(-1)

        @classmethod
        def encode(cls, dense):
            scale = inner.encode(dense.abs().amax(-1) + 1)
            return cls(dense / scale.unsqueeze(-1), scale)

    w = Twice.encode(randn(4, 8))
    torch.testing.assert_close(sk.materialize(w[1:3]), sk.materialize(w)[1:3])
    assert_refused(w, WRITES, r"Binary in Twice\.scale")


def test_a_field_that_is_row_wise_without_saying_so_is_written():
    @sk.tensor(rowwise=True)
    class Around:
        held: torch.Tensor

        def materialize(self):
            return -self.held

        @classmethod
        def encode(cls, dense):
            return cls(UndeclaredBinary.encode(-dense))

    w = Around.encode(randn(4, 8))
    expected = sk.materialize(w)
    for t in (w, expected):
        t[1] = 2.0
        t[tensor([3])] = 4.0
        t[2, 2] = 0.0
    assert_same(w, expected)
    assert_same(torch.cat([w[1:], w]), torch.cat([expected[1:], expected]))


def test_stochastic_rounding_and_a_rotation_are_row_wise():
    rotation = torch.linalg.qr(torch.randn(8, 8)).Q.to(DEVICE)

    @sk.tensor(rowwise=True)
    class Noisy(_Int8):
        def materialize(self):
            return (self.codes * self.scale) @ rotation.t()

        @classmethod
        def encode(cls, dense):
            turned = dense @ rotation
            scale = turned.abs().amax(-1, keepdim=True) / 126
            return cls((turned / scale + torch.rand_like(turned)).floor().to(torch.int8), scale)

    w, x, written = Noisy.encode(randn(4, 8)), randn(8), []
    # The first write runs the check, which must not draw from the user's generator.
    for _ in range(2):
        torch.manual_seed(1)
        w[1] = x
        written.append(sk.materialize(w[1]))
    assert_same(*written)
    torch.testing.assert_close(written[0], x, rtol=0, atol=0.1)


def test_options_in_the_wrong_place_raise_at_definition():
    def define(annotations, rowwise, materialize=True, **defaults):
        body = {"__annotations__": annotations, **defaults}
        body |= {"materialize": lambda self: self.a} if materialize else {}
        return sk.tensor(rowwise=rowwise)(type("Wrong", (), body))

    one, shared = {"a": torch.Tensor}, sk.field(shared=True)
    with pytest.raises(sk.SubclassError, match=r"Wrong\.b .*static"):
        define(one | {"b": int}, True, b=shared)
    with pytest.raises(sk.SubclassError, match=r"(?s)Wrong\.b .*not row-wise.*rowwise=True"):
        define(one | {"b": torch.Tensor}, None, b=shared)
    with pytest.raises(sk.SubclassError, match="no materialize"):
        define(one, True, materialize=False)
    with pytest.raises(sk.SubclassError, match="all its tensor fields are shared"):
        define(one, True, a=shared)
    with pytest.raises(sk.SubclassError, match="True or False"):
        define(one, "yes")


def test_a_subclass_can_take_the_declaration_back():
    @sk.tensor(rowwise=False)
    class Summed(Int8):
        def materialize(self):
            return super().materialize().cumsum(0)

    w = Summed.encode(randn(4, 8))
    assert_same(w[1:3], sk.materialize(w)[1:3])
