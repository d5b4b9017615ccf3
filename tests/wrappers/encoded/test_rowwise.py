"""What a row-wise class keeps encoded, and which rows it touches."""

import copy
import pickle
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import subclasskit as sk
from tests.device import DEVICE, host_syncs

from .rowwise_kinds import (
    Binary,
    Codebook,
    Grouped,
    Int8,
    Label,
    Matrix,
    Nested,
    UndeclaredInt8,
    assert_same,
    randn,
    tensor,
)

ROWS = tensor([2, 0, 2])
KEEP_ROWS = {
    "select": lambda t: t[1],
    "one row": lambda t: t[1, -2],
    "steps": lambda t: t[1::2, ::4],
    "empty": lambda t: t[:, 2:2],
    "narrow": lambda t: t.narrow(1, 2, 3),
    "split": lambda t: t.split([1, 3])[1],
    "chunk": lambda t: t.chunk(2, 1)[1],
    "unbind": lambda t: t.unbind(1)[4],
    "transpose": lambda t: t.transpose(0, 1)[1:3],
    "flatten": lambda t: t.flatten(0, 1)[5:14],
    "unflatten": lambda t: t.view(2, 12, -1)[:, 3:5],
    "reshape": lambda t: t.transpose(0, 1).reshape(24, -1)[3:],
    "expand": lambda t: t[:, None, 2].expand(4, 3, 8),
    "clone": lambda t: t[::2].clone(),
    "contiguous": lambda t: t[:, 1:3].contiguous(),
    "index": lambda t: t[ROWS],
    "two indices": lambda t: t[ROWS[:, None], ROWS],
    "mask": lambda t: t[tensor([True, False, False, True])],
    "index_select": lambda t: t[1:].index_select(1, ROWS),
    "gather": lambda t: t.gather(1, ROWS.view(1, 3, 1).expand(4, 3, 8)),
    "flip": lambda t: t.flip(0, -2),
    "roll": lambda t: t.roll(1, 0),
    "repeat": lambda t: t.repeat(2, 1, 2, 1),
    "repeat_interleave": lambda t: t.repeat_interleave(2, 0),
    "cat": lambda t: torch.cat([t[:, :2], t], -2),
    "cat to nothing": lambda t: torch.cat([tensor([]), t], -2),
    "stack": lambda t: torch.stack([t[0], t[3]], 1),
}


@pytest.mark.parametrize("call", KEEP_ROWS.values(), ids=KEEP_ROWS)
def test_moving_rows_moves_the_fields(call):
    w = Int8.encode(randn(4, 6, 8))
    with sk.strict():
        out = call(w)
    assert type(out) is Int8
    assert_same(out, call(sk.materialize(w)))
    assert torch.equal(out.codes, call(w.codes))
    assert torch.equal(sk.fields_of(out)["scale"], call(w.scale.expand(4, 6, 8))[..., :1])


@pytest.mark.parametrize("cls", [Grouped, Nested, Codebook])
def test_every_kind_of_field_is_moved(cls):
    w = cls.encode(randn(4, 6, 8))
    for call in KEEP_ROWS.values():
        with sk.strict():
            out = call(w)
        assert sk.layers(out) == sk.layers(w)
        assert_same(out, call(sk.materialize(w)))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.uint16])
def test_codes_of_a_dtype_that_few_kernels_take(dtype):
    @sk.tensor(rowwise=True)
    class Narrow:
        codes: torch.Tensor

        def materialize(self):
            return self.codes.float()

        @classmethod
        def encode(cls, dense):
            return cls(dense.to(dtype))

    w = Narrow.encode(randn(4, 6, 8).abs() * 9)
    expected = sk.materialize(w)
    for t in (w, expected):
        t[1, 2, 3] = 2.0
        t[ROWS] = 4.0
        t.index_copy_(1, ROWS[:2], t[:, 4:].clone())
    for call in KEEP_ROWS.values():
        assert type(call(w)) is Narrow
        assert_same(call(w), call(expected))


def test_container_fields_follow_their_rows():
    @sk.tensor(rowwise=True)
    class Halves:
        parts: list[torch.Tensor]
        gains: dict[str, torch.Tensor] = sk.field(shared=True)

        def materialize(self):
            return (self.parts[0] + self.parts[1]) * self.gains["all"]

        @classmethod
        def encode(cls, dense, gains):
            half = dense / gains["all"] / 2
            return cls([half, half.clone()], gains)

    w = Halves.encode(randn(4, 6, 8), {"all": tensor(4.0)})
    expected = sk.materialize(w)
    for t in (w, expected):
        t[1, 2, 3] = 2.0
        t[ROWS] = 4.0
        t[0].neg_()
    for call in KEEP_ROWS.values():
        assert call(w).parts[1].shape == call(expected).shape
        assert_same(call(w), call(expected))
    assert_same(torch.compile(lambda t: t + 1, backend="aot_eager")(w[1:3]), expected[1:3] + 1)


def stirred():
    """Encoding any of its rows again would change that row's fields."""
    codes = torch.randint(-50, 50, (6, 3, 8), dtype=torch.int8).to(DEVICE)
    return Int8(codes, randn(6, 3, 1).abs() + 1)


VALUE, PAIR = randn(3, 8) * 100, tensor([2, 4])
ROW_2 = tensor([False, False, True, False, False, False])
WRITES = {
    "setitem": lambda t: t.__setitem__(2, VALUE),
    "number": lambda t: t.__setitem__(slice(2, 5, 2), 30.0),
    "copy_": lambda t: t[2].copy_(VALUE[0]),
    "add_": lambda t: t[2:5:2].add_(VALUE),
    "another row": lambda t: t[2].sub_(t[0]),
    "out": lambda t: torch.mul(VALUE, 2, out=t[4]),
    "part of a row": lambda t: t[2, 1, 3:5].fill_(90.0),
    "transposed": lambda t: t[4].t().copy_(VALUE.t()),
    "flat": lambda t: t.view(-1)[52:70].fill_(70.0),
    "index_copy_": lambda t: t.index_copy_(0, PAIR, VALUE.expand(2, 3, 8)),
    "index_add_": lambda t: t.index_add_(0, tensor([2, 2]), VALUE.expand(2, 3, 8)),
    "index_fill_": lambda t: t.index_fill_(0, PAIR - 6, 50.0),
    "index_put_": lambda t: t.index_put_((PAIR, tensor([0, 1])), VALUE[:2]),
    "elements": lambda t: t.index_put_((PAIR[:1], PAIR[:1], PAIR), VALUE[0, :2]),
    "mask": lambda t: t.__setitem__(ROW_2, VALUE),
    "foreach": lambda t: torch._foreach_mul_([t[2], t[4]], 2.0),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_leaves_the_other_rows_bit_for_bit(write):
    w = stirred()
    before, expected = w.clone(), sk.materialize(w)
    write(expected)
    with sk.strict():
        write(w)
    touched = (expected != sk.materialize(before)).any(-1, keepdim=True)
    assert 0 < touched.sum() < 7
    fresh = Int8.encode(expected)
    assert torch.equal(w.codes, torch.where(touched, fresh.codes, before.codes))
    assert torch.equal(w.scale, torch.where(touched, fresh.scale, before.scale))


def test_a_write_that_has_to_decode_every_row_still_keeps_those_that_it_skips():
    w = stirred()
    before, mask = w.clone(), torch.zeros(6, 3, 8, dtype=torch.bool, device=DEVICE)
    mask[2, 1, 3] = True
    with sk.fallbacks() as seen:
        w.masked_fill_(mask, 500.0)
    assert sum(seen.values()) == 1 and w[2, 1, 3].item() == pytest.approx(500)
    assert torch.equal((w.scale != before.scale)[..., 0], mask.any(-1))
    assert torch.equal((w.codes != before.codes).any(-1), mask.any(-1))


def test_two_results_in_the_same_row_are_both_kept():
    w, x = Grouped.encode(randn(3, 8)), randn(4, 5)
    torch.aminmax(x, dim=1, out=(w[1, :4], w[1, 4:]))
    assert_same(w[1], torch.cat(x.aminmax(dim=1)))


def test_encoded_rows_are_copied_as_they_are():
    w, source = stirred(), stirred()
    expected = w.codes.clone()
    with sk.strict():
        w[1:3] = source[:2]
        w.index_copy_(0, PAIR, source[4:])
        w[tensor([0])] = source[3]
        w[1:] = w[:-1]
        w[:] = w.flip(0)[:]
    expected[1:3], expected[PAIR], expected[0] = source.codes[:2], source.codes[4:], source.codes[3]
    assert torch.equal(w.codes, torch.cat([expected[:1], expected[:-1]]).flip(0))


def test_a_failed_write_changes_nothing():
    w = stirred()
    before = w.clone()
    for index in ([0, 6], [0, -1]):
        with pytest.raises((IndexError, RuntimeError)):
            w.index_copy_(0, tensor(index), stirred()[:2])
    with pytest.raises(RuntimeError):
        w[1] = randn(5)
    assert_same(w, before)


def test_only_the_rows_that_are_used_are_decoded_and_encoded():
    counts = []

    @sk.tensor
    class Counted(Int8):
        def materialize(self):
            counts.append(0 if self.codes.is_meta else self.codes.numel() // 8)
            return super().materialize()

        @classmethod
        def encode(cls, dense):
            counts.append(dense.numel() // 8)
            return super().encode(dense)

    w, x = Counted.encode(randn(500, 8)), randn(3, 8)
    for _ in range(2):
        counts.clear()
        w[7] = x[0]
        w[7:10].add_(x)
        w[7, 2] = 1.0
        w[:3] = Counted.encode(x)
        w[ROWS] = 0.0
        F.embedding(ROWS, w)
        F.linear(x, w[:3])
        w[4:6].view(-1).sum()
    assert max(counts) == 3


def test_a_slice_aliases_its_base():
    w = Grouped.encode(randn(4, 8))
    part, version = w[1:3], w._version
    assert part._base is w and part.stride() == (8, 1) and part.storage_offset() == 8
    w.fill_(1.0)
    part[1].fill_(3.0)
    assert sk.materialize(part)[:, 0].tolist() == [1, 3] and w[2, 0] == 3
    assert w._version == part._version == version + 2
    strided = w[::2].contiguous().zero_()
    assert w[0, 0] == 1 and strided[0, 0] == 0


def test_assigning_a_field_of_a_slice_replaces_its_rows():
    w = Int8.encode(randn(4, 8))
    part, expected = w[1:3], sk.materialize(w)
    part.scale = part.scale * 2
    assert_same(part, expected[1:3] * 2)
    assert_same(w, expected)


def test_gradients_pass_through_slices_and_writes():
    def loss(t, x):
        t = t.clone()
        t[1:3].mul_(x[:2])
        t[ROWS[:2]] = x[:2].sin()
        return (torch.cat([t[::2], t[ROWS]]) @ x.t()).cos().sum()

    dense, x = randn(4, 8).requires_grad_(), randn(3, 8).requires_grad_()
    w = Grouped.encode(dense.detach()).requires_grad_()
    expected = torch.autograd.grad(loss(dense, x), (dense, x))
    torch.testing.assert_close(torch.autograd.grad(loss(w, x), (w, x)), expected)


def test_backward_notices_a_write_to_the_base_of_a_saved_slice():
    w, x = Int8.encode(randn(4, 8)), randn(8).requires_grad_()
    loss = (w[1] * x).sum()
    w[1] = 0.0
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.parametrize("exposed", [False, True])
def test_an_embedding_has_the_gradient_of_the_undeclared_class(exposed):
    dense, ids, seed = randn(9, 8), tensor([[1, 4], [4, 0]]), randn(2, 2, 8)
    results = []
    for cls in (Int8, UndeclaredInt8):
        layer = nn.Embedding.from_pretrained(dense.clone(), freeze=False, padding_idx=0)
        sk.wrap(layer, cls.encode)
        if exposed:
            sk.expose(layer)
        with sk.fallbacks() as seen:
            out = layer(ids)
        assert bool(seen) == (cls is UndeclaredInt8)
        out.backward(seed)
        results.append([out, *(p.grad for p in layer.parameters() if p.requires_grad)])
    assert len(results[0]) == 2
    torch.testing.assert_close(*results)


def test_a_write_to_an_exposed_weight_reaches_its_fields():
    layer = sk.wrap(nn.Linear(8, 4, bias=False, device=DEVICE), Grouped.encode)
    sk.expose(layer)
    with torch.no_grad():
        layer.weight[1] = 6.0
    (groups,) = layer.parameters()
    assert (groups[1] == 3).all() and (groups[0] != 3).all()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_slice_reaches_the_rules(mode):
    seen = []

    @sk.tensor
    class Ruled(Int8):
        pass

    @Ruled.implements(F.linear)
    def _(input, weight, bias=None):
        seen.append(weight.codes.shape)
        return F.linear(input, weight.codes * weight.scale, bias)

    @Ruled.implements(torch.ops.aten.mul_.Tensor)
    def _(self, other):
        seen.append(self.codes.shape)
        self.scale.mul_(other)
        return self

    w, x = Ruled.encode(randn(2, 6, 8)), randn(3, 8).requires_grad_()
    dense = sk.materialize(w)
    with mode(), sk.strict():
        outs = [F.linear(x, w[1, 1::2]), x @ w[0, 2:3].t(), F.linear(x[None], w.view(12, 8))]
        w[1, :2].mul_(2)
    assert seen == [(3, 8), (1, 8), (12, 8), (2, 8)]
    for out, weight in zip(outs, [dense[1, 1::2], dense[0, 2:3], dense.view(12, 8)], strict=True):
        torch.testing.assert_close(out.view(3, -1), x @ weight.t())
    dense[1, :2] *= 2
    assert_same(w, dense)


@pytest.mark.filterwarnings("ignore:Autograd cannot follow")
@pytest.mark.parametrize("exposed", [False, True])
def test_a_differentiable_rule_on_a_slice_trains_the_base(exposed):
    @sk.tensor
    class Followed(Grouped):
        pass

    @Followed.implements(F.linear, differentiable=True)
    def _(input, weight, bias=None):
        # The factor shows whether backward has followed the rule.
        value = weight.groups.flatten(-2) * 2
        return input @ (3 * value - 2 * value.detach()).t()

    layer = sk.wrap(nn.Linear(8, 4, bias=False, device=DEVICE), Followed.encode)
    if exposed:
        sk.expose(layer)
    x, expected = randn(3, 8), torch.zeros(4, 8, device=DEVICE)
    F.linear(x, layer.weight[1:3]).sum().backward()
    expected[1:3] = x.sum(0) * (6 if exposed else 1)
    torch.testing.assert_close(next(layer.parameters()).grad.view(4, 8), expected)


def test_autocast_comes_before_the_rule_of_a_slice():
    @sk.tensor
    class Cast(Int8):
        pass

    @Cast.implements(F.linear)
    def _(input, weight, bias=None):
        return input @ (weight.codes * weight.scale).t()

    w, x = Cast.encode(randn(6, 8)), randn(3, 8)
    with torch.autocast(DEVICE.type, torch.bfloat16), sk.strict():
        assert_same(F.linear(x, w[1:4]), F.linear(x, w)[:, 1:4])


@pytest.mark.parametrize("cls", [Binary, Codebook])
def test_the_checker_passes_a_row_wise_class(cls):
    sk.check(lambda dense: cls.encode(dense))


def test_a_write_keeps_the_shared_field():
    table = tensor([-1.0, 0.0, 1.0, 5.0])
    w = Codebook.encode(randn(4, 8), table.clone())
    before = sk.materialize(w)
    w[1] = 4.75
    w[2:3] = Codebook.encode(torch.full((1, 8), 1.25, device=DEVICE))
    before[1], before[2] = 5.0, 1.0
    assert_same(w, before)
    assert torch.equal(w.table, table) and w[1].table is w.table


def test_a_copy_of_some_rows_has_a_shared_field_of_its_own():
    w = Codebook.encode(randn(4, 8), tensor([-1.0, 1.0]))
    before = sk.materialize(w)
    for other in (w[ROWS], w[:2].clone(), torch.cat([w, w])):
        other.copy_(Codebook.encode(randn(*other.shape), tensor([7.0, 9.0])))
    assert_same(w, before)


def test_cat_keeps_the_encoding_only_where_that_is_exact():
    x = randn(2, 8)
    unlike = [
        (Codebook.encode(x), Codebook.encode(x, torch.linspace(-2, 2, 64, device=DEVICE))),
        (Grouped.encode(x), Grouped.encode(x, factor=4.0)),
        (Grouped.encode(x), Grouped(x[:, None], x[:, :1])),
        (Int8.encode(x), Int8.encode(x).half()),
        (Int8.encode(x), Binary.encode(x)),
        (Int8.encode(x), x),
    ]
    for parts in unlike:
        out = torch.cat(parts)
        assert type(out) is torch.Tensor
        assert_same(out, torch.cat([sk.materialize(part) for part in parts]))
    assert type(torch.cat([Codebook.encode(x), Codebook.encode(-x)])) is Codebook


def test_a_field_that_is_expanded_gets_memory_before_a_write():
    w = Int8(randn(4, 8).to(torch.int8), tensor([[1.0]]).expand(4, 1))
    expected = sk.materialize(w)
    w[1] = expected[1] = 254.0
    assert_same(w, expected)


def test_a_class_that_is_written_for_matrices_is_given_only_those():
    w = Matrix.encode(randn(4, 4))
    expected = sk.materialize(w)
    for t in (w, expected):
        t[1] = t[2] + 1
        t.view(2, 2, 4)[1].neg_()
    assert_same(torch.stack([w[1], w[3]]), expected[1::2])
    assert_same(w[ROWS[None]], expected[ROWS[None]])


def test_under_a_transparent_wrapper_and_a_cast():
    w = Label(Int8.encode(randn(4, 8))).to(torch.bfloat16)
    with sk.strict():
        w[1] = 2.0
        out = torch.cat([w[1:2], w[ROWS]]).float()
    assert sk.layers(out) == [Label, Int8] and (sk.materialize(out)[0] - 2).abs().max() < 0.02


def test_threads_that_write_to_one_row_lose_nothing():
    w = Grouped.encode(torch.zeros(3, 4, device=DEVICE))

    def count(column):
        for _ in range(50):
            w[1, column].add_(1)

    threads = [threading.Thread(target=count, args=(column,)) for column in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert w[1].tolist() == [50] * 4


def test_a_slice_is_copied_pickled_and_saved(tmp_path):
    def model():
        layer = nn.Linear(8, 2, bias=False, device=DEVICE)
        layer.weight = nn.Parameter(Codebook.encode(randn(5, 8))[1::2])
        return layer

    saved, loaded = model(), model()
    sk.save(saved, tmp_path / "slice")
    sk.load(loaded, tmp_path / "slice")
    for other in (loaded, copy.deepcopy(saved), pickle.loads(pickle.dumps(saved))):
        assert_same(other.weight, saved.weight)
        assert other.weight.codes.shape == (2, 8)


@pytest.mark.parametrize("cls", [Int8, Nested, Codebook])
def test_steady_use_does_not_wait_for_the_device(cls):
    w, x, ids = cls.encode(randn(6, 8)), randn(2, 8), tensor([4, 1])

    def step():
        w[:2] = x
        w[2:4].add_(x)
        w.index_copy_(0, ids, x)
        return F.embedding(ids, torch.cat([w[1:], w]))

    for _ in range(3):
        step()
    with host_syncs() as waits:
        step()
    assert not waits


@pytest.mark.parametrize("cls", [Binary, Nested, Codebook])
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_code_agrees_with_eager(cls, dynamic):
    def step(w, x, ids):
        w[1:3] = x
        w[4, :3].add_(1)
        w.index_copy_(0, ids, x * 2)
        return F.embedding(ids + 1, w), torch.cat([w[::2], w]), w[ids], w[3:]

    x, ids, dense = randn(2, 8), tensor([0, 3]), randn(6, 8)
    torch.compiler.reset()
    compiled = torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    ours, theirs = cls.encode(dense), cls.encode(dense)
    outs, expected = compiled(ours, x, ids), step(theirs, x, ids)
    for w in (ours, theirs):
        w[5] = 1.0
    for got, wanted in zip((ours, *outs), (theirs, *expected), strict=True):
        assert sk.layers(got) == sk.layers(wanted)
        assert_same(got, wanted)


def test_a_slice_is_an_input_of_compiled_code():
    @torch.compile(backend="aot_eager", fullgraph=True)
    def step(part, other):
        part[0] = other.codes[0] * 2.0
        return part + 1

    torch.compiler.reset()
    w, other = Binary.encode(randn(6, 8)), Binary.encode(randn(2, 8))
    expected = sk.materialize(w)
    for start in (1, 3):
        out = step(w[start : start + 2], other)
        expected[start] = other.codes[0] * 2.0
        assert_same(out, expected[start : start + 2] + 1)
    assert_same(w, expected)
