"""Other libraries whose import needs care."""

import importlib
import sys


def _import_without(name, hidden):
    before = sys.modules.get(hidden)
    sys.modules[hidden] = None
    try:
        return importlib.import_module(name)
    finally:
        del sys.modules[hidden]
        if before is not None:
            sys.modules[hidden] = before


# If it finds the `kernels` package, it downloads a kernel while it is imported.
bitsandbytes = _import_without("bitsandbytes", hidden="kernels")
