"""Each parameter loads its own slice of a fused QKV checkpoint, before and after quantization.

In tensor parallelism each rank holds some of the attention heads. Cutting a fused matrix into equal
runs of rows would give rank 0 all the queries; it needs its share of each of Q, K and V. The
annotation keeps that knowledge on the parameter, so one loader of three lines serves any model.
Quantizing usually replaces a parameter, and what was attached to it is lost. `sk.wrap` keeps the
annotation, so the same loader fills a model that is quantized already.

The ranks run one after another here; sharded_training.py uses real processes. Every section must
divide evenly among them, so there can be no more ranks than key heads.
"""

import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import save_file
from torch import nn

import subclasskit as sk
from subclasskit.formats import Int8

WIDTH, HEAD, QUERY_HEADS, KEY_HEADS, WORLD = 64, 8, 8, 4, 2


@sk.parameter
class Sharded(nn.Parameter):
    shard_dim: int
    sections: tuple[int, ...]  # the sizes, on one rank, of the matrices that were fused

    @torch.no_grad()
    def load(self, stored, rank, world):
        """`stored` is a safetensors slice, so only this rank's part is read."""
        whole = [n * world if dim == self.shard_dim else n for dim, n in enumerate(self.shape)]
        if stored.get_shape() != whole:
            raise ValueError(f"{world} ranks need a {whole} tensor, not {stored.get_shape()}.")
        parts, start = [], 0
        for size in self.sections:
            ours = slice(start + rank * size, start + (rank + 1) * size)
            parts.append(stored[(slice(None),) * self.shard_dim + (ours,)])
            start += size * world
        self.copy_(torch.cat(parts, self.shard_dim))


def load_shard(model, path, rank, world):
    with safe_open(path, "pt") as file:
        for name, param in model.named_parameters():
            param.load(file.get_slice(name), rank, world)


def attend(q, k, v):
    heads = (t.unflatten(-1, (-1, HEAD)).transpose(-2, -3) for t in (q, k, v))
    return F.scaled_dot_product_attention(*heads, enable_gqa=True).transpose(-2, -3).flatten(-2)


class Attention(nn.Module):
    """One rank's heads. The outputs of all the ranks add up to those of the whole layer."""

    def __init__(self, world):
        super().__init__()
        q, kv = QUERY_HEADS // world * HEAD, KEY_HEADS // world * HEAD
        self.qkv = Sharded(torch.zeros(q + 2 * kv, WIDTH), shard_dim=0, sections=(q, kv, kv))
        self.out = Sharded(torch.zeros(WIDTH, q), shard_dim=1, sections=(q,))

    def forward(self, x):
        return F.linear(attend(*F.linear(x, self.qkv).split(self.qkv.sections, -1)), self.out)


@torch.no_grad()
def main():
    torch.manual_seed(0)
    q, k, v = (torch.randn(n * HEAD, WIDTH) / 8 for n in (QUERY_HEADS, KEY_HEADS, KEY_HEADS))
    out, x = torch.randn(WIDTH, QUERY_HEADS * HEAD) / 8, torch.randn(2, 10, WIDTH)
    expected = attend(x @ q.T, x @ k.T, x @ v.T) @ out.T

    dense = [Attention(WORLD) for _ in range(WORLD)]
    quantized = [sk.wrap(Attention(WORLD), Int8.encode) for _ in range(WORLD)]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "attention.safetensors"
        save_file({"qkv": torch.cat([q, k, v]), "out": out}, path)
        for rank in range(WORLD):
            load_shard(dense[rank], path, rank, WORLD)
            load_shard(quantized[rank], path, rank, WORLD)
    print(sk.summary(quantized[0]))

    for label, ranks, allowed in [("float32", dense, 1e-5), ("Int8", quantized, 0.02)]:
        error = torch.dist(sum(rank(x) for rank in ranks), expected) / expected.norm()
        print(f"{label}: the sum of {WORLD} ranks is within {error:.2%} of the whole plain layer.")
        assert error < allowed
    for loaded_first, quantized_first in zip(dense, quantized, strict=True):
        sk.wrap(loaded_first, Int8.encode)
        torch.testing.assert_close(loaded_first(x), quantized_first(x), rtol=0, atol=0)
    print("Loading and then quantizing matches quantizing and then loading.")


if __name__ == "__main__":
    main()
