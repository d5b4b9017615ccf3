"""accelerate builds, places, offloads and loads a model's wrappers as it does plain parameters."""

import copy
import warnings

import accelerate
import pytest
import safetensors.torch
import torch
from accelerate.hooks import remove_hook_from_module
from accelerate.utils import set_module_tensor_to_device
from torch import nn
from torch.testing import assert_close

import subclasskit as sk
from subclasskit import formats
from tests.device import DEVICE, OTHER_DEVICE, needs_two_devices
from tests.parameters.fields import Trained
from tests.samples import Int8, LowRank, Ruled, Tagged, Traced
from tests.wrappers.propagating.kinds import Shadow


@sk.parameter
class Placed(nn.Parameter):
    shard: int = 0


@sk.parameter
class Required(nn.Parameter):
    role: str


@sk.tensor
class Summed:
    parts: list[torch.Tensor]

    def materialize(self):
        return sum(self.parts)

    @classmethod
    def encode(cls, dense):
        return cls([dense / 2, dense / 2])


def quantized_twice(dense):
    w = formats.Int8.encode(dense)
    return formats.Int8(w.codes, Ruled.encode(w.scale))


KINDS = {
    "Int8": formats.Int8.encode,
    "Int4": lambda t: formats.Int4.encode(t, group_size=8),
    "NF4": lambda t: formats.NF4.encode(t, group_size=16),
    "MXFP8": formats.MXFP8.encode,
    "transparent": lambda t: Tagged(t, "x"),
    "nested": lambda t: Tagged(Int8.encode(t), "x"),
    "nested field": quantized_twice,
    "container": Summed.encode,
    "transposed": lambda t: formats.Int4.encode(t.t(), group_size=8).t(),
}
every_kind = pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
bare_and_annotated = pytest.mark.parametrize("annotated", [False, True], ids=["bare", "annotated"])
X = torch.linspace(-1, 1, 64).view(2, 32)


def dense_model():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(32, 32) for _ in range(3)))


def wrapped(make, annotated=False, model=None):
    model = sk.wrap(dense_model() if model is None else model, make, "*.weight")
    if annotated:
        sk.annotate(model, Placed, "*.weight", shard=3)
        sk.annotate(model, Required, "1.weight", role="gate")
        sk.preserve(model)
    return model


def form(w):
    """All that is known of a parameter without its values."""
    fields = sk.fields_of(w) if sk.layers(w) else {}
    statics = {k: v for k, v in fields.items() if not isinstance(v, torch.Tensor | list | tuple)}
    is_parameter = isinstance(w, nn.Parameter)
    return sk.layers(w), statics, sk.annotations_of(w), w.stride(), w.requires_grad, is_parameter


def assert_alike(model, reference, exact=True):
    for _ in range(2):
        out = sk.materialize(model(X)).cpu()
        assert_close(out, sk.materialize(reference(X)), **{"atol": 0, "rtol": 0} if exact else {})
    assert list(map(form, model.parameters())) == list(map(form, reference.parameters()))


@every_kind
@bare_and_annotated
def test_init_empty_weights(make, annotated):
    reference = wrapped(make, annotated)
    reference[0].weight.note = "kept"
    with accelerate.init_empty_weights():
        built, assigned = wrapped(make, annotated), nn.Linear(32, 32)
        assigned.weight = reference[0].weight
    assert all(p.is_meta for p in built.parameters()) and assigned.weight.is_meta
    assert list(map(form, built.parameters())) == list(map(form, reference.parameters()))
    assert (form(assigned.weight), assigned.weight.note) == (form(reference[0].weight), "kept")


@every_kind
@bare_and_annotated
def test_cpu_offload_keeps_the_fields(make, annotated):
    model = accelerate.cpu_offload(wrapped(make, annotated), DEVICE)
    assert_alike(model, wrapped(make, annotated), exact=DEVICE.type == "cpu")
    assert all(p.is_meta for p in model.parameters())
    remove_hook_from_module(model, recurse=True)
    assert_alike(model, wrapped(make, annotated))


@every_kind
@bare_and_annotated
def test_disk_offload_encodes_the_values_again(make, annotated, tmp_path):
    model = sk.preserve(wrapped(make, annotated))
    accelerate.dispatch_model(model, {"0": "cpu", "1": "disk", "2": "disk"}, offload_dir=tmp_path)
    assert_alike(model, wrapped(make, annotated), exact=False)
    assert model[1].weight.is_meta


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", ["Int8", "Int4", "NF4", "MXFP8", "nested field"])
def test_disk_offload_allows_for_the_rounding_of_a_narrow_dtype(kind, dtype, tmp_path):
    model, x = sk.preserve(wrapped(KINDS[kind], model=dense_model().to(dtype))), X.to(dtype)
    want = model(x)
    accelerate.disk_offload(model, tmp_path, torch.device("cpu"))
    assert_close(model(x), want, atol=2 * torch.finfo(dtype).eps, rtol=0)


def calibrated(dense):
    """A coarser scale than `encode` would choose."""
    return formats.Int8((dense * 20).round().to(torch.int8), torch.full((32, 1), 0.05))


@pytest.mark.parametrize("before", ["bare", "preserved", "annotated", "offloaded", "loaded"])
def test_disk_offload_never_changes_calibrated_fields(before, tmp_path):
    model = wrapped(calibrated, before == "annotated")
    want, state = model(X), copy.deepcopy(model.state_dict())
    if before != "bare":
        sk.preserve(model)
    if before == "offloaded":
        assert torch.equal(accelerate.cpu_offload(model, torch.device("cpu"))(X), want)
        remove_hook_from_module(model, recurse=True)
    if before == "loaded":
        for name, value in dense_model().state_dict().items():
            set_module_tensor_to_device(model, name, "cpu", value)
        model.load_state_dict(state)
    accelerate.disk_offload(model, tmp_path / "dense", torch.device("cpu"))
    with pytest.raises(sk.SubclassError, match="preserve" if before == "bare" else "sk.expose"):
        model(X)


@pytest.mark.parametrize(
    "make", [KINDS["Int4"], calibrated, lambda t: LowRank(t[:, :4], t[:4].clone())]
)
def test_an_exposed_model_offloads_its_fields(make, tmp_path):
    model = sk.expose(wrapped(make))
    accelerate.disk_offload(model, tmp_path, DEVICE, offload_buffers=True)
    assert all(t.is_meta for t in model.state_dict().values())
    assert_close(model(X).cpu(), wrapped(make)(X))
    assert sum(file.stat().st_size for file in tmp_path.glob("*.dat")) < 3 * 32 * 32 * 4 / 3


@needs_two_devices
@every_kind
@bare_and_annotated
def test_a_device_map_over_two_devices(make, annotated):
    places = {"0": str(DEVICE), "1": str(OTHER_DEVICE), "2": "cpu"}
    model, reference = wrapped(make, annotated), wrapped(make, annotated)
    accelerate.dispatch_model(model, places, main_device=str(DEVICE))
    assert [layer.weight.device for layer in model] == [DEVICE, OTHER_DEVICE, torch.device("meta")]
    assert_alike(model, reference, exact=False)
    for each in (model, reference):
        sk.materialize(each(X)).square().sum().backward()
    assert_close(*(sk.materialize(each[0].weight.grad).cpu() for each in (model, reference)))


@pytest.mark.parametrize("kind", ["Int4", "transparent"])
@pytest.mark.parametrize("places", [("cpu", "cpu", "disk"), ("disk", "cpu", "disk")])
def test_ties_survive(kind, places, tmp_path):
    model = dense_model()
    model[1].weight = model[0].weight
    model = sk.preserve(wrapped(KINDS[kind], model=model))
    reference = copy.deepcopy(model)
    accelerate.dispatch_model(model, dict(zip("012", places, strict=True)), offload_dir=tmp_path)
    assert model[1].weight is model[0].weight
    for _ in range(2):
        assert_close(sk.materialize(model(X)), sk.materialize(reference(X)))


@every_kind
@bare_and_annotated
@pytest.mark.parametrize("stored", ["dense", "encoded"])
def test_load_checkpoint_and_dispatch(make, annotated, stored, tmp_path):
    if stored == "dense":
        safetensors.torch.save_file(dense_model().state_dict(), path := tmp_path / "a.safetensors")
    else:
        torch.save(wrapped(make, annotated).state_dict(), path := tmp_path / "a.bin")
    with accelerate.init_empty_weights():
        model = sk.preserve(wrapped(make, annotated))
    places = {"0": "cpu", "1": "cpu", "2": "disk"}
    accelerate.load_checkpoint_and_dispatch(model, str(path), places, offload_folder=tmp_path)
    assert_alike(model, wrapped(make, annotated), exact=stored == "dense")


@sk.tensor
class Rounded:
    stored: torch.Tensor

    def materialize(self):
        return self.stored.clone()

    @classmethod
    def encode(cls, dense, decimals=0):
        return cls(dense.round(decimals=decimals))


@pytest.mark.parametrize(
    "make",
    [KINDS["Int4"], KINDS["transparent"], quantized_twice, lambda t: Rounded.encode(t, 2)],
    ids=["Int4", "transparent", "nested field", "option of encode"],
)
def test_dense_values_are_never_given_default_fields(make, tmp_path):
    model = accelerate.disk_offload(wrapped(make), tmp_path, torch.device("cpu"))
    with pytest.raises(sk.SubclassError, match=r"Call sk.preserve\(model\) before accelerate"):
        model(X)


def test_a_class_that_has_only_its_value_needs_no_preserving():
    @sk.tensor
    class Negated:
        stored: torch.Tensor

        def materialize(self):
            return -self.stored

        @classmethod
        def encode(cls, dense):
            return cls(-dense)

    model = wrapped(Negated.encode)
    set_module_tensor_to_device(model, "0.weight", "cpu", torch.eye(32))
    assert_close(model[0].weight.stored, -torch.eye(32))
    with pytest.raises(sk.ArgumentError, match="requires_grad"):
        Tagged(torch.ones(1), label="x", requires_grad=True)


@sk.tensor
class Shifted:
    rest: torch.Tensor
    shift: torch.Tensor

    def materialize(self):
        return self.rest + self.shift

    def reencode(self, dense):
        return Shifted(dense, self.shift)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda t: LowRank(t[:, :4], t[:4]), "cannot be written to"),
        (Shadow.lift, "would drop `exact`"),
        (lambda t: Shifted(t, t.new_zeros(32)), "needs its old fields"),
        (lambda t: Traced(Int8.encode(t.repeat(1, 2))[:, :32]), "is a view"),
    ],
)
def test_what_dense_values_cannot_give_is_refused(make, cause):
    model = sk.preserve(wrapped(make, model=dense_model().to("meta")))
    before = model[0].weight
    with pytest.raises(sk.SubclassError, match=cause):
        set_module_tensor_to_device(model, "0.weight", "cpu", torch.eye(32))
    assert model[0].weight is before


def test_offloading_keeps_a_field_that_state_dicts_leave_out():
    @sk.tensor
    class Boosted:
        stored: torch.Tensor
        gain: float = sk.field(default=1.0, persistent=False)

        def materialize(self):
            return self.stored * self.gain

    model = accelerate.cpu_offload(sk.preserve(wrapped(lambda t: Boosted(t, 2.0))), DEVICE)
    assert_alike(model, wrapped(lambda t: Boosted(t, 2.0)), exact=False)


def averaged(make, value):
    model = sk.preserve(wrapped(make))
    for layer in model:
        sk.annotate(layer, Trained, "weight", ema=torch.full((32, 32), value))
    return model


@pytest.mark.parametrize("make", [KINDS["Int4"], lambda t: t], ids=["Int4", "plain"])
@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_a_following_field_comes_back_with_its_parameter(make, place, tmp_path):
    model, seen = averaged(make, 7.0), []
    model[1].forward = lambda x: seen.append(model[1].weight.ema) or x
    if place == "cpu":
        accelerate.cpu_offload(model, DEVICE)
    else:
        accelerate.disk_offload(model, tmp_path, DEVICE)
    model(X), model(X)
    assert model[1].weight.ema.is_meta
    assert_close(seen, [torch.full((32, 32), 7.0, device=DEVICE)] * 2)


@pytest.mark.parametrize("make", [KINDS["Int4"], lambda t: t], ids=["Int4", "plain"])
def test_a_following_field_is_loaded_with_its_parameter(make, tmp_path):
    torch.save(averaged(make, 7.0).state_dict(), path := tmp_path / "a.bin")
    with accelerate.init_empty_weights():
        model = averaged(make, 0.0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", sk.SubclassWarning)
        accelerate.load_checkpoint_and_dispatch(model, str(path), {"": "cpu"})
    assert_close([layer.weight.ema for layer in model], [torch.full((32, 32), 7.0)] * 3)


@pytest.mark.parametrize("exposed", [False, True])
def test_save_state_resumes_training(exposed, tmp_path):
    def start():
        accelerator, model = accelerate.Accelerator(cpu=True), wrapped(Summed.encode, True)
        model = sk.expose(model) if exposed else model
        return accelerator, *accelerator.prepare(model, torch.optim.Adam(model.parameters()))

    def step(accelerator, model, optimizer):
        accelerator.backward(model(X).square().sum())
        optimizer.step()
        optimizer.zero_grad()

    first, second = start(), start()
    step(*first)
    if not exposed:
        with pytest.raises(sk.SubclassError, match="safe_serialization=False"):
            first[0].save_state(tmp_path)
        assert not list(tmp_path.iterdir())
    first[0].save_state(tmp_path, safe_serialization=exposed)
    second[0].load_state(tmp_path)
    step(*first), step(*second)
    assert_alike(second[1], first[1])


def test_a_llama_is_loaded_encoded_and_partly_offloaded(tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 64}
    config = LlamaConfig(num_hidden_layers=2, tie_word_embeddings=True, **sizes)
    reference, where = LlamaForCausalLM(config), ["*_proj.weight", "lm_head.weight"]
    reference.save_pretrained(tmp_path / "dense", max_shard_size="30KB")
    sk.wrap(reference, KINDS["Int4"], where)
    with accelerate.init_empty_weights():
        model = LlamaForCausalLM(config)
    model.tie_weights()
    sk.preserve(sk.wrap(model, KINDS["Int4"], where))
    places = dict.fromkeys(["lm_head", "model.embed_tokens", "model.norm", "model.layers.0"], "cpu")
    places |= {"model.rotary_emb": "cpu", "model.layers.1": "disk"}
    accelerate.load_checkpoint_and_dispatch(
        model, str(tmp_path / "dense"), places, offload_folder=tmp_path / "offload"
    )
    tokens = torch.arange(8)[None]
    assert_close(model(tokens).logits, reference(tokens).logits, atol=0, rtol=0)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert list(map(form, model.parameters())) == list(map(form, reference.parameters()))
