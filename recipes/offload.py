"""Weights that stay in their safetensors file until an operator needs them.

`OnDisk` holds no tensor. `tensor_meta` tells torch its shape and dtype, and `materialize` reads it,
for one operator at a time. There are no hooks on modules, so it also serves code that reads a
weight from elsewhere, as `nn.MultiheadAttention` does with its output layer. Autograd saves the
wrapper and not what was read, so a backward pass to the input holds no weights either.

Every use reads the file again, and the file must stay as it is. The weights are frozen: a write
raises. Buffers are not offloaded, and a model that has some on the meta device must load them.
"""

import tempfile
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import nn

import subclasskit as sk


@sk.tensor
class OnDisk:
    path: str
    key: str
    sizes: tuple[int, ...]
    stored_dtype: torch.dtype

    def tensor_meta(self):
        return self.sizes, self.stored_dtype, "cpu"

    def materialize(self):
        with safe_open(self.path, "pt") as file:
            return file.get_tensor(self.key)


def offload(model, path):
    """Points each parameter at the file's tensor of its name. The model may be on meta."""

    def on_disk(weight, name):
        return OnDisk(str(path), name, tuple(weight.shape), weight.dtype)

    return sk.wrap(model.requires_grad_(False), on_disk, with_name=True)


def make_model():
    layer = nn.TransformerEncoderLayer(128, 4, 512, dropout=0, batch_first=True, norm_first=True)
    return nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)


def run(model, x):
    out = model(x)
    return out, torch.autograd.grad(out.square().mean(), x)


def main():
    torch.manual_seed(0)
    plain, x = make_model(), torch.randn(2, 16, 128, requires_grad=True)
    for weight in plain.parameters():
        nn.init.normal_(weight, std=0.1)
    with torch.device("meta"):
        model = make_model()

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.safetensors")
        save_file(plain.state_dict(), path)
        offload(model, path)
        print(f"{'model':10}{'bytes of weights in memory':>28}")
        for name, each in {"plain": plain, "OnDisk": model}.items():
            print(f"{name:10}{sk.summary(each).stored_bytes:28,}")

        with sk.fallbacks() as reads:
            results = run(model, x)
        print(f"In forward and backward, {reads.total()} operators read from the file.")
        torch.testing.assert_close(results, run(plain, x))
        torch.testing.assert_close(run(model.double(), x.double()), run(plain.double(), x.double()))
    print("The output and the input's gradient match plain torch, also after a cast.")


if __name__ == "__main__":
    main()
