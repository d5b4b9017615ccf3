"""transformers must not draw at random the weights that a file of `sk.save` holds otherwise."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

import subclasskit as sk
from tests.samples import Int8, Tagged

from .stored import Net, edited, header_of, state

NAME = "transformer.h.0.mlp.c_fc.weight"


def build(tied=True):
    sizes = {"n_layer": 1, "n_embd": 4, "n_head": 1, "n_positions": 4, "vocab_size": 8}
    config = GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, tie_word_embeddings=tied)
    return GPT2LMHeadModel(config)


def tie(model):
    model.lm_head.weight = model.transformer.wte.weight
    return model


def overlap(model):
    block = model.transformer.h[0]
    block.ln_2.weight = nn.Parameter(block.ln_1.weight.detach())
    return model


CHANGES = {
    "encoded": lambda model: sk.wrap(model, Int8.encode, NAME),
    "transparent": lambda model: sk.wrap(model, Tagged, NAME),
    "exposed": lambda model: sk.expose(sk.wrap(model, Int8.encode, NAME)),
    "tied and encoded": lambda model: sk.wrap(tie(model), Int8.encode, "lm_head.weight"),
    "tied against the config": tie,
    "overlapping": overlap,
    "inside another module": nn.Sequential,
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_from_pretrained_raises_and_we_still_load(tmp_path, change):
    model, path = build(tied=False), tmp_path / "model.safetensors"
    model.config.save_pretrained(tmp_path)
    sk.save(model := change(model), path)
    with pytest.raises(RuntimeError, match="mismatch"):
        GPT2LMHeadModel.from_pretrained(tmp_path)
    assert header_of(path)["version"] == 1
    with edited(path):
        pass
    with torch.device("meta"):
        fresh = nn.Sequential(build(False)) if change is nn.Sequential else build(False)
    assert state(sk.load(fresh, tmp_path)) == state(model)


@pytest.mark.parametrize("where", [NAME, "*"])
def test_a_part_or_an_encoded_tie_raises(tmp_path, where):
    model = sk.wrap(build(), Int8.encode, "lm_head.weight") if where == "*" else build()
    model.config.save_pretrained(tmp_path)
    sk.save(model, tmp_path / "model.safetensors", where=where)
    with pytest.raises(RuntimeError, match="mismatch"):
        GPT2LMHeadModel.from_pretrained(tmp_path)


def test_a_plain_model_still_opens(tmp_path):
    model = build()
    model.config.save_pretrained(tmp_path)
    sk.save(model, tmp_path / "model.safetensors")
    assert state(GPT2LMHeadModel.from_pretrained(tmp_path)) == state(model)


def test_other_models_get_none(tmp_path):
    sk.save(sk.wrap(Net(), Int8.encode, nn.Linear), tmp_path / "model.safetensors")
    assert all(t.numel() for t in load_file(tmp_path / "model.safetensors").values())
