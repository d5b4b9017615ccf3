"""Trainer on encoded models. A run that resumes has to end where an unbroken one does."""

import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file
from transformers.trainer_utils import load_sharded_checkpoint

import subclasskit as sk
from subclasskit.formats import Int4, Int8
from subclasskit.hf import EncodeConfig

from .models import (
    ARCHITECTURES,
    Normalized,
    Role,
    assert_same,
    built,
    logits,
    qlora,
    reloaded,
    values,
    with_everything,
)

ROWS = torch.randint(64, (16, 8), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row, "labels": row} for row in ROWS]


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dense")
    built().save_pretrained(folder)
    return folder


def encoded(folder, cls, where=None):
    torch.manual_seed(0)
    config = EncodeConfig(cls, where)
    return tf.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)


def lora_config():
    return peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], task_type="CAUSAL_LM")


def with_peft(folder):
    return peft.get_peft_model(encoded(folder, Int4), lora_config())


def with_factors(folder):
    model = sk.wrap(built().requires_grad_(False), qlora, ["*proj.weight", "lm_head.weight"])
    return sk.expose(model, fields=["left", "right"])


def lossless(folder):
    return encoded(folder, Normalized, "*.weight")


def train(model, folder, resume=None, **options):
    options = {"max_steps": 4, "save_steps": 2, "learning_rate": 0.05, "use_cpu": True} | options
    arguments = tf.TrainingArguments(
        folder, per_device_train_batch_size=2, report_to=[], disable_tqdm=True, **options
    )
    tf.Trainer(model, arguments, train_dataset=DATA, eval_dataset=DATA).train(resume)
    return model.eval()


@pytest.mark.parametrize("make", [with_peft, with_factors, lossless])
def test_a_resumed_run_ends_as_an_unbroken_one(make, dense, tmp_path):
    whole = train(make(dense), tmp_path / "whole")
    resumed = train(make(dense), tmp_path / "resumed", str(tmp_path / "whole/checkpoint-2"))
    assert not torch.allclose(logits(whole), logits(make(dense)), atol=0.01)
    assert_same(resumed, whole)


@pytest.mark.parametrize("make", [with_factors, lossless])
def test_a_run_resumes_from_the_model_in_its_checkpoint(make, dense, tmp_path):
    whole, checkpoint = train(make(dense), tmp_path), str(tmp_path / "checkpoint-2")
    opened = tf.AutoModelForCausalLM.from_pretrained(checkpoint)
    assert_same(train(opened, tmp_path / "resumed", checkpoint), whole)


def test_a_lossless_encoding_trains_as_the_plain_model(dense, tmp_path):
    before, model = lossless(dense), train(lossless(dense), tmp_path, gradient_checkpointing=True)
    assert model.lm_head.weight.exponent != before.lm_head.weight.exponent
    torch.testing.assert_close(values(model), values(train(built(), tmp_path)))


def test_peft_trains_as_over_the_rounded_weights_and_merges(dense, tmp_path):
    model = train(with_peft(dense), tmp_path)
    plain = train(peft.get_peft_model(encoded(dense, Int4).dequantize(), lora_config()), tmp_path)
    torch.testing.assert_close(logits(model), logits(plain), atol=1e-4, rtol=0)
    merged = model.merge_and_unload()
    assert sk.layers(merged.model.layers[0].self_attn.q_proj.weight) == [Int4]
    assert_same(reloaded(merged, tmp_path / "merged"), merged)


def test_an_adapter_that_transformers_has_added_is_saved_alone(dense, tmp_path):
    model = encoded(dense, Int4)
    model.add_adapter(lora_config())
    train(model, tmp_path)
    other = encoded(dense, Int4)
    other.load_adapter(str(tmp_path / "checkpoint-4"))
    assert torch.equal(logits(other), logits(model))


def test_the_best_checkpoint_is_loaded_at_the_end(dense, tmp_path):
    best = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 2}
    model = train(with_factors(dense), tmp_path, greater_is_better=True, **best)
    assert_same(model, tf.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-2"))


class Own(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = sk.wrap(built(tie_word_embeddings=False), Int8.encode, "*proj.weight")

    def forward(self, input_ids, labels):
        return self.inner(input_ids, labels=labels)


def test_the_error_for_a_module_of_ones_own_names_a_way_that_works(tmp_path):
    with pytest.raises(sk.SubclassError, match=r"(?s)Int8.*Trainer.*sk\.expose"):
        train(Own(), tmp_path / "refused", save_steps=1)
    whole = train(sk.expose(Own()), tmp_path)
    resumed = train(sk.expose(Own()), tmp_path / "resumed", str(tmp_path / "checkpoint-2"))
    assert not torch.allclose(logits(whole.inner), logits(Own().inner), atol=0.01)
    assert_same(resumed.inner, whole.inner)


def test_peft_takes_an_exposed_model(dense):
    model = sk.expose(encoded(dense, Int8, ["lm_head.weight", "*k_proj.weight"]))
    want = logits(model)
    assert torch.equal(logits(peft.get_peft_model(model, lora_config())), want)


def scrambled(model):
    def scramble(tensor):
        if not sk.layers(tensor):
            tensor.copy_(torch.rand(tensor.shape))
            return
        for field in sk.tensors_in(sk.fields_of(tensor)):
            scramble(field)

    for tensor in model.state_dict().values():
        scramble(tensor)
    return model


@pytest.mark.parametrize("make", ARCHITECTURES)
def test_shards_load_one_at_a_time(make, tmp_path, monkeypatch):
    # transformers collects garbage after each shard, which would take most of the test's time.
    monkeypatch.setattr("gc.collect", lambda: 0)
    model = with_everything(built(make))
    model.save_pretrained(tmp_path, max_shard_size="6KB")
    other = scrambled(with_everything(built(make)))
    load_sharded_checkpoint(other, tmp_path, strict=False)
    assert_same(other, model)


def test_a_strict_load_finds_every_key_and_restores_annotations(tmp_path):
    def make(role):
        model = with_everything(built(tie_word_embeddings=False))
        return sk.annotate(model, Role, "*norm.weight", role=role, ema=torch.randn(32))

    model, other = make("new"), scrambled(make("old"))
    model.save_pretrained(tmp_path)
    other.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert_same(other, model)


def test_a_model_that_is_built_otherwise_refuses_the_checkpoint(tmp_path):
    sk.expose(sk.wrap(built(), qlora, "*proj.weight")).save_pretrained(tmp_path)
    state = load_file(tmp_path / "model.safetensors")
    for model, error, message in [
        (built(), RuntimeError, "size mismatch"),
        (sk.wrap(built(), Int8.encode, "*proj.weight"), sk.ArgumentError, "not in the model"),
        (
            sk.expose(sk.wrap(built(), lambda w: qlora(w, 2.0), "*proj.weight")),
            sk.ArgumentError,
            "alpha",
        ),
    ]:
        with pytest.raises(error, match=message):
            model.load_state_dict(state, strict=False)
