"""The tables and examples of docs/distributed.md are what the tests find."""

import contextlib
import re

import torch

from tests.distributed.models import (
    Grouped,
    PerTensor,
    assert_equal,
    bytes_gathered,
    linear,
    values,
)
from tests.distributed.ranks import ROOT, on_two_ranks
from tests.distributed.test_combinations import COLUMNS, ROWS, is_refused
from tests.samples import Int8

PAGE = ROOT / "docs/distributed.md"


def test_the_table_states_what_the_tests_expect():
    lines = re.findall(r"^\| (.*) \|$", PAGE.read_text("utf-8"), re.MULTILINE)
    stated = [line.split(" | ") for line in lines if line.count(" | ") == len(COLUMNS)]
    cells = [[row, *("error" if is_refused(row, c) else "yes" for c in COLUMNS)] for row in ROWS]
    assert stated == [["Setting", *COLUMNS], *cells]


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
