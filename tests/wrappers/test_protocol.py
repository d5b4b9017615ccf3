"""What torch does to a tensor without going through an operator."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import subclasskit as sk
from tests.samples import Flipped, Int8, Tagged
from tests.wrappers.kinds import assert_same, every_kind


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file)


COPIES = {
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda value: pickle.loads(pickle.dumps(value)),
    "save": saved_and_loaded,
}


@every_kind
@pytest.mark.parametrize("duplicate", COPIES.values(), ids=COPIES)
@pytest.mark.parametrize("shown", [nn.Parameter, lambda t: t.t()[1:], lambda t: t.double()])
def test_copies_keep_layers_fields_and_attributes(make, duplicate, shown):
    plain = torch.randn(3, 4)
    w = shown(make(plain))
    w.note = "kept"
    twin = duplicate(w)
    assert (sk.layers(twin), twin.note, twin.stride()) == (sk.layers(w), "kept", w.stride())
    assert isinstance(twin, nn.Parameter) == isinstance(w, nn.Parameter) == twin.requires_grad
    assert_same(twin, shown(plain))
    twin.detach().zero_()
    assert bool(w.any()) == (duplicate is not copy.copy)


@every_kind
def test_conversions(make):
    plain = torch.randn(2, 3)
    w = make(plain)
    assert w.tolist() == plain.tolist() and float(w[0, 1]) == float(plain[0, 1])
    assert np.array_equal(w.numpy(), plain.numpy()) and np.array_equal(np.asarray(w), plain)
    assert f"{w.sum():.3f}" == f"{plain.sum():.3f}" and len(list(w)) == 2
    assert repr(w).startswith(f"{type(w).__name__}(")


def test_memory_is_real_or_refused():
    plain = torch.zeros(3)
    w = Tagged(plain)
    assert w.data_ptr() == plain.data_ptr() == torch.from_dlpack(w).data_ptr()
    encoded = Tagged(Flipped.encode(plain))
    for call in (lambda: int(encoded.data_ptr()), lambda: torch.from_dlpack(encoded)):
        with pytest.raises(sk.SubclassError, match=r"sk\.materialize"):
            call()
    with pytest.raises(ValueError, match="read-only"):
        encoded.numpy()[0] = 1


def test_sharing_memory_reaches_the_fields():
    w = Tagged(Int8.encode(torch.randn(2, 2)))
    assert not w.is_shared()
    assert w.share_memory_().is_shared() and w.elem.codes.is_shared() and w.elem.scale.is_shared()


@every_kind
def test_assigning_data_replaces_the_payload(make):
    module = sk.wrap(nn.Linear(2, 2), make)
    weight, layers = module.weight, sk.layers(module.weight)
    vector_to_parameters(torch.arange(6.0), module.parameters())
    assert parameters_to_vector(module.parameters()).tolist() == [0, 1, 2, 3, 4, 5]
    weight.data = torch.ones(3, dtype=torch.float64)
    assert (weight.shape, weight.dtype, weight.sum().item()) == ((3,), torch.float64, 3)
    assert sk.layers(weight)[0] is layers[0] and weight.requires_grad


def test_a_plain_tensor_can_take_the_memory_of_a_transparent_wrapper():
    plain = torch.zeros(3)
    with pytest.warns(sk.SubclassWarning):
        plain.data = Tagged(torch.ones(3))
    assert plain.tolist() == [1, 1, 1]


def test_an_annotated_parameter_refuses_data_that_has_no_memory():
    @sk.parameter
    class Marked:
        pass

    param = Marked(torch.zeros(3))
    with pytest.raises(sk.SubclassError, match=r"Tagged has no memory(.|\n)*sk\.wrap"):
        param.data = Tagged(Flipped.encode(torch.ones(3)))
    assert param.tolist() == [0, 0, 0]


def test_a_lazy_view_prints_its_values():
    assert repr(Flipped.encode(torch.arange(3))[1:]) == "view of Flipped(tensor([1, 2]))"


@every_kind
@pytest.mark.parametrize(
    "move", [lambda m: m.to("cpu"), lambda m: m.double()], ids=["no-op", "cast"]
)
def test_a_module_move_keeps_attributes_hooks_and_gradients(make, move):
    module = sk.wrap(nn.Linear(2, 2), make)
    weight, calls = module.weight, []
    weight.note = "kept"
    weight.register_hook(lambda _: calls.append("gradient"))
    handle = weight.register_post_accumulate_grad_hook(lambda _: calls.append("accumulated"))
    for _ in range(2):
        move(module)(torch.ones(2, dtype=module.bias.dtype)).sum().backward()
        handle.remove()
    assert module.weight is weight and weight.note == "kept"
    assert calls == ["gradient", "accumulated", "gradient"]
    assert weight.grad.tolist() == [[2, 2], [2, 2]]


@every_kind
def test_state_dicts_load_both_ways(make):
    ours, plain = sk.wrap(nn.Linear(2, 3), make), nn.Linear(2, 3)
    layers = sk.layers(ours.weight)
    ours.load_state_dict(plain.state_dict())
    assert sk.layers(ours.weight) == layers
    other = nn.Linear(2, 3)
    other.load_state_dict(saved_and_loaded(ours.state_dict()))
    assert type(other.weight) is nn.Parameter and torch.equal(other.weight, plain.weight)


@every_kind
def test_inference_mode_on_tensors_from_either_side(make):
    plain = torch.randn(2, 3)
    module, outside = sk.wrap(nn.Linear(2, 2), make), make(plain.clone())
    with torch.inference_mode():
        inside = make(plain.clone())
        assert sk.layers(module.state_dict()["weight"]) == sk.layers(module.weight)
        for w in (outside, inside):
            w.t()[0].mul_(2)
    plain[:, 0] *= 2
    assert_same([outside, inside.t(), inside + 0], [plain, plain.t(), plain])


def test_a_dispatch_error_is_not_swallowed_by_an_operator_sign():
    with pytest.raises(sk.SubclassError, match="mixes") as caught:
        Tagged(torch.ones(1), "a") + Tagged(torch.ones(1), "b")
    assert not isinstance(caught.value, TypeError)


@pytest.mark.parametrize("early", [False, True])
def test_a_type_error_in_user_code_is_not_swallowed_either(early):
    @sk.tensor
    class Faulty(Flipped):
        pass

    Faulty.implements(torch.add, torch.eq, differentiable=early)(lambda a, b: len(None))
    w = Faulty.encode(torch.ones(1))
    for call in (lambda: w + w, lambda: w == w):
        with pytest.raises(sk.SubclassError, match="has no len"):
            call()
    with pytest.raises(TypeError, match="has no len"):
        torch.add(w, w)
