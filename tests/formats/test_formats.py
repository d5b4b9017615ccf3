"""The shipped formats: what they store, how closely, and what they refuse."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import subclasskit as sk
from subclasskit.formats import MXFP8, NF4, Int4, Int8

# The largest error, as a share of a row's largest magnitude.
ERRORS = {Int8: 1 / 254, Int4: 1 / 15, NF4: 0.152, MXFP8: 1 / 8}
each_format = pytest.mark.parametrize("cls", ERRORS)
FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


@each_format
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", [(64,), (5, 96), (2, 3, 32)], ids=str)
def test_it_is_close_and_keeps_shape_and_dtype(cls, dtype, shape):
    dense = torch.randn(shape, dtype=dtype)
    w = cls.encode(dense)
    assert (w.shape, w.dtype, w.stride()) == (dense.shape, dtype, dense.stride())
    bound = (ERRORS[cls] + 2 * torch.finfo(dtype).eps) * dense.abs().amax(-1, keepdim=True)
    assert ((sk.materialize(w) - dense).abs() <= bound).all()


@each_format
def test_encoding_again_changes_nothing(cls):
    once = sk.materialize(cls.encode(torch.randn(16, 64)))
    assert_close(sk.materialize(cls.encode(once)), once, rtol=1e-6, atol=0)


@each_format
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_zeros_stay_exact_and_nan_is_not_hidden(cls, dtype):
    dense = torch.randn(3, 32, dtype=dtype)
    dense[0], dense[1, 3], dense[2, 5] = 0, 0, torch.nan
    value = sk.materialize(cls.encode(dense))
    assert not value[0].any() and value[1, 3] == 0 and value[2, 5].isnan()


@each_format
@pytest.mark.parametrize("shape", [(0, 32), (4, 0), (0, 0), (2, 0, 64)], ids=str)
def test_an_empty_shard(cls, shape):
    assert sk.materialize(cls.encode(torch.empty(shape))).shape == shape


@each_format
def test_a_meta_tensor_and_a_transposed_one(cls):
    assert cls.encode(torch.empty(4, 64, device="meta")).is_meta
    w = cls.encode(torch.randn(64, 4).t())
    assert all(t.is_contiguous() for t in sk.fields_of(w).values() if torch.is_tensor(t))


@pytest.mark.parametrize("cls", [Int4, NF4, MXFP8])
def test_the_fields_split_by_whole_groups(cls):
    w = cls.encode(torch.randn(4, 96))
    part = {k: v[:, 1:] if torch.is_tensor(v) else v for k, v in sk.fields_of(w).items()}
    assert torch.equal(sk.materialize(cls(**part)), sk.materialize(w)[:, 32:])


def test_the_stored_layouts():
    ramp = torch.arange(32.0)[None] // 2
    bytes_ = [code + 16 * (code + 8) for code in range(8) for _ in range(2)]
    w = Int4.encode(ramp - 3)
    assert (w.packed.tolist(), w.scale.item(), w.zero_point.item()) == ([[bytes_]], 1, 3)
    levels = sk.materialize(NF4(w.packed, torch.ones(1, 1, 1)))[0, ::2]
    assert levels[[0, 7, 15]].tolist() == [-1, 0, 1] and (levels.diff() > 0).all()
    w = MXFP8.encode(ramp)
    assert w.exponent.view(torch.float8_e8m0fnu).item() == 2**-5
    assert torch.equal(w.codes.view(torch.float8_e4m3fn).float(), (32 * ramp[None]).clamp(max=448))
    assert Int8.encode(torch.tensor([-254.0, 4.0])).codes.tolist() == [-127, 2]


@pytest.mark.parametrize("cls", [Int4, NF4])
def test_a_write_keeps_the_group_size(cls):
    w = cls.encode(torch.randn(4, 64), group_size=16)
    assert w.mul_(2).scale.shape == (4, 4, 1)


@each_format
def test_a_file_names_it_by_its_stable_name(cls, tmp_path):
    model = sk.wrap(nn.Linear(32, 4), cls.encode, "weight")
    sk.save(model, tmp_path / "model")
    assert f"subclasskit.formats.{cls.__name__}".encode() in (tmp_path / "model").read_bytes()
    loaded = sk.load(nn.Linear(32, 4), tmp_path / "model").weight
    assert isinstance(loaded, cls) and torch.equal(loaded, model.weight)


@pytest.mark.parametrize("cls", [Int4, NF4, MXFP8])
def test_a_width_that_the_group_does_not_divide(cls):
    with pytest.raises(sk.ArgumentError, match=rf"{cls.__name__} .* 32 .* \(4, 48\)"):
        cls.encode(torch.randn(4, 48))


@pytest.mark.parametrize("size", [0, -2, 3, 4.0])
def test_a_group_size_that_cannot_be_packed(size):
    with pytest.raises(sk.ArgumentError, match="positive even"):
        Int4.encode(torch.randn(4, 48), group_size=size)


@each_format
@pytest.mark.parametrize("dense", [torch.tensor(1.0), torch.ones(2, 32, dtype=torch.int64)])
def test_what_has_no_rows_of_floats(cls, dense):
    with pytest.raises(sk.ArgumentError, match="rows of floating-point"):
        cls.encode(dense)


@each_format
def test_it_passes_the_checks(cls):
    report = sk.check(cls.encode, tolerance=2 * ERRORS[cls], isolate=False)
    assert report, str(report)
