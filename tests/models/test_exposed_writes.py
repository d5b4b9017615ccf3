"""An exposed weight takes every write, and keeps its ties, as the parameter did."""

import copy

import pytest
import torch
from torch import nn

import subclasskit as sk
from tests.samples import Int8, Tagged


@sk.tensor
class Doubled:
    half_value: torch.Tensor

    def materialize(self):
        return self.half_value * 2

    @classmethod
    def encode(cls, dense):
        return cls(dense / 2)


@sk.tensor
class Copying(Doubled):
    def __post_init__(self):
        self.half_value = self.half_value.clone()


@sk.tensor
class Clamping(Doubled):
    def __post_init__(self):
        self.half_value = self.half_value.clamp(-100, 100)


@sk.tensor
class Owning:
    elem: torch.Tensor

    def __post_init__(self):
        self.elem = self.elem.clone()


STACKS = {
    "encoded": Doubled.encode,
    "transparent": Tagged,
    "nested": lambda t: Tagged(Doubled(Tagged(t / 2))),
    "copying": Copying.encode,
    "clamping": Clamping.encode,
    "owning": Owning,
    "owning_encoded": lambda t: Owning(Doubled.encode(t)),
}
WRITES = {
    "data": lambda m, t: setattr(m.weight, "data", t),
    "set_": lambda m, t: m.weight.set_(t),
    "copy_": lambda m, t: m.weight.copy_(t),
    "data_copy_": lambda m, t: m.weight.data.copy_(t),
    "view": lambda m, t: m.weight.t()[1:].copy_(t.t()[1:]),
    "attribute": lambda m, t: setattr(m, "weight", t),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("stack", STACKS)
def test_a_write_reaches_the_fields(stack, write):
    plain, value = nn.Linear(3, 3, bias=False), nn.Parameter(torch.randn(3, 3))
    model = sk.expose(sk.wrap(copy.deepcopy(plain), STACKS[stack]))
    layers, params = sk.layers(model.weight), list(model.parameters())
    with torch.no_grad():
        WRITES[write](plain, copy.deepcopy(value))
        WRITES[write](model, value.detach())
    assert torch.equal(sk.materialize(model.weight), plain.weight)
    assert sk.layers(model.weight) == layers
    assert all(a is b for a, b in zip(model.parameters(), params, strict=True))


def test_a_transparent_wrapper_that_computes_its_tensor_warns():
    @sk.tensor
    class Bounded:
        elem: torch.Tensor

        def __post_init__(self):
            self.elem = self.elem.clamp(-5, 5)

    with pytest.warns(sk.SubclassWarning, match="write to weight would be lost"):
        model = sk.expose(sk.wrap(nn.Linear(2, 2, bias=False), Bounded))
    model.weight.data = torch.ones(2, 2)
    assert model.weight.tolist() == [[1, 1], [1, 1]]
    model.weight = torch.zeros(2, 2)
    assert not model.weight.any()


def test_data_can_be_swapped_out_and_back():
    model = sk.expose(sk.wrap(nn.Linear(3, 3), Int8.encode, "weight"))
    old, expected = model.weight.data, sk.materialize(model.weight).detach()
    model.weight.data = torch.zeros(3, 3)
    assert not model.weight.any()
    model.weight.data = old
    assert torch.equal(sk.materialize(model.weight), expected)


@pytest.mark.parametrize("fields", ["*", "elem.scale"])
def test_assigning_a_field(fields):
    model = sk.wrap(nn.Linear(3, 3, bias=False), lambda t: Tagged(Int8.encode(t)))
    sk.expose(model, fields=fields)
    model.weight.elem.codes = torch.ones(3, 3, dtype=torch.int8)
    model.weight.elem.scale = torch.full((3, 1), 2.0)
    model.weight.label = "new"
    assert model.weight.tolist() == [[2.0] * 3] * 3 and model.weight.label == "new"
    with pytest.raises(sk.SubclassError, match="another kind of value"):
        model.weight.elem.scale = torch.ones(3, 1, dtype=torch.int64)
    assert model.weight.tolist() == [[2.0] * 3] * 3


def test_a_cast_that_no_field_would_show_is_refused():
    @sk.tensor
    class Single(Doubled):
        def materialize(self):
            return self.half_value.float() * 2

    model = sk.expose(sk.wrap(nn.Linear(2, 2, bias=False), Single.encode))
    with pytest.raises(sk.SubclassError, match=r"cannot become torch\.float64"):
        model.weight.data = torch.zeros(2, 2, dtype=torch.float64)
    assert model.weight.all()


def tied():
    model = nn.Sequential(nn.Linear(3, 3, bias=False), nn.Linear(3, 3, bias=False))
    model[1].weight = model[0].weight
    return sk.expose(sk.wrap(model, lambda t: Tagged(Int8.encode(t))))


def test_functional_call_gives_back_a_tied_weight():
    model, x = tied(), torch.randn(3)
    own, expected = model.state_dict(keep_vars=True), model(x)
    lent = {n: torch.ones_like(t) for n, t in [*model.named_parameters(), *model.named_buffers()]}
    out = torch.func.functional_call(model, lent, x)
    torch.testing.assert_close(sk.materialize(out), (3 * x.sum()).expand(3))
    assert all(t is own[name] for name, t in model.state_dict(keep_vars=True).items())
    assert torch.equal(model(x), expected)


def assigned(model):
    model.load_state_dict({k: v.clone() for k, v in model.state_dict().items()}, assign=True)
    return model


@pytest.mark.parametrize(
    "step",
    [
        lambda m: m.to("meta").to_empty(device="cpu"),
        lambda m: copy.deepcopy(m).to_empty(device="cpu"),
        assigned,
    ],
)
def test_a_tie_holds_for_the_buffers_too(step):
    model = step(tied())
    model[0].weight = torch.full((3, 3), 127.0)
    assert model[1].weight.tolist() == [[127] * 3] * 3
    assert len([*model.parameters(), *model.buffers()]) == 2


@pytest.mark.parametrize("cls", [nn.Embedding, nn.EmbeddingBag])
@pytest.mark.parametrize("stack", ["encoded", "transparent", "nested"])
def test_max_norm(cls, stack):
    plain = cls(5, 3, max_norm=0.5)
    model = sk.expose(sk.wrap(copy.deepcopy(plain), STACKS[stack]))
    for each in (plain, model):
        first, second = each(torch.tensor([[1, 2]])), each(torch.tensor([[2, 4]]))
        (first * second).sum().backward()
    (field,) = model.parameters()
    torch.testing.assert_close(sk.materialize(model.weight), plain.weight)
    torch.testing.assert_close(field.grad, plain.weight.grad * (1 if stack == "transparent" else 2))


def test_max_norm_that_is_set_later_reaches_the_fields_under_compile():
    model = sk.expose(sk.wrap(nn.Embedding.from_pretrained(torch.ones(3, 4)), Doubled.encode))
    ids = torch.tensor([1])
    torch.compiler.reset()
    assert torch.compile(model, backend="aot_eager", fullgraph=True)(ids).norm() == 2
    model.max_norm = 1.0
    torch.compile(model, backend="aot_eager")(ids).sum().backward()
    assert model.weight.norm(dim=1).tolist() == pytest.approx([2, 1, 2])


def test_a_shallow_copy_of_tied_fields_leaves_the_originals_alone():
    model = tied()
    before = list(model.state_dict(keep_vars=True).values())
    replica = model[0].parametrizations.weight[0].elem._replicate_for_data_parallel()
    replica.codes = replica.codes.clone()
    assert all(
        a is b for a, b in zip(before, model.state_dict(keep_vars=True).values(), strict=True)
    )


def test_an_rnn_is_copied_after_a_forward():
    model, x = sk.expose(sk.wrap(nn.LSTM(2, 2), Doubled.encode)), torch.randn(3, 2)
    expected = model(x)[0]
    twin = copy.deepcopy(model)
    assert torch.equal(twin(x)[0], expected)
    twin(x)[0].sum().backward()
    assert all(p.grad is not None for p in twin.parameters())
    assert all(p.grad is None for p in model.parameters())


def test_exposing_more_of_a_copy_leaves_the_original_alone():
    model, x = sk.expose(sk.wrap(nn.Linear(2, 2), Doubled.encode), "weight"), torch.randn(2)
    twin = sk.expose(copy.deepcopy(model), "bias")
    assert torch.equal(model(x), twin(x)) and isinstance(model.bias, nn.Parameter)
