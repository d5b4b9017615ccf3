"""Fields with options, through a model's life. Buffers are the oracle for where tensors go."""

import contextlib
import copy
import functools
import gc
import io
import pickle
import weakref

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.testing import assert_close

import subclasskit as sk
from tests.device import DEVICE, needs_accelerator
from tests.models.lifecycle import future
from tests.samples import Int8, Tagged
from tests.wrappers.propagating.kinds import Bare

from .fields import WRAPS, Layer, Loaded, NeedsLoader, Scratch, Trained, assert_fields


@pytest.fixture(params=WRAPS)
def wrap(request):
    return WRAPS[request.param]


@pytest.fixture(params=["default", "swap", "overwrite"])
def flag(request):
    with contextlib.nullcontext() if request.param == "default" else future(request.param):
        yield


def through_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file)


def ones(*shape, **options):
    return torch.ones(shape, device=DEVICE, **options)


@pytest.mark.parametrize(
    ("hint", "option"),
    [
        (int, "follows"),
        (int, "keep_dtype"),
        (list[torch.Tensor], "follows"),
        (torch.Tensor, "shared"),
    ],
)
def test_an_option_on_the_wrong_field(hint, option):
    body = {"__annotations__": {"extra": hint}, "extra": sk.field(**{option: True})}
    with pytest.raises(sk.SubclassError, match=f"Wrong.extra has {option}=True"):
        sk.parameter(type("Wrong", (), body))


@pytest.mark.parametrize("value", [1.0, nn.Parameter(torch.ones(1))], ids=["number", "parameter"])
def test_a_following_field_holds_an_ordinary_tensor(wrap, value):
    layer = Layer(wrap)
    with pytest.raises(sk.SubclassError, match=r"Trained\w*\.ema"):
        layer.weight.ema = value
    with pytest.raises(sk.SubclassError, match=r"Trained\w*\.ema"):
        sk.annotate(layer, Trained, ema=value)
    assert_fields(layer)


def test_casts(wrap, flag):
    layer = Layer(wrap)
    ema = layer.weight.ema
    assert layer.to(DEVICE).weight.ema is ema
    assert_fields(layer.half(), dtype=torch.float16)
    assert_fields(layer.double(), dtype=torch.float64)


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool, torch.float64, torch.complex64])
def test_a_cast_treats_each_dtype_as_it_does_a_buffer(dtype, flag):
    layer = sk.annotate(nn.Linear(2, 2, device=DEVICE), Trained, ema=ones(1, dtype=dtype))
    layer.register_buffer("oracle", ones(1, dtype=dtype))
    assert_close(layer.bfloat16().weight.ema, layer.oracle)


def test_a_cast_needs_no_preserving(wrap):
    assert_fields(sk.unpreserve(Layer(wrap)).double(), dtype=torch.float64)


def test_meta_initialization_and_to_empty(wrap, flag):
    layer = Layer(wrap, "meta")
    assert_fields(layer.half(), device="meta", dtype=torch.float16)
    assert_fields(layer.to_empty(device=DEVICE), fill=0.0, dtype=torch.float16)
    layer.load_state_dict(Layer(wrap).half().state_dict())
    assert_fields(layer, dtype=torch.float16)
    assert_fields(layer.to("meta"), device="meta", dtype=torch.float16)


@sk.tensor
class Shifted:
    stored: torch.Tensor

    def materialize(self):
        return self.stored - 1

    @classmethod
    def encode(cls, dense):
        return cls(dense + 1)


@pytest.mark.parametrize("encode", [Int8.encode, Shifted.encode, Tagged, lambda t: Bare(t, -t)])
def test_a_field_that_is_a_wrapper_leaves_the_meta_device_as_one(encode):
    layer = sk.annotate(nn.Linear(2, 2), Trained, "weight", ema=(ema := encode(torch.ones(2, 2))))
    found = layer.to("meta").to_empty(device=DEVICE).weight.ema
    assert type(found) is type(ema)
    assert_close(sk.materialize(found), ones(2, 2) * 0)


def test_share_memory_reaches_the_fields(wrap):
    weight = Layer(wrap, "cpu").share_memory().weight
    assert weight.is_shared() and weight.ema.is_shared() and weight.main_grad.is_shared()


def test_values_given_to_a_meta_parameter_wait_for_it():
    layer = sk.annotate(nn.Linear(2, 2, device="meta"), Trained, ema=torch.ones(2))
    assert_close(layer.double().to_empty(device=DEVICE).weight.ema, ones(2, dtype=torch.float64))


@needs_accelerator
def test_moves_between_devices(wrap, flag):
    layer = Layer(wrap)
    assert_fields(layer.cpu(), device="cpu")
    assert_fields(layer.to(DEVICE, torch.float64), dtype=torch.float64)
    assert Trained(ones(2), ema=torch.ones(2)).ema.device == DEVICE


@needs_accelerator
def test_offloading_by_assigning_data(wrap):
    layer = Layer(wrap)
    layer.weight.data = layer.weight.data.cpu()
    assert_fields(layer, device="cpu")


def test_accelerate_offloads_without_losing_values():
    accelerate = pytest.importorskip("accelerate")
    layer = Layer(device="cpu")
    seen = []
    layer.forward = lambda: seen.append(assert_fields(layer, device="cpu"))
    accelerate.cpu_offload(layer, torch.device("cpu"))
    for _ in range(2):
        assert_fields(layer, device="meta")
        layer()
    assert len(seen) == 2

    empty = Layer(device="meta")
    with pytest.warns(sk.SubclassWarning, match="filled with zeros"):
        accelerate.utils.set_module_tensor_to_device(empty, "weight", "cpu", torch.ones(3, 4))
    with accelerate.init_empty_weights():
        empty.extra = Trained(torch.ones(2), ema=torch.ones(2))
    assert empty.extra.ema.is_meta


def test_swap_tensors_leaves_each_its_own_fields():
    single, double = Trained(ones(2), ema=ones(2)), nn.Parameter(ones(2, dtype=torch.float64))
    for dtype in (torch.float64, torch.float32):
        torch.utils.swap_tensors(single, double)
        assert single.ema.dtype == single.dtype == dtype and double.ema.dtype == double.dtype


def test_a_lazy_parameter():
    layer = nn.LazyLinear(2, device=DEVICE)
    sk.annotate(layer, Trained, ema=ones(1))
    layer.double()(ones(3, dtype=torch.float64))
    assert_close(layer.weight.ema, ones(1, dtype=torch.float64))


def test_each_parameter_gets_a_tensor_of_its_own():
    layer = sk.annotate(nn.Linear(2, 2, device=DEVICE), Trained, ema=ones(1))
    layer.weight.ema += 1
    assert_close(layer.bias.ema, ones(1))


@pytest.mark.parametrize(
    "how", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), sk.module_clone]
)
def test_copies_keep_every_field(wrap, how):
    layer = Layer(wrap)
    copied = how(layer) if how is not sk.module_clone else how(layer, by="deepcopy")
    layer.weight.ema.zero_()
    if how is sk.module_clone:
        assert copied.weight.weight_loader is not None
        copied.weight.weight_loader = copied.load_shard
    assert_fields(copied.double(), dtype=torch.float64)
    copied.load_state_dict(Layer(wrap, fill=2.0).state_dict())
    assert_fields(copied, fill=2.0, dtype=torch.float64)
    assert not layer.weight.ema.any()
    assert copy.copy(layer.weight).weight_loader == layer.load_shard
    assert nn.Parameter(layer.weight).weight_loader == layer.load_shard


def test_wrap_and_expose():
    layer = sk.wrap(Layer(), lambda weight: Int8.encode(weight.double()))
    assert_fields(layer, dtype=torch.float64)
    scale = sk.expose(layer).half().parametrizations.weight[0].scale
    assert (scale.ema.dtype, scale.main_grad.dtype) == (torch.float16, torch.float32)
    assert_close(layer.state_dict()["parametrizations.weight.0.scale.ema"], scale.ema)


@pytest.mark.parametrize("leaf", ["members", "flat"])
@pytest.mark.parametrize("wrap", [None, Tagged])
def test_flat_models(wrap, leaf, flag):
    layer = Layer(wrap)
    flat = sk.FlattenParamsWrapper(layer, leaf=leaf).double()
    assert_fields(layer, dtype=torch.float64)
    flat.load_state_dict(Layer(wrap, fill=2.0).state_dict())
    assert_close(flat.state_dict()["weight.ema"], 2 * ones(3, 4, dtype=torch.float64))
    assert_fields(flat.unflatten(), fill=2.0, dtype=torch.float64)


def test_compiled_code_reads_and_writes_the_fields(wrap):
    layer = Layer(wrap)

    def step(x):
        weight = layer.weight
        weight.main_grad.add_(1)
        return layer(x) @ weight.ema * weight.manifold.curvature

    torch.compiler.reset()
    compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
    for dtype in (torch.float32, torch.float64):
        layer.to(dtype).weight.ema = torch.randn(3, 4, device=DEVICE, dtype=dtype)
        assert_close(compiled(ones(4, dtype=dtype)), step(ones(4, dtype=dtype)))
    assert_close(layer.weight.main_grad, ones(3, 4) * (4 + 1 / 3))


# state_dict


def test_a_state_dict_holds_no_module(wrap):
    layer = Layer(wrap)
    layer.weight.undeclared = functools.partial(layer.load_shard, 0)
    state, alive = layer.state_dict(), weakref.ref(layer)
    assert list(state) == ["weight", "weight.main_grad", "weight.ema"]
    del layer
    gc.collect()
    assert alive() is None
    assert wrap is None or through_file(state)["weight"].manifold.curvature == 0.5


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("how", [dict, copy.deepcopy, through_file])
def test_loading_keeps_the_models_own_loader(wrap, flag, assign, how):
    layer, source = Layer(wrap), Layer(wrap, fill=2.0)
    source.weight.manifold = layer.weight.manifold
    layer.load_state_dict(how(source.state_dict()), assign=assign)
    assert_fields(layer, fill=2.0)
    assert_fields(pickle.loads(pickle.dumps(layer)), fill=2.0)


def test_assign_takes_the_checkpoints_tensors_as_they_are(wrap, flag):
    layer = sk.annotate(Layer(wrap, "meta"), Scratch, scratch=torch.ones(1, device="meta"))
    state = Layer(wrap).half().state_dict() | {"weight.ema": ones(3, 4) / 3}
    layer.load_state_dict(state, assign=True)
    assert_close(layer.weight.ema, ones(3, 4) / 3, rtol=0, atol=0)
    assert layer.weight.dtype == torch.float16 and layer.weight.scratch is None
    assert layer.double().weight.ema.dtype == torch.float64


@pytest.mark.parametrize("assign", [False, True])
def test_ties_and_none(assign):
    def tied(**fields):
        model = nn.Sequential(*(nn.Linear(2, 2, bias=False, device=DEVICE) for _ in range(2)))
        model[1].weight = model[0].weight
        return sk.annotate(model, Trained, **fields)

    state, model = tied(ema=ones(2)).state_dict(), tied()
    assert list(model.state_dict()) == ["0.weight", "1.weight"]
    model.load_state_dict(state, assign=assign)
    assert_close([layer.weight.ema for layer in model], [ones(2), ones(2)])
    assert "1.weight.ema" in state and model[0].weight.main_grad is None
    result = model.load_state_dict(tied().state_dict(), strict=False, assign=assign)
    assert result == (["0.weight.ema", "1.weight.ema"], [])


def test_strict_loading():
    layer = sk.annotate(Layer(), Scratch, scratch=ones(1))
    state = layer.state_dict()
    with pytest.raises(RuntimeError, match=r"size mismatch for weight\.ema"):
        layer.load_state_dict(state | {"weight.ema": ones(4)})
    with pytest.raises(RuntimeError, match=r"Unexpected key.*weight\.scratch"):
        layer.load_state_dict(state | {"weight.scratch": ones(1)})
    assert layer.state_dict(keep_vars=True)["weight.ema"] is layer.weight.ema
    assert list(sk.unpreserve(layer).state_dict()) == ["weight"]


def test_a_parameter_annotated_after_its_model_was_preserved():
    layer = sk.preserve(nn.Linear(2, 2, device=DEVICE))
    sk.annotate(layer.bias, Trained, ema=ones(2))
    assert_close(layer.state_dict()["bias.ema"], ones(2))


def test_an_entry_lacks_a_required_field_until_a_model_gives_it():
    def build():
        return sk.preserve(sk.wrap(nn.Linear(2, 2, device=DEVICE), Tagged))

    state = through_file(sk.annotate(build(), NeedsLoader, loader=print).state_dict())
    with pytest.raises(sk.SubclassError, match="`loader` of weight"):
        build().load_state_dict(state, assign=True)
    model = sk.annotate(build(), NeedsLoader, loader=len)
    model.load_state_dict(state, assign=True)
    assert model.weight.loader is len
    assert Loaded(Tagged(ones(1)), weight_loader=len).detach().weight_loader is None


@pytest.mark.parametrize("ordinary", [False, True])
def test_a_strict_load_does_not_leave_old_fields_beside_new_weights(ordinary, tmp_path):
    source, layer, path = nn.Linear(4, 3, bias=False), Layer(), tmp_path / "file"
    save_file(source.state_dict(), path) if ordinary else sk.save(source, path)
    before = layer.weight.detach().clone()
    with pytest.raises(sk.SubclassError, match=r"lacks .*weight\.ema"):
        sk.load(layer, path)
    assert_close(layer.weight.detach(), before)
    assert_fields(sk.load(layer, path, strict=False))
    assert_close(layer.weight.detach().cpu(), source.weight.detach().cpu())
