"""Fine-tune distilgpt2 through low-rank factors over packed 4-bit weights, then save and reload it.

QLoRA freezes each matrix in 4 bits and trains a low-rank correction to it. It is usually built from
replacement layers, one for each pair of layer and quantizer. Here it is two wrappers that know
nothing of each other, one in a field of the other, and the model's layers stay as they are.
`sk.expose` hands the factors to the optimizer, and `sk.load` rebuilds it all in a plain model.

The 4-bit codes are evenly spaced; `subclasskit.formats` has the paper's NF4 as well. A few steps on
a few sentences show that it learns, and no more.

It downloads distilgpt2, about 350 MB, and builds the kernels of `Int4` on its first run.
"""

import copy
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

import subclasskit as sk
from subclasskit.formats import Int4

MODEL, GROUP, RANK, STEPS, TOKENS = "distilbert/distilgpt2", 32, 8, 6, 96

if not sys.stderr.isatty():
    logging.disable_progress_bar()


@sk.tensor
class LoRA:
    base: torch.Tensor
    left: torch.Tensor
    right: torch.Tensor

    def materialize(self):
        return self.base + self.left @ self.right

    @classmethod
    def over(cls, base, rank=RANK):
        """Starts out equal to `base`."""
        (rows, columns), like = base.shape, {"dtype": base.dtype, "device": base.device}
        left = torch.randn(rows, rank, **like) / rows**0.5
        return cls(base, left, torch.zeros(rank, columns, **like))


# GPT-2 multiplies with addmm. Autograd follows this rule to the factors, so that no gradient of the
# size of the whole matrix is formed. Without it the numbers are the same.
@LoRA.implements(torch.addmm, differentiable=True)
def _(bias, x, weight):
    if not isinstance(weight, LoRA):
        return NotImplemented
    return torch.addmm(bias, x, weight.base) + x @ weight.left @ weight.right


def in_a_block(name, param):
    return name.startswith("transformer.h.") and param.dim() == 2


class PlainLoRA(nn.Module):
    """The same layer in plain torch, with its rounded weight kept in float32."""

    def __init__(self, layer, left):
        super().__init__()
        groups = layer.weight.view(-1, GROUP)
        low, high = groups.aminmax(dim=-1, keepdim=True)
        step = high.clamp(min=0) / 15 - low.clamp(max=0) / 15
        zero = (-low.clamp(max=0) / step).round()
        groups.div_(step).round_().clamp_(-zero, 15 - zero).mul_(step)
        self.layer, self.left = layer, nn.Parameter(left.clone())
        self.right = nn.Parameter(torch.zeros(RANK, layer.nf))

    def forward(self, x):
        return self.layer(x) + x @ self.left @ self.right


def loss_on(model, ids):
    return F.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:])


def train(model, batches):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-3)
    for ids in batches:
        optimizer.zero_grad()
        loss_on(model, ids).backward()
        optimizer.step()


def main():
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    length = (STEPS + 1) * TOKENS
    ids = tokenizer(topics["objects"], truncation=True, max_length=length).input_ids
    *batches, held_out = torch.tensor(ids).split(TOKENS)
    model = AutoModelForCausalLM.from_pretrained(MODEL).requires_grad_(False)
    plain, original = copy.deepcopy(model), loss_on(model, held_out)

    sk.wrap(model, lambda weight: LoRA.over(Int4.encode(weight, GROUP)), where=in_a_block)
    for name, weight in model.named_parameters():
        if isinstance(weight, LoRA):
            layer = name.removesuffix(".weight")
            plain.set_submodule(layer, PlainLoRA(plain.get_submodule(layer), weight.left))
    blocks, before = sk.summary(model.transformer.h), loss_on(model, held_out)
    sk.expose(model, fields=["left", "right"])
    trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
    print(f"The blocks take {blocks.stored_bytes:,} bytes in place of {blocks.dense_bytes:,}.")
    print(f"{trained:,} numbers are trained.")

    train(model, batches)
    train(plain, batches)
    with tempfile.TemporaryDirectory() as folder, torch.device("meta"):
        sk.save(model, Path(folder) / "qlora.safetensors")
        empty = AutoModelForCausalLM.from_config(model.config).eval()
        reloaded = sk.load(empty, Path(folder) / "qlora.safetensors")
    with torch.no_grad():
        after, again, expected = (loss_on(m, held_out) for m in (model, reloaded, plain))

    print("Loss on held-out text:")
    print(f"  float32                 {original:.4f}\n  in 4 bits               {before:.4f}")
    print(f"  after {STEPS} steps           {after:.4f}\n  saved and reloaded      {again:.4f}")
    print(f"  the same in plain torch {expected:.4f}")
    layers = sk.layers(reloaded.transformer.h[0].mlp.c_fc.weight)
    print(f"A reloaded weight is {' over '.join(cls.__name__ for cls in layers)}.")
    torch.testing.assert_close(after, expected, rtol=1e-4, atol=0)
    torch.testing.assert_close(again, after, rtol=0, atol=0)


if __name__ == "__main__":
    main()
