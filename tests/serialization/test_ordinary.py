"""Files that `sk.save` did not write. The oracle is `sk.wrap` of the model that was saved."""

import json
import weakref

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.testing import assert_close

import subclasskit as sk
from subclasskit import formats
from tests.samples import Flipped, Int8, LowRank, Tagged

from .stored import IDS, Net, Sharded, bits, holding, refused, state

INDEX = "model.safetensors.index.json"


@sk.parameter
class Averaged:
    ema: torch.Tensor | None = sk.field(default=None, follows=True)


@sk.tensor
class Shadowed:
    value: torch.Tensor
    exact: torch.Tensor = sk.field(follows=True, keep_dtype=True)

    @classmethod
    def lift(cls, plain):
        return cls(plain, plain.double())


@sk.tensor
class Grouped:
    groups: torch.Tensor
    keeps: str = "shape"

    def materialize(self):
        return self.groups.flatten(-2)

    @classmethod
    def encode(cls, dense, size=4):
        return cls(dense.unflatten(-1, (-1, size)))


@sk.tensor
class Adapted:
    base: torch.Tensor
    extra: torch.Tensor
    how: str = "shape"

    def materialize(self):
        return self.base + self.extra

    def reencode(self, dense):
        if self.how == "multiply":
            dense = dense @ self.extra
        extra = self.extra if self.how == "keep" else torch.zeros_like(self.extra, device="cpu")
        return Adapted(dense, extra, self.how)


def encoded_scale(t):
    codes, scale = sk.fields_of(Int8.encode(t)).values()
    return Int8(codes, Flipped.encode(scale))


ENCODINGS = {
    "plain": lambda t: t,
    "transparent": lambda t: Tagged(t, "x"),
    "encoded": lambda t: Tagged(Int8.encode(t), "x"),
    "nested": encoded_scale,
    "options": lambda t: formats.Int4.encode(t, group_size=2),
    "propagating": Shadowed.lift,
    "reencode": lambda t: Adapted(t, torch.zeros_like(t)),
}


def tensors(model):
    return {k: v.clone() for k, v in model.state_dict().items() if k != "head.weight"}


def write_shards(folder, values):
    names = {key: f"part-{i % 2}.safetensors" for i, key in enumerate(values)}
    for shard in set(names.values()):
        save_file({k: v for k, v in values.items() if names[k] == shard}, folder / shard)
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": names}))
    return folder


def write_file(folder, values):
    save_file(values, folder / "model.safetensors")
    return folder / "model.safetensors"


def prepared(model, encode):
    return sk.annotate(sk.wrap(model, encode, nn.Linear), Sharded, "hidden.*", shard_dim=1)


def on_meta():
    with torch.device("meta"):
        model = Net()
    model.offsets = torch.arange(4.0)
    return model


@pytest.mark.parametrize("write", [write_file, write_shards])
@pytest.mark.parametrize("build", [Net, on_meta])
@pytest.mark.parametrize("encode", ENCODINGS.values(), ids=ENCODINGS)
def test_it_gives_what_wrapping_the_saved_model_would(tmp_path, write, build, encode):
    saved, model = Net(), prepared(build(), encode)
    path, objects = write(tmp_path, tensors(saved)), list(model.parameters())
    assert sk.load(model, path) is model
    assert state(model) == state(prepared(saved, encode))
    assert all(a is b for a, b in zip(model.parameters(), objects, strict=True))
    assert torch.equal(sk.materialize(model.embed(IDS)), sk.materialize(saved.embed(IDS)))


@pytest.mark.parametrize("build", [Net, on_meta])
def test_the_model_keeps_its_dtype_strides_and_requires_grad(tmp_path, build):
    saved, model = Net().bfloat16(), build().double().requires_grad_(False)
    model.hidden.weight.data = model.hidden.weight.data.t()
    sk.load(sk.wrap(model, Int8.encode, "head.*"), write_file(tmp_path, tensors(saved)))
    expected = sk.wrap(saved.double().requires_grad_(False), Int8.encode, "head.*")
    assert state(model) == state(expected) and model.hidden.weight.stride() == (1, 4)


def test_a_field_that_follows_and_a_lazy_parameter_load(tmp_path):
    saved = sk.annotate(nn.Linear(2, 3), Averaged, "weight", ema=torch.randn(3, 2))
    path = write_file(tmp_path, saved.state_dict())
    with torch.device("meta"):
        meta = sk.annotate(nn.Linear(2, 3), Averaged, "weight", ema=torch.empty(3, 2))
    for model in (meta, sk.annotate(nn.LazyLinear(3), Averaged, "weight")):
        assert bits(sk.load(model, path).state_dict()) == bits(saved.state_dict())


def test_one_dense_tensor_lives_at_a_time_and_the_largest_comes_first(tmp_path):
    read, seen = [], []

    @sk.tensor
    class Watched(Int8):
        @classmethod
        def encode(cls, dense):
            read.append(weakref.ref(dense.untyped_storage()))
            return super().encode(dense)

    def progress(done, total, name):
        seen.append((done, total, name, sum(storage() is not None for storage in read)))

    values = {name: torch.randn(rows, 4) for name, rows in zip("abc", (2, 9, 5), strict=True)}
    model = holding(**{name: nn.Parameter(t.to("meta")) for name, t in values.items()})
    sk.wrap(model, Watched.encode)
    read.clear()
    sk.load(model, write_file(tmp_path, values), progress=progress)
    assert seen == [(1, 3, "b", 0), (2, 3, "c", 0), (3, 3, "a", 0)] and len(read) == 3


@pytest.mark.parametrize("build", [Net, on_meta])
def test_progress_of_our_own_files(tmp_path, build):
    sk.save(prepared(Net(), Int8.encode), tmp_path / "ours.safetensors")
    seen = []
    sk.load(build(), tmp_path, progress=lambda *args: seen.append(args))
    assert [args[:2] for args in seen] == [(done, 4) for done in (1, 2, 3, 4)]
    assert {args[2] for args in seen} == set(tensors(Net()))
    with pytest.raises(sk.ArgumentError, match="`progress` is True"):
        sk.load(build(), tmp_path, progress=True)


@pytest.mark.parametrize("build", [Net, on_meta])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden.bias": None}, r"the file lacks hidden\.bias"),
        ({"other": torch.ones(1)}, "the model lacks other"),
        ({"hidden.bias": torch.ones(1)}, r"hidden\.bias has shape \[1\] in the file and \[4\]"),
        ({"hidden.weight": torch.ones(4, 4).char()}, r"hidden\.weight is torch\.int8 in the file"),
        ({"steps": torch.tensor(0.5)}, r"steps is torch\.float32 in the file"),
        ({"head.weight": torch.ones(6, 4)}, "tied in the model, but differ in the file"),
    ],
)
def test_a_wrong_tensor(tmp_path, build, change, message):
    values = {k: v for k, v in (tensors(Net()) | change).items() if v is not None}
    with refused(model := prepared(build(), Int8.encode), message):
        sk.load(model, write_shards(tmp_path, values))


def point(target):
    def change(folder):
        index = json.loads((folder / INDEX).read_text())
        index["weight_map"]["steps"] = target
        (folder / INDEX).write_text(json.dumps(index))

    return change


def cut(path):
    path.write_bytes(path.read_bytes()[:-1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f: (f / "part-1.safetensors").unlink(), r"part-1\.safetensors, .* is missing"),
        (lambda f: cut(f / "part-1.safetensors"), r"part-1\.safetensors is truncated"),
        (lambda f: sk.save(Net(), f / "part-1.safetensors"), "whole checkpoint"),
        (point("part-1.safetensors"), "puts steps in the shard part-1.safetensors, which lacks"),
        *[(point(t), "steps in .* outside") for t in ("../a", "/a", "b/../../a", "..\\a", "C:a")],
        (point(3), "the shard of steps should be a str"),
        (point("a\0b"), "is missing"),
        (lambda f: cut(f / INDEX), "its JSON cannot be read"),
        (lambda f: (f / INDEX).write_text("{}"), "'weight_map' is missing"),
        (lambda f: (f / INDEX).unlink(), "folder that holds part-0.safetensors, part-1"),
        (lambda f: write_file(f, tensors(Net())), r"holds model\..*json, model\.safetensors\."),
    ],
)
def test_a_wrong_folder(tmp_path, change, message):
    change(write_shards(tmp_path, tensors(Net())))
    with refused(model := prepared(Net(), Int8.encode), message):
        sk.load(model, tmp_path)


def test_shards_may_be_links_as_in_a_hub_cache(tmp_path):
    saved, snapshot = Net(), tmp_path / "snapshot"
    paths = list(write_shards(tmp_path, tensors(saved)).iterdir())
    snapshot.mkdir()
    for path in paths:
        (snapshot / path.name).symlink_to(path)
    for path in (snapshot, snapshot / INDEX):
        assert state(sk.load(Net(), path)) == state(saved)


@pytest.mark.parametrize(
    ("encode", "message"),
    [
        (lambda t: LowRank(t, t), r"hidden\.weight is a LowRank .*\nDefine LowRank\.encode"),
        (lambda t: Adapted(t, t, "keep"), "reads the fields"),
        (lambda t: Adapted(t, t, "multiply"), "reads the fields"),
        (lambda t: Grouped(t[:, None], "other"), r"would change Grouped\.keeps"),
    ],
)
def test_a_wrapper_that_cannot_be_made_from_a_value(tmp_path, encode, message):
    with refused(model := sk.wrap(on_meta(), encode, "hidden.weight"), message):
        sk.load(model, write_file(tmp_path, tensors(Net())))


def test_an_option_that_is_no_field_warns(tmp_path):
    model = sk.wrap(on_meta(), lambda t: Grouped.encode(t, size=2), "hidden.weight")
    with pytest.warns(sk.SubclassWarning, match=r"hidden\.weight\.groups the shape \[4, 1, 4\]"):
        sk.load(model, write_file(tmp_path, tensors(Net())))


def test_a_buffer_that_no_file_has_must_not_be_on_meta(tmp_path):
    with refused(model := Net().to("meta"), "lacks offsets.*\n.*buffers off the meta device"):
        sk.load(model, write_file(tmp_path, tensors(Net())))


@pytest.mark.parametrize("strict", [True, False])
def test_an_exposed_weight_is_never_skipped(tmp_path, strict):
    model = sk.expose(sk.wrap(Net(), Int8.encode, "hidden.weight"))
    with refused(model, "call sk.expose after loading"):
        sk.load(model, write_file(tmp_path, tensors(Net())), strict=strict)


@pytest.mark.parametrize("name", formats.__all__)
def test_a_rowwise_class_is_encoded_in_bands_to_the_same_fields(tmp_path, monkeypatch, name):
    cls, saved = getattr(formats, name), nn.Linear(1024, 300, dtype=torch.bfloat16)
    model = sk.wrap(nn.Linear(1024, 300, dtype=torch.bfloat16, device="meta"), cls.encode, "weight")
    encode, sizes = cls.encode, []
    monkeypatch.setattr(cls, "encode", lambda dense: sizes.append(dense.numel()) or encode(dense))
    sk.load(model, write_file(tmp_path, saved.state_dict()))
    assert max(sizes) < saved.weight.numel() / 2
    expected = sk.wrap(saved, encode, "weight").weight
    assert_close(
        *(sk.tensors_in(sk.fields_of(w)) for w in (model.weight, expected)), atol=0, rtol=0
    )
    assert (model.weight.dtype, model.weight.requires_grad) == (torch.bfloat16, True)
