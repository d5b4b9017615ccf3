"""A private name that torch has dropped breaks the feature that needs it, and not the import."""

import subprocess
import sys

from tests.package.sources import ROOT

SCRIPT = """
import torch
del torch._foreach_copy_
import subclasskit as sk

@sk.tensor
class Logged:
    elem: torch.Tensor

model = torch.nn.Linear(2, 2)
print(type(model(Logged(torch.ones(2)))).__name__)
flat = sk.FlattenParamsWrapper(model, leaf="flat")
try:
    flat(torch.ones(2)).sum().backward()
except sk.SubclassError as error:
    print(error)
"""


def test_only_the_feature_that_needs_a_missing_name_raises():
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], cwd=ROOT, text=True)
    assert output.startswith("Logged\n")
    assert "_foreach_copy_" in output and "Upgrade subclasskit" in output
