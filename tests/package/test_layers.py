"""Imports point one way, those inside functions included."""

import ast
import importlib.util

import pytest

from .sources import TREES

LAYERS = [
    {"errors", "_torch"},
    {"fields", "registry", "operators", "rules"},
    {"parameters", "wrappers", "modes"},
    {"models"},
    {"flat", "linalg", "training", "testing"},
    {"__init__", "__main__"},
]
DEPTH = {part: depth for depth, parts in enumerate(LAYERS) for part in parts}
# Who may import a sibling of its own layer, and which.
SIBLINGS = {("rules.py", "operators"), ("modes/wrapping.py", "wrappers")}
BESIDE_THE_PACKAGE = {"recipes", "benchmarks", "tests"}
IMPORTERS = ("import_module", "__import__")


def part_of(path):
    return path.split("/")[0].removesuffix(".py")


def imported_names(path, tree):
    """The line and absolute dotted name of everything that the file imports."""
    package = ".".join(["subclasskit", *path.split("/")[:-1]])
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from ((node.lineno, f"{base}.{alias.name}") for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(IMPORTERS):
            for name in (arg.value for arg in node.args[:1] if isinstance(arg, ast.Constant)):
                yield node.lineno, importlib.util.resolve_name(name, package)


def is_allowed(path, name):
    top, *below = name.split(".")
    if top != "subclasskit":
        return top not in BESIDE_THE_PACKAGE
    source = part_of(path)
    target = below[0] if below and below[0] in DEPTH else "__init__"
    return target == source or DEPTH[target] < DEPTH[source] or (path, target) in SIBLINGS


def wrong_imports(path, tree):
    names = imported_names(path, tree)
    return [f"{path}:{line} imports {name}" for line, name in names if not is_allowed(path, name)]


def test_every_file_has_a_layer():
    assert {part_of(path) for path in TREES} == DEPTH.keys()


def test_a_layer_imports_only_from_those_before_it():
    faults = [fault for path, tree in TREES.items() for fault in wrong_imports(path, tree)]
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize(
    ("path", "source"),
    [
        ("fields.py", "from .wrappers import tensor"),
        ("errors.py", "from . import _torch"),
        ("wrappers/base.py", "def f():\n    from ..models.annotating import annotate"),
        ("wrappers/base.py", "if TYPE_CHECKING:\n    from .. import parameters"),
        ("modes/base.py", "from ..wrappers import Wrapper"),
        ("flat/buffer.py", "import subclasskit.training.state"),
        ("testing/checks/views.py", "from ... import annotate"),
        ("models/files.py", "import subclasskit as sk"),
        ("models/files.py", "importlib.import_module('..flat', __package__)"),
        ("__main__.py", "from recipes import units"),
    ],
)
def test_a_wrong_import_is_found(path, source):
    assert len(wrong_imports(path, ast.parse(source))) == 1
