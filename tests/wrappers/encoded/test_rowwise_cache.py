"""A transformers key-value cache in int8, with no rule written."""

import pytest
import torch

import subclasskit as sk
from tests.device import DEVICE

from .rowwise_kinds import Int8, assert_same

transformers = pytest.importorskip("transformers")


class EncodingCache(transformers.DynamicCache):
    def __init__(self, store):
        super().__init__()
        self.store = store

    def update(self, keys, values, *args, **kwargs):
        keys, values = self.store(keys), self.store(values)
        with sk.strict():
            return super().update(keys, values, *args, **kwargs)


def rounded(states):
    return sk.materialize(Int8.encode(states))


@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 3}, {"prompt_lookup_num_tokens": 3}],
    ids=["greedy", "beam search", "cropped after each wrong guess"],
)
def test_generate_keeps_the_cache_encoded(options):
    config = transformers.LlamaConfig(
        vocab_size=32,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.3,
        eos_token_id=None,
    )
    model = transformers.LlamaForCausalLM(config).to(DEVICE).eval()
    prompt = torch.tensor([[3, 4, 5, 6, 3, 4]], device=DEVICE)
    ours, theirs = EncodingCache(Int8.encode), EncodingCache(rounded)

    def generate(tokens, cache):
        return model.generate(tokens, cache=cache, max_new_tokens=6, do_sample=False, **options)

    def compare():
        assert len(ours.layers) == 2
        for layer, expected in zip(ours.layers, theirs.layers, strict=True):
            for got, wanted in ((layer.keys, expected.keys), (layer.values, expected.values)):
                assert type(got) is Int8 and got.codes.shape == wanted.shape
                assert_same(got, wanted)

    tokens = generate(prompt, ours)
    assert torch.equal(tokens, generate(prompt, theirs))
    compare()
    for cache in (ours, theirs):
        cache.crop(-3)
    compare()
    if not options:
        assert torch.equal(generate(tokens[:, :-3], ours), generate(tokens[:, :-3], theirs))
        compare()
