"""What mypy makes of a user's file. It runs with the repository's settings, to share its cache."""

import re
import subprocess
import sys
from pathlib import Path

USER = """
import dataclasses
from typing import ClassVar, assert_type

import torch
from torch import nn

import subclasskit as sk

@sk.parameter
class Sharded(nn.Parameter):
    shard_dim: int = 0
    limit: ClassVar[int] = 8

    def shard(self, rank: int, world: int) -> torch.Tensor:
        return self.chunk(world, self.shard_dim)[rank]

@sk.parameter(name="user.Grouped")
class Grouped(Sharded):
    group: str
    ranks: list[int] = dataclasses.field(default_factory=list)
    rows: int = dataclasses.field(init=False)

@sk.parameter
class Trained(nn.Parameter):
    loader: str = sk.field(persistent=False)
    ema: torch.Tensor | None = sk.field(default=None, follows=True)
    peak: float = sk.field(init=False)

@sk.tensor
class Tagged(torch.Tensor):
    elem: torch.Tensor
    label: str = ""

def use(t: torch.Tensor) -> None: ...

t = torch.ones(2, 2)
p = Sharded(t, shard_dim=1)
w = Tagged(t, label="x")
assert_type(p.shard_dim, int)
assert_type(p.shard(0, 2), torch.Tensor)
assert_type(w.label, str)
assert_type(sk.annotate(nn.Linear(2, 2), Sharded, shard_dim=1), nn.Linear)
use(p)
use(Trained(t, loader="a"))
use(w)
use(Grouped(Sharded(w), False, group="tp", shard_dim=1, ranks=[0]))

Sharded(t, shard_dim="one")  # arg-type
Sharded(t, shard_dmi=1)  # call-arg
Sharded(t, limit=1)  # call-arg
Sharded([1.0])  # arg-type
Grouped(t)  # call-arg
Grouped(t, group="tp", rows=1)  # call-arg
Trained(t, ema=t)  # call-arg
Trained(t, loader="a", peak=1.0)  # call-arg
Trained(t, loader="a", ema=1)  # arg-type
p.shard_dim = "one"  # assignment
p.shard("0", 2)  # arg-type
p.shard_dmi  # attr-defined
Tagged(t, label=1)  # arg-type
"""


def test_mypy_reports_the_marked_lines_and_no_other(tmp_path):
    (tmp_path / "user.py").write_text(USER)
    run = subprocess.run(
        [sys.executable, "-m", "mypy", str(tmp_path / "user.py")],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    reported = re.findall(r"user\.py:(\d+): error: .*\[([\w-]+)\]$", run.stdout, re.MULTILINE)
    lines = enumerate(USER.split("\n"), start=1)
    marked = [(str(number), line.split("# ")[1]) for number, line in lines if "# " in line]
    assert reported == marked, run.stdout + run.stderr
