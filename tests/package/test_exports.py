"""What `import subclasskit` gives, and what it loads."""

import importlib
import inspect
import pkgutil
import subprocess
import sys

import pytest

import subclasskit as sk
from subclasskit._aliases import MOVED

from .sources import ROOT


def test_all_lists_every_public_name():
    public = [name for name, value in vars(sk).items() if not inspect.ismodule(value)]
    assert sorted(sk.__all__) == sorted(name for name in public if not name.startswith("_"))


def test_no_module_shares_a_name_with_an_export():
    # Importing such a module would replace the export.
    names = {module.name for module in pkgutil.iter_modules(sk.__path__)}
    assert names & set(sk.__all__) == set()


def test_every_export_has_a_docstring():
    assert [name for name in sk.__all__ if not getattr(sk, name).__doc__] == []


def test_every_exported_error_has_the_one_base():
    classes = [value for value in vars(sk).values() if isinstance(value, type)]
    errors = [cls for cls in classes if issubclass(cls, Exception) and not issubclass(cls, Warning)]
    assert len(errors) > 1 and all(issubclass(cls, sk.SubclassError) for cls in errors)


def test_importing_loads_neither_dynamo_nor_dtensor_nor_an_extra():
    # torch itself loads numpy and tqdm where it finds them.
    script = (
        "import sys, torch; before = set(sys.modules); import subclasskit; "
        "print(*before); print(*sys.modules.keys() - before)"
    )
    output = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    before, added = (set(line.split()) for line in output.splitlines()[-2:])
    assert "subclasskit" in added
    assert {"torch._dynamo", "torch.distributed.tensor"} & (before | added) == set()
    required = {"subclasskit", "torch", "typing_extensions", *sys.stdlib_module_names}
    assert {name.split(".")[0] for name in added} - required == set()


UNTOUCHED = """
import gc, sys, torch
from torch.nn.modules import module
optimizer = sys.modules["torch.optim.optimizer"]
def state():
    tables = (v for m in (module, optimizer) for k, v in vars(m).items() if "_global_" in k)
    hooks = [dict(table) for table in tables if isinstance(table, dict)]
    return list(sys.meta_path), hooks, gc.get_threshold(), gc.get_freeze_count()
before = state()
gc.disable = gc.enable = gc.freeze = gc.collect = None
import subclasskit
assert state() == before
"""


def test_importing_adds_no_import_hook_or_global_hook_and_leaves_the_collector_alone():
    subprocess.run([sys.executable, "-c", UNTOUCHED], cwd=ROOT, check=True)


@pytest.mark.parametrize("old", MOVED)
def test_a_moved_module_stays_importable(old):
    module = importlib.import_module(f"subclasskit.{old}")
    assert all(callable(getattr(module, name)) for name in MOVED[old])
    assert not hasattr(module, "never_existed")


def test_a_bad_argument_is_a_value_error():
    with pytest.raises(ValueError, match=r"sk\.manifest") as raised:
        sk.manifest("not a model")
    assert isinstance(raised.value, sk.ArgumentError)
