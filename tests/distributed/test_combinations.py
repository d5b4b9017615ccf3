"""Each kind of weight under each kind of parallelism, on four ranks."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed._composable.replicate_with_fsdp import replicate
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn.parallel import DistributedDataParallel as DDP

import subclasskit as sk
from tests.distributed import models
from tests.distributed.models import (
    STEPS,
    assert_equal,
    assert_trained_alike,
    batch_of,
    layers,
    load,
    loss_of,
    mesh,
    on_mesh,
    roles,
    save_later,
    save_on_one,
    sgd,
    shard,
    train,
    values,
)
from tests.distributed.ranks import DEVICE, on_four_ranks

COLUMNS = {
    "Annotated": "plain",
    "Transparent": "transparent",
    "Encoded": "trained Int4",
    "Read-only": "read-only",
    "Exposed": "exposed",
    "`BlockDiagonal`": "block diagonal",
    "Flat": "flat",
    "Flat leaf": "flat leaf",
}
LEAVES = {"flat": "members", "flat leaf": "flat"}
# Four ranks divide neither the rows nor the seven blocks of each weight.
UNEVEN = {"width": 14, "hidden": 7, "out": 7}


def build(kind, **options):
    model = unflattened(kind, **options)
    return models.flatten(model, leaf=LEAVES[kind]) if kind in LEAVES else model


def unflattened(kind, uneven=False, **options):
    sizes = {"out": 3} if kind == "trained Int4" else UNEVEN
    return models.build("plain" if kind in LEAVES else kind, **options, **sizes if uneven else {})


def trained_by(model):
    return model.flat_parameters() if hasattr(model, "flat_parameters") else model.parameters()


@functools.cache
def in_one_process(kind, batches, **sizes):
    """The trained reference, and its values at the start. Many cells read the same ones."""
    reference = unflattened(kind, **sizes)
    start = values(reference)
    return train(reference, batches), start


def trains(model, kind, *, call=None, dp=4, optimizer=sgd, **sizes):
    """Compares with one process, where there are `dp` different batches."""
    train(call or model, [dist.get_rank() * dp // 4], optimizer(trained_by(model)))
    assert_trained_alike(model, *in_one_process(kind, tuple(range(dp)), **sizes))


def ddp(kind, folder, optimizer=sgd, **options):
    model = build(kind, seed=dist.get_rank())
    trains(model, kind, call=DDP(model, **options), optimizer=optimizer)


def zero(params):
    trained = [param for param in params if param.requires_grad]
    return ZeroRedundancyOptimizer(trained, torch.optim.SGD, lr=0.2, momentum=0.5)


def module_optimizer(kind, folder, spread):
    model = spread(build(kind))
    optimizer = sk.ModuleOptimizer(model, sgd)
    for step in range(STEPS):
        optimizer.backward(loss_of(model, step, dist.get_rank()))
    assert_trained_alike(model, *in_one_process(kind, tuple(range(4))))


def from_meta(kind, folder):
    model = shard(build(kind, device="meta")).to_empty(device=DEVICE)
    save_on_one(unflattened(kind).state_dict(), folder)
    trains(load(model, folder), kind)


def tensor_parallel(kind, folder, dp):
    model = build(kind)
    if kind in LEAVES:
        plan = {"module.up": models.ColwiseParallel(), "module.down": models.RowwiseParallel()}
        models.parallelize_module(model, mesh(dp, 4 // dp)["tp"], plan)
    trains(on_mesh(model, dp, 4 // dp), kind, dp=dp)


def pipeline(kind, folder, sharded):
    """Two pipelines of two stages each. Their stages are either sharded or left apart."""
    (data, stages), index = (mesh(2, 2)[name] for name in ("dp", "tp")), dist.get_rank() % 2

    def stage_of(net):
        return [nn.Sequential(net.up, nn.Tanh()), nn.Sequential(net.down)][index]

    model, reference = stage_of(unflattened(kind)), unflattened(kind)
    model = models.flatten(model, leaf=LEAVES[kind]) if kind in LEAVES else model
    model = fully_shard(model, mesh=data) if sharded else model
    stage = PipelineStage(model, index, 2, torch.device(DEVICE), group=stages.get_group())
    schedule = Schedule1F1B(stage, 2, lambda out, one: (sk.materialize(out) - one).square().mean())
    own = [2 * data.get_local_rank() + part for part in (0, 1)]
    optimizer, start = sgd(trained_by(model)), values(stage_of(reference))
    for step in range(STEPS):
        x = torch.cat([batch_of(reference, step, part) for part in own])
        schedule.step(*[] if index else [x], target=x.new_ones(len(x), 1) if index else None)
        optimizer.step()
        optimizer.zero_grad()
    wanted, _ = in_one_process(kind, tuple(range(4) if sharded else own))
    assert_trained_alike(model, stage_of(wanted), start, on_all_ranks=False)


def assert_loaded(model, source):
    assert_equal(values(model), values(source))
    assert (layers(model), roles(model)) == (layers(source), roles(source))


def replicas_to_one(kind, folder):
    source = build(kind, seed=1)
    dcp.save(source.state_dict(), checkpoint_id=folder)
    assert_loaded(load(build(kind), folder, no_dist=True), source)


def shards_to_fewer(kind, folder, save=dcp.save):
    source = shard(build(kind, seed=1, uneven=True))
    save(source.state_dict(), checkpoint_id=folder)
    assert_loaded(load(build(kind, uneven=True), folder, no_dist=True), source)
    assert_loaded(load(shard(build(kind, uneven=True), mesh(2, 2)["dp"]), folder), source)


def one_to_shards(kind, folder):
    source = build(kind, seed=1, uneven=True)
    save_on_one(source.state_dict(), folder)
    assert_loaded(load(shard(build(kind, uneven=True)), folder), source)


def mesh_to_others(kind, folder):
    if kind in LEAVES:
        tensor_parallel(kind, folder, 2)
    source = on_mesh(build(kind, seed=1), 2, 2)
    dcp.save(source.state_dict(), checkpoint_id=folder)
    assert_loaded(load(build(kind), folder, no_dist=True), source)
    for shape in ((1, 4), (4, 1)):
        assert_loaded(load(on_mesh(build(kind), *shape), folder), source)


given = functools.partial
ROWS = {
    "DDP": ddp,
    "DDP, `gradient_as_bucket_view`": given(ddp, gradient_as_bucket_view=True),
    "DDP, `find_unused_parameters`": given(ddp, find_unused_parameters=True),
    "DDP, `ModuleOptimizer`": given(module_optimizer, spread=DDP),
    "DDP, `ZeroRedundancyOptimizer`": given(ddp, optimizer=zero),
    "FSDP2": lambda kind, _: trains(shard(build(kind)), kind),
    "FSDP2, uneven shards": lambda k, _: trains(shard(build(k, uneven=True)), k, uneven=True),
    "FSDP2, replicated (HSDP)": lambda kind, _: trains(shard(build(kind), mesh(2, 2)), kind),
    "FSDP2's `replicate`": lambda kind, _: trains(replicate(build(kind), mesh=mesh()), kind),
    "FSDP2 on meta, then `to_empty`": from_meta,
    "FSDP2, `ModuleOptimizer`": given(module_optimizer, spread=shard),
    "Tensor parallel": given(tensor_parallel, dp=1),
    "Tensor parallel and FSDP2": given(tensor_parallel, dp=2),
    "Pipeline": given(pipeline, sharded=False),
    "Pipeline and FSDP2": given(pipeline, sharded=True),
    "Checkpoint, replicas to one rank": replicas_to_one,
    "Checkpoint, four shards to two and to one": shards_to_fewer,
    "Checkpoint, one rank to shards": one_to_shards,
    "Checkpoint, a 2 x 2 mesh to others": mesh_to_others,
    "Checkpoint, `async_save` of shards": given(shards_to_fewer, save=save_later),
}


def is_refused(row, column):
    """Only flat buffers are: under whatever makes DTensors, and as the leaf under DDP too."""
    if column not in ("Flat", "Flat leaf") or row in (
        "Pipeline",
        "Checkpoint, replicas to one rank",
    ):
        return False
    return column == "Flat leaf" or not row.startswith("DDP")


@pytest.mark.parametrize("column", COLUMNS)
@pytest.mark.parametrize("row", ROWS)
@on_four_ranks
def test_cell(row, column, tmp_path):
    if is_refused(row, column):
        with pytest.raises(sk.SubclassError):
            ROWS[row](COLUMNS[column], tmp_path)
    else:
        ROWS[row](COLUMNS[column], tmp_path)
