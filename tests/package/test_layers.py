"""Imports point one way, those inside functions and under `TYPE_CHECKING` included."""

import ast
import graphlib
import importlib.util
from collections import defaultdict

import pytest

import subclasskit as sk

from .sources import TREES

TOOLS = {"flat", "linalg", "training", "testing", "codegen"}
LAYERS = [
    {"errors"},
    {"_compat"},
    {"_core"},
    {"parameters"},
    {"wrappers"},
    {"modes"},
    {"models"},
    {"serialization"},
    TOOLS,
    {"_aliases"},
    {"__init__", "__main__"},
    {"formats"},
    {"hf"},
]
DEPTH = {part: depth for depth, parts in enumerate(LAYERS) for part in parts}
BESIDE_THE_PACKAGE = {"recipes", "benchmarks", "tests"}
# The one exception. It is made only for a transformers model, which has to be savable at once.
UPWARDS = ("models/integrations.py", "subclasskit.hf")
IMPORTERS = ("import_module", "__import__")


def module_of(path):
    return tuple(path.removesuffix(".py").split("/"))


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
    source = module_of(path)
    target = below[0] if below and below[0] in DEPTH else "__init__"
    if "interop" in below and "interop" not in source and source != (target, "__init__"):
        return False
    if target == source[0]:
        return True
    if (path, name) == UPWARDS:
        return True
    if source[0] == "formats":
        return not below or below[0] in sk.__all__
    if source[0] in TOOLS and DEPTH[target] > DEPTH["_core"] and below[-1] not in sk.__all__:
        return False
    return DEPTH[target] < DEPTH[source[0]]


def wrong_imports(path, tree):
    names = imported_names(path, tree)
    return [f"{path}:{line} imports {name}" for line, name in names if not is_allowed(path, name)]


def cycle_among(trees):
    """A cycle among the files and folders of one folder, or None. A folder counts as one node."""
    modules = {module_of(path) for path in trees}
    graph = defaultdict(set)
    for path, tree in trees.items():
        source = module_of(path)
        for _, name in imported_names(path, tree):
            top, *parts = name.split(".")
            prefixes = [tuple(parts[:n]) for n in range(len(parts), -1, -1)]
            found = [m for prefix in prefixes for m in (prefix, (*prefix, "__init__"))]
            target = next((m for m in found if m in modules), source)
            if top == "subclasskit" and target != source and (path, name) != UPWARDS:
                fork = next(i for i, part in enumerate(source) if part != target[i]) + 1
                graph["/".join(source[:fork])].add("/".join(target[:fork]))
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def test_every_file_has_a_layer():
    assert {module_of(path)[0] for path in TREES} <= DEPTH.keys()


def test_a_layer_imports_only_from_those_before_it():
    faults = [fault for path, tree in TREES.items() for fault in wrong_imports(path, tree)]
    assert not faults, "\n".join(faults)


def test_the_files_of_each_package_have_an_order():
    assert cycle_among(TREES) is None


@pytest.mark.parametrize(
    ("path", "source"),
    [
        ("_core/fields.py", "from ..wrappers import tensor"),
        ("errors.py", "from . import _compat"),
        ("wrappers/tensor.py", "def f():\n    from ..models.annotate import annotate"),
        ("wrappers/tensor.py", "if TYPE_CHECKING:\n    from .. import modes"),
        ("wrappers/tensor.py", "from .interop import fsdp"),
        ("flat/buffer.py", "import subclasskit.training.state"),
        ("flat/buffer.py", "from ..wrappers import is_wrapper"),
        ("testing/checks/views.py", "from ... import annotate"),
        ("models/wrap.py", "import subclasskit as sk"),
        ("models/wrap.py", "importlib.import_module('..flat', __package__)"),
        ("formats/int8.py", "from .._core import fields"),
        ("__init__.py", "from . import formats"),
        ("__main__.py", "from recipes import units"),
    ],
)
def test_a_wrong_import_is_found(path, source):
    assert len(wrong_imports(path, ast.parse(source))) == 1


@pytest.mark.parametrize(
    "sources",
    [
        {"p/a.py": "from . import b", "p/b.py": "if TYPE_CHECKING:\n    from .a import A"},
        {"p/a.py": "from .d.x import X", "p/d/x.py": "", "p/d/y.py": "from ..a import A"},
    ],
)
def test_a_cycle_is_found(sources):
    assert cycle_among({path: ast.parse(text) for path, text in sources.items()})
