"""What annotations cost: in a training step, and to put on a large model."""

from __future__ import annotations

import copy
import gc
import statistics
import time
from collections.abc import Callable

import torch
from timing import compare, machine, verdict
from torch import nn

import subclasskit as sk


@sk.parameter
class Sharded(nn.Parameter):
    shard_dim: int = 0


@sk.parameter
class NoDecay(nn.Parameter):
    pass


def annotated(model: nn.Module) -> nn.Module:
    return sk.annotate(sk.annotate(model, Sharded, shard_dim=1), NoDecay)


def training_step(model: nn.Module, x: torch.Tensor, foreach: bool) -> Callable[[], None]:
    optimizer = torch.optim.AdamW(model.parameters(), foreach=foreach)

    def step() -> None:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    return step


def training() -> None:
    layer = nn.TransformerEncoderLayer(64, 4, 256, dropout=0.0, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2), torch.randn(8, 32, 64)
    for foreach in (False, True):
        seconds = compare(
            {
                "plain": training_step(copy.deepcopy(model), x, foreach),
                "annotated": training_step(annotated(copy.deepcopy(model)), x, foreach),
            },
            rounds=61,
        )
        ratio = seconds["annotated"] / seconds["plain"]
        print(
            f"transformer step, foreach={foreach}: plain {seconds['plain'] * 1e3:.2f} ms, "
            f"annotated {ratio:.3f}x (target 1.05x: {verdict(ratio <= 1.05)})"
        )


def seconds_to_annotate(parameters: int) -> float:
    model = nn.Sequential(*(nn.Linear(1, 1) for _ in range(parameters // 2)))
    gc.collect()
    start = time.process_time()
    sk.annotate(model, Sharded, shard_dim=1)
    return time.process_time() - start


def scaling() -> None:
    # Each round needs fresh models, so this cannot go through `compare`.
    rounds = [(seconds_to_annotate(1_000), seconds_to_annotate(10_000)) for _ in range(7)]
    small, large = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"sk.annotate: 1,000 parameters {small * 1e3:.1f} ms, 10,000 {large / small:.1f}x that "
        f"(target about 10x, taken as 13x at most: {verdict(large / small <= 13)})"
    )


if __name__ == "__main__":
    print(machine())
    training()
    scaling()
