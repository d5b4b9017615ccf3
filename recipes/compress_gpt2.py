"""Store a pretrained language model's matrices in 8 bits, without touching its code.

`Int8` says how to encode a matrix and how to get it back. Any operator then works on it, so
transformers runs the model as it is; two rules spare the commonest operators some of the decoding.
`sk.wrap` keeps the embedding tied to the output layer, and an annotation on each matrix records
what rounding did to it.

This saves memory, not time: a matrix is decoded each time that it is used. `subclasskit.formats`
has the same class with generated kernels. It is for inference, since an optimizer's small steps
round away; qlora.py trains on top of quantized weights.

It downloads distilgpt2, about 350 MB, on its first run.
"""

import copy
import sys
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

import subclasskit as sk

MODEL = "distilbert/distilgpt2"

if not sys.stderr.isatty():
    logging.disable_progress_bar()


@sk.tensor
class Int8:
    codes: torch.Tensor
    scale: torch.Tensor

    def materialize(self):
        return self.codes.to(self.scale.dtype) * self.scale

    @classmethod
    def encode(cls, dense):
        scale = dense.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 127
        return cls((dense / scale).round().clamp(-127, 127).to(torch.int8), scale)


@Int8.implements(F.linear)
def _(input, weight, bias=None):
    if not isinstance(weight, Int8):
        return NotImplemented
    out = F.linear(input, weight.codes.to(input.dtype)) * weight.scale.squeeze(-1)
    return out if bias is None else out + bias


@Int8.implements(torch.ops.aten.embedding)
def _(weight, indices, *options_for_backward):
    return F.embedding(indices, weight.codes) * F.embedding(indices, weight.scale)


@sk.parameter
class Rounded(nn.Parameter):
    relative_error: float


def compress(dense):
    small = Int8.encode(dense)
    return Rounded(small, relative_error=float(torch.dist(small, dense) / dense.norm()))


def round_in_plain_torch(model):
    for weight in model.parameters():
        if weight.dim() == 2:
            step = weight.abs().amax(-1, keepdim=True) / 127
            weight.div_(step).round_().mul_(step)
    return model


@torch.no_grad()
def main():
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    prose = " ".join(topics["objects"].split())
    ids = tokenizer(prose, return_tensors="pt", truncation=True, max_length=512).input_ids
    prompt = tokenizer("The best way to learn a language is", return_tensors="pt")

    def measure(label, model):
        size = sk.summary(model).stored_bytes
        perplexity = F.cross_entropy(model(ids).logits[0, :-1], ids[0, 1:]).exp().item()
        print(f"{label:30}{size:14,}{perplexity:12.2f}")
        return size, perplexity

    def generate(model):
        options = {"no_repeat_ngram_size": 1, "pad_token_id": tokenizer.eos_token_id}
        tokens = model.generate(**prompt, max_new_tokens=12, **options)
        return tokenizer.decode(tokens[0])

    print(f"{MODEL:30}{'stored bytes':>14}{'perplexity':>12}")
    size_before, before = measure("float32", model)
    plain = round_in_plain_torch(copy.deepcopy(model))
    sk.wrap(model, compress, where=lambda name, p: p.dim() == 2)
    size_after, after = measure("Int8", model)
    _, expected = measure("same rounding in plain torch", plain)
    print(f"{size_before / size_after:.2f} times smaller; perplexity {after / before - 1:+.1%}.")

    errors = {n: p.relative_error for n, p in model.named_parameters() if isinstance(p, Rounded)}
    worst = max(errors, key=errors.get)
    print(f"Of {len(errors)} matrices, rounding changed {worst} most: by {errors[worst]:.1%}.")
    head = model.lm_head.weight
    assert head is model.transformer.wte.weight
    print(f"The output layer and the embedding are still one {type(head).__name__}.")
    text = generate(model)
    print(f"It writes: {text!r}")

    torch.testing.assert_close(after, expected, rtol=1e-4, atol=0)
    assert text == generate(plain)
    print("The perplexity and the text match plain torch.")


if __name__ == "__main__":
    main()
