import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)

import subclasskit as sk
from tests.distributed.models import (
    FORMATS,
    KINDS,
    Net,
    alone,
    assert_equal,
    build,
    layers,
    load,
    loss_of,
    roles,
    save_later,
    save_on_one,
    sgd,
    shard,
    train,
    values,
)
from tests.distributed.ranks import DEVICE, on_two_ranks

UNEVEN = {"hidden": 33, "out": 17}
EXACT = ["plain", "transparent", "encoded", "lossless", "nested", "grouped", "fixed"]


def sizes_for(kind):
    return {"hidden": 32, "out": 17} if kind == "grouped" else UNEVEN


def unannotated(kind):
    return KINDS[kind](Net(**sizes_for(kind)).to(DEVICE))


@pytest.mark.parametrize("kind", EXACT)
@on_two_ranks
def test_saving_on_two_ranks_and_loading_on_one(kind, tmp_path):
    model = train(shard(build(kind, **sizes_for(kind))))
    if dist.get_rank() == 0:
        sk.manifest(model).save(tmp_path / "manifest.json")
    dcp.save(model.state_dict(), checkpoint_id=tmp_path)

    single = load(unannotated(kind), tmp_path, no_dist=True)
    assert sk.Manifest.load(tmp_path / "manifest.json").apply(single) == []
    assert_equal(values(single), values(model))
    assert (layers(single), roles(single)) == (layers(model), roles(model))
    assert_equal(
        values(load(Net(**sizes_for(kind)).to(DEVICE), tmp_path, no_dist=True)), values(model)
    )


@pytest.mark.parametrize(
    ("kind", "device"),
    [(kind, "meta") for kind in [*EXACT, "per tensor"]] + [("nested", DEVICE), ("fixed", DEVICE)],
)
@on_two_ranks
def test_saving_on_one_rank_and_loading_on_two(kind, device, tmp_path):
    single = build(kind, seed=1, **sizes_for(kind))
    if dist.get_rank() == 0:
        sk.manifest(single).save(tmp_path / "manifest.json")
    save_on_one(single.state_dict(), tmp_path)

    model = shard(unannotated(kind).to(device))
    if device == "meta":
        model.to_empty(device=DEVICE)
    assert sk.Manifest.load(tmp_path / "manifest.json").apply(load(model, tmp_path)) == []
    assert_equal(values(model), values(single))
    assert (layers(single), roles(single)) == (layers(model), roles(model))
    assert_equal(loss_of(model, 0, 0), loss_of(single, 0, 0))
    assert model.seen[-1][1] == single.seen[-1][1]


@on_two_ranks
def test_shards_with_a_scale_each_are_rounded_when_they_are_joined(tmp_path):
    model = shard(build("per tensor", **UNEVEN))
    with torch.no_grad():
        model.up.weight.to_local().mul_(1 + dist.get_rank())
    dcp.save(model.state_dict(), checkpoint_id=tmp_path)
    got, wanted = values(load(unannotated("per tensor"), tmp_path, no_dist=True)), values(model)
    torch.testing.assert_close(got, wanted, rtol=0, atol=wanted[0].abs().max() / 127)


@on_two_ranks
def test_a_plain_checkpoint_is_encoded_as_it_loads(tmp_path):
    save_on_one(build(seed=1, **UNEVEN).state_dict(), tmp_path)
    model = load(shard(build("frozen", **UNEVEN)), tmp_path)
    assert_equal(values(model), values(build("frozen", seed=1, **UNEVEN)))


@on_two_ranks
def test_block_diagonal_weights_are_saved_as_their_blocks(tmp_path):
    model = build("block diagonal", seed=1)
    dcp.save(model.state_dict(), checkpoint_id=tmp_path)
    loaded = load(build("block diagonal"), tmp_path, no_dist=True)
    assert_equal(loaded.up.weight.blocks, model.up.weight.blocks)


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("kind", [*FORMATS, "nested", "lossless", "listed", "tagged fields"])
@on_two_ranks
def test_an_asynchronous_save_holds_the_values_of_the_moment(kind, sharded, tmp_path):
    model = shard(build(kind, seed=1)) if sharded else build(kind, seed=1)
    saving = dcp.async_save(
        model.state_dict(), checkpoint_id=tmp_path, async_stager=sk.WrapperStager()
    )
    with torch.no_grad():
        model.up.weight.zero_()
    saving.result()
    loaded = load(build(kind), tmp_path, no_dist=True)
    assert_equal(values(loaded), values(build(kind, seed=1)))
    assert layers(loaded) == layers(model)


@sk.tensor
class Shadowed(torch.Tensor):
    value: torch.Tensor
    exact: torch.Tensor = sk.field(follows=True)


@on_two_ranks
def test_an_asynchronous_save_keeps_the_companions_of_a_propagating_wrapper(tmp_path):
    saved, loaded = (Shadowed(*(torch.full((3,), n + d) for d in (0.0, 0.5))) for n in (1, 2))
    save_later({"x": saved}, tmp_path)
    dcp.load({"x": loaded}, checkpoint_id=tmp_path)
    assert_equal(sk.fields_of(loaded), sk.fields_of(saved))


@on_two_ranks
def test_the_default_stager_names_the_one_to_use(tmp_path):
    with pytest.raises(sk.SubclassError, match="WrapperStager"):
        dcp.async_save(shard(build("encoded")).state_dict(), checkpoint_id=tmp_path)


@pytest.mark.parametrize("kind", ["plain", "transparent", "encoded"])
@on_two_ranks
def test_one_process_resumes_an_asynchronous_save_with_its_optimizer(kind, tmp_path):
    model = shard(build(kind, **UNEVEN))
    optimizer = sgd(model.parameters())
    train(model, optimizer=optimizer, steps=[0, 1])
    options = {"async_stager": sk.WrapperStager()} if kind == "encoded" else {}
    state = dict(enumerate_state(model, optimizer))
    dcp.async_save(state, checkpoint_id=tmp_path, **options).result()

    single = build(kind, seed=1, **UNEVEN)
    resumed = sgd(single.parameters())
    state = dict(enumerate_state(single, resumed))
    dcp.load(state, checkpoint_id=tmp_path, no_dist=True)
    set_state_dict(
        single, resumed, model_state_dict=state["model"], optim_state_dict=state["optim"]
    )
    train(model, optimizer=optimizer, steps=[2]), alone(single, optimizer=resumed, steps=[2])
    torch.testing.assert_close(values(single), values(model))


def enumerate_state(model, optimizer):
    return zip(("model", "optim"), get_state_dict(model, optimizer), strict=True)


@pytest.mark.parametrize("kind", ["transparent", "lossless"])
@on_two_ranks
def test_full_state_dicts(kind):
    source, options = build(kind, seed=1, **UNEVEN), StateDictOptions(full_state_dict=True)
    model = shard(build(kind, **UNEVEN))
    set_model_state_dict(model, source.state_dict(), options=options)
    assert (layers(model), roles(model)) == (layers(source), roles(source))
    full = get_model_state_dict(model, options=options)
    assert_equal([sk.materialize(t) for t in full.values()], values(source))
