"""Each failure is named, and leaves the model and any old file as they were."""

import copy
import os
import stat
import sys

import pytest
import safetensors
import torch
from safetensors.torch import save_file
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import subclasskit as sk
from subclasskit.serialization.safetensors_file import TensorFile
from tests.samples import Int8, Tagged
from tests.serialization.stored import (
    IDS,
    Holds,
    Net,
    Sharded,
    edited,
    header_of,
    holding,
    refused,
    state,
)
from tests.serialization.test_checkpoints import Stateful, dressed, exposed, on


@pytest.fixture
def path(tmp_path):
    sk.save(dressed(), tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def assert_load_refused(model, path, message):
    with refused(model, message):
        sk.load(model, path)


def test_a_file_cut_anywhere(path):
    whole = path.read_bytes()
    for length in (0, 5, 8, 100, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:length])
        assert_load_refused(Net(), path, "model.safetensors is truncated")


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: torch.save({}, path), "not a safetensors file"),
        (lambda path: sk.manifest(Net()).save(path), "not a safetensors file"),
        (lambda path: save_file({"w": torch.ones(1)}, path), "the model lacks w"),
        (os.remove, "Cannot read.*No such file"),
    ],
)
def test_a_foreign_file(path, write, message):
    write(path)
    assert_load_refused(Net(), path, message)


def test_a_checkpoint_is_not_a_manifest(path):
    with pytest.raises(sk.SubclassError, match=r"Use sk\.load"):
        sk.Manifest.load(path)


def test_a_newer_version(path):
    with edited(path) as header:
        header.update(version=3, entries="something else")
    assert_load_refused(Net(), path, "format version 3.*up to 2")


def test_an_unknown_class_is_never_imported(path, monkeypatch):
    (path.parent / "unimported.py").write_text("class Wrapper: ...")
    monkeypatch.syspath_prepend(path.parent)
    with edited(path) as header:
        header["entries"]["hidden.weight"]["wrapper"]["class"] = "unimported.Wrapper"
    assert_load_refused(Net(), path, "hidden.weight needs an unknown class.*'unimported.Wrapper'")
    assert "unimported" not in sys.modules


# Any value is valid in a field, and any name for a buffer that was not stored.
FOUND_ONLY_BY_CHECKSUM = {
    "non_persistent/0",
    "entries/embed.weight/wrapper/fields/label",
    "entries/embed.weight/annotations/stored.Sharded/shard_dim",
    "entries/hidden.weight/annotations/stored.Sharded/shard_dim",
    "entries/hidden.bias/annotations/stored.Holds/anything/dict/0/0",
}


@pytest.mark.parametrize("has_checksum", [True, False])
def test_any_damage_to_the_header_is_our_error(path, has_checksum):
    """Replaces each node of the header in turn."""

    def routes(node, route=()):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield (*route, key)
            if isinstance(node[key], dict | list):
                yield from routes(node[key], (*route, key))

    model = dressed()
    model.steps = model.offsets[1]
    sk.save(model, path)
    good = header_of(path)
    for index, route in enumerate(routes(good)):
        with edited(path, keep_checksum=has_checksum) as header:
            header.update(copy.deepcopy(good))
            for key in route[:-1]:
                header = header[key]
            header[route[-1]] = [None, "x", -7, [[]], {"a": 1}][index % 5]
        fresh = Net()
        if not has_checksum and "/".join(map(str, route)) in FOUND_ONLY_BY_CHECKSUM:
            sk.load(fresh, path)
            continue
        before = state(fresh)
        with pytest.raises(sk.SubclassError):
            sk.load(fresh, path)
        assert state(fresh) == before, route
    assert index > 90


def test_names_that_differ(path):
    model = Net()
    model.gate = nn.Parameter(torch.ones(1))
    del model.steps
    assert_load_refused(model, path, "the file lacks gate, and the model lacks steps")


def test_a_meta_buffer_that_would_stay_empty(path):
    model = on("meta")
    model.register_buffer("mask", torch.ones(1, device="meta"), persistent=False)
    assert_load_refused(model, path, "the file lacks mask")


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("name", ["weight", "bias"])
def test_a_wrong_shape(path, device, name):
    model = on(device)
    setattr(model.hidden, name, nn.Parameter(torch.ones(1, 4, device=device)))
    assert_load_refused(model, path, rf"hidden.{name} has shape \[4.* file and \[1, 4\] in the")


@pytest.mark.parametrize("fault", ["shape", "class"])
def test_a_fault_in_the_last_entry_is_found_before_any_tensor_is_read(path, monkeypatch, fault):
    def layers(last):
        return nn.Sequential(nn.Linear(512, 512, bias=False), nn.Linear(512, last, bias=False))

    sk.save(sk.wrap(layers(512), Int8.encode, "1.weight"), path)
    if fault == "class":
        with edited(path) as header:
            header["entries"]["1.weight"]["wrapper"]["class"] = "Unknown"
    monkeypatch.setattr(TensorFile, "take", lambda *_: pytest.fail("A tensor was read."))
    assert_load_refused(on("meta", layers, 7), path, f"1.weight .* {fault}")


def test_a_late_failure_takes_back_annotations_that_many_parameters_share(path):
    sk.save(sk.annotate(Net(), Sharded, shard_dim=1), path)
    model = Net()
    model.register_load_state_dict_post_hook(lambda *_: 1 / 0)
    with refused(model, "division", ZeroDivisionError):
        sk.load(model, path)
    assert all(vars(param) == {} for param in model.parameters())


def test_a_module_that_holds_its_parent(path):
    model = Net()
    model.hidden.parent = model
    for call in (sk.summary, sk.manifest, lambda m: sk.save(m, path), lambda m: sk.load(m, path)):
        with pytest.raises(sk.SubclassError, match=r"hidden\.parent\.hidden.*hold itself"):
            call(model)


def test_a_buffer_where_a_parameter_was(path):
    model = Net()
    del model.hidden.bias
    model.hidden.register_buffer("bias", torch.ones(4))
    assert_load_refused(model, path, "hidden.bias is a buffer in the model and a parameter")


def test_one_module_for_two_entries(path):
    sk.save(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), path)
    assert_load_refused(nn.Sequential(*[nn.Linear(2, 2)] * 2), path, "one module for both")


def test_a_late_failure_undoes_swaps_ties_and_annotations(path):
    @sk.parameter
    class Clashing:
        anything: int = 0

    model = sk.annotate(Net(tied=False), Clashing, "hidden.bias")
    assert_load_refused(model, path, "hidden.bias.*both define `anything`")
    model.hidden.weight.sum().backward()
    assert model.hidden.weight.grad.eq(1).all()


def test_a_parameter_that_something_else_holds(path):
    model = Net()
    rows = model.hidden.weight[0], model.hidden.weight[1]
    assert_load_refused(model, path, "hidden.weight has to change its class")
    del rows
    loss = model(torch.tensor([0])).sum()
    loss.backward()
    assert isinstance(sk.load(model, path).hidden.weight, Sharded)


def test_the_models_own_code_failing(path):
    def fail(module, keys):
        raise ValueError("no")

    source, model = Stateful(2, 2), Stateful(2, 2)
    source.extra, model.extra = "new", "old"
    sk.save(sk.wrap(source, Int8.encode, "weight"), path)
    model.register_load_state_dict_post_hook(fail)
    with refused(model, "no", ValueError):
        sk.load(model, path)
    assert model.extra == "old"
    assert_load_refused(nn.Linear(2, 2), path, "the model lacks _extra_state")


@pytest.mark.parametrize("leaf", ["members", "flat"])
def test_a_flat_model_refuses_what_would_leave_its_buffer_and_trains_on(path, leaf):
    plain = Net(tied=False)
    flat = sk.FlattenParamsWrapper(copy.deepcopy(plain), leaf=leaf)
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in (plain, flat)]
    for source in (Net(), sk.wrap(Net(tied=False), Int8.encode, "hidden.weight")):
        sk.save(source, path)
        with pytest.raises(sk.SubclassError):
            sk.load(flat, path)
        for model, optimizer in zip((plain, flat), optimizers, strict=True):
            optimizer.zero_grad()
            model(IDS).square().mean().backward()
            optimizer.step()
        torch.testing.assert_close(flat(IDS), plain(IDS))


def test_a_foreign_class_in_the_model_is_not_replaced(path):
    model = Net()
    model.hidden.bias = bias = nn.Parameter(TwoTensor(torch.ones(4), torch.ones(4)))
    with pytest.raises(sk.SubclassError, match=r"hidden\.bias is a TwoTensor in the model"):
        sk.load(model, path)
    assert model.hidden.bias is bias and type(model.embed.weight) is nn.Parameter


class Unregistered(nn.Parameter):
    pass


ONES = torch.ones(2)


def deep(levels):
    tensor = torch.ones(2)
    for level in range(levels):
        body = {"__annotations__": {"elem": torch.Tensor}}
        tensor = sk.tensor(type(f"Level{level}", (), body))(tensor)
    return holding(w=tensor)


def hooked():
    module = nn.Linear(2, 2)
    module.register_state_dict_post_hook(lambda m, state, *_: state.update(scale=torch.ones(1)))
    return module


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: holding(w=Sharded(TwoTensor(torch.ones(2), torch.ones(2)))), "w .* a TwoTensor"),
        (lambda: holding(w=Tagged(TwoTensor(torch.ones(2), torch.ones(2)))), "w.elem .* TwoTensor"),
        (lambda: holding(w=Unregistered(torch.ones(2))), r"Unregistered.*\n.*sk\.register"),
        (lambda: holding(w=torch.eye(2).to_sparse()), "w cannot be stored: it is a sparse"),
        (lambda: holding(w=Holds(torch.ones(2), anything=object())), "w.Holds.anything cannot"),
        (lambda: holding(w=Tagged(torch.ones(2), object())), "w.label cannot be stored"),
        (lambda: on("meta"), "steps cannot be stored: it is on the meta device"),
        (lambda: nn.LazyLinear(2), "weight cannot be stored: it is not initialized"),
        (lambda: holding(w=sk.IndirectParameter(*[lambda: ONES] * 2)), "only shows other"),
        (lambda: deep(33), "more than 32 levels"),
        (hooked, "scale cannot be stored: a hook adds it"),
        (lambda: Net().state_dict(), "`model` is a OrderedDict"),
    ],
)
def test_what_cannot_be_saved(path, make, message):
    before, model = path.read_bytes(), make()
    with pytest.raises(sk.SubclassError, match=message):
        sk.save(model, path)
    assert path.read_bytes() == before and os.listdir(path.parent) == [path.name]


def test_wrappers_nest_up_to_the_limit(path):
    sk.save(deep(32), path)
    assert len(sk.layers(sk.load(holding(w=torch.zeros(2)), path).w)) == 32


@pytest.mark.parametrize(
    ("raised", "seen"),
    [(safetensors.SafetensorError("disk full"), sk.SubclassError), (KeyboardInterrupt, None)],
)
def test_a_write_that_stops_halfway(path, monkeypatch, raised, seen):
    def write_half(specs, name, metadata):
        with open(name, "wb") as file:
            file.write(b"half")
        raise raised

    before = path.read_bytes()
    monkeypatch.setattr(safetensors, "serialize_file", write_half)
    with pytest.raises(seen or raised):
        sk.save(Net(), path)
    assert path.read_bytes() == before and os.listdir(path.parent) == [path.name]


@pytest.mark.skipif(os.name != "posix", reason="needs links and permissions")
def test_saving_treats_links_and_permissions_as_open_does(path):
    (path.parent / "ordinary").touch()
    assert path.stat().st_mode == (path.parent / "ordinary").stat().st_mode
    path.chmod(0o640)
    link = path.parent / "latest"
    link.symlink_to(path)
    sk.save(nn.ReLU(), link)
    assert link.is_symlink() and header_of(path)["entries"] == {}
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


def test_wrong_paths_and_devices(path):
    (empty := path.parent / "empty").mkdir()
    for bad, message in [(empty, "is a folder"), (None, "`path` is None"), ("", "`path`")]:
        for call in (sk.save, sk.load):
            with pytest.raises(sk.SubclassError, match=message):
                call(Net(), bad)
    with pytest.raises(sk.SubclassError, match=r"Cannot write .*absent.*No such file"):
        sk.save(Net(), path.parent / "absent" / "file")
    for device in ("meta", "gpu", "cuda:99", None):
        with pytest.raises(sk.SubclassError, match="device"):
            sk.load(Net(), path, device=device)


def test_without_safetensors(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors", None)
    assert_load_refused(Net(), path, "pip install --upgrade safetensors")


def test_exposing_is_undone_and_static_fields_must_agree(path):
    sk.save(exposed(), path)
    assert_load_refused(exposed("other"), path, "embed.weight.label is exposed, and is 'adapter'")
    model = Net()
    del model.steps
    names = list(model.state_dict())
    assert_load_refused(model, path, "the model lacks steps")
    assert type(model.hidden) is nn.Linear and list(model.state_dict()) == names
