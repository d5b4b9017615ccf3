"""A Llama of transformers, with tied embeddings, on a 2 x 2 mesh."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import subclasskit as sk
from subclasskit.formats import NF4, Int4
from tests.distributed.models import Adapted, block_diagonal, layers, mesh, sgd, values
from tests.distributed.ranks import DEVICE, on_four_ranks

PLAN = {
    "self_attn.[qkv]_proj": ColwiseParallel(),
    "self_attn.o_proj": RowwiseParallel(),
    "mlp.[gu]*_proj": ColwiseParallel(),
    "mlp.down_proj": RowwiseParallel(),
}


def qlora(model):
    def adapt(dense):
        return Adapted(NF4.encode(dense), [0 * dense[:, :2], dense[:2].clone()])

    return sk.expose(sk.wrap(model, adapt, "*_proj.weight"), fields="factors.*")


def quantized(model):
    sk.wrap(model, Int4.encode, [nn.Linear, nn.Embedding])
    for param in model.parameters():
        param.requires_grad_(not sk.layers(param))
    return model


KINDS = {
    "Int4": quantized,
    "QLoRA": qlora,
    "blocks": lambda model: sk.wrap(model, block_diagonal, "*_proj.weight"),
}


def llama(kind, seed=0):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 50, "hidden_size": 64, "intermediate_size": 128}
    config = LlamaConfig(
        **sizes,
        num_hidden_layers=1,
        num_attention_heads=4,
        tie_word_embeddings=True,
        use_cache=False,
    )
    torch.manual_seed(seed)
    model = KINDS[kind](LlamaForCausalLM(config).to(DEVICE))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


def spread(model):
    for layer in model.model.layers:
        fully_shard(parallelize_module(layer, mesh(2, 2)["tp"], PLAN), mesh=mesh(2, 2)["dp"])
    return fully_shard(model, mesh=mesh(2, 2)["dp"])


def train(model, batches):
    optimizer = sgd(model.parameters())
    for step in range(2):
        for batch in batches:
            random = torch.Generator().manual_seed(2 * step + batch)
            tokens = torch.randint(50, (2, 6), generator=random).to(DEVICE)
            (model(tokens, labels=tokens).loss / len(batches)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@pytest.mark.parametrize("kind", KINDS)
@on_four_ranks
def test_it_trains_as_one_process(kind):
    model = train(spread(llama(kind)), [mesh(2, 2)["dp"].get_local_rank()])
    reference = train(llama(kind), [0, 1])
    torch.testing.assert_close(values(model), values(reference))
    assert layers(model) == layers(reference)
    assert model.lm_head.weight is model.model.embed_tokens.weight
