import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, vmap
from torch.utils._pytree import tree_map

import subclasskit as sk
from tests.parameters.annotations import NoDecay, Sharded, saved_and_loaded
from tests.samples import Tagged

SHARDED = {Sharded: {"shard_dim": 1}}


def layer():
    return sk.annotate(nn.Linear(2, 2), Sharded, "weight", shard_dim=1)


def fresh():
    return nn.Parameter(torch.ones(2, 2))


def test_it_is_idempotent_and_can_be_undone():
    model = layer()
    table = model._parameters
    assert sk.preserve(model) is model and model._parameters is table
    assert sk.unpreserve(model) is model and type(model._parameters) is dict
    assert sk.annotations_of(model.weight) == SHARDED
    assert sk.annotations_of(model.to("meta").weight) == {}


def test_the_newcomer_is_annotated_in_place_with_the_latest_values():
    model, new = layer(), NoDecay(fresh(), reason="own")
    model.weight.shard_dim = 5
    model.weight = new
    assert model.weight is new
    assert sk.annotations_of(new) == {Sharded: {"shard_dim": 5}, NoDecay: {"reason": "own"}}


def test_a_newcomers_own_values_win_unless_a_library_left_them_out():
    model = layer()
    model.weight = type(model.weight)(fresh(), requires_grad=False)
    assert model.weight.shard_dim == 1
    model.weight = Sharded(fresh())
    assert model.weight.shard_dim == 0


def test_accelerate_meets_a_required_field():
    from accelerate.utils import set_module_tensor_to_device

    @sk.parameter
    class Owned:
        owner: int

    model = sk.annotate(nn.Linear(2, 2), Owned, owner=3)
    set_module_tensor_to_device(model, "weight", "cpu", value=torch.ones(2, 2))
    assert model.weight.owner == 3 and model.weight.tolist() == [[1, 1], [1, 1]]


def test_a_stripped_parameter_clears_its_slot():
    model = layer()
    model.weight = sk.strip(model.weight)
    assert sk.annotations_of(model.weight) == sk.annotations_of(model.to("meta").weight) == {}
    model = layer()
    model.weight = NoDecay(sk.strip(model.weight))
    assert type(model.weight) is NoDecay


@pytest.mark.parametrize(
    "empty", [lambda m: delattr(m, "weight"), lambda m: setattr(m, "weight", None)]
)
def test_an_empty_slot_remembers_without_holding_the_memory(empty):
    model = layer()
    old = weakref.ref(model.weight)
    empty(model)
    gc.collect()
    model.weight = fresh()
    assert old() is None and sk.annotations_of(model.weight) == SHARDED


def test_a_clash_leaves_both_parameters_as_they_were():
    @sk.parameter
    class Rival:
        shard_dim: int = 0

    model, new = layer(), Rival(fresh())
    old = model.weight
    with pytest.raises(sk.SubclassError, match="shard_dim"):
        model.weight = new
    assert model.weight is old and sk.annotations_of(new) == {Rival: {"shard_dim": 0}}


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = Sharded(torch.ones(2), shard_dim=1), NoDecay(torch.ones(2), reason="xyz")

    def forward(self, x):
        return (self.a * self.a.gain() * x + self.b * len(self.b.reason)).sum()


@pytest.mark.parametrize(
    "make", [torch.clone, nn.Parameter, Tagged, lambda t: Sharded(t, shard_dim=1)]
)
@pytest.mark.parametrize("x", [torch.ones(2), torch.ones(3)], ids=["returns", "raises"])
def test_a_lent_tensor_is_left_unmarked(make, x):
    model, lent = sk.preserve(Scaled()), make(torch.ones(2))
    before, state = (type(lent), list(vars(lent))), {"a": lent, "b": lent}
    if len(x) == 2:
        assert functional_call(model, state, x).item() == 10
    else:
        with pytest.raises(RuntimeError, match="size"):
            functional_call(model, state, x)
    assert (type(lent), list(vars(lent))) == before and state["a"] is lent
    assert (type(model.a), type(model.b)) == (Sharded, NoDecay)


def test_what_a_call_does_to_a_lent_parameter_stays():
    model = sk.annotate(nn.LazyLinear(2), Sharded)
    model.register_forward_hook(lambda module, *_: setattr(module.bias, "shard_dim", 7))
    lent = {"weight": nn.UninitializedParameter(), "bias": model.bias}
    functional_call(model, lent, torch.ones(3))
    assert type(lent["weight"]) is nn.Parameter and model.bias.shard_dim == 7


def test_torchs_pytrees_look_inside():
    model = layer()
    assert tree_map(torch.numel, model._parameters) == {"weight": 4, "bias": 2}


def test_function_transforms_read_the_fields():
    model = sk.preserve(Scaled())
    state = {name: p.detach() for name, p in model.named_parameters()}
    per_sample = vmap(grad(lambda s, x: functional_call(model, s, x)), in_dims=(None, 0))
    x = torch.randn(3, 2)
    torch.testing.assert_close(per_sample(state, x)["a"], 2 * x)


def test_functional_call_compiles():
    torch.compiler.reset()
    model, x = layer(), torch.randn(2)
    run = torch.compile(lambda s: functional_call(model, s, x), backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(run({"weight": torch.eye(2)}), x + model.bias)
    assert sk.annotations_of(model.weight) == SHARDED


def loaded_by_default(model):
    with torch.serialization.safe_globals([nn.Linear]):
        return saved_and_loaded(model)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), loaded_by_default]
)
def test_a_copy_is_preserved_too(duplicate):
    assert sk.annotations_of(duplicate(layer()).to("meta").weight) == SHARDED


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_jit_and_fx():
    model, x = nn.Sequential(layer()), torch.randn(2)
    for traced in (
        sk.preserve(torch.jit.script(model)),
        torch.jit.trace(model, x),
        torch.fx.symbolic_trace(model),
    ):
        torch.testing.assert_close(traced(x), model(x))


def test_torchopt_gets_the_same_meta_gradient():
    import torchopt

    def meta_gradient(model):
        scale, x = torch.tensor(2.0, requires_grad=True), torch.ones(2)
        state, optimizer = torchopt.extract_state_dict(model), torchopt.MetaSGD(model, lr=0.1)
        for _ in range(2):
            optimizer.step(model(x * scale).square().sum())
            torchopt.recover_state_dict(model, torchopt.extract_state_dict(model, by="copy"))
        model(x).sum().backward()
        torchopt.recover_state_dict(model, state)
        return scale.grad

    model = layer()
    plain = nn.Linear(2, 2)
    plain.load_state_dict(model.state_dict())
    torch.testing.assert_close(meta_gradient(model), meta_gradient(plain))
    assert sk.annotations_of(model.to("meta").weight) == SHARDED


def test_tensordict_swaps_parameters_in_and_out():
    from tensordict import TensorDict

    model, x = layer(), torch.ones(2)
    own, zeros = model.weight, TensorDict.from_module(model).data.apply(torch.zeros_like)
    with zeros.to_module(model):
        assert model(x).tolist() == [0, 0]
    assert model.weight is own and sk.annotations_of(own) == SHARDED
    assert type(zeros["weight"]) is torch.Tensor
