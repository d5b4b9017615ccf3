"""What runs on a device other than the CPU.

Files that import `tests.device` always run. In the tables, a file is a glob under `tests/`, and a
test is a glob over `file::name`, with or without its `[parameters]`.
"""

from fnmatch import fnmatchcase

# These files name no device, and run under `DefaultDevice`.
SENSITIVE = [
    "core/test_memory.py",
    "devices/test_default_device.py",
    "flat/test_*.py",
    "lifecycle/test_*.py",
    "linalg/test_*.py",
    "models/test_annotate.py",
    "models/test_expose.py",
    "models/test_preserve.py",
    "models/test_survival.py",
    "models/test_wrap.py",
    "modes/interop/test_checkpoint.py",
    "modes/test_*.py",
    "parameters/test_copying.py",
    "parameters/test_parameter.py",
    "parameters/test_training.py",
    "serialization/test_checkpoints.py",
    "serialization/test_manifest.py",
    "test_composition.py",
    "training/test_*.py",
    "wrappers/dispatch/test_*.py",
    "wrappers/encoded/test_*.py",
    "wrappers/test_gradients.py",
    "wrappers/test_protocol.py",
    "wrappers/test_training.py",
    "wrappers/test_transparent.py",
]

# Tests of those files that are skipped, by reason.
CPU_ONLY = {}

# TEMPORARY: faults of the package, expected to fail until they are mended.
KNOWN_FAULTS = {}


def is_sensitive(file):
    return any(fnmatchcase(file, pattern) for pattern in SENSITIVE)


def reason_in(table, test):
    """The reason under which the table lists the test, or None."""
    names = (test, test.partition("[")[0])
    for reason, patterns in table.items():
        if any(fnmatchcase(n, p.replace("[", "[[]")) for p in patterns for n in names):
            return reason
    return None
