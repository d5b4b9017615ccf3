"""distilgpt2 for real. SmolLM2 is in recipes/finetune_llm.py and docs/transformers.md."""

import peft
import torch
import transformers as tf

import subclasskit as sk
from subclasskit.hf import EncodeConfig

from .models import Normalized, reloaded

NAME = "distilbert/distilgpt2"


def test_a_lossless_encoding_keeps_the_logits_through_every_step(tmp_path):
    ids = tf.AutoTokenizer.from_pretrained(NAME)("The sky is", return_tensors="pt").input_ids
    plain = tf.AutoModelForCausalLM.from_pretrained(NAME)
    config = EncodeConfig(Normalized)
    model = tf.AutoModelForCausalLM.from_pretrained(NAME, quantization_config=config)
    assert sum(sk.layers(param) == [Normalized] for param in model.parameters()) == 24

    def merged(base):
        torch.manual_seed(0)
        lora = peft.LoraConfig(r=2, init_lora_weights=False, fan_in_fan_out=True)
        return peft.get_peft_model(base, lora).merge_and_unload()

    with torch.no_grad():
        torch.testing.assert_close(model(ids).logits, plain(ids).logits)
        model, want = merged(model), merged(plain)(ids).logits
        torch.testing.assert_close(model(ids).logits, want)
        again = reloaded(model, tmp_path, max_shard_size="50MB")
        assert again.lm_head.weight is again.transformer.wte.weight
        assert torch.equal(again(ids).logits, model(ids).logits)
        torch.testing.assert_close(again.dequantize()(ids).logits, want)
