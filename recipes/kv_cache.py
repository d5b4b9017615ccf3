"""Keep a transformers key-value cache in int8, through greedy search, beam search and cropping.

The cache appends with `cat`, reorders beams with `index_select` and crops by slicing. `Int8` is
row-wise, so all three move its codes and scales, and each token is rounded once, when it arrives.
The cache has only to encode what it is given, and there is no rule to write.

This saves memory, not time: attention decodes one layer's keys and values at each step.

It downloads distilgpt2, about 350 MB, on its first run.
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache
from transformers.utils import logging

import subclasskit as sk
from subclasskit.formats import Int8

MODEL = "distilbert/distilgpt2"

if not sys.stderr.isatty():
    logging.disable_progress_bar()


class Int8Cache(DynamicCache):
    def update(self, keys, values, *args, **kwargs):
        return super().update(Int8.encode(keys), Int8.encode(values), *args, **kwargs)


class RoundedCache(DynamicCache):
    """The same rounding in plain torch, which stores the result in float32."""

    def update(self, keys, values, *args, **kwargs):
        return super().update(rounded(keys), rounded(values), *args, **kwargs)


def rounded(states):
    step = states.abs().amax(-1, keepdim=True) / 127
    return (states / step).round() * step


def states_of(cache):
    return [states for layer in cache.layers for states in (layer.keys, layer.values)]


def main():
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    prompt = tokenizer("The best way to learn a language is", return_tensors="pt")
    options = {"max_new_tokens": 8, "pad_token_id": tokenizer.eos_token_id}

    print(f"{'search':10}{'float32 bytes':>15}{'Int8 bytes':>12}")
    for search, beams in {"greedy": 1, "3 beams": 3}.items():
        cache, plain = Int8Cache(), RoundedCache()
        tokens = model.generate(**prompt, cache=cache, num_beams=beams, **options)
        expected = model.generate(**prompt, cache=plain, num_beams=beams, **options)
        assert torch.equal(tokens, expected)

        stored = sum(t.codes.nbytes + t.scale.nbytes for t in states_of(cache))
        print(f"{search:10}{sum(t.nbytes for t in states_of(plain)):15,}{stored:12,}")
        print(f"It writes: {tokenizer.decode(tokens[0])!r}")

        cache.crop(-4)
        plain.crop(-4)
        for ours, theirs in zip(states_of(cache), states_of(plain), strict=True):
            assert isinstance(ours, Int8)
            torch.testing.assert_close(sk.materialize(ours), theirs)
    print("The tokens and the cropped cache match the same rounding in plain torch.")


if __name__ == "__main__":
    main()
