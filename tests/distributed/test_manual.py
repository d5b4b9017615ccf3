"""The tables and examples of docs/distributed.md are what happens on two ranks."""

import contextlib
import re

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.nn.parallel import DistributedDataParallel as DDP

import subclasskit as sk
from tests.distributed import models
from tests.distributed.models import (
    STEPS,
    Grouped,
    PerTensor,
    alone,
    assert_equal,
    assert_trained_alike,
    bytes_gathered,
    layers,
    linear,
    load,
    loss_of,
    mesh,
    parallelize,
    roles,
    save_on_one,
    sgd,
    shard,
    train,
    values,
)
from tests.distributed.ranks import DEVICE, ROOT, on_two_ranks
from tests.samples import Int8

PAGE = ROOT / "docs/distributed.md"
COLUMNS = {
    "Annotated": "plain",
    "Transparent": "transparent",
    "Encoded": "encoded",
    "Read-only": "read-only",
    "Exposed": "exposed",
    "`BlockDiagonal`": "block diagonal",
    "Flat": "flat",
    "Flat leaf": "flat leaf",
}
LEAVES = {"flat": "members", "flat leaf": "flat"}
UNEVEN = {"hidden": 7, "out": 3}


def build(kind, **options):
    model = unflattened(kind, **options)
    return models.flatten(model, leaf=LEAVES[kind]) if kind in LEAVES else model


def unflattened(kind, **options):
    if kind == "block diagonal" and "hidden" in options:
        options |= {"hidden": 8, "out": 4}
    return models.build("plain" if kind in LEAVES else kind, **options)


def trains(model, kind, *, call=None, batch=None, **sizes):
    """Compares with one process. `batch` is given if all the ranks share one."""
    reference = unflattened(kind, **sizes)
    start = values(reference)
    optimizer = sgd(model.flat_parameters() if kind in LEAVES else model.parameters())
    train(call or model, batch, optimizer)
    assert_trained_alike(model, train(reference, batch) if batch else alone(reference), start)


def ddp(kind, folder, **options):
    model = build(kind, seed=dist.get_rank())
    trains(model, kind, call=DDP(model, **options))


def module_optimizer(kind, folder, spread):
    model, reference = spread(build(kind)), unflattened(kind)
    start, optimizer = values(reference), sk.ModuleOptimizer(model, sgd)
    for step in range(STEPS):
        optimizer.backward(loss_of(model, step, dist.get_rank()))
    assert_trained_alike(model, alone(reference), start)


def from_meta(kind, folder):
    model = shard(build(kind, device="meta")).to_empty(device=DEVICE)
    save_on_one(unflattened(kind).state_dict(), folder)
    trains(load(model, folder), kind)


def with_fsdp2(kind, folder):
    both = mesh(1, 2)
    trains(shard(parallelize(build(kind), both["tp"]), both["dp"]), kind, batch=[0])


def assert_loaded(model, source):
    assert_equal(values(model), values(source))
    assert (layers(model), roles(model)) == (layers(source), roles(source))


def replicas_to_one(kind, folder):
    source = build(kind, seed=1)
    dcp.save(source.state_dict(), checkpoint_id=folder)
    assert_loaded(load(build(kind), folder, no_dist=True), source)


def shards_to_one(kind, folder, save=dcp.save):
    source = shard(build(kind, seed=1, **UNEVEN))
    save(source.state_dict(), checkpoint_id=folder)
    assert_loaded(load(build(kind, **UNEVEN), folder, no_dist=True), source)


def one_to_shards(kind, folder):
    source = build(kind, seed=1, **UNEVEN)
    save_on_one(source.state_dict(), folder)
    assert_loaded(load(shard(build(kind, **UNEVEN)), folder), source)


def save_later(state, checkpoint_id):
    dcp.async_save(state, checkpoint_id=checkpoint_id).result()


ROWS = {
    "DDP": ddp,
    "DDP, `gradient_as_bucket_view`": lambda *case: ddp(*case, gradient_as_bucket_view=True),
    "DDP, `find_unused_parameters`": lambda *case: ddp(*case, find_unused_parameters=True),
    "DDP, `ModuleOptimizer`": lambda *case: module_optimizer(*case, DDP),
    "FSDP2": lambda kind, _: trains(shard(build(kind)), kind),
    "FSDP2, uneven shards": lambda kind, _: trains(shard(build(kind, **UNEVEN)), kind, **UNEVEN),
    "FSDP2, replicated (HSDP)": lambda kind, _: trains(shard(build(kind), mesh(2, 1)), kind),
    "FSDP2 on meta, then `to_empty`": from_meta,
    "FSDP2, `ModuleOptimizer`": lambda *case: module_optimizer(*case, shard),
    "Tensor parallel": lambda kind, _: trains(parallelize(build(kind)), kind, batch=[0]),
    "Tensor parallel and FSDP2": with_fsdp2,
    "Checkpoint, replicas to one rank": replicas_to_one,
    "Checkpoint, shards to one rank": shards_to_one,
    "Checkpoint, one rank to shards": one_to_shards,
    "Checkpoint, `async_save` of shards": lambda *case: shards_to_one(*case, save_later),
}


def table():
    lines = re.findall(r"^\| (.*) \|$", PAGE.read_text("utf-8"), re.MULTILINE)
    head, *rows = [line.split(" | ") for line in lines if line.count(" | ") == len(COLUMNS)]
    assert head[1:] == list(COLUMNS)
    return {row[0]: dict(zip(COLUMNS, row[1:], strict=True)) for row in rows}


def test_the_page_has_these_rows_and_no_others():
    assert list(table()) == list(ROWS)


@pytest.mark.parametrize("column", COLUMNS)
@pytest.mark.parametrize("row", ROWS)
@on_two_ranks
def test_cell(row, column, tmp_path):
    try:
        ROWS[row](COLUMNS[column], tmp_path)
        outcome, why = "yes", ""
    except sk.SubclassError as error:
        outcome, why = "error", str(error)
    except dcp.CheckpointException as error:
        ours = all(isinstance(cause, sk.SubclassError) for cause, _ in error.failures.values())
        outcome, why = "error" if ours else "crash", str(error)
    except KeyError as error:
        outcome, why = "`KeyError`", repr(error)
    assert outcome == table()[row][column], why


WEIGHTS = {
    "float32": torch.clone,
    "int8, a scale for each row": Int8.encode,
    "int8, a scale for every 4 elements": Grouped.encode,
    "int8, one scale, which does not split": PerTensor.encode,
}


@on_two_ranks
def test_the_bytes_that_are_gathered():
    sizes = {name: bytes_gathered(linear(fn, 64, 256)) for name, fn in WEIGHTS.items()}
    counted = [(name, f"{n:,}", f"{1 - n / sizes['float32']:.0%}") for name, n in sizes.items()]
    stated = re.findall(
        r"^\| (.*) \| ([\d,]+) \| (\d+%) \|$", PAGE.read_text("utf-8"), re.MULTILINE
    )
    assert stated == counted, counted


@on_two_ranks
def test_the_examples_run(tmp_path):
    blocks = re.findall(r"^```py\n(.*?)^```", PAGE.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    names = {"__name__": __name__}
    with contextlib.chdir(tmp_path):
        exec("\n".join(blocks), names)
    assert_equal(values(names["single"]), values(names["model"]))
