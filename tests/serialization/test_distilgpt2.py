"""A real model in Int8, loaded by a new process that never holds its dense weights."""

import subprocess
import sys
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import subclasskit as sk
from tests.samples import Int8
from tests.serialization.stored import NoDecay

IDS = torch.tensor([[464, 1266, 835, 284, 2193, 257, 3303, 318]])


class FloatWatch(TorchDispatchMode):
    """Keeps the size of the largest plain floating tensor with real memory that an operator met."""

    largest = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **(kwargs or {}))
        for t in tree_leaves((args, out)):
            if type(t) is torch.Tensor and t.is_floating_point() and not t.is_meta:
                self.largest = max(self.largest, t.numel())
        return out


def kibibytes(key):
    """Linux's count of this process's memory, or 0 on another system."""
    status = Path("/proc/self/status")
    lines = status.read_text().splitlines() if status.exists() else []
    return sum(int(line.split()[1]) for line in lines if line.startswith(f"{key}:"))


def observed(model):
    with torch.no_grad():
        logits = model.eval()(IDS).logits
    described = {name: (type(p).__name__, p.requires_grad) for name, p in model.named_parameters()}
    return {"logits": logits, "parameters": described}


def load_and_run(folder):
    from transformers import GPT2Config, GPT2LMHeadModel

    with torch.device("meta"):
        model = GPT2LMHeadModel(GPT2Config.from_json_file(folder / "config.json"))
    with FloatWatch() as watch:
        # torch imports much of itself when a mode first runs.
        torch.empty(0)
        before = kibibytes("VmRSS")
        sk.load(model, folder / "model.safetensors")
    costs = {"growth": (kibibytes("VmHWM") - before) * 1024, "largest": watch.largest}
    tied = model.lm_head.weight is model.transformer.wte.weight
    torch.save({"tied": tied, **costs, **observed(model)}, folder / "result.pt")


def test_int8_loads_into_a_meta_model_without_dense_weights(tmp_path):
    from transformers import GPT2LMHeadModel

    model = GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")
    dense_bytes = sum(p.nbytes for p in model.parameters())
    sk.wrap(model, Int8.encode, lambda name, p: p.dim() == 2)
    sk.annotate(model, NoDecay, lambda name, p: p.dim() == 1 or "wte" in name)
    sk.save(model, tmp_path / "model.safetensors")
    model.config.to_json_file(tmp_path / "config.json")
    stored_bytes = (tmp_path / "model.safetensors").stat().st_size
    assert stored_bytes < 0.26 * dense_bytes

    command = [sys.executable, "-m", "tests.serialization.test_distilgpt2", tmp_path]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    result, expected = torch.load(tmp_path / "result.pt"), observed(model)
    assert result["tied"] and result["parameters"] == expected["parameters"]
    assert torch.equal(result["logits"], expected["logits"])
    # The largest is the embedding's scales, one for each token.
    assert result["largest"] == model.config.vocab_size
    assert result["growth"] < 1.25 * stored_bytes


if __name__ == "__main__":
    load_and_run(Path(sys.argv[1]))
