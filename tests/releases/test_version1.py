"""The first release wrote the files in version1/, with Python 3.11 and torch 2.13.

Every later release must open them. Never write them again.
"""

import copy
import json
import pickle
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import subclasskit as sk
from tests.releases import write
from tests.releases.classes import Follows, Labelled, NoDecay, Scaled, Sharded, adam, sgd
from tests.releases.write import codes, loss_of, plain, train, values

FOLDER = Path(__file__).parent / "version1"


def unpickled(name, suffix="pickle"):
    return pickle.loads((FOLDER / f"{name}.{suffix}").read_bytes())


def loaded_by_torch(name):
    return torch.load(FOLDER / f"{name}.pt", weights_only=False)


def pickled_again(name):
    return pickle.loads(pickle.dumps(unpickled(name)))


def copied(name):
    return copy.deepcopy(unpickled(name))


@pytest.fixture(params=[unpickled, loaded_by_torch, pickled_again, copied])
def read(request):
    return request.param


def assert_same_weights(model, expected):
    found = {name: sk.materialize(t).detach() for name, t in model.state_dict().items()}
    assert_close(found, dict(expected.state_dict()))


def assert_annotated(model):
    assert model.second.weight is model.first.weight
    assert sk.annotations_of(model.first.weight) == {Sharded: {"shard_dim": 1}}
    assert sk.annotations_of(model.first.bias) == {NoDecay: {}}
    assert sk.annotations_of(model.head.bias) == {NoDecay: {}}


def assert_mixed(model):
    assert_annotated(model)
    for param in model.head.parameters():
        assert sk.layers(param) == [Labelled] and param.label == "head"


def plain_after(steps):
    model = plain()
    train(model, adam(model.parameters()), steps=steps)
    return model


def plain_quantized():
    model = plain()
    model.head.weight = nn.Parameter(codes(2, 4) * values(2, 1))
    return model


@pytest.mark.parametrize("leaf", ["members", "flat"])
def test_a_flat_model_trains_on_with_its_optimizer(read, leaf):
    model, optimizer = read(f"flat_{leaf}")
    assert type(model) is sk.FlattenParamsWrapper
    assert isinstance(model.first.bias, sk.IndirectParameter) == (leaf == "flat")
    stepped = optimizer.param_groups[0]["params"]
    assert list(map(id, stepped)) == list(map(id, model.flat_parameters()))
    assert sk.annotations_of(model.flat_param0) == {Sharded: {"shard_dim": 1}}
    assert_same_weights(model, plain_after(2))
    train(model, optimizer)
    assert_same_weights(model, plain_after(4))
    assert_mixed(model)
    module = model.unflatten()
    assert_same_weights(module, plain_after(4))
    assert_mixed(module)


@pytest.mark.parametrize("leaf", ["members", "flat"])
def test_a_flat_model_still_follows_loading_and_casting(read, leaf):
    model, _ = read(f"flat_{leaf}")
    model.load_state_dict(write.mixed().state_dict(), assign=True)
    assert_close(model.double().flat_param0.detach(), values(16).double())
    assert model.second.weight is model.first.weight


def test_a_flat_model_keeps_its_buckets_and_what_it_does_with_unused_members(read):
    model, optimizer = read("flat_one_bucket")
    train(model, optimizer)
    expected = plain_after(4)
    assert_same_weights(model, expected)
    assert_annotated(model)
    names = [name for name, _ in model.named_flat_parameters()]
    assert names == ["flat_param0", "first.weight", "head.weight", "head.bias"]
    model.first.bias.sum().backward()
    torch.optim.SGD([model.flat_param0], lr=1.0).step()
    assert_close(model.first.bias.detach(), expected.first.bias.detach() - 1)
    assert_close(model.second.bias.detach(), expected.second.bias.detach())


def test_an_optimizer_of_flat_parameters_without_its_model(read):
    optimizer, model = read("flat_optimizer_alone"), plain()
    expected = adam(model.parameters())
    train(model, expected)
    buffer, weight = optimizer.param_groups[0]["params"][0], model.first.weight
    buffer.grad, weight.grad = values(16), values(4, 4)
    optimizer.step()
    expected.step()
    assert_close(buffer.detach(), weight.detach().flatten())


def test_the_state_dicts_of_a_flat_model_and_its_optimizer():
    model = sk.FlattenParamsWrapper(write.mixed())
    optimizer = adam(model.flat_parameters())
    states = torch.load(FOLDER / "flat_state_dicts.pt")
    for target, state in zip((model, optimizer), states, strict=True):
        target.load_state_dict(state)
    train(model, optimizer)
    assert_same_weights(model, plain_after(4))


def assert_goes_on_as_plain_torch(model, optimizer, scheduler):
    expected = plain()
    body = [expected.first.weight, expected.first.bias, expected.second.bias]
    parts = adam(body), sgd(expected.head.parameters())
    for _ in range(4):
        loss_of(expected).backward()
        nn.utils.clip_grad_value_(expected.parameters(), 0.25)
        for part in parts:
            part.step()
            part.zero_grad()
            part.param_groups[0]["lr"] /= 2
    optimizer.backward(loss_of(model))
    scheduler.step()
    train(model, optimizer, steps=1)
    assert_same_weights(model, expected)
    assert_mixed(model)


@pytest.mark.filterwarnings("ignore:Seems like `optimizer.step")
def test_a_module_optimizer_trains_on_with_its_model(read):
    model, optimizer, scheduler = read("module_optimizer")
    assert type(optimizer) is sk.ModuleOptimizer and optimizer.clip_value == 0.25
    assert_goes_on_as_plain_torch(model, optimizer, scheduler)


def test_the_state_dict_of_a_module_optimizer():
    model = write.mixed()
    optimizer = sk.ModuleOptimizer(model, adam, {"head": sgd}, clip_value=0.25)
    targets = model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1)
    states = torch.load(FOLDER / "module_optimizer_state_dicts.pt")
    for target, state in zip(targets, states, strict=True):
        target.load_state_dict(state)
    assert_goes_on_as_plain_torch(*targets)


def test_a_module_state(read):
    state, model = read("module_state"), plain_after(1)
    assert type(state) is sk.ModuleState and state.detach_buffers
    model.shift.zero_()
    sk.recover_state_dict(model, state)
    assert_same_weights(model, plain())
    assert_mixed(model)


def flexi_linear_in_torch(weight, bias, x):
    matrix = weight if weight.dim() == 2 else torch.block_diag(*(weight + torch.eye(2, 3)))
    return (x @ (matrix + torch.eye(4) if weight.dim() == 2 else matrix) + bias).relu()


def test_flexi_linear(read):
    for layer, shape in zip(read("flexi_linear"), [(4, 4), (2, 2, 3)], strict=True):
        weight = values(*shape).requires_grad_()
        expected = flexi_linear_in_torch(weight, values(layer.out_features) + 1 / 16, values(3, 4))
        found = layer(values(3, 4))
        assert type(layer) is sk.FlexiLinear and found.mT.is_contiguous()
        assert_close(found, expected)
        (found.sum() + expected.sum()).backward()
        assert_close(layer.weight.grad, weight.grad)


def test_block_diagonal(read):
    matrix, layer = read("block_diagonal")
    assert type(matrix) is sk.BlockDiagonal
    assert_close(sk.materialize(matrix), torch.block_diag(*values(2, 2, 3)) + 0.5)
    assert sk.annotations_of(layer.weight) == {NoDecay: {}}
    dense = torch.block_diag(*values(2, 2, 2)).requires_grad_()
    (values(3, 4) @ dense.T).square().mean().backward()
    train(layer, sgd(layer.parameters()), steps=1)
    expected = dense - 0.05 * dense.grad * torch.block_diag(*torch.ones(2, 2, 2))
    assert_close(sk.materialize(layer.weight), expected)


def test_the_parametrization_of_an_exposed_wrapper():
    holder = unpickled("exposed_parametrizations")["weight"][0]
    (scale,) = holder.parameters()
    assert sk.annotations_of(scale) == {Sharded: {"shard_dim": 0}}
    weight = holder()
    assert sk.layers(weight) == [Scaled]
    assert_close(sk.materialize(weight), codes(2, 4) * values(2, 1))
    sk.materialize(weight).sum().backward()
    assert_close(scale.grad, codes(2, 4).float().sum(1, keepdim=True))


def test_the_state_dict_of_an_exposed_model():
    model = sk.expose(write.quantized())
    for tensor in model.state_dict().values():
        tensor.zero_()
    model.load_state_dict(unpickled("exposed_state_dict"))
    assert_close(loss_of(model), loss_of(plain_quantized()))


def test_a_view_and_a_cast_of_a_wrapper():
    view, cast = unpickled("wrapper_views")
    dense = codes(2, 4) * values(2, 1)
    assert sk.layers(view) == sk.layers(cast) == [Scaled]
    assert_close(sk.materialize(view), dense.t()[1:])
    assert_close(sk.materialize(cast), dense.double())


def test_a_manifest():
    manifest, model = unpickled("manifest"), plain()
    assert manifest == sk.manifest(write.linked())
    model.second.weight = nn.Parameter(torch.zeros(4, 4))
    assert manifest.apply(model) == []
    assert_annotated(model)
    assert sk.annotations_of(model.head.weight)[Follows]["other"] is model.shift


def test_a_summary():
    summary, now = unpickled("summary"), sk.summary(write.quantized())
    assert type(summary) is type(now) and repr(summary) == repr(now)
    assert (summary.stored_bytes, summary.dense_bytes) == (136, 152)
    rows = {row.name: row for row in summary.rows}
    assert rows["first.weight"].ties == ("second.weight",) and rows["shift"].is_buffer
    assert rows["first.weight"].annotations == {Sharded: {"shard_dim": 1}}
    assert rows["head.weight"].layers == (Scaled,)


def test_reports():
    passed, failed = unpickled("reports")
    assert type(passed) is sk.Report and passed and passed["copying"].status == "passed"
    assert not failed and failed["value"].status == "wrong" and "value" in str(failed)
    assert json.loads(failed.to_json())["failures"] == ["value"]


def test_a_mode_that_holds_results_of_current_module():
    mode = unpickled("places")
    with mode:
        loss_of(plain())
    then, now = mode.seen
    assert (then.name, then.backward) == ("Net.act", False)
    assert type(then) is type(now) and then == now


@pytest.mark.parametrize(
    "name, scale, shift", [("function_mode", 3, 0), ("class_mode", 1, 1), ("fused_mode", 3, 1)]
)
def test_a_mode(name, scale, shift):
    x = values(2, 2)
    with unpickled(name):
        product, other = x @ x, x + x
    assert_close((product, other), (x @ x * scale + shift, 2 * x))


def test_mode_tensors_still_share_their_mode():
    a, b = unpickled("mode_tensors")
    assert type(a) is sk.ModeTensor and a.under is b.under
    assert_close((a @ b).elem, values(2, 2) @ values(2, 3) * 3)


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="cloudpickle stores bytecode")
def test_modes_whose_classes_cloudpickle_stored():
    scale, count = unpickled("local_modes", "cloudpickle")
    x = values(2, 2)
    with scale, count:
        product = torch.mm(x, x)
    assert count.calls == 1
    assert_close(product, x @ x * 3)


def test_combined_classes():
    expected = sk.combine(NoDecay, Sharded), sk.combine(NoDecay, Labelled)
    assert unpickled("combined_classes") == expected


def test_errors():
    for error, name in zip(unpickled("errors"), write.ERRORS, strict=True):
        assert type(error) is getattr(sk, name)
        assert (str(error), error.__notes__) == ("The cause.\nThe way out.", ["A note."])


def test_every_exported_class_and_function():
    exports = unpickled("exports")
    assert len(exports) == 53
    assert [name for name, found in exports.items() if found is not getattr(sk, name)] == []


def test_an_indirect_parameter_opens_as_an_ordinary_one():
    param = unpickled("indirect_parameter")
    assert type(param) is nn.Parameter and param.requires_grad
    assert_close(param.detach(), values(6)[2:].view(2, 2))


def in_plain_torch(name, x):
    if name == "block_diag_addmm":
        return flexi_linear_in_torch(values(2, 2, 3), values(6) + 1 / 16, x)
    if name == "block_diagonal":
        return x @ torch.block_diag(*values(2, 2, 2)).T
    return (plain_quantized() if name == "quantized" else plain())(x)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch reads no newer torch's programs")
@pytest.mark.parametrize(
    "name, weight, layers, annotations",
    [
        ("block_diag_addmm", "weight", [], {}),
        ("block_diagonal", "weight", [sk.BlockDiagonal], {NoDecay: {}}),
        # torch.export.save writes a dense parameter as bare bytes, without its annotations.
        ("annotated", "first.weight", [], {}),
        ("flat", "first.weight", [], {}),
        ("transparent", "head.bias", [Labelled], {NoDecay: {}}),
        ("quantized", "head.weight", [Scaled], {Sharded: {"shard_dim": 0}}),
    ],
)
def test_an_exported_program(name, weight, layers, annotations):
    program = torch.export.load(FOLDER / f"{name}.pt2")
    stored = program.state_dict[weight]
    assert (sk.layers(stored), sk.annotations_of(stored)) == (layers, annotations)
    x = (values(3, 4) + 1).requires_grad_()
    found, expected = sk.materialize(program.module()(x)), in_plain_torch(name, x)
    assert_close(found, expected)
    assert_close(*(sk.materialize(torch.autograd.grad(y.sum(), x)[0]) for y in (found, expected)))
