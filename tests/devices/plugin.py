"""The part of pytest that is loaded for a run on a device other than the CPU."""

import contextlib
import functools
import re
from pathlib import Path

import pytest

from tests.device import DEVICE, HANDLES, NAME
from tests.devices import selection
from tests.devices.default_device import DefaultDevice

TESTS = Path(__file__).parents[1]
# A run on a GPU needs only these, so the lack of any other library is a reason to skip.
REQUIRED = {"hypothesis", "pytest", "subclasskit", "tests", "torch"}


@functools.cache
def _names_its_device(path):
    if selection.is_listed(selection.NAMING_THEIR_DEVICE, path.relative_to(TESTS).as_posix()):
        return True
    return bool(re.search(r"^from tests(\.device import| import device\b)", path.read_text(), re.M))


def _placement(path):
    """A file that is listed by its full name keeps the default device whatever it imports."""
    listed = path.relative_to(TESTS).as_posix() in selection.SENSITIVE
    return (
        DefaultDevice(DEVICE) if listed or not _names_its_device(path) else contextlib.nullcontext()
    )


def _missing_library(error):
    while error is not None:
        if isinstance(error, ModuleNotFoundError) and error.name:
            return None if error.name.partition(".")[0] in REQUIRED else error.name
        error = error.__cause__
    return None


@contextlib.contextmanager
def _skipping_without_libraries():
    try:
        yield
    except Exception as error:
        if name := _missing_library(error):
            pytest.skip(f"needs {name}", allow_module_level=True)
        raise


class _Module(pytest.Module):
    def collect(self):
        with _skipping_without_libraries(), _placement(self.path):
            return super().collect()


def pytest_report_header():
    return f"device: {DEVICE}"


def pytest_ignore_collect(collection_path):
    # pytest does not ask about a file that the command line names, so any file can be tried.
    if collection_path.match("test_*.py") and collection_path.is_relative_to(TESTS):
        file = collection_path.relative_to(TESTS).as_posix()
        if not selection.is_listed(selection.SENSITIVE, file) and not _names_its_device(
            collection_path
        ):
            return True
    return None


def pytest_pycollect_makemodule(module_path, parent):
    return _Module.from_parent(parent, path=module_path)


def pytest_collection_modifyitems(items):
    skipped = selection.CPU_ONLY | (selection.NOT_ON_SECOND if DEVICE.type == "second" else {})
    skipped |= selection.NOT_WITH_HANDLES if HANDLES else {}
    for item in items:
        test = item.nodeid.removeprefix("tests/")
        if reason := selection.reason_in(skipped, test):
            item.add_marker(pytest.mark.skip(reason=f"not on {NAME}: {reason}"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    with _skipping_without_libraries(), _placement(item.path):
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    with _skipping_without_libraries(), _placement(item.path):
        return (yield)
