import importlib
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.devices import backend

# The test processes share two cores, and so do the processes that they start.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
torch.set_num_threads(1)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=50,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        default="cpu",
        choices=["cpu", "second", "second-handles", "cuda"],
        help="run the device-sensitive tests on this device (default: every test, on the CPU)",
    )


def pytest_configure(config):
    name = os.environ["SUBCLASSKIT_TEST_DEVICE"] = config.getoption("device")
    if name == "cuda" and not torch.cuda.is_available():
        raise pytest.UsageError("--device cuda: torch finds no CUDA device")
    try:
        device = importlib.import_module("tests.device")
    except backend.NoCompiler as error:
        if os.environ.get("REQUIRE_SECOND_DEVICE"):
            raise pytest.UsageError(f"--device {name}: {error}") from error
        pytest.exit(f"--device {name} is skipped: {error}", returncode=0)
    if name != device.NAME:
        raise pytest.UsageError("tests.device was imported before --device was read")
    if name != "cpu":
        config.pluginmanager.import_plugin("tests.devices.plugin")
    if name == "cuda":
        # Tests compare within float32's tolerance, and some compare two runs bit for bit.
        torch.backends.cudnn.allow_tf32 = False
        torch.backends.cudnn.deterministic = True
    # Autograd counts the devices at its first backward. After a fake tensor, a CUDA build would
    # find one that is not there, and the tests of forked workers would depend on their order.
    torch.ones((), requires_grad=True).neg().backward()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
