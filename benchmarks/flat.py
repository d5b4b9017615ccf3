"""A training step on flat buffers against the plain model, both with clipping and fused AdamW."""

from __future__ import annotations

import copy
from collections.abc import Callable

import torch
from timing import compare, device, machine, parse_arguments, verdict
from torch import nn

import subclasskit as sk

BATCH = 32


def stack(depth: int, width: int) -> nn.Module:
    layers = (
        layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.LayerNorm(width))
    )
    return nn.Sequential(*layers)


class Training:
    def __init__(self, model: nn.Module, leaf: str | None) -> None:
        self.model = copy.deepcopy(model).to(device())
        self.params = list(self.model.parameters())
        if leaf is not None:
            self.model = sk.FlattenParamsWrapper(self.model, leaf=leaf)
            self.params = list(self.model.flat_parameters())
        self.optimizer = torch.optim.AdamW(self.params, lr=1e-4, fused=True)
        self.x, self.y = torch.randn(2, BATCH, model[0].in_features, device=device())

    def step(self) -> None:
        self.optimizer.zero_grad()
        nn.functional.mse_loss(self.model(self.x), self.y).backward()
        nn.utils.clip_grad_norm_(self.params, 1.0)
        self.optimizer.step()

    def unclipped_step(self) -> Callable[[], None]:
        """The optimizer on gradients fresh from backward, so it is the one that gathers them."""
        members = list(self.model.parameters())
        grads = [torch.randn_like(member) for member in members]

        def hand_out() -> None:
            for member, grad in zip(members, grads, strict=True):
                member.grad = grad

        return lambda: (hand_out(), self.optimizer.step())


def report(label: str, ratio: float, target: float) -> None:
    print(f"  {label:<44}{ratio:5.2f}x   at least {target}x: {verdict(ratio >= target)}")


def whole_steps(depth: int, width: int, target: float) -> dict[str | None, Training]:
    model = stack(depth, width)
    runs = {leaf: Training(model, leaf) for leaf in (None, "members", "flat")}
    times = compare({leaf: run.step for leaf, run in runs.items()})
    print(f"{depth} x (Linear {width} + LayerNorm): plain step {times[None] * 1e3:.1f} ms")
    report('leaf="members"', times[None] / times["members"], target)
    report('leaf="flat"', times[None] / times["flat"], 0.6)
    return runs


def main() -> None:
    parse_arguments()
    torch.manual_seed(0)
    print(f"{machine()}, batch {BATCH}")
    runs = whole_steps(100, 32, 1.25)
    plain, flat = runs[None], runs["members"]
    times = compare({"plain": plain.optimizer.step, "flat": flat.optimizer.step})
    report("optimizer step alone, after clipping", times["plain"] / times["flat"], 3)
    times = compare({"plain": plain.unclipped_step(), "flat": flat.unclipped_step()})
    print(f"  {'the same unclipped, so it also gathers':<44}{times['plain'] / times['flat']:5.2f}x")

    whole_steps(12, 1024, 0.95)

    # The plain model slows down too as it outgrows the CPU's cache, so it is shown beside.
    cases = [(leaf, depth) for leaf in (None, "flat") for depth in (50, 400)]
    times = compare({case: Training(stack(case[1], 32), case[0]).step for case in cases}, rounds=15)
    plain, flat = ((times[leaf, 400] / 400) / (times[leaf, 50] / 50) for leaf in (None, "flat"))
    print(f'time for each member at 1600 against 200: plain {plain:.2f}x, leaf="flat" {flat:.2f}x')
    print(f"  linear, at most 1.3x: {verdict(flat <= 1.3)}")


if __name__ == "__main__":
    main()
