import json
import multiprocessing
import pathlib
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest

import subclasskit as sk
from tests.wrappers import operator_sweep
from tests.wrappers.kinds import KINDS


def report_of(program, *arguments):
    command = [sys.executable, "-m", f"tests.wrappers.{program}", *arguments]
    root = pathlib.Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def worker():
    """One process for all sweeps: importing the database is slow and changes global settings."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool


def sweep_id(sweep):
    return "-".join(str(part).removeprefix("torch.") for part in sweep[:-1])


@pytest.mark.parametrize("sweep", operator_sweep.SWEEPS, ids=sweep_id)
def test_torchs_operators(worker, sweep):
    *options, at_least = sweep
    ran, failures = worker.submit(operator_sweep.run, *options).result()
    assert failures == []
    assert ran >= at_least


@pytest.mark.parametrize("kind", ["transparent", "encoded"])
def test_torchs_modules_in_training_eval_and_inference(kind):
    report = report_of("module_sweep", kind, "2")
    assert report["failures"] == [] and report["compared"] > 500


test_transparent_passes_every_check = sk.check_suite(KINDS["transparent"], isolate=False)
test_encoded_passes_every_check = sk.check_suite(KINDS["encoded"], isolate=False)
