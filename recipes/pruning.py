"""A masked weight that stays sparse under any optimizer.

Zeros that are merely written into a weight fill up again at the next step. `torch.nn.utils.prune`
keeps a dense `weight_orig` and masks it in a hook before each forward, which renames the parameter
and misses any code that reads the weight elsewhere. Here the mask belongs to the weight: every
write goes through `reencode` and every gradient through `encode_grad`, so an optimizer that looks
at whole matrices, or at the gradient's norm, sees only the weights that are left.

The zeros are still stored and multiplied, so this saves neither memory nor time. Loading a dense
checkpoint keeps the mask, and loading a pruned one brings its own.
"""

import copy
from functools import partial

import torch
from torch import nn, optim
from torch.nn.utils import prune

import subclasskit as sk


@sk.tensor
class Pruned:
    kept: torch.Tensor
    mask: torch.Tensor

    def materialize(self):
        return self.kept.where(self.mask, 0)

    def reencode(self, dense):
        return Pruned(dense.where(self.mask, 0), self.mask)

    encode_grad = reencode


def by_magnitude(weight, sparsity=0.8):
    """Drops the smallest weights. On a weight that is pruned already, it prunes further."""
    dense = sk.materialize(weight)
    ranks = dense.abs().flatten().argsort().argsort().view(dense.shape)
    return Pruned(dense, ranks >= round(sparsity * dense.numel()))


OPTIMIZERS = {
    "SGD with momentum": partial(optim.SGD, lr=0.1, momentum=0.9),
    "AdamW, foreach": partial(optim.AdamW, lr=0.02, foreach=True),
    "AdamW, fused": partial(optim.AdamW, lr=0.02, fused=True),
    "Adafactor": partial(optim.Adafactor, lr=0.1),
    "Muon": partial(optim.Muon, lr=0.05),
    "LBFGS": partial(optim.LBFGS, lr=0.5, max_iter=1),
}


def train(model, make_optimizer, x, y):
    optimizer = make_optimizer(model.parameters())

    def closure():
        optimizer.zero_grad()
        loss = (model(x) - y).square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        return loss

    for _ in range(15):
        optimizer.step(closure)
    return closure().item()


def main():
    torch.manual_seed(0)
    start = nn.Sequential(nn.Linear(16, 40, bias=False), nn.Tanh(), nn.Linear(40, 4, bias=False))
    x = torch.randn(128, 16)
    y = x[:, :4].sin()

    print(f"{'optimizer':20}{'zeros':>7}{'loss':>9}{'torch.nn.utils.prune':>22}")
    for name, make_optimizer in OPTIMIZERS.items():
        model, plain = sk.wrap(copy.deepcopy(start), by_magnitude), copy.deepcopy(start)
        for layer in plain[::2]:
            prune.l1_unstructured(layer, "weight", amount=0.8)
            # Adafactor sizes its step by the whole matrix, the hidden weights included.
            layer.weight_orig.detach().mul_(layer.weight_mask)
        loss, expected = train(model, make_optimizer, x, y), train(plain, make_optimizer, x, y)
        zeros = nn.utils.parameters_to_vector(model.parameters()).eq(0).float().mean()
        print(f"{name:20}{zeros:7.0%}{loss:9.4f}{expected:22.4f}")
        for ours, theirs in zip(model[::2], plain[::2], strict=True):
            torch.testing.assert_close(sk.materialize(ours.weight), theirs.weight)
    print("Every optimizer's weights match plain torch.")


if __name__ == "__main__":
    main()
