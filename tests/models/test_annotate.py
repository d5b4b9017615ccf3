import dataclasses

import pytest
import torch
from torch import nn

import subclasskit as sk
from tests.parameters.annotations import Loaded, NoDecay, Sharded
from tests.samples import Int8, Tagged


@sk.parameter
class Matrix:
    notes: list = dataclasses.field(default_factory=list)
    rows: int = dataclasses.field(init=False)

    def __post_init__(self):
        self.rows, _ = self.shape


def tied():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    return model


@pytest.mark.parametrize("host", [torch.clone, Tagged])
def test_identity_ties_hooks_and_optimizers_stay_valid(host):
    model, calls = tied(), []
    p = model[0].weight = model[1].weight = nn.Parameter(host(torch.ones(2, 2)))
    p.register_hook(lambda grad: calls.append("grad"))
    p.register_post_accumulate_grad_hook(lambda p: calls.append(p.shard_dim))
    optimizer = torch.optim.SGD([p], lr=1.0)
    loss = p.sum()

    assert sk.annotate(model, Sharded, where="1.weight", shard_dim=1) is model
    loss.backward()
    optimizer.step()
    assert model[0].weight is model[1].weight is p and calls == ["grad", 1]
    assert p.tolist() == [[0, 0], [0, 0]] and type(model[0].bias) is nn.Parameter


def test_a_predicate_and_a_default_for_each_parameter():
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 4))
    sk.annotate(model, Matrix, lambda name, p: p.dim() == 2)
    assert [layer.weight.rows for layer in model] == [3, 4]
    assert model[0].weight.notes is not model[1].weight.notes


def test_annotating_again_changes_only_the_fields_given():
    p = sk.annotate(nn.Parameter(torch.ones(1)), sk.combine(Sharded, NoDecay), shard_dim=1)
    sk.annotate(sk.annotate(p, Sharded), NoDecay, reason="x")
    assert sk.annotations_of(p) == {Sharded: {"shard_dim": 1}, NoDecay: {"reason": "x"}}


@pytest.mark.parametrize("host", [torch.clone, Int8.encode])
def test_annotations_of_one_parameter_go_on_another(host):
    source = Matrix(Loaded(torch.ones(5, 2), output_dim=1), notes=[1])
    target = nn.Parameter(host(torch.ones(3, 2)))
    for cls, values in sk.annotations_of(source).items():
        sk.annotate(target, cls, **values)
    assert sk.annotations_of(target) == sk.annotations_of(source)


def test_a_failure_halfway_leaves_the_model_as_it_was():
    model = tied()
    sk.annotate(model[0].weight, Sharded, shard_dim=1)
    before = [(type(p), dict(vars(p))) for p in model.parameters()]
    with pytest.raises(ValueError, match="unpack"):
        sk.annotate(model, Matrix)
    assert [(type(p), vars(p)) for p in model.parameters()] == before
    assert type(model[0]._parameters) is dict


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sk.annotate(tied(), Sharded, "weight"), "matches no parameter"),
        (lambda: sk.annotate(tied(), Sharded, shard_dmi=1), "no field `shard_dmi`"),
        (lambda: sk.annotate(tied(), Tagged), r"sk\.wrap"),
        (lambda: sk.annotate(tied(), sk.combine(Tagged, Sharded)), r"sk\.wrap"),
        (lambda: sk.annotate(tied(), Sharded(torch.ones(1))), "not an annotation"),
        (lambda: sk.annotate(torch.ones(1), Sharded), "instance of Tensor"),
        (lambda: sk.annotate(tied()[0].weight, Sharded, 1), "where=1"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises(sk.SubclassError, match=message):
        call()


@pytest.mark.parametrize("where", [nn.Linear(1, 1), Sharded, lambda param: True, ["*", 3]])
def test_where_is_a_glob_or_takes_a_name_and_a_parameter(where):
    with pytest.raises(sk.SubclassError, match=r"`where` is .*\n.*\(name, param\)"):
        sk.annotate(nn.Linear(2, 2), Sharded, where)


class Hiding(nn.Module):
    """Leaves itself out of the names, as some wrappers of modules do."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def named_modules(self, *args, **kwargs):
        return self.inner.named_modules(*args, **kwargs)


def test_where_sees_the_names_of_named_parameters():
    twice = nn.Linear(2, 2)
    compiled = torch.compile(nn.Linear(2, 2), backend="eager")
    model = nn.Sequential(compiled, Hiding(nn.BatchNorm1d(2)), twice, twice)
    seen = []
    sk.annotate(model, NoDecay, lambda name, _: seen.append(name) or name == "3.bias")
    assert sorted(seen) == sorted(dict(model.named_parameters(remove_duplicate=False)))
    assert {"0._orig_mod.weight", "1.weight"} <= set(seen)
    assert [name for name, p in model.named_parameters() if isinstance(p, NoDecay)] == ["2.bias"]
