"""Saving, copying, converting and changing a flattened model."""

import copy
import io
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

import subclasskit as sk
from tests.flat.models import (
    NoDecay,
    adamw,
    assert_linked,
    assert_same,
    assert_trains_alike,
    batch,
    each_leaf,
    each_optimizer,
    grads,
    loss_of,
    mlp,
    pair,
    tied,
    train,
    values,
)
from tests.samples import Flipped, Tagged


def saved(thing):
    torch.save(thing, file := io.BytesIO())
    return file.getvalue()


@each_leaf
@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("nested", [False, True])
def test_state_dict_loads_both_ways(leaf, assign, nested):
    plain, wrapper = tied(), sk.FlattenParamsWrapper(tied(), leaf=leaf)
    outer = nn.Sequential if nested else lambda model: model
    optimizer = adamw(wrapper.flat_parameters())
    assert list(outer(wrapper).state_dict()) == list(outer(plain).state_dict())
    outer(wrapper).load_state_dict(copy.deepcopy(outer(plain).state_dict()), assign=assign)
    assert wrapper.module[0].weight is wrapper.module[2].weight
    train(wrapper, optimizer)
    train(plain, adamw(plain.parameters()))
    assert_same(wrapper, plain)
    other = outer(tied())
    other.load_state_dict(torch.load(io.BytesIO(saved(outer(wrapper).state_dict()))), assign=assign)
    torch.testing.assert_close(other.state_dict(), outer(plain).state_dict())


@each_leaf
def test_buffers_extra_state_and_hooks_of_the_root(leaf):
    class Counting(nn.BatchNorm1d):
        count = 0

        def get_extra_state(self):
            return self.count

        def set_extra_state(self, state):
            self.count = state

    source, wrapper = Counting(5), sk.FlattenParamsWrapper(Counting(5), leaf=leaf)
    source(batch(0))
    source.count, loaded = 7, []
    wrapper.module.register_load_state_dict_post_hook(lambda module, keys: loaded.append(module))
    wrapper.load_state_dict(source.state_dict())
    assert wrapper.count == 7 and loaded == [wrapper.module]
    wrapper.register_state_dict_post_hook(lambda module, state, *_: state.update(more=1))
    torch.testing.assert_close(wrapper.state_dict(), source.state_dict() | {"more": 1})
    with pytest.raises(RuntimeError, match=r'(?s)Missing.*"weight".*Unexpected.*"other"'):
        wrapper.load_state_dict({"other": torch.ones(1)})


@each_leaf
def test_entries_are_live_and_no_larger_than_their_member(leaf):
    _, wrapper = pair(mlp(), leaf)
    state = wrapper.state_dict()
    assert all(entry.untyped_storage().nbytes() == entry.nbytes for entry in state.values())
    state["0.bias"].fill_(4)
    assert (wrapper.module[0].bias == 4).all()
    assert wrapper.state_dict(keep_vars=True)["0.bias"] is wrapper.module[0].bias
    wrapper.share_memory()
    junk = [torch.zeros_like(wrapper.flat_param0) for _ in range(9)]
    assert (state["0.bias"] == 4).all() and junk
    assert wrapper.flat_param0.is_shared()
    assert_linked(wrapper)


@each_leaf
@pytest.mark.parametrize("build", [mlp, tied])
def test_safetensors(leaf, build, tmp_path):
    plain, wrapper = build(), sk.FlattenParamsWrapper(build(), leaf=leaf)
    safetensors.torch.save_model(wrapper, tmp_path / "flat")
    safetensors.torch.load_model(plain, tmp_path / "flat")
    assert_same(wrapper, plain)
    safetensors.torch.save_model(plain := build(), tmp_path / "plain")
    safetensors.torch.load_model(wrapper, tmp_path / "plain")
    assert_trains_alike(wrapper, plain)


@each_leaf
def test_sk_save_and_load(leaf, tmp_path):
    plain, wrapper = pair(sk.annotate(tied(), NoDecay), leaf)
    sk.save(wrapper, tmp_path / "model")
    fresh = sk.FlattenParamsWrapper(tied(), leaf=leaf)
    sk.load(fresh, tmp_path / "model")
    assert isinstance(fresh.flat_param0, NoDecay)
    assert_trains_alike(fresh, plain)


@each_leaf
def test_sk_load_brings_dtypes_and_transparent_wrappers(leaf, tmp_path):
    plain, wrapper = pair(sk.wrap(tied().double(), Tagged, "*.bias"), leaf)
    sk.save(wrapper, tmp_path / "model")
    fresh = sk.load(sk.FlattenParamsWrapper(tied(), leaf=leaf), tmp_path / "model")
    assert sk.layers(fresh[0].bias) == [Tagged]
    assert_trains_alike(fresh, plain)


@each_leaf
def test_sk_load_of_an_encoded_member_changes_nothing(leaf, tmp_path):
    sk.save(sk.wrap(mlp(), Flipped.encode, "3.weight"), tmp_path / "model")
    plain, wrapper = pair(mlp(), leaf)
    with pytest.raises(sk.SubclassError, match=r"3\.weight .* is encoded as Flipped"):
        sk.load(wrapper, tmp_path / "model")
    assert_trains_alike(wrapper, plain)


@each_leaf
def test_the_modules_own_load_state_dict_runs(leaf):
    class Renaming(nn.Linear):
        def load_state_dict(self, state):
            return super().load_state_dict({k.lower(): v for k, v in state.items()}, assign=True)

    plain, wrapper = nn.Linear(5, 3), sk.FlattenParamsWrapper(Renaming(5, 3), leaf=leaf)
    flat = wrapper.flat_param0
    wrapper.load_state_dict({k.upper(): v.clone() for k, v in plain.state_dict().items()})
    assert_linked(wrapper, flat)
    assert_trains_alike(wrapper, plain)


@each_leaf
def test_training_resumes_from_the_optimizers_state_dict(leaf):
    plain, wrapper = pair(mlp(), leaf)
    reference, optimizer = adamw(plain.parameters()), adamw(wrapper.flat_parameters())
    train(plain, reference), train(wrapper, optimizer)
    weights, moments = torch.load(io.BytesIO(saved([wrapper.state_dict(), optimizer.state_dict()])))
    wrapper = sk.FlattenParamsWrapper(mlp(), leaf=leaf)
    optimizer = adamw(wrapper.flat_parameters())
    wrapper.load_state_dict(weights), optimizer.load_state_dict(moments)
    train(plain, reference), train(wrapper, optimizer)
    assert_same(wrapper, plain)


@each_leaf
def test_assigning_entries_that_trade_places(leaf):
    plain, wrapper = pair(tied(), leaf)
    for model in plain, wrapper:
        state = model.state_dict()
        state["0.bias"], state["2.bias"] = state["2.bias"], state["0.bias"]
        model.load_state_dict(state, assign=True)
    torch.testing.assert_close(wrapper.state_dict(), plain.state_dict())


COPIES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda thing: pickle.loads(pickle.dumps(thing)),
    "torch.save": lambda thing: torch.load(io.BytesIO(saved(thing)), weights_only=False),
}


@each_leaf
@each_optimizer
@pytest.mark.parametrize("how", COPIES)
@pytest.mark.parametrize("dressed", [False, True])
def test_a_copy_trains_on_with_its_copied_optimizer(leaf, over, how, dressed):
    model = sk.wrap(sk.annotate(tied(), NoDecay), Tagged, "*.bias") if dressed else tied()
    plain, wrapper = pair(model, leaf)
    reference, optimizer = adamw(plain.parameters()), adamw(getattr(wrapper, over)())
    train(plain, reference), train(wrapper, optimizer)
    its_optimizer, twin = COPIES[how]((optimizer, wrapper))
    before = copy.deepcopy(values(wrapper))
    train(plain, reference), train(twin, its_optimizer)
    assert_same(twin, plain)
    torch.testing.assert_close(values(wrapper), before)
    assert list(map(type, twin.parameters())) == list(map(type, wrapper.parameters()))
    assert isinstance(twin.flat_param0, NoDecay) == dressed
    train(wrapper, optimizer)
    assert_same(wrapper, plain)


@each_leaf
@pytest.mark.parametrize("how", COPIES)
def test_a_copy_made_under_inference_mode_trains(leaf, how):
    plain, wrapper = pair(tied(), leaf)
    wrapped = sk.FlattenParamsWrapper(sk.wrap(tied(), Tagged), leaf=leaf)
    with torch.inference_mode():
        twin = COPIES[how](wrapper)
        with pytest.raises(sk.SubclassError, match="holds a Tagged cannot be copied"):
            COPIES[how](wrapped)
    assert_trains_alike(twin, plain)


@each_leaf
def test_a_pickle_holds_the_values_once(leaf):
    plain, wrapper = pair(nn.Sequential(*(nn.Linear(64, 64) for _ in range(8))), leaf)
    assert len(pickle.dumps(wrapper)) < 1.1 * len(pickle.dumps(plain))


@each_leaf
def test_shared_memory_stays_shared_across_processes(leaf):
    _, wrapper = pair(mlp(), leaf)
    strategy = torch.multiprocessing.get_sharing_strategy()
    torch.multiprocessing.set_sharing_strategy("file_system")
    try:
        twin = pickle.loads(ForkingPickler.dumps(wrapper.share_memory()))
    finally:
        torch.multiprocessing.set_sharing_strategy(strategy)
    assert_linked(wrapper, twin.flat_param0)


@each_leaf
def test_a_copy_of_the_module_alone_is_plain(leaf):
    plain, wrapper = pair(tied(), leaf)
    twin = copy.deepcopy(wrapper.module)
    assert {type(p) for p in twin.parameters()} == {nn.Parameter}
    assert twin[0].weight is twin[2].weight
    assert_trains_alike(twin, plain, "parameters")


@pytest.fixture(params=["set data", "swap", "overwrite"])
def conversion(request):
    future = torch.__future__
    future.set_swap_module_params_on_conversion(request.param == "swap")
    future.set_overwrite_module_params_on_conversion(request.param == "overwrite")
    yield
    future.set_swap_module_params_on_conversion(False)
    future.set_overwrite_module_params_on_conversion(False)


@each_leaf
@pytest.mark.parametrize("through", ["wrapper", "module"])
def test_a_cast_keeps_the_buffer_its_optimizer_and_the_gradients(leaf, through, conversion):
    plain, wrapper = pair(mlp(), leaf)
    flat, optimizer = wrapper.flat_param0, adamw(wrapper.flat_parameters())
    loss_of(plain).backward(), loss_of(wrapper).backward()
    plain.double(), (wrapper if through == "wrapper" else wrapper.module).double()
    assert wrapper.flat_param0 is flat and flat.dtype == torch.float64
    torch.testing.assert_close(grads(wrapper), grads(plain))
    train(plain, adamw(plain.parameters())), train(wrapper, optimizer)
    assert_same(wrapper, plain)
    wrapper.load_state_dict((other := mlp().double()).state_dict())
    assert_trains_alike(wrapper, other)


@each_leaf
def test_a_cast_in_the_middle_of_training_keeps_the_momentum(leaf):
    plain, wrapper = pair(mlp().double(), leaf)
    for model, params in (plain, plain.parameters()), (wrapper, wrapper.flat_parameters()):
        optimizer = torch.optim.SGD(params, lr=0.1, momentum=0.9)
        train(model, optimizer)
        train(model.float(), optimizer)
    assert_same(wrapper, plain)


@each_leaf
def test_building_on_meta(leaf):
    with torch.device("meta"):
        wrapper = sk.FlattenParamsWrapper(tied(), leaf=leaf)
    early = adamw(wrapper.flat_parameters())
    wrapper.to_empty(device="cpu").load_state_dict((plain := tied()).state_dict())
    assert wrapper.module[0].weight is wrapper.module[2].weight
    with pytest.raises(sk.SubclassError, match="no longer uses"):
        early.step()
    assert_trains_alike(wrapper, plain)
    assert wrapper.to("meta").flat_param0.is_meta
    wrapper.load_state_dict(copy.deepcopy(plain.state_dict()), assign=True)
    assert_trains_alike(wrapper, plain)


@each_leaf
def test_the_memory_format_changes_only_before_training(leaf):
    def loss(model, step):
        return model(batch(step, (2, 3, 5, 5))).square().mean()

    plain, wrapper = pair(nn.Conv2d(3, 4, 3), leaf)
    assert not wrapper.to(memory_format=torch.channels_last).weight.is_contiguous()
    reference, optimizer = adamw(plain.parameters()), adamw(wrapper.flat_parameters())
    train(plain, reference, loss=loss), train(wrapper, optimizer, loss=loss)
    with pytest.warns(UserWarning, match="weight keeps its memory format"):
        wrapper.to(memory_format=torch.contiguous_format)
    train(plain, reference, loss=loss), train(wrapper, optimizer, loss=loss)
    assert_same(wrapper, plain)


def through_a_vector(params):
    params = list(params)
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(params).detach() / 2, params)


CHANGES = {
    "vector": lambda m: through_a_vector(m.parameters()),
    "data": lambda m: setattr(m[0].bias, "data", torch.ones(7)),
    "assign": lambda m: m.load_state_dict(
        {k: v / 2 for k, v in m.state_dict().items()}, assign=True
    ),
    "parameter": lambda m: setattr(m[0], "bias", nn.Parameter(torch.ones(7))),
    "module": lambda m: m.__setitem__(1, nn.LayerNorm(7)),
    "wrap": lambda m: sk.wrap(m, Tagged, "0.bias"),
    "prune": lambda m: prune.l1_unstructured(m[0], "weight", 0.5),
    "parametrize": lambda m: parametrize.register_parametrization(m[0], "weight", nn.Tanh()),
}


@each_leaf
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("to_none", [True, False])
def test_what_unlinks_a_member_is_repaired(leaf, change, to_none):
    plain, wrapper = pair(mlp(), leaf)
    flats = list(wrapper.flat_parameters())
    optimizer = torch.optim.SGD(flats, lr=0.1)
    train(wrapper, optimizer, 1), train(plain, torch.optim.SGD(plain.parameters(), lr=0.1), 1)
    optimizer.zero_grad(to_none), plain.zero_grad(to_none)
    CHANGES[change](plain), CHANGES[change](wrapper.module)
    if leaf == "flat" and change in ("parameter", "module", "wrap"):
        with pytest.raises(sk.SubclassError, match="replaced after flattening"):
            loss_of(wrapper).backward()
        wrapper.flat_parameters()
        wrapper.zero_grad()
    reference = torch.optim.SGD(plain.parameters(), lr=0.1)
    for model, params, stepper in (
        (plain, plain.parameters(), reference),
        (wrapper, flats, optimizer),
    ):
        loss_of(model).backward()
        nn.utils.clip_grad_norm_(params, 0.1)
        stepper.step()
    assert_same(wrapper, plain)


@each_leaf
def test_setting_the_buffer_from_a_vector(leaf):
    plain, wrapper = pair(mlp(), leaf)
    through_a_vector(plain.parameters()), through_a_vector(wrapper.flat_parameters())
    assert_same(wrapper, plain)


@each_leaf
def test_a_replaced_member_keeps_its_value(leaf):
    _, wrapper = pair(mlp(), leaf)
    old = wrapper.module[0].bias
    expected = old.detach().clone()
    wrapper.module[0].bias = nn.Parameter(torch.ones(7))
    assert_linked(wrapper)
    assert torch.equal(old, expected) and type(old) is nn.Parameter


BREAKS = {
    r"float64 for 0\.weight": lambda m: m[0].double(),
    r"2\.bias was flattened and has left": lambda m: setattr(m[2], "bias", None),
    r"0\.weight, 2\.weight were tied when": lambda m: setattr(
        m[2], "weight", nn.Parameter(torch.ones(5, 5))
    ),
    r"0\.bias, 2\.bias were tied after": lambda m: setattr(m[2], "bias", m[0].bias),
    r"0\.bias .* is encoded as Flipped": lambda m: sk.wrap(m, Flipped.encode, "0.bias"),
    "state for it has": lambda m: setattr(m[2], "bias", nn.Parameter(torch.ones(40))),
}


@each_leaf
@pytest.mark.parametrize("message", BREAKS)
def test_what_cannot_be_repaired_is_reported_at_the_step(leaf, message):
    _, wrapper = pair(tied(), leaf)
    optimizer = adamw(wrapper.flat_parameters())
    train(wrapper, optimizer, 1)
    BREAKS[message](wrapper.module)
    before = copy.deepcopy(values(wrapper))
    with pytest.raises(sk.SubclassError, match=message):
        optimizer.step()
    torch.testing.assert_close(values(wrapper.unflatten()), before)


@each_leaf
def test_unflatten(leaf):
    plain, wrapper = pair(tied(), leaf)
    members, optimizer = list(wrapper.parameters()), adamw(wrapper.flat_parameters())
    train(plain, adamw(plain.parameters())), train(wrapper, optimizer)
    model = wrapper.unflatten()
    assert type(model) is nn.Sequential and model[0].weight is model[2].weight
    for param, member in zip(model.parameters(), members, strict=True):
        assert param is member and type(param) is nn.Parameter and param.grad_fn is None
        assert (
            param.untyped_storage().nbytes()
            == param.grad.untyped_storage().nbytes()
            == param.nbytes
        )
        assert vars(param) == {}
    torch.testing.assert_close(grads(model), grads(plain))
    with pytest.raises(sk.SubclassError, match="no longer uses"):
        optimizer.step()
    assert_trains_alike(model, plain, "parameters")


@each_leaf
def test_functional_call_lends_without_moving_in(leaf):
    plain, wrapper = pair(mlp(), leaf)
    other = mlp()
    lent = dict(other.named_parameters())
    assert torch.equal(torch.func.functional_call(wrapper, lent, batch(0)), other(batch(0)))
    assert {type(p) for p in lent.values()} == {nn.Parameter}
    assert_trains_alike(wrapper, plain)


@each_leaf
def test_export(leaf):
    plain, wrapper = pair(mlp(), leaf)
    exported = torch.export.export(wrapper, (batch(0),))
    assert torch.equal(exported.module()(batch(1)), plain(batch(1)))
    assert_trains_alike(wrapper, plain)


@each_leaf
def test_linking_under_inference_mode_leaves_a_model_that_trains(leaf):
    plain, model = mlp(), mlp()
    with torch.inference_mode():
        wrapper = sk.FlattenParamsWrapper(model, leaf=leaf)
        wrapper.load_state_dict(plain.state_dict())
        assert torch.equal(wrapper.float()(batch(0)), plain(batch(0)))
    assert_trains_alike(wrapper, plain)


@each_leaf
def test_attributes_and_modes_reach_the_module(leaf):
    _, wrapper = pair(nn.Linear(5, 3), leaf)
    wrapper.note = "x"
    assert (wrapper.in_features, wrapper.module.note) == (5, "x") and "note" in dir(wrapper)
    assert wrapper.eval() is wrapper and not wrapper.training and not wrapper.module.training
    wrapper.apply(lambda module: nn.init.ones_(module.weight))
    assert wrapper.flat_param0[:15].sum() == 15
    del wrapper.note
    assert not hasattr(wrapper, "note")


@each_leaf
def test_containers_can_be_indexed(leaf):
    _, wrapper = pair(mlp(), leaf)
    assert wrapper[0] is wrapper.module[0]


@each_leaf
def test_a_transformers_model_generates_trains_and_saves(leaf, tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=20, n_positions=16, n_embd=8, n_layer=1, n_head=2)
    plain, wrapper = pair(GPT2LMHeadModel(config).eval(), leaf)
    ids = torch.tensor([[1, 2, 3]])
    assert_trains_alike(
        wrapper,
        plain,
        loss=lambda m, _: m(ids, labels=ids).loss,
        make=lambda p: torch.optim.SGD(p, 0.1),
    )
    options = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    assert torch.equal(wrapper.generate(ids, **options), plain.generate(ids, **options))
    wrapper.save_pretrained(tmp_path)
    assert_same(GPT2LMHeadModel.from_pretrained(tmp_path), plain)
