"""Row-wise encodings whose fields are propagating wrappers, and the other way round."""

import pytest
import torch
import torch.nn.functional as F

import subclasskit as sk
from subclasskit import formats
from tests.wrappers.encoded.rowwise_kinds import Binary, Codebook, Label, assert_same, randn, tensor

from .kinds import Twin


@sk.tensor(rowwise=True)
class Halves:
    first: torch.Tensor
    second: torch.Tensor

    def materialize(self):
        return self.first + self.second

    @classmethod
    def encode(cls, dense):
        return cls(dense / 2, dense / 2)


WRITES = {
    "a row": lambda t, x: t.__setitem__(1, x[0]),
    "a column": lambda t, x: t[:, 1].copy_(x[:, 0]),
    "by index": lambda t, x: t.__setitem__(tensor([0, 2]), x[:2]),
    "index_add_": lambda t, x: t.index_add_(0, tensor([3, 3]), x[:2]),
    "an update": lambda t, x: t[1:3].add_(x[:2]),
    "masked": lambda t, x: t.masked_scatter_(tensor([True, False, False, True])[:, None], x),
    "all": lambda t, x: t.copy_(x),
}
READS = {
    "a slice": lambda t: t[1:3],
    "index": lambda t: t[tensor([3, 0])],
    "cat": lambda t: torch.cat([t, t[:1]]),
    "embedding": lambda t: F.embedding(tensor([2, 2]), t),
}
NESTINGS = {
    "around": lambda a, b: Halves.encode(Twin(a, b)),
    "inside": lambda a, b: Twin(Halves.encode(a), Halves.encode(b)),
}


def assert_sides(t, *sides):
    twin = t + 0
    for field, side in zip((twin.a, twin.b), sides, strict=True):
        assert_same(field, side)


@pytest.mark.parametrize("nest", NESTINGS.values(), ids=NESTINGS)
@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_rows_are_read_with_their_companions(read, nest):
    a, b = randn(4, 3), randn(4, 3)
    assert_sides(read(nest(a, b)), read(a), read(b))


@pytest.mark.parametrize("nest", NESTINGS.values(), ids=NESTINGS)
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("only_companion", [False, True])
def test_rows_are_written_with_their_companions(write, nest, only_companion):
    a, b, x, y = randn(4, 4, 3).unbind()
    if only_companion:
        a, x = a * 0, x * 0
    w = nest(a, b)
    for target, source in ((w, Twin(x, y)), (a, x), (b, y)):
        write(target, source)
    assert_sides(w, a, b)


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("encoded", [False, True])
def test_a_field_with_no_room_for_companions_is_refused_before_any_is_written(write, encoded):
    a, b, x = randn(3, 4, 3).unbind()
    w, source = Halves(Twin(a.clone(), b.clone()), a * 0), Twin(x, -x)
    with pytest.raises(sk.SubclassError, match="would drop `b` of Twin"):
        write(w, Halves.encode(source) if encoded else source)
    assert_sides(w, a, b)


@pytest.mark.parametrize("name", formats.__all__)
def test_a_shipped_format_refuses_companions(name):
    with pytest.raises(sk.SubclassError, match=f"{name} would drop the companions of a Twin"):
        getattr(formats, name).encode(Label(Twin.lift(randn(2, 128))))


def test_cat_tells_apart_shared_fields_that_differ_only_in_a_companion():
    codes, table = tensor([[0, 1], [2, 0]]), randn(3)
    first, second = (Codebook(codes, Twin(table.clone(), table * n)) for n in (2, 3))
    rows = table[codes]
    assert_sides(torch.cat([first, second]), rows.repeat(2, 1), torch.cat([rows * 2, rows * 3]))


@sk.tensor
class Normalized:
    unit: torch.Tensor
    peak: torch.Tensor

    def materialize(self):
        return self.unit * self.peak

    @classmethod
    def encode(cls, dense):
        peak = dense.abs().max()
        return cls((dense / peak * 8).round() / 8, peak)


@pytest.mark.parametrize(
    "join", [Normalized.encode, lambda t: Twin(Binary.encode(t), Normalized.encode(t))]
)
def test_a_field_that_joins_its_rows_is_found_although_encode_does_not_make_it(join):
    x = randn(4, 3)
    w = Halves(x.clone(), join(x))
    before = sk.materialize(w)
    with pytest.raises(sk.SubclassError, match=r"Normalized in Halves\.second changes others"):
        w[0] = 100.0
    assert_same(w, before)
