"""Two structured weights for `nn.Linear`, both computed with `sk.block_diag_addmm`.

`sk.BlockDiagonal` has blocks of one size, and its blocks never exchange information. `Blocks` lifts
the first limit: it keeps one stack for each size. `Monarch` lifts the second: two block-diagonal
factors with a transpose between them let every input reach every output (Dao et al., 2022).

`materialize` says which matrix each stands for, so every operator works. A differentiable rule for
`F.linear` then trains the blocks without forming that matrix or its gradient. Neither class has an
`encode`, so train them through `sk.expose`. `Monarch` is square, with a side such as 8 * 8.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn

import subclasskit as sk


@sk.tensor
class Blocks:
    stacks: list[torch.Tensor]  # each is (count, rows, columns)

    def materialize(self):
        return torch.block_diag(*[block for stack in self.stacks for block in stack])


@Blocks.implements(F.linear, differentiable=True)
def _(input, weight, bias=None):
    if not isinstance(weight, Blocks):
        return NotImplemented
    parts = input.split([len(stack) * stack.shape[2] for stack in weight.stacks], -1)
    pairs = zip(parts, weight.stacks, strict=True)
    out = torch.cat([sk.block_diag_addmm(None, part, stack.mT) for part, stack in pairs], -1)
    return out if bias is None else out + bias


@sk.tensor
class Monarch:
    first: torch.Tensor  # (i, l, k): block i takes its input l to block k of the second factor
    second: torch.Tensor  # (k, i, j)

    def materialize(self):
        return torch.einsum("ilk,kij->kjil", self.first, self.second).flatten(2).flatten(0, 1)

    @classmethod
    def nearest(cls, dense):
        """For each k and i the entries form a matrix of rank one, so an SVD finds the best."""
        size = math.isqrt(len(dense))
        u, s, vh = torch.linalg.svd(dense.reshape([size] * 4).transpose(1, 2))
        root = s[..., :1].sqrt()
        return cls((root * vh[..., 0, :]).permute(1, 2, 0).contiguous(), root * u[..., 0])


@Monarch.implements(F.linear, differentiable=True)
def _(input, weight, bias=None):
    if not isinstance(weight, Monarch):
        return NotImplemented
    hidden = sk.block_diag_addmm(None, input, weight.first)
    shuffled = hidden.unflatten(-1, (len(weight.first), -1)).mT.flatten(-2)
    return sk.block_diag_addmm(bias, shuffled, weight.second)


def fit(forward, parameters, target: torch.Tensor) -> float:
    """Learns the product with `target`, and returns the error that is left, relative to it."""
    optimizer, generator = torch.optim.Adam(parameters, lr=0.02), torch.Generator().manual_seed(0)
    for _ in range(150):
        x = torch.randn(128, target.shape[1], generator=generator)
        optimizer.zero_grad()
        loss = F.mse_loss(forward(x), x @ target.T) / (x @ target.T).square().mean()
        loss.backward()
        optimizer.step()
    return loss.item()


def fit_both_ways(weight: Blocks | Monarch, target: torch.Tensor) -> tuple[int, float, float]:
    """The number of parameters, and the errors of the wrapper and of plain torch."""
    if isinstance(weight, Blocks):
        plain = [stack.clone().requires_grad_() for stack in weight.stacks]
        expected = fit(lambda x: x @ torch.block_diag(*plain[0], *plain[1]).T, plain, target)
    else:
        plain = [factor.clone().requires_grad_() for factor in (weight.first, weight.second)]

        def forward(x):
            return torch.einsum("bil,ilk,kij->bkj", x.view(-1, 8, 8), *plain).flatten(1)

        expected = fit(forward, plain, target)

    layer = nn.Linear(64, 64, bias=False)
    layer.weight = nn.Parameter(weight)
    sk.expose(layer)
    with sk.strict():  # forming the dense matrix would raise
        error = fit(layer, layer.parameters(), target)
    torch.testing.assert_close(error, expected, rtol=1e-3, atol=1e-5)
    return sum(p.numel() for p in layer.parameters()), error, expected


def main() -> None:
    torch.manual_seed(0)
    hadamard = torch.ones(1, 1)
    for _ in range(6):
        hadamard = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / math.sqrt(2), hadamard)
    separate = torch.block_diag(torch.randn(32, 32), *torch.randn(4, 8, 8)) / 4
    # A Monarch matrix can be the Hadamard transform once the outputs are put in its own order.
    mixing = hadamard.view(8, 8, 64).transpose(0, 1).reshape(64, 64)

    print(f"{'target':<18}{'weight':<9}{'parameters':>11}{'error':>8}{'plain torch':>13}")
    for name, target in ("separate groups", separate), ("Hadamard", mixing):
        blocks = Blocks([torch.randn(1, 32, 32) / 8, torch.randn(4, 8, 8) / 8])
        for weight in blocks, Monarch.nearest(torch.randn(64, 64) / 8):
            size, error, expected = fit_both_ways(weight, target)
            print(f"{name:<18}{type(weight).__name__:<9}{size:>11,}{error:>8.3f}{expected:>13.3f}")
    torch.testing.assert_close(Monarch.nearest(mixing).materialize(), mixing)
    print("A dense weight has 4,096 parameters. Monarch.nearest finds the transform exactly.")


if __name__ == "__main__":
    main()
