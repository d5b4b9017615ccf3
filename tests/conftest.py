import os

import pytest
import torch
from hypothesis import HealthCheck, settings

# Two test processes share two cores, and so do the processes that they start.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
torch.set_num_threads(1)
# Autograd counts the devices at its first backward. After a fake tensor, a CUDA build would find
# one that is not there, and the tests of forked workers would depend on their order.
torch.ones((), requires_grad=True).neg().backward()

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=50,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
