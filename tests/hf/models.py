"""Tiny transformers models, and wrappers to put in them. A second process imports this too."""

import torch
import transformers as tf
from torch import nn

import subclasskit as sk
from subclasskit.formats import Int8

IDS = torch.arange(3, 19).view(2, 8)
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 64}


def llama(**options):
    return tf.LlamaForCausalLM(tf.LlamaConfig(**TEXT | {"tie_word_embeddings": True} | options))


def gpt2():
    config = tf.GPT2Config(vocab_size=64, n_positions=16, n_embd=32, n_layer=1, n_head=2)
    return tf.GPT2LMHeadModel(config)


def t5():
    config = tf.T5Config(vocab_size=64, d_model=32, d_kv=16, d_ff=64, num_layers=1, num_heads=2)
    return tf.T5ForConditionalGeneration(config)


def bert():
    return tf.BertForMaskedLM(tf.BertConfig(**TEXT))


def vit():
    return tf.ViTForImageClassification(tf.ViTConfig(**SIZES, image_size=8, patch_size=4))


def mixtral():
    return tf.MixtralForCausalLM(
        tf.MixtralConfig(**TEXT, num_key_value_heads=2, num_local_experts=4)
    )


ARCHITECTURES = [llama, gpt2, t5, bert, vit, mixtral]


def built(make=llama, **options):
    torch.manual_seed(0)
    return make(**options).eval()


@torch.no_grad()
def logits(model):
    if model.main_input_name == "pixel_values":
        return model(torch.linspace(-1, 1, 192).view(1, 3, 8, 8)).logits
    more = {"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {}
    return sk.materialize(model(IDS, **more)[0])


@sk.tensor
class LoRA:
    base: torch.Tensor
    left: torch.Tensor
    right: torch.Tensor
    alpha: float = 1.0

    def materialize(self):
        return self.base + self.alpha * (self.left @ self.right)


def qlora(dense, alpha=0.5):
    *batch, rows, columns = dense.shape
    left, right = torch.randn(*batch, rows, 4) / 8, torch.randn(*batch, columns, 4) / 8
    return LoRA(Int8.encode(dense), left, right.mT, alpha)


@sk.tensor
class Normalized:
    """Lossless."""

    mantissa: torch.Tensor
    exponent: torch.Tensor

    def materialize(self):
        return self.mantissa * 2.0**self.exponent

    @classmethod
    def encode(cls, dense):
        exponent = dense.abs().max().frexp().exponent
        return cls(dense * 2.0**-exponent, exponent)


@sk.tensor
class Tagged:
    payload: torch.Tensor
    tag: str = ""


@sk.parameter
class Role(nn.Parameter):
    role: str = "other"
    partner: torch.Tensor | None = None
    ema: torch.Tensor | None = sk.field(default=None, follows=True)


def is_matrix(name, param):
    return param.dim() >= 2 and name.endswith(("weight", "_proj")) and param.dim() < 4


def with_everything(model):
    """Nested, transparent, exposed, tied and annotated weights, and some of them frozen."""
    names = [name for name, param in model.named_parameters() if is_matrix(name, param)]
    sk.wrap(model, qlora, names[::2])
    sk.wrap(model, lambda dense: Tagged(Int8.encode(dense), "kept"), names[1::2])
    for name in names[1::2]:
        model.get_parameter(name).requires_grad_(False)
    sk.annotate(model, Role, "*", role="any")
    return sk.expose(model, names[::4], fields=["left", "right"])


def structure(model):
    """Everything about the model's tensors but their values."""
    first, found = {}, {}
    tensors = (*model.named_parameters(remove_duplicate=False), *model.named_buffers())
    for name, tensor in tensors:
        annotations = {cls: repr(fields) for cls, fields in sk.annotations_of(tensor).items()}
        kind = sk.layers(tensor), tensor.dtype, tensor.stride(), tensor.requires_grad
        found[name] = *kind, annotations, first.setdefault(id(tensor), name)
    return found


def values(model):
    return {name: sk.materialize(t).clone() for name, t in model.state_dict().items()}


def assert_same(got, want):
    assert structure(got) == structure(want)
    torch.testing.assert_close(values(got), values(want), rtol=0, atol=0)
    assert torch.equal(logits(got), logits(want))


def reloaded(model, folder, **options):
    model.save_pretrained(folder, **options)
    again, report = type(model).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return again
