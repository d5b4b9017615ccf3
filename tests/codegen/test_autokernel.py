"""Generated kernels in use. A build takes seconds, so the tests share a few classes and shapes."""

import functools
import itertools
import os
import subprocess
import sys
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import subclasskit as sk
from subclasskit.codegen import building, widening
from subclasskit.formats import MXFP8, NF4, Int4, Int8
from subclasskit.formats.groups import unpack

from .formats import UNSEEN, random_bytes

pytestmark = pytest.mark.filterwarnings("error::subclasskit.SubclassWarning")
ROOT = Path(__file__).parents[2]
SHAPE = 256, 320
aten = torch.ops.aten


def close(got, wanted):
    """Within the rounding of a sum whose terms come in another order."""
    eps = 2e-2 if wanted.dtype == torch.bfloat16 else 1e-5
    assert_close(got, wanted, rtol=eps, atol=eps * wanted.abs().max().item())


@pytest.fixture
def w():
    return Int4.encode(torch.randn(SHAPE))


@pytest.fixture
def no_builds(monkeypatch):
    """Call it, and any later build or load from disk fails the test."""

    def key_of(*args):
        pytest.fail("a kernel was prepared")

    return lambda: monkeypatch.setattr(building, "key_of", key_of)


PRODUCTS = {
    "linear": lambda w, x, b: F.linear(x, w),
    "bias": lambda w, x, b: F.linear(x, w, b),
    "by name": lambda w, x, b: F.linear(x, weight=w, bias=b),
    "matmul": lambda w, x, b: x @ w.t(),
    "on the left": lambda w, x, b: w @ x.reshape(-1, SHAPE[1]).t(),
    "mv": lambda w, x, b: w @ x.reshape(-1, SHAPE[1])[0],
    "addmm": lambda w, x, b: torch.addmm(b, x.reshape(-1, SHAPE[1]), w.T),
    "addmm on the left": lambda w, x, b: torch.addmm(b[:, None], w, x.reshape(-1, SHAPE[1]).T),
    "strided": lambda w, x, b: F.linear(torch.stack([x, x], -1)[..., 1], w, b),
    "transposed batch": lambda w, x, b: F.linear(torch.stack([x, x]).movedim(0, -2), w),
    "Conv1D": lambda w, x, b: torch.addmm(x.flatten()[:320], x.reshape(-1, 320)[:, :256], w),
    "transposed on the left": lambda w, x, b: w.t() @ x.reshape(-1, 320)[:, :256].t(),
}


@pytest.mark.parametrize("batch", [(), (1,), (3,), (40,), (2, 1), (2, 3, 5)], ids=str)
@pytest.mark.parametrize("product", PRODUCTS.values(), ids=PRODUCTS)
@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
def test_each_spelling_of_a_product(w, product, batch, context):
    x, bias = torch.randn(*batch, SHAPE[1]), torch.randn(SHAPE[0])
    wanted = product(sk.materialize(w), x, bias)
    with context(), sk.strict():
        got = product(w, x, bias)
    close(got, wanted)
    assert type(got) is torch.Tensor and got.is_contiguous() == wanted.is_contiguous()


@pytest.mark.parametrize("rows", [1, 20])
def test_gradients(w, rows):
    def gradients(weight):
        torch.manual_seed(1)
        leaves = torch.randn(rows, SHAPE[1]), nn.Parameter(weight), torch.randn(SHAPE[0])
        F.linear(*[t.requires_grad_() for t in leaves]).square().sum().backward()
        return [t.grad for t in leaves]

    wanted = gradients(sk.materialize(w))
    with sk.strict():
        got = gradients(w)
    for pair in zip(got, wanted, strict=True):
        close(*pair)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_model_calls_the_kernel(backend):
    model = sk.wrap(nn.Sequential(nn.Linear(*SHAPE[::-1]), nn.Identity()), Int4.encode, "*weight")
    compiled = torch.compile(model.requires_grad_(False), fullgraph=True, backend=backend)
    for rows in (1, 5, 30):
        x = torch.randn(rows, SHAPE[1], requires_grad=True)
        wanted = F.linear(x, sk.materialize(model[0].weight), model[0].bias)
        with sk.strict():
            got = compiled(x)
        close(got, wanted)
        close(*[torch.autograd.grad(y, x, wanted)[0] for y in (got, wanted)])
    with torch.profiler.profile() as profile:
        compiled(x)
    assert "subclasskit::product" in {event.name for event in profile.events()}


@pytest.mark.parametrize("cls", [Int8, Int4, NF4, MXFP8])
def test_a_small_matrix_builds_nothing_and_is_no_fallback(cls, no_builds):
    no_builds()
    w, x, bias = cls.encode(torch.randn(64, 128)), torch.randn(3, 128), torch.randn(64)
    with sk.strict(), sk.fallbacks() as seen:
        got = F.linear(x, w, bias)
    assert torch.equal(got, F.linear(x, sk.materialize(w), bias)) and not seen


def test_one_row_again_with_another_bias_or_shape(w):
    dense, row, bias = sk.materialize(w), torch.randn(SHAPE[1]), torch.randn(SHAPE[0])
    calls = [(row, None), (row, bias), (row[None, None], bias), (row[None], bias[:1])]
    for x, b in calls * 3:
        close(F.linear(x, w, b), F.linear(x, dense, b))
    for x, b in [(row.double(), None), (row, bias[:7]), (row.view(2, -1), bias)]:
        with pytest.raises(RuntimeError):
            F.linear(x, w, b)


def test_a_write_and_an_assignment_are_seen(w):
    x = torch.randn(1, SHAPE[1])
    for change in (lambda: None, lambda: w.mul_(2), lambda: setattr(w, "scale", w.scale * 3)):
        change()
        close(F.linear(x, w), F.linear(x, sk.materialize(w)))


@pytest.mark.parametrize("rows", [1, 20])
def test_the_result_is_no_view(w, rows):
    for _ in range(2):
        with torch.no_grad():
            out = F.linear(torch.randn(rows, SHAPE[1]), w)
        assert out.add_(torch.ones(1, requires_grad=True)).requires_grad


def test_lengths_and_layers_share_a_kernel(w, no_builds):
    F.linear(torch.randn(SHAPE[1]), w)
    no_builds()
    for length in range(12):
        with sk.strict():
            out = F.linear(torch.randn(2, length, SHAPE[1]), Int4.encode(torch.randn(SHAPE)))
        assert out.shape == (2, length, SHAPE[0])


def test_fields_with_other_strides_get_another_kernel(w):
    other = Int4(w.packed, w.scale.transpose(0, 1).contiguous().transpose(0, 1), w.zero_point)
    x = torch.randn(1, SHAPE[1])
    for weight in (w, w, other, other):
        close(F.linear(x, weight), F.linear(x, sk.materialize(w)))


@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize("cls", [Int8, Int4, NF4, MXFP8])
def test_the_formats_in_bfloat16(cls, rows):
    w, x = cls.encode(torch.randn(SHAPE).bfloat16()), torch.randn(rows, SHAPE[1]).bfloat16()
    with sk.strict():
        got = F.linear(x, w)
    close(got, F.linear(x, sk.materialize(w)))


@pytest.mark.parametrize("cls", [*UNSEEN, NF4, MXFP8])
def test_other_formats(cls):
    w = cls.random(32, 192) if cls in UNSEEN else cls.encode(torch.randn(SHAPE))
    for rows in (1, 1, 20):
        x = torch.randn(rows, w.shape[1])
        with sk.strict():
            got = F.linear(x, w)
        close(got, F.linear(x, sk.materialize(w)))


def test_conv1d_of_transformers():
    layer = pytest.importorskip("transformers.pytorch_utils").Conv1D(SHAPE[1], SHAPE[0])
    layer = sk.wrap(layer, Int4.encode, "weight").requires_grad_(False)
    for length in (1, 1, 20):
        x = torch.randn(1, length, SHAPE[0])
        with sk.strict():
            got = layer(x)
        close(got, x @ sk.materialize(layer.weight) + layer.bias)


def test_threads(w):
    xs = [torch.randn(rows, SHAPE[1]) for rows in (1, 2, 20)] * 10
    torch.set_num_threads(2)
    try:
        with ThreadPoolExecutor(3) as pool:
            outs = list(pool.map(lambda x: F.linear(x, w), xs))
    finally:
        torch.set_num_threads(1)
    close(torch.cat(outs), F.linear(torch.cat(xs), sk.materialize(w)))


@sk.tensor(rowwise=True)
class ByHand(Int4):
    calls = Counter()  # noqa: RUF012


@ByHand.implements(F.linear)
def _(input, weight, bias=None):
    ByHand.calls["linear"] += 1
    return F.linear(input, weight.materialize(), bias)


@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_rule_comes_first_and_observers_see_no_difference(w, context):
    def seen_with(weight):
        x, ops = torch.randn(1, SHAPE[1]), []
        with context():
            F.linear(x, weight)
            with sk.fallbacks() as seen, sk.observer(lambda op, *_: ops.append(op))():
                F.linear(x, weight, x[0, : SHAPE[0]])
        return ops, seen

    ByHand.calls.clear()
    ops, seen = seen_with(w)
    assert (ops, seen) == seen_with(ByHand(**sk.fields_of(w)))
    assert ops and not seen and ByHand.calls["linear"] == 2


def test_a_mode_can_change_the_product(w):
    @sk.mode(ops=[aten.mm])
    def doubled(op, args, kwargs):
        return 2 * op(*args, **kwargs)

    x = torch.randn(1, SHAPE[1])
    wanted = 2 * F.linear(x, w)
    with doubled():
        close(F.linear(x, w), wanted)


def test_autocast(w):
    x = torch.randn(1, SHAPE[1])
    F.linear(x, w)
    with torch.autocast("cpu"):
        close(F.linear(x, w), F.linear(x, sk.materialize(w)))


def test_an_exported_program_needs_no_kernel():
    model = sk.wrap(nn.Linear(*SHAPE[::-1]), Int4.encode, "weight").requires_grad_(False)
    x = torch.randn(2, SHAPE[1])
    program = torch.export.export(model, (x,))
    assert aten.linear.default in {node.target for node in program.graph.nodes}
    lowered = program.run_decompositions()
    assert "subclasskit" not in lowered.graph_module.code
    close(lowered.module()(x), model(x))


def test_exposed_scales_are_trained():
    model = sk.expose(sk.wrap(nn.Linear(*SHAPE[::-1]), Int4.encode, "weight"))
    (scale,) = (p for p in model.parameters() if p.dim() == 3)
    x, fields = torch.randn(1, SHAPE[1]), sk.fields_of(model.weight)
    dense = (unpack(fields["packed"]).float() - fields["zero_point"]) * scale
    wanted = F.linear(x, dense.flatten(1), model.bias)
    close(*[torch.autograd.grad(y.square().sum(), scale)[0] for y in (model(x), wanted)])


GAIN, STEP, SETTINGS = 1.0, 0, {"levels": [1.0, 2.0]}


@sk.autokernel
@sk.tensor
class Configured:
    codes: torch.Tensor
    offset: float = 0.0
    table = torch.ones(32)

    def materialize(self):
        levels = torch.tensor(SETTINGS["levels"]).repeat(16)
        values = (self.codes.float() + self.offset) * self.table * levels
        return values * (GAIN if STEP < 100 else 3.0)


def check_follows(w, changes):
    x = torch.randn(1, w.shape[1])
    for change in (lambda: None, *changes):
        change()
        for _ in range(2):
            with sk.strict():
                got = F.linear(x, w)
            close(got, F.linear(x, w.materialize()))


def test_whatever_else_materialize_reads_is_followed(monkeypatch):
    w, levels = Configured(random_bytes(8, 32)), [1.0, 2.0]
    monkeypatch.setitem(SETTINGS, "levels", levels)
    changes = [
        lambda: Configured.table.mul_(2),
        lambda: monkeypatch.setattr(Configured, "table", torch.rand(32)),
        lambda: monkeypatch.setitem(globals(), "GAIN", 3.0),
        lambda: monkeypatch.setitem(globals(), "GAIN", 1.0),
        levels.reverse,
        lambda: monkeypatch.setitem(SETTINGS, "levels", [4.0, 5.0]),
        # The first steps change nothing, and the last does.
        *(lambda n=n: monkeypatch.setitem(globals(), "STEP", n) for n in (1, 2, 100)),
        lambda: setattr(w, "offset", 5.0),
    ]
    check_follows(w, changes)


@pytest.mark.parametrize("read", [lambda t: t, sk.materialize], ids=["operator", "materialize"])
def test_so_is_what_a_wrapper_in_a_field_reads(read, monkeypatch):
    w = new_class(lambda self: read(self.codes) + 1)(Configured(random_bytes(8, 32)))
    check_follows(w, [lambda: monkeypatch.setitem(SETTINGS, "levels", [4.0, 5.0])])


@pytest.mark.parametrize("way", ["compiled", "trained", "inference", "mode", "function mode"])
def test_a_setting_is_followed_on_each_way_to_the_kernel(way, monkeypatch):
    torch.compiler.reset()
    w, x = Configured(random_bytes(8, 32)), torch.randn(1, 32, requires_grad=way == "trained")
    linear = torch.compile(F.linear, backend="aot_eager") if way == "compiled" else F.linear
    context = {
        "inference": torch.inference_mode,
        "mode": sk.observer(lambda *_: None),
        "function mode": lambda: torch.device("cpu"),
    }.get(way, torch.enable_grad)
    for levels in ([1.0, 2.0], [7.0, 3.0]):
        monkeypatch.setitem(SETTINGS, "levels", levels)
        with context(), sk.strict():
            got = linear(x, w)
        close(got, F.linear(x, w.materialize()))


def test_a_table_that_is_made_once_or_read_as_numbers():
    source = torch.ones(32)
    table = functools.cache(lambda device: torch.arange(32.0, device=device))

    def materialize(self):
        return self.codes * table(self.codes.device) * self.codes.new_tensor(source.tolist())

    check_follows(new_class(materialize)(torch.rand(8, 32)), [lambda: source.add_(1)])


def test_a_variable_that_changes_no_call_prepares_nothing(monkeypatch, no_builds):
    w, x = Configured(random_bytes(8, 32)), torch.randn(1, 32)
    for step in range(4):
        monkeypatch.setitem(globals(), "STEP", step)
        close(F.linear(x, w), F.linear(x, w.materialize()))
        no_builds()


def test_a_pure_materialize_is_not_run_again_but_that_of_a_subclass_is():
    runs = []
    cls = sk.autokernel(new_class(lambda self: runs.append(1) or self.codes * 0.5), pure=True)
    subclass = sk.tensor(type(f"Sub{cls.__name__}", (cls,), {}))
    for each, count in ((cls, 0), (subclass, 1)):
        w, x = each(random_bytes(8, 32)), torch.randn(1, 32)
        with sk.strict():
            F.linear(x, w)
            runs.clear()
            F.linear(x, w)
        assert len(runs) == count


def new_class(materialize):
    body = {"__annotations__": {"codes": torch.Tensor}, "materialize": materialize}
    name = f"Format{uuid.uuid4().hex}"
    return sk.autokernel(sk.tensor(type(name, (), body)))


def check_falls_back(w, reason):
    x = torch.randn(1, w.shape[1])
    with pytest.warns(sk.SubclassWarning, match=reason) as caught, sk.fallbacks() as seen:
        outs = [F.linear(x, weight) for weight in (w, w, w.clone())]
    assert sum(c.category is sk.SubclassWarning for c in caught) == 1 and seen.total() == 3
    assert torch.equal(outs[0], F.linear(x, sk.materialize(w)))
    with pytest.raises(sk.DispatchError, match="strict"), sk.strict():
        F.linear(x, w)


def test_a_materialize_that_reads_values():
    cls = new_class(lambda self: self.codes * (2.0 if self.codes.any() else 3.0))
    check_falls_back(cls(random_bytes(4, 8)), "no kernel could be built")


def test_a_materialize_that_never_repeats_itself():
    cls = new_class(lambda self: self.codes * torch.Tensor([0.5]).to(self.codes.device))
    check_falls_back(cls(random_bytes(8, 32)), "the same calls")


def test_a_kernel_that_differs_is_refused(monkeypatch):
    def without_wrapping(twin, dtype):
        return twin

    monkeypatch.setattr(widening, "_wrapped", without_wrapping)
    monkeypatch.setattr(building, "_path", lambda key: None)
    # The first weight alone would not show the fault.
    w = new_class(lambda self: (self.codes + 201).float())(torch.zeros(4, 16, dtype=torch.uint8))
    check_falls_back(w, "differs from what materialize gives")


def test_a_kernel_that_is_slower_is_used_only_under_strict(monkeypatch):
    # The fallback is timed last in each round.
    times = itertools.cycle([2.0, 2.0, 1.0])
    monkeypatch.setattr(building, "_seconds", lambda fn, device: next(times))
    monkeypatch.setattr(building, "_path", lambda key: None)
    w, x = new_class(lambda self: self.codes * 0.25)(random_bytes(4, 16)), torch.randn(1, 16)
    with sk.fallbacks() as seen:
        wanted = [F.linear(x, w) for _ in range(2)]
        with sk.strict():
            close(F.linear(x, w), wanted[0])
    assert seen.total() == 2


SCRIPT = """
import threading, torch, torch.nn.functional as F, subclasskit as sk
from subclasskit.formats import Int4
def multiply(shape):
    w, x = Int4.encode(torch.randn(shape)), torch.randn(320)
    with sk.fallbacks() as seen:
        out = F.linear(x, w)
    torch.testing.assert_close(out, F.linear(x, sk.materialize(w)), rtol=1e-4, atol=1e-4)
    print(seen.total())
# torch 2.11 crashes if the first thread to use fake tensors has ended.
thread = threading.Thread(target=multiply, args=[(256, 320)])
thread.start()
thread.join()
multiply((258, 320))
"""


def test_with_no_compiler_a_process_uses_what_is_on_disk_and_else_warns(w, tmp_path):
    F.linear(torch.randn(SHAPE[1]), w)
    environment = os.environ | {"CXX": str(tmp_path / "none"), "PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.split() == ["0", "1"]
    assert done.stderr.count("is building kernels for Int4") == 1 and "(258, 320)" in done.stderr
    assert done.stderr.count("SubclassWarning") == 1 and "C++ compiler" in done.stderr


@pytest.mark.parametrize(
    "damage", ["", "[1, 2", "[]", "[\"call = load_kernel('a', 'b.so')\", \"\", []]"]
)
def test_a_damaged_record_counts_as_none(damage, tmp_path, monkeypatch):
    monkeypatch.setattr(building, "_path", lambda key: tmp_path / key)
    (tmp_path / "key").write_text(damage)
    assert building.from_disk("key", 1, torch.device("cpu")) is None


def test_what_it_cannot_decorate():
    @sk.tensor
    class Transparent:
        elem: torch.Tensor

    with pytest.raises(sk.DefinitionError, match="not an encoded wrapper"):
        sk.autokernel(Transparent)
    with pytest.raises(sk.DefinitionError, match=r"above @sk\.tensor"):
        sk.autokernel(type("Plain", (), {}))
    with pytest.raises(sk.DefinitionError, match="min_numel=-1"):
        sk.autokernel(Configured, min_numel=-1)
    with pytest.raises(sk.DefinitionError, match="pure='yes'"):
        sk.autokernel(Configured, pure="yes")
