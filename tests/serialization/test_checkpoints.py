"""Checkpoints that load."""

import dataclasses
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors
import torch
from safetensors.torch import load_file, load_model
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import subclasskit as sk
from tests.samples import Flipped, Int8, LowRank, Tagged
from tests.serialization.stored import (
    IDS,
    Holds,
    Net,
    NoDecay,
    Sharded,
    bits,
    header_of,
    holding,
    state,
)

HERE = torch.get_default_device().type
DEVICES = pytest.mark.parametrize("device", [HERE, "meta"])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def on(device, make=Net, *args, **kwargs):
    with torch.device(device):
        return make(*args, **kwargs)


def dressed():
    model = Net()
    sk.wrap(model, lambda w: Tagged(Int8.encode(w), "outer"), "embed.weight")
    sk.wrap(model, lambda w: LowRank(Flipped.encode(w[:, :2]), w[:2].clone()), "hidden.weight")
    sk.annotate(model, Sharded, "*.weight", shard_dim=1)
    sk.annotate(model, NoDecay, "hidden.*")
    sk.annotate(model, Holds, "hidden.bias", anything={"mask": torch.rand(4) > 0.5})
    model.hidden.weight.requires_grad_(False)
    return model


@pytest.mark.parametrize(
    "make",
    [Net, dressed, lambda: Net(tied=False), lambda: on("meta"), lambda: Net().double()],
    ids=["plain", "alike", "untied", "meta", "double"],
)
def test_round_trip(path, make):
    model, fresh = dressed(), make()
    sk.save(model, path)
    assert sk.load(fresh, path, device=HERE) is fresh
    assert state(fresh) == state(model)
    assert torch.equal(sk.materialize(fresh(IDS)), sk.materialize(model(IDS)))
    assert fresh.to("meta").hidden.weight.shard_dim == 1


def test_round_trip_in_a_new_process(path):
    torch.manual_seed(7)
    sk.save(dressed(), path)
    script = """
import sys, torch, subclasskit as sk
from tests.serialization.test_checkpoints import dressed, on, state
loaded = [sk.load(on(device), sys.argv[1]) for device in ("cpu", "meta")]
torch.manual_seed(7)
print([state(model) for model in loaded] == [state(dressed())] * 2)
"""
    root = Path(__file__).parents[2]
    run = subprocess.run([sys.executable, "-c", script, path], cwd=root, capture_output=True)
    assert run.stdout.strip() == b"True", run.stderr.decode()


def test_the_dense_weights_never_exist(path):
    model = sk.wrap(nn.Linear(64, 32), Int8.encode, "weight")
    fresh, made = on("meta", nn.Linear, 64, 32), []

    class Watch(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            out = op(*args, **(kwargs or {}))
            if type(out) is torch.Tensor and out.shape == (32, 64) and not out.is_meta:
                made.append(out.dtype)
            return out

    with Watch():
        sk.save(model, path)
        sk.load(fresh, path)
    assert set(made) == {torch.int8}
    assert state(fresh) == state(model)


def test_a_plain_model_is_an_ordinary_safetensors_file(path):
    model, fresh = nn.Linear(3, 2), nn.Linear(3, 2)
    sk.save(sk.annotate(model, Sharded), path)
    load_model(fresh, path)
    assert bits(fresh.state_dict()) == bits(model.state_dict())


@DEVICES
@pytest.mark.parametrize(
    "dtype",
    [
        *(torch.bool, torch.uint16, torch.int64, torch.bfloat16, torch.complex64, torch.complex128),
        *(torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2, torch.uint4),
    ],
    ids=str,
)
def test_every_dtype_and_shape(path, dtype, device):
    raw = torch.randint(2 if dtype is torch.bool else 256, (6 * dtype.itemsize,), dtype=torch.uint8)
    tensors = {"matrix": raw.view(dtype).view(2, 3), "scalar": raw.clone().view(dtype)[1]}
    tensors["empty"] = torch.empty(0, 2, dtype=dtype)
    sk.save(holding(**tensors), path)
    fresh = holding(**{k: torch.empty(t.shape, device=device) for k, t in tensors.items()})
    sk.load(fresh, path, device=HERE)
    assert [(t.dtype, t.shape) for t in fresh.buffers()] == [
        (dtype, t.shape) for t in tensors.values()
    ]
    assert torch.equal(fresh.matrix.view(torch.uint8).flatten(), raw)
    assert torch.equal(*(t.view(1).view(torch.uint8) for t in (fresh.scalar, tensors["scalar"])))


LAYOUTS = {
    "transposed": lambda: torch.randn(3, 4).t(),
    "channels_last": lambda: torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
    "gaps": lambda: torch.randn(4, 6)[1:, ::2],
    "expanded": lambda: torch.randn(3).expand(2, 3),
    "conjugate": lambda: torch.randn(3, dtype=torch.complex64).conj(),
    "negative": lambda: torch.randn(3, dtype=torch.complex64).conj().imag,
}


@pytest.mark.parametrize("wrap", [lambda t: t, Tagged], ids=["plain", "wrapped"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(path, layout, wrap):
    value = LAYOUTS[layout]()
    sk.save(holding(w=nn.Parameter(wrap(value))), path)
    for old in (torch.empty(value.shape, device="meta"), wrap(LAYOUTS[layout]())):
        loaded = sk.load(holding(w=nn.Parameter(old)), path, device=HERE).w
        assert torch.equal(sk.materialize(loaded), value)
        assert torch.equal(sk.materialize(loaded.reshape(-1) * 2), value.reshape(-1) * 2)
        if layout in ("transposed", "channels_last"):
            assert loaded.stride() == value.stride()


def test_large_tensors_of_mixed_dtypes_are_aligned_and_resizable(path):
    tensors = {"z": torch.randn(300, 300), "empty": torch.ones(0), "odd": torch.ones(3).bool()}
    tensors |= {"a": torch.randint(99, (70_001,)).byte(), "b": torch.randn(9000).double()}
    sk.save(holding(**tensors), path)
    fresh = sk.load(holding(**{k: t.to("meta") for k, t in tensors.items()}), path)
    for name, loaded in fresh.named_buffers():
        assert torch.equal(loaded, tensors[name])
        assert loaded.data_ptr() % 64 == 0 and loaded.untyped_storage().resizable()


def test_a_lazy_view_of_a_wrapper(path):
    view = Int8.encode(torch.randn(4, 6)).t()[1:4]
    sk.save(holding(w=view), path)
    loaded = sk.load(holding(w=torch.zeros(3, 4)), path).w
    assert isinstance(loaded, Int8) and torch.equal(loaded.materialize(), view.materialize())


def test_neighbours_in_one_buffer_are_stored_alone_and_stay_there(path):
    def members(flat):
        return holding(a=nn.Parameter(flat[:4]), b=nn.Parameter(flat[4:10].view(2, 3)))

    source, flat = torch.randn(1000), torch.zeros(1000)
    sk.save(members(source), path)
    assert sum(t.numel() for t in load_file(path).values()) == 10
    sk.load(members(flat), path)
    assert torch.equal(flat[:10], source[:10]) and not flat[10:].any()


SHARING = {
    "alias": lambda m: (m, m.detach()),
    "transpose": lambda m: (m.t(), m),
    "overlap": lambda m: (m[:3], m[1:]),
    "columns": lambda m: (m[:, 1:], m[:, :2]),
    "dtypes": lambda m: (m.view(torch.uint8).flatten()[3:9], m[:, 1:]),
}


@pytest.mark.parametrize("target", ["meta", "separate", "shared"])
@pytest.mark.parametrize("case", SHARING)
def test_shared_memory_is_shared_again(path, case, target):
    def pair(a, b):
        return holding(a=nn.Parameter(a, False), b=nn.Parameter(b, False))

    model = pair(*SHARING[case](torch.randn(4, 3)))
    sk.save(model, path)
    memory = torch.zeros(4, 3, device="meta" if target == "meta" else "cpu")
    olds = SHARING[case](memory)
    fresh = sk.load(pair(*(olds if target == "shared" else map(torch.clone, olds))), path)
    assert state(fresh) == state(model)
    assert target != "shared" or fresh.a.data_ptr() == olds[0].data_ptr()
    for each in (model, fresh):
        each.b.fill_(7)
    assert state(fresh) == state(model)


def test_memory_that_only_the_model_shares_is_separated(path):
    model, memory = holding(a=torch.randn(3), b=torch.randn(3)), torch.zeros(4)
    sk.save(model, path)
    assert state(sk.load(holding(a=memory[:3], b=memory[1:]), path)) == state(model)


def test_wrappers_that_share_a_field_store_it_once(path):
    right = torch.randn(2, 3)
    sk.save(holding(**{k: LowRank(torch.randn(3, 2), right) for k in "ab"}), path)
    assert set(load_file(path)) == {"a.left", "a.right", "b.left"}
    fresh = sk.load(holding(a=torch.zeros(3, 3), b=torch.zeros(3, 3)), path)
    assert fresh.a.right.data_ptr() == fresh.b.right.data_ptr()


def test_a_tie_that_the_file_lacks_is_undone_with_a_warning(path):
    model, fresh = Net(tied=False), Net()
    sk.save(model, path)
    with pytest.warns(UserWarning, match="new parameters for head.weight") as caught:
        sk.load(fresh, path)
    assert caught[0].filename == __file__
    assert state(fresh) == state(sk.load(on("meta"), path)) == state(model)


@DEVICES
def test_a_module_used_twice(path, device):
    def twice():
        return nn.Sequential(*[nn.BatchNorm1d(2)] * 2)

    model = twice()
    model(torch.randn(5, 2))
    sk.save(model, path)
    assert state(sk.load(on(device, twice), path)) == state(model)


@DEVICES
@pytest.mark.parametrize("change", [lambda w: w, Flipped.encode], ids=["plain", "wrapped"])
def test_optimizers_hooks_and_attributes_stay_valid(path, device, change):
    reference = Net()
    model = Net()
    model.load_state_dict(reference.state_dict())
    sk.save(sk.wrap(model, change, "*.weight"), path)
    fresh, fired = on(device), []
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.1) for m in (fresh, reference)]
    fresh.hidden.weight.register_hook(lambda grad: fired.append("grad"))
    fresh.hidden.weight.register_post_accumulate_grad_hook(lambda p: fired.append("accumulated"))
    fresh.hidden.weight.owner = "me"
    sk.annotate(fresh.hidden.weight, Sharded, shard_dim=1)
    sk.load(fresh, path, device=HERE)
    for each, optimizer in zip((fresh, reference), optimizers, strict=True):
        each(IDS).square().mean().backward()
        optimizer.step()
    torch.testing.assert_close(fresh(IDS), reference(IDS))
    assert fired == ["grad", "accumulated"]
    assert (fresh.hidden.weight.owner, fresh.hidden.weight.shard_dim) == ("me", 1)


def test_resuming_writes_into_the_wrappers_that_are_there(path):
    model, fresh = (sk.wrap(Net(), Int8.encode, "*.weight") for _ in range(2))
    sk.save(model, path)
    codes, view, loss = fresh.hidden.weight.codes, fresh.hidden.weight.t(), fresh(IDS).sum()
    sk.load(fresh, path)
    assert torch.equal(codes, model.hidden.weight.codes)
    assert torch.equal(view.materialize(), model.hidden.weight.materialize().t())
    with pytest.raises(RuntimeError, match="modified"):
        loss.backward()


def test_the_file_decides_the_wrappers_and_their_static_fields(path):
    sk.save(
        holding(a=nn.Parameter(torch.ones(2)), b=nn.Parameter(Tagged(torch.ones(2), "x"))), path
    )
    fresh = holding(**{k: nn.Parameter(Tagged(torch.zeros(2), "y")) for k in "ab"})
    sk.load(fresh, path)
    assert type(fresh.a) is nn.Parameter and vars(fresh.a) == {} and fresh.b.label == "x"


@DEVICES
def test_an_lstm_runs_on_its_new_weights(path, device):
    model, x = nn.LSTM(3, 3).double(), torch.randn(2, 1, 3).double()
    sk.save(model, path)
    assert torch.equal(sk.load(on(device, nn.LSTM, 3, 3), path, device=HERE)(x)[0], model(x)[0])


def test_compiled_and_checkpointed_modules_keep_their_names(path):
    model = dressed()
    sk.save(torch.compile(model, backend="eager"), path)
    assert state(sk.load(Net(), path)) == state(model)
    fresh = Net()
    fresh.hidden = checkpoint_wrapper(fresh.hidden)
    sk.save(sk.load(fresh, path), path)
    assert state(sk.load(Net(), path)) == state(model)


def test_a_lazy_module(path):
    model, x = nn.Linear(3, 2), torch.randn(3)
    sk.save(model, path)
    assert torch.equal(sk.load(nn.LazyLinear(2), path)(x), model(x))


def test_non_persistent_buffers_fill_only_a_meta_model(path):
    model = Net()
    model.offsets += 10
    model.register_buffer("cache", torch.ones(2), persistent=False)
    model.register_buffer("graph", torch.eye(2).to_sparse(), persistent=False)
    sk.save(model, path)
    assert sk.load(Net(), path).offsets.tolist() == [0, 1, 2, 3]
    loaded = sk.load(on("meta"), path)
    assert loaded.offsets.tolist() == [10, 11, 12, 13] and "offsets" not in loaded.state_dict()


class Stateful(nn.Linear):
    extra = None

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def test_extra_state_and_hooks(path):
    def rename(module, state, prefix, metadata):
        state[prefix + "gamma"] = state.pop(prefix + "weight").detach()

    model, fresh, seen = nn.Sequential(Stateful(2, 2)), nn.Sequential(Stateful(2, 2)), []
    model[0].extra = {"step": 3, "average": torch.randn(2)}
    model[0].register_state_dict_post_hook(rename)
    fresh[0].register_load_state_dict_post_hook(lambda m, keys: seen.append(m.weight.clone()))
    sk.save(model, path)
    sk.load(fresh, path)
    assert bits(fresh[0].extra) == bits(model[0].extra)
    assert bits(seen) == bits([model[0].weight])


@DEVICES
def test_parametrizations(path, device):
    def make():
        return nn.utils.parametrizations.weight_norm(nn.Linear(3, 2))

    model = make()
    sk.save(model, path)
    assert torch.equal(sk.load(on(device, make), path, device=HERE).weight, model.weight)


@DEVICES
def test_a_field_that_holds_the_models_own_tensors(path, device):
    model = Net()
    sk.annotate(model.hidden.weight, Holds, anything=(model.hidden.weight, model.steps))
    sk.save(model, path)
    fresh = sk.load(on(device), path)
    weight, steps = fresh.hidden.weight.anything
    assert weight is fresh.hidden.weight and steps is fresh.steps


@DEVICES
def test_a_registered_class(path, device):
    @sk.register
    class Theirs(nn.Parameter):
        pass

    model = sk.annotate(sk.wrap(nn.Linear(2, 2), Int8.encode, "weight"), Theirs)
    model.weight.output_dim = model.bias.output_dim = 1
    sk.save(model, path)
    assert state(sk.load(on(device, nn.Linear, 2, 2), path)) == state(model)


def test_classes_may_move_and_gain_fields(path):
    def define(**more):
        def body(**fields):
            return {"__annotations__": fields | dict.fromkeys(more, int), **more}

        wrapper = sk.tensor(name="growing.Wrapper")(type("W", (), body(elem=torch.Tensor)))
        return wrapper, sk.parameter(name="growing.Annotation")(type("A", (), body(rank=int)))

    wrapper, _ = define()
    _, annotation = define()
    sk.save(
        holding(a=nn.Parameter(wrapper(torch.ones(2))), b=annotation(torch.ones(2), rank=3)), path
    )
    assert header_of(path)["entries"]["b"]["annotations"] == {"growing.Annotation": {"rank": 3}}
    wrapper, annotation = define(bits=8)
    fresh = sk.load(holding(**{k: nn.Parameter(torch.zeros(2)) for k in "ab"}), path)
    assert (type(fresh.a), fresh.a.bits) == (wrapper, 8)
    assert sk.annotations_of(fresh.b) == {annotation: {"rank": 3, "bits": 8}}


def test_a_gained_field_gets_a_default_of_its_own_on_each_parameter(path):
    def define(**more):
        body = {"__annotations__": {"rank": int} | dict.fromkeys(more, list), **more}
        return sk.parameter(name="growing.Logged")(type("Logged", (), body))

    model = sk.annotate(nn.Linear(2, 2), define(), rank=3)
    sk.save(model, path)
    sk.manifest(model).save(path.with_suffix(".json"))
    define(notes=dataclasses.field(default_factory=list))
    loaded, applied = sk.load(nn.Linear(2, 2), path), nn.Linear(2, 2)
    assert sk.Manifest.load(path.with_suffix(".json")).apply(applied) == []
    for fresh in (loaded, applied):
        fresh.weight.notes.append("only here")
        assert (fresh.bias.rank, fresh.bias.notes) == (3, [])


def test_a_file_that_is_replaced_while_it_is_opened_is_not_mixed(path, monkeypatch):
    def save_then_open(*args, **kwargs):
        sk.save(newer, path)
        return real(*args, **kwargs)

    real, newer = safetensors.safe_open, sk.annotate(nn.Linear(200, 200), Sharded)
    sk.save(nn.Linear(200, 200), path)
    monkeypatch.setattr(safetensors, "safe_open", save_then_open)
    assert state(sk.load(on("meta", nn.Linear, 200, 200), path)) == state(newer)


@DEVICES
def test_the_model_does_not_depend_on_the_file(path, device):
    model = dressed()
    sk.save(model, path)
    fresh = sk.load(on(device), path)
    with open(path, "r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert state(fresh) == state(model)


@pytest.mark.parametrize("context", [torch.inference_mode, lambda: torch.device("meta")])
def test_inside_a_context(path, context):
    model = dressed()
    with context():
        sk.save(model, path)
        fresh = sk.load(Net(), path)
    assert state(fresh) == state(model)
    assert not any(p.is_inference() for p in fresh.parameters())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda(path):
    model = dressed().cuda()
    sk.save(model, path)
    for fresh in (sk.load(Net().cuda(), path), sk.load(on("meta"), path, device="cuda")):
        assert all(t.is_cuda for t in [*fresh.parameters(), *fresh.buffers()])
        assert state(fresh) == state(model)


def exposed(label="adapter"):
    def factors(w):
        return Tagged(LowRank(Int8.encode(w[:, :2]), w[:2].clone()), label)

    model = sk.annotate(sk.wrap(Net(), factors, "*.weight"), NoDecay, "hidden.weight")
    return sk.expose(model, fields="elem.right")


@pytest.mark.filterwarnings("ignore:sk.load makes new parameters for embed.weight, hidden.weight")
@pytest.mark.parametrize("make", [Net, lambda: on("meta"), exposed], ids=["plain", "meta", "alike"])
def test_exposed_wrappers_are_exposed_again(path, make):
    model = exposed()
    sk.save(model, path)
    assert len(load_file(path)) == 3 + 2 * 3
    fresh = sk.load(make(), path, device=HERE)
    assert state(fresh) == state(model) and fresh.hidden.weight.label == "adapter"
    for each in (model, fresh):
        each(IDS).sum().backward()
    assert bits([p.grad for p in fresh.parameters()]) == bits([p.grad for p in model.parameters()])


@DEVICES
def test_gradients_follow_the_class_that_was_loaded(path, device):
    @sk.tensor
    class Diagonal:
        entries: torch.Tensor

        def materialize(self):
            return torch.diag(self.entries)

        def encode_grad(self, grad):
            return Diagonal(grad.diagonal().clone())

    diagonal = holding(w=nn.Parameter(Diagonal(torch.randn(4))))
    fresh = holding(w=nn.Parameter(torch.zeros(4, 4, device=device)))
    for source in (diagonal, holding(w=nn.Parameter(torch.ones(4, 4))), diagonal):
        sk.save(source, path)
        sk.materialize(sk.load(fresh, path).w).sum().backward()
        assert sk.layers(fresh.w.grad) == sk.layers(source.w)
