"""docs/errors.md quotes messages that the package and torch really give."""

import ast
import re
import subprocess
import sys

import pytest
import torch
from torch import nn

import subclasskit as sk
from tests.package.sources import ROOT, TREES
from tests.samples import Int8


def quotes(text):
    cells = re.findall(r"^\| (`.*?) \|", text, re.MULTILINE)
    return [quote for cell in cells for quote in re.findall(r"`(.*?)`", cell)]


PAGE = (ROOT / "docs/errors.md").read_text("utf-8")
OURS, TORCHS = map(quotes, PAGE.split("## Errors that torch raises"))
STRINGS = [
    ast.unparse(node)
    for tree in TREES.values()
    for node in ast.walk(tree)
    if isinstance(node, ast.JoinedStr)
]


@pytest.mark.parametrize("quote", OURS)
def test_the_package_has_the_message(quote):
    pattern = ".*".join(re.escape(part.strip()) for part in quote.split("…"))
    assert any(re.search(pattern, string) for string in STRINGS)


def test_torch_gives_the_others(tmp_path):
    encoded = Int8.encode(torch.ones(2, 2))
    with pytest.raises(RuntimeError, match=TORCHS[0]):
        torch.ones(2, 2).data = encoded

    layer = sk.wrap(nn.Linear(2, 2), Int8.encode, "weight")
    view = layer.weight[0]
    with pytest.raises(RuntimeError, match=TORCHS[1]):
        layer.double()
    del view
    assert layer.double().weight.dtype == torch.float64

    torch.save(encoded, tmp_path / "encoded.pt")
    script = f"import torch, subclasskit; torch.load({str(tmp_path / 'encoded.pt')!r})"
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert TORCHS[2] in done.stderr and len(TORCHS) == 3
