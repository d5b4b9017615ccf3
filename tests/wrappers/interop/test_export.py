"""Exported programs keep the fields, and after decomposition need nothing of the package."""

import enum
import io
import itertools
import subprocess
import sys
import zipfile

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor

import subclasskit as sk
from subclasskit import formats
from tests.samples import Int8, LowRank, Tagged

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
FORMATS = {name: getattr(formats, name).encode for name in formats.__all__}
TABLE = torch.linspace(-1, 1, 5)


class Sign(enum.Enum):
    PLUS = 1
    MINUS = -1


@sk.tensor
class Looked:
    """Its value and its rule both read constants, and the rule's result is not the dense one."""

    parts: dict[str, torch.Tensor]
    polarity: Sign

    def materialize(self):
        return TABLE[self.parts["index"].long()] * self.parts["scale"] * self.polarity.value

    @classmethod
    def encode(cls, dense):
        scale = dense.abs().amax(-1, keepdim=True)
        index = (dense / scale * 2 + 2).round().to(torch.int8)
        return cls({"index": index, "scale": -scale}, Sign.MINUS)


@Looked.implements(F.linear)
def _(input, weight, bias=None):
    return F.linear(input, weight.materialize(), bias) + torch.tensor([1.0]).mul_(2)


@sk.parameter
class Placed(nn.Parameter):
    shard: int = 0


KINDS = {
    "Int8": FORMATS["Int8"],
    "NF4": FORMATS["NF4"],
    "rule and constants": Looked.encode,
    "nested": lambda t: Tagged(Int8.encode(t), "x"),
    "low rank": lambda t: LowRank(t[:, :2].clone(), t[:2].clone()),
}


class Tied(nn.Module):
    def __init__(self, make, exposed):
        super().__init__()
        self.embed, self.head = nn.Embedding(256, 256), nn.Linear(256, 256)
        self.head.weight = self.embed.weight
        sk.annotate(sk.wrap(self, make, "*.weight"), Placed, "head.weight", shard=1)
        if exposed:
            sk.expose(self)

    def forward(self, tokens):
        return sk.materialize(self.head(self.embed(tokens)))


def saved(program):
    torch.export.save(program, file := io.BytesIO())
    return io.BytesIO(file.getvalue())


def tensor_bytes(file):
    """Leaves out the graph, whose text outweighs the tensors of so small a model."""
    with zipfile.ZipFile(file) as archive:
        return sum(item.file_size for item in archive.infolist() if "/data/" in item.filename)


def assert_only_torch(program):
    assert not any(map(sk.layers, program.state_dict.values()))
    assert "subclasskit" not in str([node.target for node in program.graph.nodes])


def export(model, strict=False):
    shapes = [{0: torch.export.Dim("length")}]
    return torch.export.export(model, (torch.arange(3),), dynamic_shapes=shapes, strict=strict)


@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
@pytest.mark.parametrize(("exposed", "frozen"), [(False, False), (True, False), (False, True)])
def test_a_program_saves_before_and_after_decomposition(make, exposed, frozen):
    model, tokens = Tied(make, exposed).requires_grad_(not frozen), torch.arange(5)
    program = export(model)
    assert_close(torch.export.load(saved(program)).module()(tokens), model(tokens))
    assert_only_torch(lowered := program.run_decompositions())
    assert 0 < tensor_bytes(saved(lowered)) < 256 * 256 * 4 / 3
    # Decomposed, the 256 products of a row may be summed in another order.
    out = torch.export.load(saved(lowered)).module()(tokens)
    assert_close(out, model(tokens), atol=1e-4, rtol=1e-5)
    assert {p.requires_grad for p in model.parameters()} == {not frozen}


@pytest.mark.parametrize("exposed", [False, True])
def test_strict_export(exposed):
    model, tokens = sk.wrap(nn.Embedding(8, 32), FORMATS["NF4"]), torch.arange(5)
    program = torch.export.load(saved(export(sk.expose(model) if exposed else model, strict=True)))
    assert_only_torch(lowered := program.run_decompositions({}))
    assert_close(lowered.module()(tokens), model(tokens))


def test_every_mxfp8_code_is_exported_exactly():
    codes = torch.arange(256, dtype=torch.uint8).view(1, 8, 32).repeat(254, 1, 1)
    exponent = torch.arange(1, 255, dtype=torch.uint8).view(-1, 1, 1).repeat(1, 8, 1)
    model = sk.wrap(nn.Embedding(254, 256), lambda _: formats.MXFP8(codes, exponent))
    lowered, rows = export(model).run_decompositions().module(), torch.arange(254)
    assert_close(lowered(rows), model(rows), atol=0, rtol=0, equal_nan=True)


def test_a_saved_exposed_program_has_the_gradients_of_the_model():
    model, tokens = Tied(Looked.encode, exposed=True), torch.arange(5)
    loaded = torch.export.load(saved(export(model))).module()
    found = []
    for each in (model, loaded):
        each(tokens).square().sum().backward()
        scales = [p.grad for name, p in each.named_parameters() if name.endswith("scale")]
        found.append(sum(grad for grad in scales if grad is not None))
    assert_close(*found)


@sk.tensor
class Mapped:
    flat: torch.Tensor
    extent: tuple[int, ...]
    fn: object

    def materialize(self):
        return self.fn(self.flat).view(self.extent)


class Calling(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, x):
        return self.fn(x)


def test_a_static_field_may_be_a_dynamic_size_or_any_object(monkeypatch):
    program = export(Calling(lambda x: Mapped(x.repeat(2), (2, x.shape[0]), torch.neg) + 1))
    loaded, x = torch.export.load(saved(program)), torch.arange(5)
    assert_close(loaded.module()(x), 1 - x.expand(2, 5))
    lowered = loaded.run_decompositions()
    monkeypatch.setattr("subclasskit.serialization.interop.export._LOCAL", {})
    assert_close(lowered.module()(x), 1 - x.expand(2, 5))
    with pytest.raises(sk.SubclassError, match="only the process that exported it"):
        loaded.module()(x)


def test_a_class_that_has_been_defined_again_is_still_the_one_exported():
    def define(factor):
        @sk.tensor
        class Scaled:
            stored: torch.Tensor

            def materialize(self):
                return self.stored * factor

        return Scaled

    first, _ = define(2), define(3)
    assert export(Calling(lambda x: first(x).sum())).module()(torch.arange(4)) == 12


def test_a_large_constant_is_refused():
    table = torch.randn(5000)
    program = export(Calling(lambda x: Mapped(x, (-1,), lambda i: table[i]) + 1))
    with pytest.raises(sk.SubclassError, match="Make the tensor a field"):
        program.run_decompositions()


def test_another_librarys_subclass_is_taken_apart_as_before():
    layer, x = nn.Linear(2, 2, bias=False), torch.ones(2)
    layer.weight = nn.Parameter(TwoTensor(torch.eye(2), -torch.eye(2)))
    model = nn.Sequential(layer, Calling(lambda y: y.a - y.b))
    lowered = torch.export.export(model, (x,)).run_decompositions()
    assert list(lowered.state_dict) == [f"0.parametrizations.weight.original{i}" for i in (0, 1)]
    assert_close(lowered.module()(x), 2 * x)


ELSEWHERE = """
import sys
sys.modules["subclasskit"] = None
import onnxruntime, torch, torch._inductor.codecache

tokens = torch.load("tokens.pt")
session = onnxruntime.InferenceSession("model.onnx")
results = {
    "torch": torch.export.load("model.pt2").module()(tokens),
    "aoti": torch._inductor.aoti_load_package("aoti.pt2")(tokens),
    "onnx": torch.tensor(session.run(None, {"tokens": tokens.numpy()})[0]),
}
torch.save(results, "results.pt")
"""


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        return self.model(tokens, use_cache=False).logits


def test_a_llama_in_every_format_runs_without_the_package(tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 2}
    config = LlamaConfig(num_hidden_layers=1, vocab_size=512, tie_word_embeddings=True, **sizes)
    model = Logits(LlamaForCausalLM(config)).eval()
    dense = sum(p.nbytes for p in model.parameters())
    encodes = itertools.cycle(FORMATS.values())
    sk.wrap(model, lambda t: next(encodes)(t), lambda name, p: p.dim() == 2)
    assert {cls.__name__ for p in model.parameters() for cls in sk.layers(p)} == FORMATS.keys()
    sk.expose(model, "*.mlp.*")
    model.model.model.layers[0].self_attn.q_proj.requires_grad_(False)
    model.model.model.layers[0].mlp.up_proj.requires_grad_(False)

    example, shapes = (torch.arange(4)[None],), [{1: torch.export.Dim("length", max=64)}]
    program = torch.export.export(model, example, dynamic_shapes=shapes)
    assert_only_torch(lowered := program.run_decompositions())
    torch.export.save(lowered, tmp_path / "model.pt2")
    torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "aoti.pt2"))
    torch.onnx.export(program, f=tmp_path / "model.onnx", verbose=False)
    torch.save(tokens := torch.randint(512, (1, 7)), tmp_path / "tokens.pt")
    subprocess.run([sys.executable, "-c", ELSEWHERE], cwd=tmp_path, check=True)

    # Plain weights are the reference, and need no kernel built for each shape and format.
    want = sk.unwrap(model)(tokens)
    for name, result in torch.load(tmp_path / "results.pt").items():
        assert_close({name: result}, {name: want}, atol=1e-4, rtol=1e-4)
    initializers = onnx.load(tmp_path / "model.onnx").graph.initializer
    assert sum(len(t.raw_data) for t in initializers) < dense / 3
    assert 0 < tensor_bytes(tmp_path / "model.pt2") < dense / 3
    assert (tmp_path / "aoti.pt2").stat().st_size < dense
