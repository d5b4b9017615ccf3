import json
import pathlib
import subprocess
import sys

import pytest

import subclasskit as sk
from tests.wrappers.kinds import KINDS


def report_of(program, *arguments):
    command = [sys.executable, "-m", f"tests.wrappers.{program}", *arguments]
    root = pathlib.Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_torchs_operators_in_every_form_and_dtype():
    report = report_of("operator_sweep")
    assert report["failures"] == [] and report["compared"] > 5000


@pytest.mark.parametrize("kind", ["transparent", "encoded"])
def test_torchs_modules_in_training_eval_and_inference(kind):
    report = report_of("module_sweep", kind, "2")
    assert report["failures"] == [] and report["compared"] > 500


test_transparent_passes_every_check = sk.check_suite(KINDS["transparent"], isolate=False)
test_encoded_passes_every_check = sk.check_suite(KINDS["encoded"], isolate=False)
