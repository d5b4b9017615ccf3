import json
import os
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import subclasskit as sk
from tests.samples import Int8
from tests.serialization.stored import Holds, Net, NoDecay, Sharded, refused


@pytest.fixture
def model():
    model = Net()
    sk.annotate(model.embed.weight, Sharded, shard_dim=1)
    sk.annotate(model.hidden.weight, Sharded)
    sk.annotate(model.hidden.bias, NoDecay)
    return model


@pytest.fixture
def path(model, tmp_path):
    sk.manifest(model).save(tmp_path / "manifest.json")
    return tmp_path / "manifest.json"


def test_records_annotations_and_ties(model):
    manifest = sk.manifest(model)
    assert manifest.ties == [["embed.weight", "head.weight"]]
    assert manifest.annotations == {
        "embed.weight": {Sharded: {"shard_dim": 1}},
        "hidden.weight": {Sharded: {"shard_dim": 0}},
        "hidden.bias": {NoDecay: {}},
    }
    assert manifest.diff(model) == []
    assert pickle.loads(pickle.dumps(manifest)) == manifest != sk.manifest(Net())


def test_diff_names_each_loss_and_apply_restores_it_in_place(model):
    manifest, fresh = sk.manifest(model), Net(tied=False)
    sk.annotate(fresh.hidden.weight, Sharded, shard_dim=5)
    sk.annotate(fresh.hidden.bias, Holds, anything="gained")
    assert manifest.diff(fresh) == [
        "embed.weight: lost Sharded",
        "head.weight: lost Sharded",
        "hidden.weight: Sharded.shard_dim was 0 and is now 5",
        "hidden.bias: lost NoDecay",
        "head.weight: no longer tied to embed.weight",
    ]
    embed, bias = fresh.embed.weight, fresh.hidden.bias
    assert manifest.apply(fresh) == []
    assert fresh.head.weight is fresh.embed.weight is embed and embed.shard_dim == 1
    assert fresh.hidden.bias is bias and isinstance(bias, NoDecay) and bias.anything == "gained"
    assert fresh.hidden.weight.shard_dim == 0
    assert fresh.to("meta").hidden.weight.shard_dim == 0


def test_a_field_changed_in_place_is_a_loss(model):
    sk.annotate(model.hidden.bias, Holds, anything={"seen": [1]})
    manifest = sk.manifest(model)
    for _ in range(2):
        model.hidden.bias.anything["seen"].append(2)
        assert len(manifest.diff(model)) == 1
        manifest.apply(model)
        assert model.hidden.bias.anything == {"seen": [1]}


def test_a_field_that_holds_a_parameter_follows_its_name(model, tmp_path):
    sk.annotate(model.hidden.weight, Holds, anything=[model.hidden.bias])
    sk.manifest(model).save(tmp_path / "m.json")
    manifest, fresh = sk.Manifest.load(tmp_path / "m.json"), Net()
    assert manifest.apply(fresh) == []
    assert fresh.hidden.weight.anything[0] is fresh.hidden.bias
    fresh.hidden.bias = nn.Parameter(fresh.hidden.bias.detach())
    assert [loss.split(" was")[0] for loss in manifest.diff(fresh)] == [
        "hidden.weight: Holds.anything"
    ]
    fresh.hidden.bias = None
    assert "refers to hidden.bias" in manifest.apply(fresh)[0]


@pytest.mark.parametrize(
    ("step", "moved"),
    [
        (lambda m: prune.identity(m, "weight"), "weight_orig"),
        (
            lambda m: parametrize.register_parametrization(m, "weight", nn.Identity()),
            "parametrizations.weight.original",
        ),
    ],
)
def test_follows_a_parameter_that_was_renamed(model, step, moved):
    manifest, fresh = sk.manifest(model), Net()
    step(fresh.hidden)
    assert manifest.apply(fresh) == []
    assert isinstance(fresh.hidden.get_parameter(moved), Sharded)


def test_sees_through_a_compiled_module(model):
    compiled = torch.compile(model, backend="eager")
    assert sk.manifest(compiled) == sk.manifest(model)
    assert sk.manifest(model).diff(compiled) == []


def test_what_has_no_parameter_is_returned(model):
    manifest = sk.manifest(model)
    parametrizations.weight_norm(model.hidden)
    assert manifest.apply(model) == [
        "hidden.weight: lost Sharded, and the model has no parameter of this name"
    ]


@pytest.mark.parametrize("other", [torch.ones(9, 4), Int8.encode(torch.ones(6, 4))], ids=type)
def test_a_tie_is_not_forced_on_unlike_parameters(model, other):
    manifest = sk.manifest(model)
    model.head.weight = head = nn.Parameter(other)
    assert manifest.apply(model) == ["head.weight: no longer tied to embed.weight"]
    assert model.head.weight is head and head.shard_dim == 1


def test_a_tie_keeps_the_name_that_has_values(model):
    manifest, head = sk.manifest(model), model.head.weight
    model.embed = nn.Embedding(6, 4, device="meta")
    assert manifest.apply(model) == []
    assert model.embed.weight is head


def test_apply_that_fails_changes_nothing(model):
    @sk.parameter
    class Clashing:
        shard_dim: int = 3

    fresh = Net(tied=False)
    sk.annotate(fresh, Holds, "head.weight")
    sk.annotate(fresh.hidden.weight, Clashing)
    with refused(fresh, r"hidden\.weight.*both define `shard_dim`"):
        sk.manifest(model).apply(fresh)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_loads_as_editors_save_it(model, path, encoding, newline):
    path.write_bytes(path.read_text().replace("\n", newline).encode(encoding))
    assert sk.Manifest.load(path) == sk.manifest(model)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 3', "version 3.*up to 2"),
        ('"version": 1', '"version": "1"', "its version is '1'"),
        ('"version": 1', '"version": 1.0', "1.0, not a whole number"),
        ('"shard_dim": 1', '"shard_dim": NaN', "NaN is not JSON"),
        ('"shard_dim": 1', '"shard_dim": 1,', "line 6 column"),
        ("subclasskit.manifest", "other", "is not a manifest"),
        ("stored.NoDecay", "os.system", "hidden.bias needs an unknown class.*'os.system'"),
        ("stored.NoDecay", "tests.samples.Int8", "is now the wrapper Int8"),
        ('"shard_dim": 1', '"axis": 1', "`axis`, which is not a field of Sharded"),
        ('"shard_dim": 1', '"shard_dim": {"eval": "1"}', "unknown tag 'eval'"),
        ('"shard_dim": 1', '"shard_dim": ' + "[" * 40 + "]" * 40, "more than 32 levels"),
        ('"shard_dim": 1', '"shard_dim": ' + "[" * 10**5, "nested too deeply"),
        ('"hidden.bias"', '"hidden.weight"', "'hidden.weight' appears twice"),
        ('"ties"', '"knots"', "'ties' is missing"),
        ('"head.weight"]', "3]", "a name should be a str"),
        ("\n}", "", "JSON cannot be read"),
    ],
    ids=lambda text: text[:24],
)
def test_a_bad_file_is_named(path, old, new, message):
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(sk.SubclassError, match=f"manifest.json.*{message}"):
        sk.Manifest.load(path)


def test_an_empty_file(path):
    path.write_bytes(b"")
    with pytest.raises(sk.SubclassError, match=r"manifest\.json.*it is empty"):
        sk.Manifest.load(path)


def test_a_field_that_cannot_be_stored_works_in_memory_and_leaves_the_old_file(model, path):
    before = path.read_bytes()
    sk.annotate(model.hidden.bias, Holds, anything=[len])
    manifest, fresh = sk.manifest(model), Net()
    assert manifest.apply(fresh) == [] and fresh.hidden.bias.anything == [len]
    with pytest.raises(sk.SubclassError, match=r"hidden\.bias\.Holds\.anything\.0 cannot be"):
        manifest.save(path)
    assert path.read_bytes() == before and os.listdir(path.parent) == [path.name]


def test_a_model_with_nothing_to_record(tmp_path):
    sk.manifest(nn.ReLU()).save(tmp_path / "m.json")
    assert json.loads((tmp_path / "m.json").read_text())["annotations"] == {}
    assert sk.Manifest.load(tmp_path / "m.json").diff(Net()) == []


def test_wrong_arguments(model):
    manifest = sk.manifest(model)
    for call in (sk.manifest, manifest.diff, manifest.apply):
        with pytest.raises(sk.SubclassError, match="OrderedDict"):
            call(model.state_dict())


@sk.parameter
class Typed(nn.Parameter):
    rate: float = 1.0
    steps: int | None = None
    parts: tuple[int, ...] = ()
    anything: object = 0


def edited(tmp_path, field, value):
    model = nn.Linear(2, 2)
    sk.annotate(model.weight, Typed)
    manifest = sk.manifest(model)
    manifest.annotations["weight"][Typed][field] = value
    manifest.save(tmp_path / "manifest.json")
    return sk.Manifest.load(tmp_path / "manifest.json")


@pytest.mark.parametrize(
    ("field", "value"), [("rate", "n/a"), ("rate", None), ("steps", 0.5), ("parts", "2x2")]
)
def test_apply_warns_of_a_value_of_the_wrong_type(tmp_path, field, value):
    manifest, model = edited(tmp_path, field, value), nn.Linear(2, 2)
    with warnings.catch_warnings(action="error"), pytest.raises(sk.SubclassWarning):
        manifest.apply(model)
    assert type(model.weight) is nn.Parameter
    with pytest.warns(sk.SubclassWarning, match=f"weight the value {value!r} for Typed.{field}"):
        manifest.apply(model)
    assert getattr(model.weight, field) == value


@pytest.mark.parametrize(
    ("field", "value"),
    [("rate", 2), ("rate", torch.tensor(2.0)), ("steps", None), ("parts", [2]), ("anything", "a")],
)
@pytest.mark.filterwarnings("error")
def test_apply_takes_a_value_that_may_be_meant(tmp_path, field, value):
    assert edited(tmp_path, field, value).apply(nn.Linear(2, 2)) == []
