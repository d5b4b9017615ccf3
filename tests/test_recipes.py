"""Every recipe runs, gives its figures, uses only public names, and has wrappers that conform."""

import ast
import contextlib
import importlib
import json
import os
import re
import subprocess
import sys
import types
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import subclasskit as sk
from subclasskit import formats

ROOT = Path(__file__).parent.parent
RECIPES = sorted(path.stem for path in (ROOT / "recipes").glob("*.py"))
# It needs a launcher and several processes, and is run by tests/distributed.
LAUNCHED = ["sharded_training"]
FORMATS = [f"subclasskit.formats.{name}" for name in formats.__all__]
ENCODE_CONFIG = "subclasskit.hf.EncodeConfig"
NUMBER = r"[-+]?\d[\d,]*(?:\.\d+)?(?:e[-+]\d+)?"


def recipe(name):
    return importlib.import_module(f"recipes.{name}")


def syntax_of(name):
    return ast.parse((ROOT / "recipes" / f"{name}.py").read_text("utf-8"))


@pytest.fixture(autouse=True)
def _outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


# ------------------------------------------------------------------------------------ running them


def row(output, label):
    """The numbers after `label`, on the line that starts with it."""
    found = re.search(rf"^ *{re.escape(label)}(?= |:)(.*)", output, re.MULTILINE)
    assert found, f"no line starts with {label!r}"
    return [float(number.replace(",", "")) for number in re.findall(NUMBER, found[1])]


def quickstart_figures(output):
    first, last = row(output, "1"), row(output, str(recipe("quickstart").STEPS))
    assert last[0] == pytest.approx(last[1], abs=2e-4) and last[0] < 0.6 * first[0]
    assert "Pruned_NoDecay_Sharded" in output and "is 50% zeros" in output
    assert row(output, "The modes saw")[0] > 10_000


def compress_gpt2_figures(output):
    (size_before, before), (size_after, after) = row(output, "float32"), row(output, "Int8")
    assert size_before / size_after >= 3.5 and abs(after / before - 1) <= 0.05


def custom_format_figures(output):
    assert Path("custom_format.png").read_bytes().startswith(b"\x89PNG")
    rows = [row(output, name) for name in ("Ternary", "Int4", "Int8")]
    bits, errors, _ = zip(*rows, strict=True)
    assert bits == (2.5, 5.2, 8.0) and 0.5 > errors[0] > errors[1] > errors[2] > 0


def qlora_figures(output):
    stored, dense = row(output, "The blocks take")
    assert dense / stored > 5.5 and "LoRA over Int4" in output
    assert row(output, "saved and reloaded")[0] < row(output, "float32")[0] - 0.1


def finetune_llm_figures(output):
    dense, encoded, tuned = (row(output, name) for name in ("float32", "Int4", "tuned"))
    assert dense[0] > 6 * encoded[0] and max(encoded[1], tuned[1]) < dense[0]
    assert tuned[2] < encoded[2] < 1.4 * dense[2]


def pruning_figures(output):
    assert {row(output, name)[0] for name in recipe("pruning").OPTIMIZERS} == {80}


def block_diagonal_figures(output):
    size, accuracy, _ = row(output, "dense")
    for name in ("FlexiLinear", "BlockDiagonal"):
        assert row(output, name)[0] < size / 15 and row(output, name)[1] > max(90, accuracy - 3)


def maml_figures(output):
    adapted = row(output, "meta-learned weights, after")[1]
    assert adapted < row(output, "meta-learned weights, as they are")[0]
    assert adapted < row(output, "random weights, after")[1]


def read_only_figures(output):
    lines = (ROOT / "recipes/read_only.py").read_text("utf-8").splitlines()
    assert lines[int(re.search(r"read_only.py:(\d+)", output)[1]) - 1].strip() == "out += x"
    assert "aten.add_.Tensor" in output


def precision_audit_figures(output):
    assert Path("precision_audit.png").read_bytes().startswith(b"\x89PNG")
    assert row(output, "Sequential.norm (forward)")[1] > 0
    assert row(output, "Sequential.norm (backward)")[2] > 0


def profile_modules_figures(output):
    assert Path("profile_modules.png").read_bytes().startswith(b"\x89PNG")
    events = json.loads(Path("profile_modules.json").read_text())["traceEvents"]
    operators = [event for event in events if event["name"].startswith("aten.")]
    assert len(operators) == sum(map(int, re.findall(r"(\d+) operators", output))) > 0


def kv_cache_figures(output):
    for search in ("greedy", "3 beams"):
        dense, stored = row(output, search)
        assert dense / stored > 3.5


def interval_bounds_figures(output):
    accuracy, certified = row(output, "intervals")
    assert accuracy > 90 and certified > 75 and row(output, "points")[1] < 25


def master_weights_figures(output):
    (start,), (ours,) = row(output, "at the start"), row(output, "Mastered, resumed halfway")
    assert start - ours > 3 * (start - row(output, "plain torch, steps in bfloat16")[0]) > 0


def offload_figures(output):
    assert row(output, "OnDisk") == [0] and row(output, "plain")[0] > 3e6


def qat_figures(output):
    steps = [
        row(output, f"2 bits, {step}")[0] for step in ("only rounded", "calibrated", "trained")
    ]
    assert min(steps[1:]) > max(steps[0] + 2, row(output, "float32")[0] - 3)


def structured_layers_figures(output):
    assert (
        row(output, "separate groups   Blocks")[1]
        < 0.01
        < row(output, "Hadamard          Blocks")[1]
    )
    assert row(output, "Hadamard          Monarch")[1] < 0.01


FIGURES = {
    "block_diagonal": block_diagonal_figures,
    "compress_gpt2": compress_gpt2_figures,
    "custom_format": custom_format_figures,
    "finetune_llm": finetune_llm_figures,
    "interval_bounds": interval_bounds_figures,
    "kv_cache": kv_cache_figures,
    "maml": maml_figures,
    "master_weights": master_weights_figures,
    "offload": offload_figures,
    "precision_audit": precision_audit_figures,
    "profile_modules": profile_modules_figures,
    "pruning": pruning_figures,
    "qat": qat_figures,
    "qlora": qlora_figures,
    "quickstart": quickstart_figures,
    "read_only": read_only_figures,
    "structured_layers": structured_layers_figures,
}


def gallery():
    """The text of each recipe's section."""
    text = (ROOT / "recipes/README.md").read_text("utf-8")
    return dict(re.findall(r"^### \[(\w+)\]\(\1\.py\)\n(.*?)(?=^##|\Z)", text, re.M | re.S))


def without_numbers(text):
    return [" ".join(re.sub(NUMBER, "0", line).split()) for line in text.splitlines()]


@pytest.mark.parametrize("name", [name for name in RECIPES if name not in LAUNCHED])
def test_recipe_agrees_with_plain_torch_and_the_gallery(name, capsys):
    recipe(name).main()
    output, errors = capsys.readouterr()
    assert output.strip()
    assert "\r" not in output + errors, "a progress bar was drawn, and this is not a terminal"
    if name in FIGURES:
        FIGURES[name](output)
    shown = "".join(re.findall(r"^```text\n(.*?)^```", gallery()[name], re.M | re.S))
    # Numbers and generated text vary by machine, and the gallery leaves timings off its lines.
    quoted = [line for line in without_numbers(shown) if not line.startswith("It writes")]
    printed = without_numbers(output)
    assert [line for line in quoted if not any(p.startswith(line) for p in printed)] == []


def test_no_recipe_is_forgotten():
    assert sorted(gallery()) == RECIPES and set(FIGURES) <= set(RECIPES)
    launching = "".join(p.read_text("utf-8") for p in (ROOT / "tests/distributed").glob("*.py"))
    assert [name for name in LAUNCHED if name in RECIPES and name not in launching] == []


# ---------------------------------------------------------------------------------- reading them


@pytest.mark.parametrize("name", RECIPES)
def test_recipe_is_a_documented_script(name):
    tree = syntax_of(name)
    assert ast.get_docstring(tree) and name not in sys.stdlib_module_names
    ending = ast.unparse(tree.body[-1])
    assert ending.startswith("if __name__ == '__main__':") and "main(" in ending


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def private_names(tree):
    def is_private(name):
        # A named tuple's methods are public in spite of their underscore.
        return name.startswith("_") and not name.endswith("__") and name != "_replace"

    for path in imports(tree):
        is_inside = path.startswith("subclasskit.") and path not in (*FORMATS, ENCODE_CONFIG)
        if is_inside or any(map(is_private, path.split("."))):
            yield path
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            on_the_package = ast.unparse(node.value) in ("sk", "subclasskit")
            if is_private(node.attr) or (on_the_package and not is_exported(node.attr)):
                yield node.attr
        elif isinstance(node, ast.FunctionDef | ast.Constant):
            name = str(node.name if isinstance(node, ast.FunctionDef) else node.value)
            if name.startswith(("_sk_", "__torch_", "__tensor_")):
                yield name


def is_exported(name):
    return hasattr(sk, name) and not isinstance(getattr(sk, name), types.ModuleType)


@pytest.mark.parametrize("name", RECIPES)
def test_recipe_uses_no_private_name(name):
    assert list(private_names(syntax_of(name))) == []


@pytest.mark.parametrize(
    "source",
    [
        "op._schema",
        "import torch.utils._pytree",
        "from torch import _C",
        "from subclasskit.wrappers import wrapper_state",
        "from subclasskit.hf import loading",
        "sk.wrappers",
        "getattr(t, '_sk_spec')",
        "def __torch_dispatch__(): pass",
    ],
)
def test_private_names_are_found(source):
    assert list(private_names(ast.parse(source)))


# --------------------------------------------------------------------------------- their wrappers


def case_names(**by_check):
    return [f"{check}.{case}" for check, cases in by_check.items() for case in cases.split()]


WRITING = case_names(
    writes="mul add zero copy_plain setitem out foreach through_slice through_transpose "
    "through_view through_detach through_data inference_mode returns_self",
    optimizers="sgd sgd_foreach adam adam_foreach adamw_fused",
    saving="load_plain",
    compile="write",
)
COPYING_FIELDS = case_names(
    writes="copy_subclass view_sees_base seen_by_autograd", saving="load_subclass"
)


def low_rank(module, dense):
    left, right = dense[:, :2] / 2, dense[:2] / 2
    return module.LoRA(dense - left @ right, left, right)


def on_disk(module, dense):
    path = f"{len(os.listdir())}.safetensors"
    module.save_file({"weight": dense.detach().contiguous()}, path)
    return module.OnDisk(path, "weight", tuple(dense.shape), dense.dtype)


STRUCTURED_WITHOUT_ENCODE = {
    "structured": True,
    "expected_raises": dict.fromkeys(WRITING, "it has no encode"),
}
# For each class: how to make one from its module and a dense tensor, and the options of sk.check.
CASES = {
    "compress_gpt2.Int8": (lambda m, t: m.Int8.encode(t), {"tolerance": 0.01}),
    "custom_format.Ternary": (
        lambda m, t: m.Ternary.encode(t),
        {"tolerance": 0.7, "shape": (16, 64)},
    ),
    "custom_parameter.Tagged": (lambda m, t: m.Tagged(t, "owner"), {}),
    "finetune_llm.LoRA": (
        low_rank,
        {"expected_raises": dict.fromkeys(WRITING, "it has no encode")},
    ),
    "dual_numbers.Dual": (lambda m, t: m.Dual.lift(t), {"checks": "companions"}),
    "interval_bounds.Interval": (lambda m, t: m.Interval.lift(t), {"checks": "companions"}),
    "module_autograd.Node": (lambda m, t: m.Node(t, "module", 1, 2), {}),
    "offload.OnDisk": (
        on_disk,
        {"expected_raises": dict.fromkeys(WRITING + COPYING_FIELDS, "it has no encode")},
    ),
    "pruning.Pruned": (lambda m, t: m.by_magnitude(t), {"structured": True}),
    "qat.Int2": (lambda m, t: m.Int2.encode(t), {"tolerance": 0.7, "shape": (16, 64)}),
    "qlora.LoRA": (low_rank, {"expected_raises": dict.fromkeys(WRITING, "it has no encode")}),
    "quickstart.Pruned": (lambda m, t: m.Pruned(t, m.larger_half(t)), {"structured": True}),
    "read_only.ReadOnly": (
        lambda m, t: m.ReadOnly(t),
        {"expected_raises": dict.fromkeys(WRITING + COPYING_FIELDS, "it is read-only")},
    ),
    "structured_layers.Blocks": (
        lambda m, t: m.Blocks([t[None, :8, :32].clone(), t[None, 8:, 32:].clone()]),
        {"shape": (16, 64), **STRUCTURED_WITHOUT_ENCODE},
    ),
    "structured_layers.Monarch": (
        lambda m, t: m.Monarch.nearest(t[:, :16]),
        {"shape": (16, 16), **STRUCTURED_WITHOUT_ENCODE},
    ),
    "units.Quantity": (lambda m, t: m.Quantity(t), {}),
}


def test_every_wrapper_has_a_case():
    defined = {
        f"{name}.{node.name}"
        for name in RECIPES
        for node in ast.walk(syntax_of(name))
        if isinstance(node, ast.ClassDef)
        and any(ast.unparse(line).startswith("sk.tensor") for line in node.decorator_list)
    }
    assert defined == set(CASES)


@pytest.mark.parametrize("case", CASES)
def test_wrapper_conforms(case):
    (make, options), (name, cls) = CASES[case], case.split(".")
    module = recipe(name)
    assert type(make(module, torch.randn(16, 64))) is getattr(module, cls)
    report = sk.check(lambda dense: make(module, dense), isolate=False, **options)
    assert report, report
    assert "skipped" not in [result.status for result in report.results]
    raised = {each.name for result in report for each in result.cases if each.status == "raises"}
    assert raised == set(options.get("expected_raises", ()))


def test_a_quantity_raises_exactly_where_a_length_meets_a_pure_number():
    units = recipe("units")
    mixing = case_names(
        operators="exp relu add_scalar clamp max norm softmax sort embedding equal add_plain "
        "plain_sub where linear_bias addmm",
        writes="add copy_plain setitem out copy_into_plain",
        autograd="conjugate",
        saving="load_plain into_plain",
        optimizers="sgd sgd_foreach adam adam_foreach adamw_fused",
    )
    report = sk.check(lambda t: units.Quantity(t, m=1), isolate=False)
    failed = {case.name: case.status for result in report for case in result.cases if case.failed}
    assert failed == dict.fromkeys(mixing, "raises")


@pytest.mark.parametrize(
    ("function", "unit"),
    [
        (lambda x, t: x * t, (0, 1, 1)),
        (lambda x, t: x / t**2, (0, 1, -2)),
        (lambda x, t: 2 / t, (0, 0, -1)),
        (lambda x, t: x @ t.T, (0, 1, 1)),
        (lambda x, t: F.linear(x[None], t), (0, 1, 1)),
        (lambda x, t: x.square().sum(1).sqrt(), (0, 1, 0)),
        (lambda x, t: torch.cat([x, -x])[1:].T.mean(0), (0, 1, 0)),
        (lambda x, t: x.clone().mul_(2).add_(x), (0, 1, 0)),
        (lambda x, t: x[x > x.mean()], (0, 1, 0)),
        (lambda x, t: (x / x.amax()).exp(), (0, 0, 0)),
    ],
)
def test_units_propagate(function, unit):
    units, (x, t) = recipe("units"), torch.rand(2, 3, 3) + 1
    result = function(units.Quantity(x, m=1), units.Quantity(t, s=1))
    assert units.unit_of(result) == unit
    torch.testing.assert_close(sk.materialize(result), function(x, t))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, t: x + t,
        lambda x, t: 1 - x,
        lambda x, t: torch.ones(3, 3) + x,
        lambda x, t: x == t,
        lambda x, t: torch.stack([x, x, t]),
        lambda x, t: x.mul_(t),
        lambda x, t: x.mul_(x),
        lambda x, t: x.copy_(t),
        lambda x, t: x.var(),
        lambda x, t: 2**x,
        lambda x, t: x // t,
        lambda x, t: torch.mul(x, x, out=x),
        lambda x, t: torch.linalg.inv(x),
    ],
)
def test_units_are_never_guessed(function):
    units, values = recipe("units"), torch.rand(3, 3)
    x, t = units.Quantity(values.clone(), m=1), units.Quantity(values.clone(), s=1)
    with pytest.raises(units.UnitError):
        function(x, t)
    assert torch.equal(x.magnitude, values)


@pytest.mark.parametrize(
    "write",
    [
        lambda t: t.T[1].zero_(),
        lambda t: t.detach().mul_(2),
        lambda t: t.data.fill_(1),
        lambda t: setattr(t, "data", torch.ones(3, 3)),
        lambda t: torch.add(t, 1, out=t),
        lambda t: t.copy_(type(t)(torch.ones(3, 3))),
        lambda t: nn.init.normal_(t),
        lambda t: F.relu(t, inplace=True),
    ],
)
def test_read_only_names_the_line_of_any_write(write):
    module, values = recipe("read_only"), torch.randn(3, 3)
    guarded, line = module.ReadOnly(values.clone()), write.__code__.co_firstlineno
    with pytest.raises(module.ReadOnlyError, match=f"test_recipes.py:{line} "):
        write(guarded)
    assert torch.equal(guarded, values)


def test_lora_forms_no_gradient_of_the_whole_matrix():
    qlora = recipe("qlora")
    base, x, bias = qlora.Int4.encode(torch.randn(24, 64)), torch.randn(5, 24), torch.randn(64)
    factors = [torch.randn(24, 2, requires_grad=True), torch.randn(2, 64, requires_grad=True)]
    shapes = []

    @sk.observer(ops=[torch.mm])
    def products(op, args, kwargs, out):
        shapes.append(out.shape)

    with products():
        ours = torch.autograd.grad(torch.addmm(bias, x, qlora.LoRA(base, *factors)).sum(), factors)
    dense = sk.materialize(base) + factors[0] @ factors[1]
    torch.testing.assert_close(ours, torch.autograd.grad((x @ dense).sum(), factors))
    assert shapes and base.shape not in shapes


@pytest.mark.parametrize(
    "function",
    [
        lambda x, c: 2 - x.t() * 3,
        lambda x, c: torch.sub(c, x[0], alpha=2) + x.sum(0),
        lambda x, c: torch.cat([x, c]).flip(0)[1:] @ -x,
        lambda x, c: 1 / (1 + x.exp()),
        lambda x, c: (x * 0) ** 0 + x**3,
        lambda x, c: F.pad(x, (1, 0), value=2.0).mul_(x.mean()),
    ],
)
def test_dual_numbers_equal_jvp(function):
    x, tangent, constant = torch.randn(3, 4, 4)
    out = function(recipe("dual_numbers").Dual(x, tangent), constant)
    expected = torch.func.jvp(lambda x: function(x, constant), (x,), (tangent,))
    torch.testing.assert_close((out.value, out.tangent), expected)


def test_offloaded_weights_are_not_held_for_backward(monkeypatch):
    module, read = recipe("offload"), []
    model, safe_open = module.make_model(), module.safe_open

    @contextlib.contextmanager
    def watched(path, framework):
        def get_tensor(key):
            weight = file.get_tensor(key)
            read.append(weakref.ref(weight.untyped_storage()))
            return weight

        with safe_open(path, framework) as file:
            yield types.SimpleNamespace(get_tensor=get_tensor)

    monkeypatch.setattr(module, "safe_open", watched)
    module.save_file(model.state_dict(), "model.safetensors")
    out = module.offload(model, "model.safetensors")(torch.randn(1, 2, 128, requires_grad=True))
    assert out.requires_grad and read and not any(storage() is not None for storage in read)


def test_a_checkpoint_for_another_model_is_not_sliced(tmp_path):
    module = recipe("sharded_loading")
    module.save_file(module.Attention(1).state_dict(), tmp_path / "whole")
    with pytest.raises(ValueError, match=r"4 ranks need a \[256, 64\] tensor, not \[128, 64\]"):
        module.load_shard(module.Attention(2), tmp_path / "whole", 0, 4)


# ---------------------------------------------------------------------------------- the NaN guard


def test_nan_guard_reads_one_value_a_step_and_passes_infinities_of_both_signs():
    reads, x = [], torch.tensor([1.0, -1.0], requires_grad=True)
    read = torch.ops.aten._local_scalar_dense
    counting = sk.observer(lambda op, args, kwargs, out: reads.append(op), ops=[read])
    with counting(), recipe("nan_guard").nan_guard():
        x.sin().exp().sum().backward()
        x.detach() / 0
    assert len(reads) == 1


def test_nan_guard_sees_an_optimizers_writes():
    weight = torch.ones(2, requires_grad=True)
    weight.grad = torch.tensor([1, torch.inf])
    with pytest.raises(FloatingPointError, match=r"_foreach_addcdiv_\S* made a NaN"):  # noqa: SIM117
        with recipe("nan_guard").nan_guard():
            torch.optim.AdamW([weight], foreach=True).step()


def test_the_quickstarts_guard_names_the_first_operator():
    demo = recipe("quickstart")
    with demo.nan_guard() as guard:
        torch.tensor(-1.0).log().exp()
    with pytest.raises(FloatingPointError, match=r"aten\.log\.default made a NaN"):
        demo.stop_at_nan(guard)


# --------------------------------------------------------------------------------- the quickstart

TEXT = "Le cœur a ses raisons\nque la raison ne connaît point.\n"


@pytest.fixture
def quickstart(monkeypatch):
    monkeypatch.setattr(recipe("quickstart"), "STEPS", 5)
    return recipe("quickstart")


def test_quickstart_needs_only_the_demo_extra():
    packages = {path.partition(".")[0] for path in imports(syntax_of("quickstart"))}
    assert packages - sys.stdlib_module_names == {"subclasskit", "torch", "tqdm"}


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_quickstart_reads_the_same_text_however_it_is_saved(quickstart, encoding, ending):
    Path("text").write_text(TEXT, encoding, newline=ending)
    assert quickstart.read_text("text") == TEXT


@pytest.mark.parametrize(
    "text",
    [TEXT, "a" * 33, "".join(map(chr, range(0x4E00, 0x6000)))],
    ids=["french", "shortest", "chinese"],
)
def test_quickstart_trains_on_a_file(quickstart, text, capsys):
    Path("my text").write_text(text, "utf-8")
    quickstart.main("my text")
    output = capsys.readouterr().out
    assert row(output, "Training on") == [len(text), len(set(text))]
    assert ("commonest" in output) == (len(set(text)) > quickstart.MOST_LETTERS)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "has 0 characters"),
        (b"a" * 32, "at least 33"),
        (TEXT.encode("cp1252"), "not UTF-8"),
        (TEXT.encode("utf-16"), "not UTF-8"),
        (("a" * 40).encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_quickstart_says_what_is_wrong_with_a_file(quickstart, contents, message):
    Path("text").write_bytes(contents)
    with pytest.raises(SystemExit, match=message):
        quickstart.main("text")


def test_quickstart_fails_if_it_disagrees_with_plain_torch(quickstart, monkeypatch):
    monkeypatch.setattr(quickstart.Pruned, "reencode", lambda self, dense: self)
    with pytest.raises(AssertionError, match="not close"):
        quickstart.main()


def test_quickstart_as_a_script_reports_a_missing_file():
    command = [sys.executable, str(ROOT / "recipes/quickstart.py"), "missing.txt"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "Cannot read missing.txt: No such file" in done.stderr
