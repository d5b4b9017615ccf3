"""Each cell of the table in docs/survival.md is what happens."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import subclasskit as sk
from tests.models.lifecycle import STEPS
from tests.parameters.annotations import Loaded, NoDecay, Sharded
from tests.samples import Flipped, Tagged

pytestmark = pytest.mark.filterwarnings("ignore")

PAGE = Path(__file__).parents[2] / "docs/survival.md"
COLUMNS = {
    "Plain": None,
    "Our wrappers": lambda t: Tagged(Flipped.encode(t), "x"),
    "Foreign wrapper": lambda t: TwoTensor(t, t.clone()),
    "Registered": None,
}


def table():
    rows = re.findall(r"^\| (.*) \|$", PAGE.read_text("utf-8"), re.MULTILINE)
    cells = [row.split(" | ") for row in rows if row.count(" | ") == len(COLUMNS)]
    assert cells[0] == ["Step", *COLUMNS]
    return {row[0]: dict(zip(COLUMNS, row[1:], strict=True)) for row in cells[1:]}


class Prepare:
    def __init__(self, column, *, annotates=True, preserves=False):
        self.column, self.annotates, self.preserves = column, annotates, preserves
        self.marks, self.tied = {}, None
        if not annotates:
            self.read = lambda weight: 1
        elif column == "Registered":
            self.read = lambda weight: weight.output_dim + len(weight.kind)
        else:
            self.read = lambda weight: weight.shard_dim + weight.shard(0, 2).sum() * weight.gain()

    def hold(self, model):
        return sk.preserve(model) if self.preserves else model

    def __call__(self, model, name, tied=None):
        old = new = model.get_parameter(name)
        if COLUMNS[self.column]:
            new = nn.Parameter(COLUMNS[self.column](old.detach()))
        if self.annotates and self.column == "Registered":
            new = Loaded(new, output_dim=1)
        elif self.annotates:
            new = Sharded(NoDecay(new, reason="norm"), shard_dim=1)
        for module in model.modules():
            for key, param in list(module.named_parameters(recurse=False)):
                if param is old:
                    setattr(module, key, new)
        self.marks, self.tied = sk.annotations_of(new), tied and name
        self.manifest = sk.manifest(model)
        return self.hold(model)

    def kept(self, model, name):
        param = model.get_parameter(name)
        tied = not self.tied or param is model.get_parameter(self.tied)
        return tied and sk.annotations_of(param) == self.marks != {}


def outcome(step, column):
    with torch.serialization.safe_globals([TwoTensor]):
        try:
            for cell, preserves in (("kept", False), ("preserve", True)):
                prepare = Prepare(column, preserves=preserves)
                model, name = step(prepare)
                if prepare.kept(model, name):
                    return cell
        except Exception:
            with pytest.raises(Exception):  # noqa: B017
                step(Prepare(column, annotates=False))
            return "n/a"
    assert len(prepare.manifest.diff(model)) > 0
    left = prepare.manifest.apply(model)
    return "apply" if prepare.kept(model, name) else "diff" if left else "lost"


def test_the_table_lists_every_step():
    assert sorted(table()) == sorted(STEPS)


@pytest.mark.parametrize("column", COLUMNS)
@pytest.mark.parametrize("name", STEPS)
def test_survival(name, column):
    assert outcome(STEPS[name], column) == table()[name][column]


@pytest.mark.parametrize("column", ["Plain", "Our wrappers"])
@pytest.mark.parametrize("name", STEPS)
def test_preserving_loses_nothing_that_is_kept_without_it(name, column):
    if table()[name][column] == "kept":
        prepare = Prepare(column, preserves=True)
        assert prepare.kept(*STEPS[name](prepare))
