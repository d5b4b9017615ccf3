import json
import pathlib
import subprocess
import sys

import pytest


@pytest.mark.parametrize("kind", ["transparent", "transparent-over-encoded"])
def test_torchs_modules_in_training_eval_and_inference(kind):
    command = [sys.executable, "-m", "tests.wrappers.module_sweep", kind, "2"]
    root = pathlib.Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["failures"] == [] and report["compared"] > 500
