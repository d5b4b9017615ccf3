"""The device under test, which `pytest --device` chooses: cpu, second, second-handles or cuda.

A test file that imports from here is part of every device run, and names `DEVICE` itself: a tensor
made without a device is on the CPU. `tests/devices/selection.py` lists the other files that run.
"""

import collections
import contextlib
import os
import warnings

import pytest
import torch

from tests.devices import backend

# conftest.py sets the variable, so that a test's child process gets the same device.
NAME = os.environ.get("SUBCLASSKIT_TEST_DEVICE", "cpu")
HANDLES = NAME == "second-handles"

if NAME.startswith("second"):
    DEVICE = backend.install(handles=HANDLES)
else:
    DEVICE = torch.device("cuda", 0) if NAME == "cuda" else torch.device("cpu")

_count = torch.get_device_module(DEVICE).device_count()
OTHER_DEVICE = torch.device(DEVICE.type, 1) if _count > 1 else None

needs_accelerator = pytest.mark.skipif(NAME == "cpu", reason="needs --device second or cuda")
needs_second = pytest.mark.skipif(DEVICE.type != "second", reason="needs --device second")
needs_handles = pytest.mark.skipif(not HANDLES, reason="needs --device second-handles")
needs_cuda = pytest.mark.skipif(NAME != "cuda", reason="needs --device cuda")
needs_two_devices = pytest.mark.skipif(OTHER_DEVICE is None, reason="needs two devices")


@contextlib.contextmanager
def host_syncs():
    """Counts the waits for the device by `(line, cause)`. Read the counter after the block."""
    if DEVICE.type == "cpu":
        pytest.skip("the CPU has no waits to count")
    with backend.host_syncs() if DEVICE.type == "second" else _cuda_syncs() as seen:
        yield seen


@contextlib.contextmanager
def _cuda_syncs():
    seen = collections.Counter()
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield seen
        finally:
            torch.cuda.set_sync_debug_mode(before)
    for warning in caught:
        if "called a synchronizing CUDA operation" in str(warning.message):
            seen[f"{warning.filename}:{warning.lineno}", "synchronize"] += 1
