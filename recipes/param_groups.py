"""Turn no-decay and learning-rate annotations into optimizer groups.

Training scripts pick optimizer groups by matching names, such as "bias" or "norm", which goes wrong
without a word when a layer is renamed or a model is put inside another. Here the layer that makes a
parameter says how it is trained, and `param_groups` reads that from any model. The annotations
survive building on the meta device, which replaces every parameter.

A group's settings are read once, when the optimizer is built. A scheduler that multiplies the
rates keeps their ratios; one that sets an absolute rate does not.
"""

import copy
from collections import defaultdict

import torch
from torch import nn

import subclasskit as sk


@sk.parameter
class NoDecay(nn.Parameter):
    pass


@sk.parameter
class ScaledRate(nn.Parameter):
    lr_scale: float


def param_groups(model, lr, weight_decay):
    """One group for each distinct setting, with the parameters that are trained."""
    groups = defaultdict(list)
    for name, param in model.named_parameters():
        if param.requires_grad:
            scale = param.lr_scale if isinstance(param, ScaledRate) else 1
            decay = 0.0 if isinstance(param, NoDecay) else weight_decay
            groups[lr * scale, decay].append((name, param))
    return [
        {"params": params, "lr": rate, "weight_decay": decay}
        for (rate, decay), params in groups.items()
    ]


class Gate(nn.Module):
    """No rule on names would guess how this parameter is to be trained."""

    def __init__(self, size):
        super().__init__()
        self.opening = NoDecay(ScaledRate(torch.ones(size), lr_scale=10))

    def forward(self, x):
        return x * self.opening


def train(model, groups, x, y):
    optimizer = torch.optim.AdamW(groups)
    for _ in range(20):
        optimizer.zero_grad()
        (model(x) - y).square().mean().backward()
        optimizer.step()
    return optimizer


def main():
    torch.manual_seed(0)
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), Gate(16), nn.Linear(16, 1))
    # Layers that are not ours are annotated from outside.
    sk.annotate(model, NoDecay, where=lambda name, p: p.dim() == 1)
    sk.annotate(model, ScaledRate, where="0.*", lr_scale=0.1)
    model.to_empty(device="cpu")
    for param in model.parameters():
        nn.init.normal_(param, std=0.3)

    plain = copy.deepcopy(model)
    for layer in plain:
        for name, param in layer.named_parameters():
            setattr(layer, name, sk.strip(param))
    x, y = torch.randn(64, 8), torch.randn(64, 1)
    optimizer = train(model, param_groups(model, lr=0.01, weight_decay=0.1), x, y)
    print(f"{'lr':>6}{'decay':>7}  parameters")
    for group in optimizer.param_groups:
        print(f"{group['lr']:6g}{group['weight_decay']:7g}  {', '.join(group['param_names'])}")

    by_hand = [
        {"params": [plain[0].weight], "lr": 0.001, "weight_decay": 0.1},
        {"params": [plain[0].bias], "lr": 0.001, "weight_decay": 0.0},
        {"params": [*plain[1].parameters(), plain[3].bias], "lr": 0.01, "weight_decay": 0.0},
        {"params": [plain[2].opening], "lr": 0.1, "weight_decay": 0.0},
        {"params": [plain[3].weight], "lr": 0.01, "weight_decay": 0.1},
    ]
    train(plain, by_hand, x, y)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    print("Training matches plain torch with the groups written out by hand.")


if __name__ == "__main__":
    main()
