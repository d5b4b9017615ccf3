"""Dense against block-diagonal layers on scikit-learn's digits: accuracy, parameters and time.

A square layer of width d has d * d weights. Keeping only b blocks on its diagonal divides the
weights and the multiplications by b. `sk.BlockDiagonal` does that to an existing `nn.Linear`,
with gradients and optimizer state that stay block-sized; `sk.FlexiLinear` is a layer made so.

Blocks do not exchange information, so something dense must mix the features before and after.
The wrapper adds a fixed cost to every operator, which only a wide layer pays back. The times are
those of one short run; benchmarks/block_diag.py measures with more care.
"""

import copy
import time

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

import subclasskit as sk

WIDTH, BLOCKS = 768, 16


class SeparateBlocks(nn.Module):
    """The same layer in plain torch, to compare with."""

    def __init__(self, blocks: torch.Tensor, bias: torch.Tensor) -> None:
        super().__init__()
        self.blocks = nn.Parameter(blocks.detach().clone())
        self.bias = nn.Parameter(bias.detach().clone())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = zip(x.chunk(len(self.blocks), -1), self.blocks, strict=True)
        return torch.cat([part @ block for part, block in parts], -1) + self.bias


def middle_layers() -> dict[str, nn.Module]:
    """A dense layer, and three block-diagonal ones that start from the same numbers."""
    flexi = sk.FlexiLinear(WIDTH, WIDTH, bias=True, num_subspaces=BLOCKS)
    wrapped = nn.Linear(WIDTH, WIDTH)
    # nn.Linear keeps its weight as (out, in), and FlexiLinear as (in, out).
    wrapped.weight = nn.Parameter(sk.BlockDiagonal(flexi.weight.detach().mT.contiguous()))
    wrapped.bias = copy.deepcopy(flexi.bias)
    return {
        "dense": nn.Linear(WIDTH, WIDTH),
        "plain torch blocks": SeparateBlocks(flexi.weight, flexi.bias),
        "FlexiLinear": flexi,
        "BlockDiagonal": wrapped,
    }


def train(model: nn.Module, x: torch.Tensor, y: torch.Tensor, epochs: int = 3) -> float:
    """Returns the CPU seconds that it took."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    start = time.process_time()
    for _ in range(epochs):
        for inputs, labels in zip(x.split(90), y.split(90), strict=True):
            optimizer.zero_grad()
            F.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
    return time.process_time() - start


def stored(layer: nn.Module) -> int:
    tensors = [p.blocks if isinstance(p, sk.BlockDiagonal) else p for p in layer.parameters()]
    return sum(t.numel() for t in tensors)


def main() -> None:
    torch.manual_seed(0)
    images, labels = load_digits(return_X_y=True)
    split = train_test_split(images.astype("float32") / 16, labels, random_state=0)
    x, test_x, y, test_y = map(torch.as_tensor, split)
    first, last = nn.Linear(64, WIDTH), nn.Linear(WIDTH, 10)

    scores = {}
    print(f"{'middle layer':<20}{'parameters':>12}{'test accuracy':>15}{'training':>11}")
    for name, middle in middle_layers().items():
        model = nn.Sequential(
            copy.deepcopy(first), nn.GELU(), middle, nn.GELU(), copy.deepcopy(last)
        )
        # Any operator that formed the dense matrix would raise here.
        with sk.strict():
            seconds = train(model, x, y)
        scores[name] = model(test_x).detach()
        accuracy = (scores[name].argmax(1) == test_y).float().mean()
        print(f"{name:<20}{stored(middle):>12,}{accuracy:>15.1%}{seconds:>9.2f} s")

    for name in ("FlexiLinear", "BlockDiagonal"):
        torch.testing.assert_close(scores[name], scores["plain torch blocks"], rtol=1e-3, atol=1e-3)
    print("After training, both give the outputs of the plain torch blocks.")


if __name__ == "__main__":
    main()
