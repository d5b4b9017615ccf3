"""Parts of a model, and the way from a training format to a deployed one."""

import copy
import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import subclasskit as sk
from tests.samples import Flipped, Int8

from .stored import IDS, Net, edited, header_of, refused, state


@sk.tensor(name="partial.Adapter")
class Adapter:
    base: torch.Tensor
    up: torch.Tensor
    down: torch.Tensor
    alpha: float = 1.0

    def materialize(self):
        return self.base + self.alpha * self.up @ self.down


@sk.tensor
class StraightThrough:
    master: torch.Tensor

    def materialize(self):
        rounded = Int8.encode(self.master.detach()).materialize()
        return rounded + (self.master - self.master.detach())


class Counting(nn.BatchNorm1d):
    count = 0

    def get_extra_state(self):
        return self.count

    def set_extra_state(self, state):
        self.count = state


@pytest.fixture
def path(tmp_path):
    return tmp_path / "part.safetensors"


def adapted(base, encode=Int8.encode, rank=2, alpha=1.0):
    def adapt(t):
        return Adapter(encode(t), torch.zeros(len(t), rank), torch.randn(rank, 4), alpha)

    return sk.wrap(copy.deepcopy(base).requires_grad_(False), adapt, nn.Linear)


def trained(model):
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.01)
    for _ in range(3):
        optimizer.zero_grad()
        model(IDS).square().mean().backward()
        optimizer.step()
    return model


def exposed(model):
    return sk.expose(model, fields=["up", "down"])


@pytest.mark.parametrize("prepare", [exposed, lambda model: model])
@pytest.mark.parametrize(
    "where",
    [
        ["*.up", "*.weight.down"],
        lambda name, p: p.requires_grad,
        sk.select(nn.Linear, skip="*.base"),
    ],
)
def test_trained_factors_load_over_a_fresh_base(path, where, prepare):
    base = Net()
    model = trained(exposed(adapted(base)))
    sk.save(model, path, where=where)
    assert {key.rpartition(".")[2] for key in load_file(path)} == {"up", "down"}
    assert header_of(path)["version"] == 2

    fresh = prepare(adapted(base))
    with refused(fresh, "the file lacks.*\n.*strict=False"):
        sk.load(fresh, path)
    with edited(path):
        pass
    with warnings.catch_warnings(action="error"):
        sk.load(fresh, path, strict=False)
    assert state(fresh) == state(model) and torch.equal(fresh(IDS), model(IDS))
    assert state(sk.unexpose(fresh)) == state(sk.unexpose(model))


def test_the_base_may_have_another_encoding(path):
    base = Net()
    sk.save(model := trained(exposed(adapted(base))), path, where=["*.up", "*.down"])
    with pytest.warns(sk.SubclassWarning, match="same weights"):
        fresh = sk.load(adapted(base, Flipped.encode), path, strict=False)
    assert torch.equal(fresh.head.weight.up, model.head.weight.up)
    assert sk.layers(fresh.head.weight) == [Adapter, Flipped]


@pytest.mark.parametrize("prepare", [exposed, sk.expose, lambda model: model])
@pytest.mark.parametrize("encode", [Int8.encode, lambda t: t.t().contiguous().t()])
def test_factors_warn_of_the_weights_whose_base_has_other_values(path, encode, prepare):
    base = Net()
    sk.save(exposed(adapted(base, encode)), path, where=["*.up", "*.down"])
    base.hidden.weight.data[-1, -1] += 1
    with pytest.warns(sk.SubclassWarning, match=r"fields of hidden\.weight, and") as caught:
        sk.load(prepare(adapted(base, encode)), path, strict=False)
    assert caught[0].filename == __file__


def test_a_base_on_the_meta_device_is_not_compared(path):
    sk.save(exposed(adapted(Net())), path, where=["*.up", "*.down"])
    with warnings.catch_warnings(action="error"):
        fresh = sk.load(adapted(Net()).to("meta"), path, strict=False)
    assert not fresh.hidden.parametrizations.weight[0].up.is_meta


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda base: base, r"only some fields of embed\.weight, which is no wrapper"),
        (lambda base: sk.wrap(base, Int8.encode, nn.Linear), "Adapter in the file but a Int8"),
        (lambda base: adapted(base, alpha=2.0), r"alpha .* 1\.0 in the file but 2\.0"),
        (lambda base: exposed(adapted(base, alpha=2.0)), r"alpha .* 1\.0 in the file but 2\.0"),
        (lambda base: adapted(base, rank=3), r"has shape \[6, 2\] in the file"),
        (lambda base: nn.Sequential(adapted(base)), "the model lacks"),
    ],
)
def test_factors_need_the_wrapper_that_they_were_trained_in(path, build, message):
    sk.save(exposed(adapted(Net())), path, where=["*.up", "*.down"])
    with refused(model := build(Net()), message):
        sk.load(model, path, strict=False)


@pytest.mark.parametrize("where", ["hidden.weight", sk.select(nn.Linear, skip=nn.Embedding)])
def test_the_name_of_an_exposed_weight_stands_for_all_its_fields(path, where):
    model = trained(exposed(adapted(Net())))
    sk.save(model, path, where=where)
    assert header_of(path)["version"] == 1
    fresh = sk.load(Net().to("meta"), path, strict=False)
    assert torch.equal(fresh.hidden.weight, model.hidden.weight) and fresh.hidden.bias.is_meta
    assert not sk.unexpose(fresh).hidden.weight.requires_grad


def test_a_glob_takes_buffers_and_extra_state(path):
    model, fresh = (nn.Sequential(Counting(2), Counting(2)) for _ in range(2))
    model(torch.randn(5, 2))
    model[0].count = model[1].count = 7
    untouched = state(fresh[1])
    sk.save(model, path, where="0.*")
    sk.load(fresh, path, strict=False)
    assert (state(fresh[0]), state(fresh[1])) == (state(model[0]), untouched)
    assert (fresh[0].count, fresh[1].count) == (7, 0)
    sk.save(model, path, where=sk.select("0.*"))
    assert set(load_file(path)) == {"0.weight", "0.bias"}


@pytest.mark.parametrize("save", [sk.save, lambda m, path: save_file(m.state_dict(), path)])
def test_names_that_the_model_lacks_are_skipped_with_a_warning(path, save):
    saved, model = nn.Linear(2, 2), nn.Linear(2, 2, bias=False)
    save(saved, path)
    with pytest.warns(sk.SubclassWarning, match="skips bias") as caught:
        sk.load(model, path, strict=False)
    assert torch.equal(model.weight, saved.weight) and caught[0].filename == __file__


def test_a_tie_holds_if_the_file_has_one_of_its_names(path):
    saved = sk.wrap(Net(tied=False), Int8.encode, "head.weight")
    sk.save(saved, path, where="head.*")
    with torch.device("meta"):
        model = Net()
    view = model.embed.weight[0]
    sk.load(model, path, strict=False)
    assert model.embed.weight is model.head.weight and view.is_meta
    assert torch.equal(model.embed.weight, saved.head.weight)


def test_choosing_nothing_leaves_the_old_file(path):
    path.write_text("old")
    with pytest.raises(sk.ArgumentError, match="matches no parameter"):
        sk.save(Net(), path, where="*.up")
    assert path.read_text() == "old"


def test_deploying_a_straight_through_format_adds_no_error(path):
    model = sk.expose(sk.wrap(Net(), StraightThrough, nn.Linear))
    before, after = model(IDS), trained(model)(IDS)
    sk.wrap(sk.unexpose(model), lambda w: Int8.encode(w.master), nn.Linear)
    sk.save(model, path)
    deployed = sk.load(Net().to("meta"), path)
    assert sk.layers(deployed.head.weight) == [Int8]
    assert torch.equal(deployed(IDS), after) and not torch.equal(before, after)
