"""Private torch names stay in `_compat/`, so that a new torch is met in one place."""

import ast
import re

import pytest
import torch
from torch import nn

from .sources import TREES

OTHERS = {path: tree for path, tree in TREES.items() if not path.startswith("_compat/")}
COMPAT = [tree for path, tree in TREES.items() if path not in OTHERS]
# Named tuples and `os._exit`.
PYTHONS = {"_asdict", "_field_defaults", "_fields", "_make", "_replace", "_exit"}
SAMPLES = [
    nn.Parameter(torch.ones(1)),
    nn.Linear(1, 1),
    torch.optim.Optimizer,
    torch.ops.aten.add.Tensor,
    torch.ones(1).untyped_storage(),
]
ON_TORCH_OBJECTS = {name for sample in SAMPLES for name in dir(sample)}


def is_private(name):
    return re.fullmatch(r"_[A-Za-z]\w*", name) is not None


def attributes_defined(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.attr
        elif isinstance(node, ast.ClassDef):
            for member in node.body:
                if isinstance(member, ast.FunctionDef):
                    yield member.name
                elif isinstance(member, ast.AnnAssign):
                    yield ast.unparse(member.target)
                elif isinstance(member, ast.Assign):
                    yield from map(ast.unparse, member.targets)


OURS = {name for tree in OTHERS.values() for name in attributes_defined(tree)} - ON_TORCH_OBJECTS


def is_foreign(name):
    """Types are not known here, so a private attribute is torch's unless the package defines it."""
    return is_private(name) and not name.startswith("_sk_") and name not in OURS | PYTHONS


def is_private_path(dotted):
    top, *below = dotted.split(".")
    return top == "torch" and any(map(is_private, below))


def uses_private_name(node):
    match node:
        case ast.Import(names=names):
            return any(is_private_path(alias.name) for alias in names)
        case ast.ImportFrom(module=module, names=names, level=0):
            return any(is_private_path(f"{module}.{alias.name}") for alias in names)
        case ast.Attribute(value=value, attr=name) if is_private(name):
            owner = ast.unparse(value)
            # An operator's name is what dispatch hands us, and an override has to call its base.
            if owner in ("aten", "super()") or owner.startswith("torch.ops."):
                return False
            return is_foreign(name) or is_private_path(f"{owner}.{name}")
        case ast.Call(
            func=ast.Name(id="getattr" | "hasattr" | "setattr" | "delattr"),
            args=[_, ast.Constant(value=str(name)), *_],
        ):
            return is_foreign(name)
        case ast.Constant(value=str(text)):
            is_attribute = is_private(text) and text in ON_TORCH_OBJECTS
            return is_private_path(text) or (is_attribute and not hasattr(torch.ops.aten, text))
    return False


def private_uses(path, tree):
    methods = {f"self.{n.name}" for n in ast.walk(tree) if isinstance(n, ast.FunctionDef)}
    nodes = [n for n in ast.walk(tree) if uses_private_name(n) and ast.unparse(n) not in methods]
    return [f"{path}:{node.lineno} {ast.unparse(node)}" for node in nodes]


def test_private_torch_names_stay_in_compat():
    uses = [use for path, tree in OTHERS.items() for use in private_uses(path, tree)]
    assert not uses, "\n".join(uses)


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch.utils import _pytree",
        "def f():\n    from torch._subclasses.fake_tensor import is_fake",
        "torch._C.DisableTorchFunction()",
        "tensor._version",
        "self._parameters = {}",
        "ddp._check_reducer_finalized()",
        "getattr(scaler, '_growth_tracker', None)",
        "vars(module)['_buffers']",
        "sys.modules['torch._dynamo']",
    ],
)
def test_a_private_name_is_found(source):
    assert len(private_uses("sample.py", ast.parse(source))) == 1


def test_nothing_in_compat_is_unused():
    statements = [statement for tree in COMPAT for statement in tree.body]
    defined = {node.name for node in statements if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    defined |= {
        node.id
        for statement in statements
        if isinstance(statement, ast.Assign | ast.AnnAssign)
        for node in ast.walk(statement)
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    }
    used = set()
    for node in (node for tree in TREES.values() for node in ast.walk(tree)):
        match node:
            case ast.Attribute(attr=name) | ast.Name(id=name, ctx=ast.Load()):
                used.add(name)
    assert defined - used == set()


FRAMES = r"_getframe|currentframe|walk_stack|inspect\.stack|tb_frame|\bf_(back|code|globals|locals)"


def files_that_match(pattern, trees):
    return {path for path, tree in trees.items() if re.search(pattern, ast.unparse(tree))}


def test_frames_and_bytecode_are_read_in_one_file():
    assert files_that_match(rf"{FRAMES}|import dis\b", TREES) == {"_compat/callers.py"}


def test_the_heap_is_searched_only_in_compat():
    assert files_that_match(r"get_objects|get_referrers", OTHERS) == set()
