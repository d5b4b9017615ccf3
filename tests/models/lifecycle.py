"""The steps in a model's life, under the names that docs/survival.md gives them.

A step calls `prepare(model, name)`, which annotates that parameter, then does its work and
returns the model and the name under which the parameter should now be found.
"""

import contextlib
import copy
import pickle
import tempfile
from multiprocessing.reduction import ForkingPickler

import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.utils import parametrizations, parametrize, prune

import subclasskit as sk
import tests.libraries  # noqa: F401  peft imports bitsandbytes
from tests.parameters.annotations import saved_and_loaded

STEPS = {}
WEIGHT = "0.weight"


def step(name):
    def add(fn):
        STEPS[name] = fn
        return fn

    return add


def net():
    return nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))


def on_net(name, work, found_as=WEIGHT):
    """A step that works on `net()`, in place unless it returns another model."""

    @step(name)
    def run(prepare):
        model = prepare(net(), WEIGHT)
        result = work(model)
        return (result if isinstance(result, nn.Module) else model), found_as


@contextlib.contextmanager
def future(flag):
    switch = getattr(torch.__future__, f"set_{flag}_module_params_on_conversion")
    switch(True)
    try:
        yield
    finally:
        switch(False)


def copied_weight(model):
    other = net()
    other[0].weight = copy.copy(model[0].weight)
    return other


def same_state(model):
    """A checkpoint that holds the model's kind of tensor and no annotation."""
    return {name: sk.strip(p).detach().clone() for name, p in model.named_parameters()}


def swapped(model):
    with future("swap"):
        model.to("cpu").double().load_state_dict(same_state(model))
        model.load_state_dict(same_state(model), assign=True)


def overwritten(model):
    with future("overwrite"):
        model.to("cpu").double()


def trained(**options):
    def train(model):
        optimizer = torch.optim.AdamW(model.parameters(), **options)
        model(torch.randn(2, 8)).sum().backward()
        optimizer.step()

    return train


class Doubled(nn.Module):
    def forward(self, weight):
        return weight * 2


def parametrized(model):
    parametrize.register_parametrization(model[0], "weight", Doubled())


def parametrized_and_removed(model):
    parametrized(model)
    parametrize.remove_parametrizations(model[0], "weight", leave_parametrized=False)


def pruned(model):
    prune.l1_unstructured(model[0], "weight", 0.5)


def pruned_and_removed(model):
    pruned(model)
    prune.remove(model[0], "weight")


def normed(model):
    parametrizations.weight_norm(model[0])


def normed_and_removed(model):
    normed(model)
    parametrize.remove_parametrizations(model[0], "weight")


def normed_the_old_way(model):
    nn.utils.weight_norm(model[0])


def quantized(model):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(model, Int8WeightOnlyConfig())
    assert hasattr(model[0].weight, "qdata")


def quantized_by_quanto(model):
    from optimum.quanto import freeze, qint8, quantize

    quantize(model, weights=qint8)
    freeze(model)


def with_lora(model):
    from peft import LoraConfig, get_peft_model

    return get_peft_model(model, LoraConfig(r=2, target_modules=["0"], init_lora_weights=False))


def set_by_accelerate(model):
    from accelerate.utils import set_module_tensor_to_device

    set_module_tensor_to_device(model, WEIGHT, "meta")
    set_module_tensor_to_device(model, WEIGHT, "cpu", value=torch.ones(8, 8))
    assert model[0].weight.device.type == "cpu"


on_net("`copy.copy`", copied_weight)
on_net("`copy.deepcopy`", copy.deepcopy)
on_net("pickle", lambda model: pickle.loads(pickle.dumps(model)))
on_net("multiprocessing", lambda model: pickle.loads(ForkingPickler.dumps(model)))
on_net("`load_state_dict`", lambda model: model.load_state_dict(same_state(model)))
on_net("A cast, such as `.double()`", lambda model: model.double())
on_net('A `.to("cpu")` that changes nothing', lambda model: model.to("cpu"))
on_net("The swap flag", swapped)
on_net("A default optimizer", trained())
on_net("A foreach optimizer", trained(foreach=True))
on_net("A fused optimizer", trained(fused=True))
on_net('`.to("meta")`', lambda model: model.to("meta"))
on_net("`to_empty`", lambda model: model.to("meta").to_empty(device="cpu"))
on_net("`assign=True`", lambda model: model.load_state_dict(same_state(model), assign=True))
on_net("The overwrite flag", overwritten)
on_net("`parametrize`", parametrized, "0.parametrizations.weight.original")
on_net("`remove_parametrizations`", parametrized_and_removed)
on_net("`prune`", pruned, "0.weight_orig")
on_net("`prune.remove`", pruned_and_removed)
on_net("`parametrizations.weight_norm`", normed, "0.parametrizations.weight.original1")
on_net("`weight_norm`, then removing it", normed_and_removed)
on_net("The older `nn.utils.weight_norm`", normed_the_old_way, "0.weight_v")
on_net("torchao's `quantize_`", quantized)
on_net("quanto's `quantize`, which replaces the module", quantized_by_quanto)
on_net("peft's `get_peft_model`", with_lora, "base_model.model.0.base_layer.weight")
on_net("peft's `merge_and_unload`", lambda model: with_lora(model).merge_and_unload())
on_net("accelerate's `set_module_tensor_to_device`", set_by_accelerate)


@step("`torch.save`, then default `torch.load`")
def _(prepare):
    model = net()
    model[0].weight = saved_and_loaded(prepare(net(), WEIGHT)[0].weight)
    return model, WEIGHT


@step("Building on meta")
def _(prepare):
    with torch.device("meta"):
        return prepare(net(), WEIGHT), WEIGHT


@step("Building under `FakeTensorMode`")
def _(prepare):
    with FakeTensorMode():
        model = prepare(net(), WEIGHT)
        model(torch.randn(2, 8)).sum().backward()
    return model, WEIGHT


@step("A lazy module's first call")
def _(prepare):
    model = prepare(nn.Sequential(nn.LazyLinear(8)), WEIGHT)
    model(torch.randn(2, 3))
    assert model[0].weight.shape == (8, 3)
    return model, WEIGHT


@step("Tying")
def _(prepare):
    model = prepare(net(), WEIGHT)
    model[1].weight = model[0].weight
    model = copy.deepcopy(model).double()
    assert model[1].weight is model[0].weight
    return model, "1.weight"


@step("`to_empty` on the second name of a tie")
def _(prepare):
    model = net()
    model[1].weight = model[0].weight
    prepare(model, WEIGHT, tied="1.weight")
    return model.to("meta").to_empty(device="cpu"), "1.weight"


class Reader(nn.Linear):
    """Reads a field and calls a method, as the forward of a sharded layer would."""

    read = staticmethod(lambda weight: 1)

    def forward(self, x):
        return F.linear(x, self.weight, self.bias) * self.read(self.weight)


def reading(name, call):
    @step(name)
    def run(prepare):
        torch.compiler.reset()
        model, x = prepare(nn.Sequential(Reader(8, 8)), WEIGHT), torch.randn(2, 8)
        model[0].read = prepare.read
        expected = model(x)
        try:
            got = call(model, x)
        except AttributeError as error:
            if "object has no attribute" not in str(error) or not prepare.annotates:
                raise
            return net(), WEIGHT
        torch.testing.assert_close(got.sum().item(), expected.sum().item())
        return model, WEIGHT


def exported(strict):
    return lambda model, x: torch.export.export(model, (x,), strict=strict).module()(x)


reading("`torch.compile`", lambda m, x: torch.compile(m, backend="aot_eager", fullgraph=True)(x))
reading("`torch.export`, strict", exported(True))
reading("`torch.export`, not strict", exported(False))
reading("Inside `functional_call`", lambda m, x: torch.func.functional_call(m, same_state(m), x))


@step("accelerate's `init_empty_weights`")
def _(prepare):
    from accelerate import init_empty_weights

    weight = prepare(net(), WEIGHT)[0].weight
    with init_empty_weights():
        model = prepare.hold(net())
        model[0].weight = weight
    assert model[0].weight.is_meta
    return model, WEIGHT


EMBEDDING, HEAD = "transformer.wte.weight", "lm_head.weight"


def gpt2(**options):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_layer": 1, "n_head": 1, "n_embd": 8, "n_positions": 8, "vocab_size": 16}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, **options))


@step("transformers' `from_pretrained`")
def _(prepare):
    source, name = gpt2(), "transformer.h.0.mlp.c_fc.weight"

    class Annotated(type(source)):
        def __init__(self, config):
            super().__init__(config)
            prepare(self, name)

    with tempfile.TemporaryDirectory() as folder:
        source.save_pretrained(folder)
        model = Annotated.from_pretrained(folder)
    assert torch.equal(model.get_parameter(name), source.get_parameter(name))
    return model, name


def resized(name, **options):
    def run(prepare):
        model = prepare(gpt2(**options), name)
        model.resize_token_embeddings(20, mean_resizing=False)
        assert model.get_parameter(name).shape == (20, 8)
        return model, name

    return run


step("transformers' `resize_token_embeddings`")(resized(EMBEDDING))
step("`resize_token_embeddings`, which replaces an untied head")(
    resized(HEAD, tie_word_embeddings=False)
)
