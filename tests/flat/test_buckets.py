"""Which parameters share a buffer, and what is refused."""

import copy
import gc
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing._internal.two_tensor import TwoTensor

import subclasskit as sk
from subclasskit.flat.layout import Layout
from tests.flat.models import (
    LEAVES,
    NoDecay,
    Rate,
    adamw,
    assert_linked,
    assert_same,
    assert_trains_alike,
    each_leaf,
    each_optimizer,
    grads,
    loss_of,
    mlp,
    pair,
    tied,
    train,
)
from tests.samples import Flipped, Tagged, Traced


def names(wrapper):
    return [name for name, _ in wrapper.named_flat_parameters()]


@each_leaf
def test_members_are_the_same_objects_under_the_same_names(leaf):
    model = mlp()
    before = dict(model.named_parameters())
    wrapper = sk.FlattenParamsWrapper(model, leaf=leaf)
    after = dict(wrapper.named_parameters())
    assert list(after) == list(before)
    assert all(after[name] is before[name] is wrapper.get_parameter(name) for name in before)
    assert all(isinstance(p, sk.IndirectParameter) == (leaf == "flat") for p in after.values())
    assert names(wrapper) == ["flat_param0"]
    assert_linked(wrapper)


@st.composite
def strided_tensors(draw):
    shape = draw(st.lists(st.integers(1, 4), max_size=4))
    tensor = torch.randn([2 * size for size in shape] if draw(st.booleans()) else shape)
    tensor = tensor[tuple(slice(size) for size in shape)]
    return tensor.permute(draw(st.permutations(range(len(shape)))))


@given(st.lists(strided_tensors(), min_size=1, max_size=4), st.sampled_from(LEAVES), st.booleans())
def test_any_shapes_and_strides(tensors, leaf, create_graph):
    model = nn.ParameterList(tensors)
    wrapper = sk.FlattenParamsWrapper(model, leaf=leaf)
    for param, tensor in zip(model, tensors, strict=True):
        assert torch.equal(param, tensor)
        assert param.stride() == torch.empty_like(tensor).stride() or tensor.is_contiguous()
        assert param.data_ptr() % 64 == 0
        param.grad = (2 * param if create_graph else 2 * tensor).contiguous()
    assert torch.equal(wrapper.flat_param0.grad, 2 * wrapper.flat_param0)


@each_leaf
def test_mixed_and_frozen_models(leaf):
    model = mlp()
    model[0].requires_grad_(False)
    model.steps = nn.Parameter(torch.arange(3), requires_grad=False)
    model.unit = nn.Parameter(torch.ones(2, dtype=torch.float64), requires_grad=False)
    plain, wrapper = pair(model, leaf)
    found = [(p.dtype, p.requires_grad) for p in wrapper.flat_parameters()]
    frozen = [(dtype, False) for dtype in (torch.int64, torch.float64, torch.float32)]
    assert found == [(torch.float32, True), *frozen]

    def loss(model, step):
        return model(torch.full((1, 5), step + 1.0)).square().sum()

    assert_trains_alike(wrapper, plain, loss=loss)
    assert not model[0].weight.requires_grad


@each_leaf
def test_freezing_and_thawing_after_flattening(leaf):
    plain, wrapper = pair(mlp(), leaf)
    for model in plain, wrapper:
        model.get_parameter("0.bias").requires_grad_(False)
    assert_trains_alike(wrapper, plain, "parameters")
    with pytest.raises(sk.SubclassError, match=r"change 0\.bias, frozen after flattening"):
        train(wrapper, adamw(wrapper.flat_parameters()))
    wrapper.flat_param0.requires_grad_(False)
    assert not any(p.requires_grad for p in wrapper.parameters())
    plain.requires_grad_(True), wrapper.requires_grad_(True)
    assert_trains_alike(wrapper, plain)


@each_leaf
def test_ties_are_stored_once(leaf):
    model = tied()
    listed = [p for _, p in model.named_parameters(remove_duplicate=False)]
    wrapper = sk.FlattenParamsWrapper(model, [listed], leaf=leaf)
    assert model[0].weight is model[2].weight
    assert wrapper.flat_param0.numel() == 32 + 32 + 5


@each_leaf
def test_each_old_storage_is_freed_before_the_next_buffer_is_made(leaf, monkeypatch):
    model = mlp()
    old = [StorageWeakRef(p.untyped_storage()) for p in model.parameters()]
    freed = []

    def allocate(layout, empty=Layout.empty):
        freed.append(sum(ref.expired() for ref in old))
        return empty(layout)

    monkeypatch.setattr(Layout, "empty", allocate)
    sk.FlattenParamsWrapper(model, [model[i].parameters() for i in (0, 1, 3)], leaf=leaf)
    assert freed == [0, 2, 4]
    assert all(ref.expired() for ref in old)


@each_leaf
def test_a_flattened_model_is_collected(leaf):
    _, wrapper = pair(mlp(), leaf)
    train(wrapper, adamw(wrapper.flat_parameters()))
    memory, model = (
        StorageWeakRef(wrapper.flat_param0.untyped_storage()),
        weakref.ref(wrapper.module),
    )
    del wrapper
    gc.collect()
    assert model() is None and memory.expired()


@each_leaf
def test_the_optimizer_and_the_module_are_enough_to_keep(leaf):
    plain, wrapper = pair(mlp(), leaf)
    model, optimizer = wrapper.module, adamw(wrapper.flat_parameters())
    del wrapper
    gc.collect()
    train(model, optimizer)
    train(plain, adamw(plain.parameters()))
    assert_same(model, plain)


def test_large_tensors_stay_out_and_buffers_stay_small():
    model = nn.ParameterList([torch.zeros(1 << 16), *(torch.zeros(1 << 14) for _ in range(20))])
    wrapper = sk.FlattenParamsWrapper(model)
    assert names(wrapper) == ["flat_param0", "flat_param1", "0"]
    assert names(sk.FlattenParamsWrapper(wrapper.unflatten(), leaf="flat")) == ["flat_param0"]


@each_leaf
def test_parameters_that_share_memory_stay_out(leaf):
    model = tied()
    model[2].weight = nn.Parameter(model[0].weight.detach())
    with pytest.raises(sk.SubclassError, match=r"0\.weight .* shares its memory with 2\.weight"):
        sk.FlattenParamsWrapper(model, [model.parameters()], leaf=leaf)
    assert names(sk.FlattenParamsWrapper(model, leaf=leaf))[1:] == ["0.weight", "2.weight"]
    assert model[0].weight.data_ptr() == model[2].weight.data_ptr()


def groups(params):
    def options(p):
        return {
            "lr": 0.01 * getattr(p, "scale", 1),
            "weight_decay": 0.5 * (not isinstance(p, NoDecay)),
        }

    return torch.optim.AdamW([{"params": [p], **options(p)} for p in params])


@each_leaf
@each_optimizer
def test_parameter_groups_from_annotations(leaf, over):
    model = sk.annotate(mlp(), NoDecay, "*.bias")
    sk.annotate(model, Rate, "0.*", scale=2.0)
    sk.annotate(model, Rate, "3.bias", scale=3.0)
    plain, wrapper = pair(model, leaf)
    assert [sk.annotations_of(p) for p in wrapper.flat_parameters()] == [
        {Rate: {"scale": 2.0}},
        {NoDecay: {}, Rate: {"scale": 2.0}},
        {},
        {NoDecay: {}},
        {NoDecay: {}, Rate: {"scale": 3.0}},
    ]
    assert sk.manifest(plain).diff(wrapper) == []
    assert {type(value) for value in wrapper.state_dict().values()} == {torch.Tensor}
    assert_trains_alike(wrapper, plain, over, make=groups)
    assert sk.manifest(plain).diff(wrapper.double()) == []
    assert list(map(type, wrapper.unflatten().parameters())) == list(map(type, plain.parameters()))


@each_leaf
def test_a_buffer_carries_only_what_all_its_members_share(leaf):
    model = sk.annotate(sk.annotate(mlp(), NoDecay), Rate, scale=2.0)
    model[0].bias.scale = 3.0
    wrapper = sk.FlattenParamsWrapper(model, [model.parameters()], leaf=leaf)
    assert sk.annotations_of(wrapper.flat_param0) == {NoDecay: {}}
    model[0].bias.scale = 2.0
    assert sk.annotations_of(wrapper.flat_param0) == {NoDecay: {}, Rate: {"scale": 2.0}}
    model[0].bias.scale = 3.0
    assert sk.annotations_of(wrapper.flat_param0) == {NoDecay: {}}


@each_leaf
def test_annotating_after_flattening(leaf):
    plain, wrapper = pair(mlp(), leaf)
    sk.annotate(wrapper, NoDecay)
    assert isinstance(wrapper.flat_param0, NoDecay)
    assert_trains_alike(wrapper, plain)
    sk.annotate(wrapper, Rate, "*.bias")
    with pytest.warns(UserWarning, match="annotations of 0.bias"):
        wrapper.flat_parameters()


@each_leaf
@each_optimizer
def test_transparent_wrappers_go_in_and_encoded_ones_stay_out(leaf, over):
    model = sk.annotate(mlp(), NoDecay, "0.weight")
    sk.wrap(model, lambda t: Tagged(Traced(t), "x"), "0.*")
    sk.wrap(model, lambda t: Tagged(Flipped.encode(t), "x"), "3.weight")
    plain, wrapper = pair(model, leaf)
    assert names(wrapper) == ["flat_param0", "flat_param1", "3.weight"]
    weight = model[0].weight
    assert isinstance(weight, Tagged) and isinstance(weight, NoDecay) and weight.label == "x"
    assert weight.data_ptr() == wrapper.flat_param0.data_ptr()
    assert_trains_alike(wrapper, plain, over)
    torch.testing.assert_close(grads(wrapper), grads(plain))
    assert sk.layers(weight.grad) == sk.layers(plain[0].weight.grad) == sk.layers(weight)
    assert sk.layers(wrapper.state_dict()["0.bias"]) == sk.layers(weight)
    plain.double(), wrapper.double()
    assert_trains_alike(wrapper, plain, over)
    assert type(wrapper.unflatten()[0].weight) is type(plain[0].weight)


BAD_BUCKETS = {
    "is a Parameter of shape .2,., and is not a parameter of this Sequential": lambda m: [
        [m[0].bias],
        [nn.Parameter(torch.ones(2))],
    ],
    r"0\.bias is in both param_buckets\[0\] and param_buckets\[1\]": lambda m: [[m[0].bias]] * 2,
    r"param_buckets\[1\] is empty": lambda m: [[m[0].bias], []],
    r"float32 for 0\.bias; torch.float64 for 1\.bias": lambda m: [[m[0].bias, m[1].bias]],
    r"cpu for 0\.bias; meta for later": lambda m: [[m[0].bias, m.later]],
    r"True for 0\.bias; False for 3\.bias": lambda m: [[m[0].bias, m[3].bias]],
    r"3\.weight .* is encoded as Flipped": lambda m: [[m[0].bias], [m[3].weight]],
    "foreign .* is a TwoTensor": lambda m: [[m.foreign]],
    "lazy .* has no value": lambda m: [[m.lazy]],
    "Pass a list of buckets": lambda m: [m[0].bias],
    r"param_buckets\[0\] is a set": lambda m: [{m[0].bias}],
    r"\[0\]\[0\] is a str": lambda m: [["0.bias"]],
}


@each_leaf
@pytest.mark.parametrize("message", BAD_BUCKETS)
def test_bad_buckets_change_nothing(leaf, message):
    model = sk.wrap(mlp(), Flipped.encode, "3.weight")
    model[1].double()
    model[3].bias.requires_grad_(False)
    model.later = nn.Parameter(torch.ones(2, device="meta"))
    model.foreign = nn.Parameter(TwoTensor(torch.ones(2), torch.ones(2)))
    model.lazy = nn.UninitializedParameter()
    pointer = model[0].bias.data_ptr()
    with pytest.raises(sk.SubclassError, match=message):
        sk.FlattenParamsWrapper(model, BAD_BUCKETS[message](model), leaf=leaf)
    assert model[0].bias.data_ptr() == pointer and type(model[0].bias) is nn.Parameter
    assert {"3.weight", "foreign", "lazy"} < set(names(sk.FlattenParamsWrapper(model, leaf=leaf)))


@each_leaf
def test_bad_arguments(leaf):
    with pytest.raises(sk.SubclassError, match="`module` is a list"):
        sk.FlattenParamsWrapper([])
    with pytest.raises(sk.SubclassError, match="leaf='root'"):
        sk.FlattenParamsWrapper(mlp(), leaf="root")
    with pytest.raises(sk.SubclassError, match="unused=None"):
        sk.FlattenParamsWrapper(mlp(), unused=None)
    _, wrapper = pair(mlp(), leaf)
    for again in wrapper, nn.Sequential(wrapper):
        with pytest.raises(sk.SubclassError, match=r"0\.weight, .* cannot be flattened twice"):
            sk.FlattenParamsWrapper(again)
    with pytest.raises(AttributeError, match="has 1 buffers"):
        _ = wrapper.flat_param1
    with pytest.raises(sk.SubclassError, match="flat_param0 cannot be replaced"):
        wrapper.flat_param0 = nn.Parameter(torch.ones(1))
    with pytest.raises(sk.SubclassError, match=r"flat_param0\.data must be"):
        wrapper.flat_param0.data = torch.ones(1)
    with pytest.raises(sk.SubclassError, match=r"flat_param0\.grad must be"):
        wrapper.flat_param0.grad = torch.ones(1)


@each_leaf
def test_gradients_from_before_flattening_are_kept(leaf):
    plain = mlp()
    model = copy.deepcopy(plain)
    loss_of(plain).backward(), loss_of(model).backward()
    wrapper = sk.FlattenParamsWrapper(model, leaf=leaf)
    loss_of(plain, 1).backward(), loss_of(wrapper, 1).backward()
    torch.testing.assert_close(grads(wrapper), grads(plain))
