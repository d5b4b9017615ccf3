"""`from_pretrained` with an `EncodeConfig`. The oracle is the dense model with rounded weights."""

import copy
import json
import weakref

import pytest
import torch
import transformers as tf
from torch import nn
from transformers.pytorch_utils import Conv1D

import subclasskit as sk
from subclasskit.formats import MXFP8, NF4, Int4, Int8
from subclasskit.hf import EncodeConfig
from subclasskit.wrappers.encoded import bands

from .models import ARCHITECTURES, IDS, LoRA, built, is_matrix, llama, logits, mixtral, reloaded, t5


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dense")
    built().save_pretrained(folder)
    return folder


def load(folder, *args, auto=tf.AutoModelForCausalLM, loading=(), **options):
    config = EncodeConfig(*args, **options)
    return auto.from_pretrained(folder, quantization_config=config, **dict(loading))


def encoded_names(model):
    named = model.named_parameters(remove_duplicate=False)
    return {name for name, param in named if sk.layers(param)}


@torch.no_grad()
def rounded(model, names, encode):
    for param in {model.get_parameter(name) for name in names}:
        param.copy_(sk.materialize(encode(param.detach())))
    return model


@pytest.mark.parametrize("make", ARCHITECTURES)
def test_it_encodes_the_linear_layers_but_not_the_head(make, tmp_path):
    plain = built(make)
    plain.save_pretrained(tmp_path / "dense", max_shard_size="10KB")
    model = load(tmp_path / "dense", Int4, auto=type(plain), group_size=16)
    layers = [name for name, m in plain.named_modules() if isinstance(m, nn.Linear | Conv1D)]
    heads = ("lm_head", "cls.predictions.decoder", "classifier")
    names = {f"{name}.weight" for name in layers if name not in heads}
    assert encoded_names(model) == names and len(names) >= 4
    rounded(plain, names, lambda weight: Int4.encode(weight, 16))
    torch.testing.assert_close(logits(model), logits(plain))
    assert torch.equal(logits(reloaded(model, tmp_path / "encoded")), logits(model))


@pytest.mark.parametrize("cls", [Int8, Int4, NF4, MXFP8])
def test_a_tied_embedding_is_encoded_by_either_name_and_generates(cls, dense, tmp_path):
    model, names = (
        load(dense, cls, "lm_head.weight"),
        {"lm_head.weight", "model.embed_tokens.weight"},
    )
    assert encoded_names(model) == names
    assert model.lm_head.weight is model.model.embed_tokens.weight
    want = rounded(built(), names, cls.encode).generate(IDS, max_new_tokens=4)
    assert torch.equal(reloaded(model, tmp_path).generate(IDS, max_new_tokens=4), want)


def test_skip_wins_through_a_tie(dense):
    model = load(dense, Int8, sk.select(nn.Embedding, "*q_proj*", skip="lm_head.weight"))
    assert encoded_names(model) == {"model.layers.0.self_attn.q_proj.weight"}


def test_experts_are_encoded_after_transformers_has_merged_them(tmp_path):
    plain = built(mixtral)
    plain.save_pretrained(tmp_path / "dense")
    model = load(tmp_path / "dense", Int8, "*.experts.*")
    assert [model.get_parameter(name).dim() for name in encoded_names(model)] == [3, 3]
    rounded(plain, encoded_names(model), Int8.encode)
    torch.testing.assert_close(logits(model), logits(plain))
    assert torch.equal(logits(reloaded(model, tmp_path / "encoded")), logits(model))


def test_one_dense_weight_is_alive_at_a_time(dense):
    seen, alive = [], []

    @sk.tensor
    class Half:
        codes: torch.Tensor

        def materialize(self):
            return self.codes.float()

        @classmethod
        def encode(cls, weight):
            alive.append(sum(reference() is not None for reference in seen))
            seen.append(weakref.ref(weight.untyped_storage()))
            return cls(weight.half())

    load(dense, Half)
    assert alive == [0] * 7


@pytest.fixture
def small_bands(monkeypatch):
    monkeypatch.setattr(bands, "_CPU_BAND", 5 * 32)


@pytest.mark.parametrize("cls", [Int8, Int4, NF4, MXFP8])
def test_bands_of_rows_give_the_fields_of_the_whole(cls, small_bands, monkeypatch, tmp_path):
    plain, sizes, encode = built(mixtral).bfloat16(), [], cls.encode
    plain.save_pretrained(tmp_path)
    monkeypatch.setattr(cls, "encode", lambda rows: sizes.append(rows.shape) or encode(rows))
    model = load(tmp_path, cls, is_matrix)
    assert {(5, 32), (1, 128, 32)} <= set(sizes) and not {(64, 32), (4, 128, 32)} & set(sizes)
    for name in encoded_names(model):
        got, want = model.get_parameter(name), encode(plain.get_parameter(name).detach())
        assert (type(got), got.dtype, got.stride()) == (cls, want.dtype, want.stride())
        fields = (sk.tensors_in(sk.fields_of(each)) for each in (got, want))
        torch.testing.assert_close(*fields, rtol=0, atol=0)


@sk.tensor(rowwise=True)
class Scaled:
    codes: torch.Tensor
    scale: torch.Tensor
    is_negative: bool = False

    def materialize(self):
        return self.codes * self.scale

    @classmethod
    def encode(cls, dense, scale=None, together=False):
        if scale is None:
            peak = dense.abs().amax(-1, keepdim=True)
            scale = (peak.max().expand_as(peak).clone() if together else peak) / 7
        return cls((dense / scale).round(), scale, bool(dense[..., -1].sum() < 0))


@pytest.mark.parametrize("options", [{}, {"scale": torch.linspace(0.01, 0.02, 64)[:, None]}])
def test_what_bands_would_change_is_encoded_whole(options, small_bands, dense):
    got = load(dense, Scaled, "lm_head.weight", **options).lm_head.weight
    want = Scaled.encode(built().lm_head.weight.detach(), **options)
    torch.testing.assert_close(sk.fields_of(got), sk.fields_of(want), rtol=0, atol=0)


def test_a_false_declaration_is_not_relied_on(small_bands, dense):
    with pytest.raises(sk.DefinitionError, match="depends on its position or on the other rows"):
        load(dense, Scaled, "*down_proj.weight", together=True)


@pytest.mark.parametrize("auto", [tf.AutoModelForCausalLM, tf.LlamaForCausalLM])
def test_dtype_applies_to_encoding_and_to_reloading(auto, dense, tmp_path):
    model = load(dense, Int8, auto=auto, loading={"dtype": torch.bfloat16})
    assert {param.dtype for param in model.parameters()} == {torch.bfloat16}
    assert torch.equal(logits(reloaded(model, tmp_path)), logits(model))
    wide = auto.from_pretrained(tmp_path, dtype=torch.float32)
    assert {param.dtype for param in wide.parameters()} == {torch.float32}
    assert encoded_names(wide) == encoded_names(model)
    torch.testing.assert_close(logits(wide), logits(model.float()), atol=0.01, rtol=0)


def test_modules_that_transformers_keeps_in_float32_stay_so(tmp_path):
    built(t5).save_pretrained(tmp_path / "dense")
    options = {"auto": tf.AutoModelForSeq2SeqLM, "loading": {"dtype": torch.float16}}
    model = load(tmp_path / "dense", Int8, **options)
    again = reloaded(model, tmp_path / "encoded")
    assert again.encoder.block[0].layer[1].DenseReluDense.wo.weight.dtype == torch.float32
    assert torch.equal(logits(again), logits(model))


def test_a_new_head_is_encoded_if_it_is_chosen(dense):
    auto = tf.AutoModelForSequenceClassification
    assert "score.weight" not in encoded_names(load(dense, Int8, auto=auto))
    assert "score.weight" in encoded_names(load(dense, Int8, nn.Linear, auto=auto))


def test_a_pickled_checkpoint_is_encoded(tmp_path):
    plain = built()
    plain.config.save_pretrained(tmp_path)
    torch.save(plain.state_dict(), tmp_path / "pytorch_model.bin")
    model = load(tmp_path, Int8, [nn.Linear, nn.Embedding])
    assert model.lm_head.weight is model.model.embed_tokens.weight
    torch.testing.assert_close(
        logits(model), logits(rounded(plain, encoded_names(model), Int8.encode))
    )


def test_a_device_map_counts_the_encoded_size(dense, tmp_path):
    size = sum(param.nbytes for param in built().parameters())
    options = {"device_map": "sequential", "max_memory": {"cpu": int(size * 0.8)}}
    model = load(dense, Int8, loading=options)
    model.save_pretrained(tmp_path)
    again = tf.AutoModelForCausalLM.from_pretrained(tmp_path, **options)
    assert torch.equal(logits(again), logits(model))


def test_only_dense_weights_may_go_to_the_disk(dense, tmp_path):
    places = {"model.layers": "cpu", "model.rotary_emb": "cpu", "model.embed_tokens": "cpu"}
    places |= {"lm_head": "cpu", "model.norm": "disk"}
    options = {"device_map": places, "offload_folder": tmp_path}
    assert torch.equal(logits(load(dense, Int8, loading=options)), logits(load(dense, Int8)))
    options["device_map"] = places | {"model.layers": "disk"}
    with pytest.raises(sk.ArgumentError, match=r"down_proj\.weight.* on the disk"):
        load(dense, Int8, loading=options)


def test_a_misshapen_weight_is_an_error(dense):
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        load(dense, Int8, loading={"intermediate_size": 32})


def test_an_error_in_encode_is_raised_with_the_name(dense):
    with pytest.raises(sk.SubclassError, match=r"encoding model\.layers\.0\.\w+\.\w+\.weight"):
        load(dense, Int4, group_size=48)


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        (["Int8"], {}, "`cls` is 'Int8'"),
        ([Int8.encode], {}, "Pass an @sk.tensor class"),
        ([LoRA], {}, "LoRA has no `encode`"),
        ([Int4], {"group": 8}, "group"),
        ([Int8, 3], {}, "`where` is 3"),
        ([Int8, "q_proj"], {}, "matches no parameter"),
    ],
)
def test_bad_arguments_are_refused(args, options, message, dense):
    with pytest.raises(sk.ArgumentError, match=message):
        load(dense, *args, **options)


def test_the_config_holds_only_names_and_cannot_encode_again(dense):
    config = EncodeConfig(Int4, lambda name, param: "q_proj" in name, group_size=16)
    plain = json.loads(json.dumps(config.to_dict()))
    assert plain["classes"] == ["subclasskit.formats.Int4"]
    with pytest.raises(sk.ArgumentError, match="describes a saved model"):
        tf.AutoModelForCausalLM.from_pretrained(dense, quantization_config=plain)


def test_dequantize_gives_an_ordinary_model(dense, tmp_path):
    model = load(dense, Int8, [nn.Linear, nn.Embedding])
    sk.expose(model, "*embed_tokens*").save_pretrained(tmp_path / "encoded")
    want, copied = logits(model), copy.deepcopy(model)
    assert model.dequantize() is model and not encoded_names(model)
    assert (
        type(model.lm_head) is nn.Linear and model.lm_head.weight is model.model.embed_tokens.weight
    )
    torch.testing.assert_close(logits(reloaded(model, tmp_path / "plain")), want)
    built(llama).save_pretrained(tmp_path / "ordinary")
    saved = [
        json.loads((tmp_path / name / "config.json").read_text()) for name in ("plain", "ordinary")
    ]
    assert saved[0] == saved[1]
    assert {param.dtype for param in copied.dequantize(torch.float64).parameters()} == {
        torch.float64
    }
