"""`save_pretrained`, and `from_pretrained` on what it wrote."""

import copy
import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.utils import parametrize

import subclasskit as sk
from subclasskit import hf
from subclasskit.formats import Int8

from .models import (
    ARCHITECTURES,
    IDS,
    TEXT,
    Role,
    Tagged,
    assert_same,
    built,
    logits,
    qlora,
    reloaded,
    values,
    with_everything,
)

ROOT = Path(__file__).parents[2]
Q, K = (f"model.layers.0.self_attn.{name}_proj.weight" for name in "qk")


def int8(where="*proj.weight", **options):
    return sk.wrap(built(**options), Int8.encode, where)


@pytest.mark.parametrize("shard", ["1GB", "3KB"])
@pytest.mark.parametrize("make", ARCHITECTURES)
def test_everything_comes_back(make, shard, tmp_path):
    model = with_everything(built(make))
    again = reloaded(model, tmp_path / "first", max_shard_size=shard)
    assert (len(list(tmp_path.glob("first/*.safetensors"))) > 3) == (shard == "3KB")
    assert_same(again, model)
    assert_same(reloaded(again, tmp_path / "second"), model)


SECOND_PROCESS = """
import sys, torch, transformers as tf
folder = sys.argv[1]

def refused(name, words, **options):
    try:
        tf.AutoModelForCausalLM.from_pretrained(f"{folder}/{name}", **options)
    except Exception as error:
        assert words in str(error), (name, error)
    else:
        raise AssertionError(f"{name} was opened")

refused("llama", "import subclasskit.hf")
refused("llama", "import subclasskit.hf", ignore_mismatched_sizes=True)
refused("llama", "ignore_mismatched_sizes", config=tf.AutoConfig.from_pretrained(f"{folder}/plain"))
for name in ("sk_save", "sk_save_exposed"):
    refused(name, "")
plain = tf.AutoModelForCausalLM.from_pretrained(f"{folder}/plain")
assert "subclasskit" not in sys.modules

import subclasskit.hf
refused("llama", "No class named")
assert "tests.hf.models" not in sys.modules and "subclasskit.formats" not in sys.modules

from tests.hf import models
want = torch.load(f"{folder}/logits.pt")
assert torch.equal(models.logits(plain), want["plain"])
for make in models.ARCHITECTURES:
    model = type(make()).from_pretrained(f"{folder}/{make.__name__}")
    assert torch.equal(models.logits(model), want[make.__name__])
    assert models.structure(model) == models.structure(models.with_everything(models.built(make)))
"""


def test_another_process_gets_the_same_logits_or_an_error(tmp_path):
    models = {make.__name__: with_everything(built(make)) for make in ARCHITECTURES}
    models["plain"] = sk.annotate(sk.wrap(built(), Tagged), Role)
    for name, model in models.items():
        model.save_pretrained(tmp_path / name, max_shard_size="20KB")
    torch.save({name: logits(model) for name, model in models.items()}, tmp_path / "logits.pt")
    for name, model in {"sk_save": int8(), "sk_save_exposed": sk.expose(int8())}.items():
        built().config.save_pretrained(tmp_path / name)
        sk.save(model, tmp_path / name / "model.safetensors")
    subprocess.run([sys.executable, "-c", SECOND_PROCESS, tmp_path], cwd=ROOT, check=True)


def test_the_files_hold_the_fields_once_and_no_dense_copy(tmp_path):
    model = int8(lambda name, param: param.dim() == 2)
    model.save_pretrained(tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    assert torch.equal(stored[f"subclasskit.{Q}.codes"], model.get_parameter(Q).codes)
    dense = sum(param.numel() * 4 for param in model.parameters())
    assert sum(tensor.nbytes for tensor in stored.values()) < 0.4 * dense


def test_annotations_and_transparent_wrappers_save_an_ordinary_checkpoint(tmp_path):
    built().save_pretrained(tmp_path / "want")
    sk.annotate(sk.wrap(built(), Tagged), Role).save_pretrained(tmp_path / "tagged")
    sk.unwrap(sk.expose(sk.wrap(built(), Tagged))).save_pretrained(tmp_path / "unwrapped")
    for folder in ("tagged", "unwrapped"):
        for name in ("config.json", "model.safetensors"):
            assert (tmp_path / folder / name).read_bytes() == (
                tmp_path / "want" / name
            ).read_bytes()


def test_a_state_dict_of_plain_weights_is_saved_as_an_ordinary_checkpoint(tmp_path):
    model, other = int8(), built(initializer_range=0.1)
    model.save_pretrained(tmp_path / "before")
    model.save_pretrained(tmp_path / "plain", state_dict=other.state_dict())
    assert "subclasskit" not in (tmp_path / "plain/config.json").read_text()
    assert_same(tf.AutoModelForCausalLM.from_pretrained(tmp_path / "plain"), other)
    decoded = reloaded(model, tmp_path / "decoded", state_dict=values(model))
    assert_same(decoded, sk.unwrap(int8()))
    assert_same(reloaded(model, tmp_path / "after"), model)


@pytest.mark.parametrize("exposed", [False, True])
def test_a_state_dict_with_fields_has_to_be_the_models_own(exposed, tmp_path):
    model = sk.expose(int8()) if exposed else int8()
    state = copy.deepcopy(model.state_dict())
    assert_same(reloaded(model, tmp_path / "own", state_dict=state), model)
    state["model.norm.weight"] += 1
    with pytest.raises(sk.ArgumentError, match="not the model's own"):
        model.save_pretrained(tmp_path / "other", True, state)
    assert not (tmp_path / "other").exists()


def test_saving_leaves_a_shared_config_alone(tmp_path):
    model = int8()
    sibling = type(model)(model.config)
    model.save_pretrained(tmp_path)
    assert not {"quantization_config", "fusion_config"} & sibling.config.to_dict().keys()
    assert model.config is model.model.layers[0].self_attn.config


def test_tensors_in_annotations_come_back(tmp_path):
    model = int8()
    ema, norm = torch.randn(32, 32), model.model.norm.weight
    sk.annotate(model, Role, Q, partner=norm, ema=ema)
    sk.annotate(model, Role, "*norm.weight", ema=torch.randn(32))
    again = reloaded(model, tmp_path)
    assert again.get_parameter(Q).partner is again.model.norm.weight
    assert torch.equal(again.get_parameter(Q).ema, ema)
    assert torch.equal(again.model.norm.weight.ema, norm.ema)
    base = tf.AutoModel.from_pretrained(tmp_path)
    assert base.get_parameter(Q.removeprefix("model.")).partner is base.norm.weight


@sk.tensor
class Odd:
    halves: list[torch.Tensor]
    gain: torch.Tensor
    phase: torch.Tensor
    note: object = sk.field(default=None, persistent=False)

    def materialize(self):
        return torch.cat(self.halves, -1) * self.gain * self.phase.imag.to(self.gain.dtype)


def test_shared_strided_and_unusual_fields_come_back(tmp_path):
    gain, phase = torch.rand(32), torch.randn(32, dtype=torch.complex128).conj()
    model = sk.wrap(built(), lambda w: Odd(list(w.chunk(2, -1)), gain, phase, print), [Q, K])
    again = reloaded(model, tmp_path / "wrapped")
    assert_same(again, model)
    assert again.get_parameter(Q).note is None
    sk.expose(model, fields=["gain", "halves.0"])
    assert len({id(p) for name, p in model.named_parameters() if "gain" in name}) == 1
    assert_same(reloaded(model, tmp_path / "exposed"), model)


def test_a_field_may_share_memory_with_a_plain_parameter(tmp_path):
    model = built()
    gain = model.model.norm.weight.detach()
    sk.wrap(model, lambda w: Odd([w], gain, torch.tensor(1j)), Q)
    assert_same(reloaded(model, tmp_path), model)


@sk.tensor
class NarrowScale:
    codes: torch.Tensor
    scale: torch.Tensor

    def materialize(self):
        return self.codes.float() * self.scale.float()


def test_a_narrow_exposed_field_does_not_set_the_dtype_of_the_model(tmp_path):
    model = sk.wrap(built(), lambda w: NarrowScale(w, torch.ones(1).half()), "*embed_tokens*")
    assert sk.expose(model, fields="scale").dtype == torch.float16
    assert_same(reloaded(model, tmp_path), model)


def test_ties_that_the_config_does_not_declare_come_back(tmp_path):
    model = built()
    attention = model.model.layers[0].self_attn
    attention.k_proj.weight = attention.q_proj.weight
    assert_same(reloaded(sk.wrap(model, qlora, Q), tmp_path / "wrapped"), model)
    assert_same(reloaded(sk.expose(model), tmp_path / "exposed"), model)


def test_another_head_opens_the_folder_of_a_base_model_and_the_reverse(tmp_path):
    model = with_everything(built())
    model.save_pretrained(tmp_path / "whole")
    assert_same(tf.AutoModel.from_pretrained(tmp_path / "whole"), model.model)
    model.model.save_pretrained(tmp_path / "base")
    assert_same(tf.AutoModelForCausalLM.from_pretrained(tmp_path / "base"), model)


def test_copies_pickles_and_sk_load_can_be_saved(tmp_path):
    model = int8()
    sk.save(model, tmp_path / "file")
    others = (
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
        sk.load(built(), tmp_path / "file"),
    )
    for other in others:
        assert_same(reloaded(other, tmp_path / "folder"), model)
        other.model.norm.weight.data += 1
        assert_same(reloaded(other, tmp_path / "changed"), other)


@pytest.mark.parametrize("exposed", [False, True])
@pytest.mark.parametrize("part", ["model", "model.layers", Q.removesuffix(".weight")])
def test_a_model_that_is_changed_in_part_saves_no_weights_until_attached(part, exposed, tmp_path):
    model = built()
    part = sk.wrap(model.get_submodule(part), Int8.encode, nn.Linear)
    if exposed:
        sk.expose(part)
    assert "subclasskit" not in model.config.to_json_string()
    with pytest.raises(sk.SubclassError, match=r"(?s)Int8.*hf\.attach"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.glob("*.safetensors"))
    assert_same(reloaded(hf.attach(model), tmp_path), model)


def test_an_exposed_model_inside_another_is_not_saved_until_attached(tmp_path):
    encoder = tf.BertModel(tf.BertConfig(**TEXT))
    decoder = tf.BertLMHeadModel(tf.BertConfig(**TEXT, is_decoder=True, add_cross_attention=True))
    sk.expose(sk.wrap(decoder, Int8.encode, "*query.weight"))
    model = tf.EncoderDecoderModel(encoder=encoder, decoder=decoder)
    with pytest.raises(sk.ArgumentError, match=r"hf\.attach"):
        model.save_pretrained(tmp_path)
    hf.attach(model).save_pretrained(tmp_path)
    torch.testing.assert_close(
        values(type(model).from_pretrained(tmp_path).decoder), values(decoder), rtol=0, atol=0
    )


def test_bare_exposed_fields_are_not_encoded_as_missing_weights(tmp_path):
    model = sk.expose(int8(tie_word_embeddings=False))
    model.config.save_pretrained(tmp_path)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    with pytest.raises(sk.ArgumentError, match="has exposed fields"):
        type(model).from_pretrained(tmp_path, quantization_config=hf.EncodeConfig(Int8))


def test_what_cannot_be_rebuilt_is_refused_before_any_file_is_written(tmp_path):
    model = sk.expose(int8(Q))
    parametrize.register_parametrization(
        model.model.layers[0].self_attn.q_proj, "weight", nn.Tanh()
    )
    with pytest.raises(sk.ArgumentError, match="another parametrization"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


def edit_header(stored, old, new):
    text = bytes(stored["subclasskit.__header__"].tolist()).decode().replace(old, new)
    stored["subclasskit.__header__"] = torch.tensor(list(text.encode()), dtype=torch.uint8)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda stored: stored.pop(f"subclasskit.{Q}.scale"), r"lacks .*q_proj\.weight\.scale"),
        (lambda stored: stored.pop("subclasskit.__header__"), "lacks subclasskit.__header__"),
        (lambda stored: stored.pop(Q), r"q_proj\.weight"),
        (
            lambda s: s.update({f"subclasskit.{Q}.scale": torch.ones(1, 1)}),
            r"q_proj\.weight\.scale",
        ),
        (
            lambda stored: edit_header(stored, "subclasskit.formats.Int8", "this.s"),
            "No class named",
        ),
        (lambda stored: edit_header(stored, '"version":1', '"version":99'), "Upgrade"),
        (lambda stored: edit_header(stored, '"wrappers"', '"other"'), "cannot be read"),
    ],
)
def test_a_damaged_checkpoint_is_an_error(damage, message, tmp_path):
    int8().save_pretrained(tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    damage(stored)
    save_file({key: value.clone() for key, value in stored.items()}, tmp_path / "model.safetensors")
    with pytest.raises(sk.ArgumentError, match=message):
        tf.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert "this" not in sys.modules


def test_a_class_that_the_config_names_is_never_imported(tmp_path):
    int8().save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["quantization_config"]["classes"] == ["subclasskit.formats.Int8"]
    config["quantization_config"]["classes"] = ["this.s"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(sk.ArgumentError, match="No class named"):
        tf.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert "this" not in sys.modules


def test_other_sizes_are_an_error_even_where_mismatches_are_ignored(tmp_path):
    int8().save_pretrained(tmp_path)
    with pytest.raises(sk.ArgumentError, match=r"_proj\.weight has shape"):
        tf.AutoModelForCausalLM.from_pretrained(
            tmp_path, intermediate_size=32, ignore_mismatched_sizes=True
        )


@pytest.mark.parametrize("size", [48, 80])
@pytest.mark.parametrize("exposed", [False, True])
@pytest.mark.parametrize("make", [m for m in ARCHITECTURES if m.__name__ != "vit"])
def test_embeddings_are_resized_and_stay_tied(make, exposed, size, tmp_path):
    model = built(make)
    embedding = model.get_input_embeddings().weight
    sk.wrap(model, Int8.encode, lambda name, param: param is embedding)
    want = logits(sk.expose(model) if exposed else model)
    model.resize_token_embeddings(size, mean_resizing=size > 64)
    torch.testing.assert_close(logits(model)[..., :48], want[..., :48])
    assert logits(model).shape[-1] == size
    weight, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    assert sk.layers(weight) == [Int8]
    if model.config.tie_word_embeddings:
        assert head.codes.data_ptr() == weight.codes.data_ptr()
    assert_same(reloaded(model, tmp_path), model)


@pytest.mark.parametrize("copied", [False, True])
def test_tie_weights_shares_exposed_fields_and_keeps_the_parameters(copied):
    original = model = sk.expose(int8("*embed_tokens*"))
    model = copy.deepcopy(model) if copied else model
    model(IDS, labels=IDS).loss.backward()
    before = [(param, param.grad) for param in model.parameters()]
    model.zero_grad()
    model.tie_weights()
    model.lm_head = nn.Linear(32, 64, bias=False)
    model.tie_weights()
    model(IDS, labels=IDS).loss.backward()
    for param, (old, grad) in zip(model.parameters(), before, strict=True):
        assert param is old and torch.equal(param.grad, grad)
    assert torch.equal(logits(model), logits(original))
    sk.unexpose(model.double())
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_tie_weights_follows_a_change_of_the_config():
    model = sk.expose(int8(["*embed_tokens*", "lm_head*"], tie_word_embeddings=False))
    model.config.tie_word_embeddings = True
    model.tie_weights()
    want = int8("*embed_tokens*", tie_word_embeddings=False)
    want.lm_head.weight = want.model.embed_tokens.weight
    assert torch.equal(logits(model), logits(want))
