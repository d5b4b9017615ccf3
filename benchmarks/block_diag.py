"""block_diag_addmm beside other ways to the same product, compiled, and as a weight.

Each figure in a table is the other method's time over ours, so above 1 means that ours is faster.
"""

from __future__ import annotations

import functools
import statistics

import torch
import torch.nn.functional as F
from timing import compare, device, machine, parse_arguments, verdict

import subclasskit as sk

# (rows, blocks, k, n)
TARGET_SHAPES = [
    (1024, 4, 256, 256),
    (1024, 16, 64, 64),
    (1024, 64, 16, 16),
    (1024, 256, 4, 4),
    (8, 16, 256, 256),
    (4096, 8, 128, 128),
    (300, 12, 48, 48),
    (2048, 128, 8, 8),
    (1, 8, 512, 512),
]
# These show how the choice of kernel carries over, and what the operator costs on tiny inputs.
OTHER_SHAPES = [
    (512, 101, 3, 5),
    (2000, 12, 24, 96),
    (200, 48, 8, 8),
    (64, 16, 64, 64),
    (4, 4, 8, 8),
]


def dense(bias, X, W):
    return torch.addmm(bias, X, W)


def einsum(bias, X, W):
    return torch.einsum("rbk,bkn->rbn", X.unflatten(1, W.shape[:2]), W).flatten(1) + bias


def baddbmm(bias, X, W):
    rows_by_block = X.unflatten(1, W.shape[:2]).transpose(0, 1)
    return torch.baddbmm(bias.view(len(W), 1, -1), rows_by_block, W).transpose(0, 1).flatten(1)


def operands(rows: int, blocks: int, k: int, n: int) -> list[torch.Tensor]:
    sizes = [(blocks * n,), (rows, blocks * k), (blocks, k, n)]
    return [torch.randn(size, device=device()) for size in sizes]


def measure(shape: tuple[int, int, int, int], backward: bool) -> dict[str, float]:
    bias, X, W = operands(*shape)
    grad = torch.randn(len(X), len(bias), device=device())

    def job(fn, weight):
        inputs = [t.detach().requires_grad_(backward) for t in (bias, X, weight)]
        torch.testing.assert_close(fn(*inputs), einsum(bias, X, W), rtol=1e-3, atol=1e-3)
        if backward:
            return lambda: torch.autograd.grad(fn(*inputs), inputs, grad)
        return lambda: fn(*inputs)

    work = {
        "ours": job(sk.block_diag_addmm, W),
        "dense": job(dense, torch.block_diag(*W)),
        "einsum": job(einsum, W),
        "baddbmm": job(baddbmm, W),
    }
    return compare(work, rounds=15)


def table(title: str, backward: bool) -> list[float]:
    """Prints every shape, and returns the speed-ups over einsum on the target shapes."""
    print(f"\n{title:<24}{'ours':>11}{'dense':>9}{'einsum':>9}{'baddbmm':>9}")
    gains = {}
    for shape in TARGET_SHAPES + OTHER_SHAPES:
        times = measure(shape, backward)
        ours = times.pop("ours")
        gains[shape] = times["einsum"] / ours
        ratios = "".join(f"{time / ours:8.2f}x" for time in times.values())
        note = "" if shape in TARGET_SHAPES else "  (no target)"
        print(f"{shape!s:<24}{ours * 1e6:8.0f} us{ratios}{note}", flush=True)
    return [gains[shape] for shape in TARGET_SHAPES]


def compiled() -> None:
    print(f"\n{'compiled, forward':<24}{'ours':>11}{'einsum':>9}   target 2.5x")
    # Inductor generates no code for the second device.
    backend = "aot_eager" if device().type == "second" else "inductor"
    ours = torch.compile(sk.block_diag_addmm, backend=backend, fullgraph=True, dynamic=False)
    for shape in (shape for shape in TARGET_SHAPES if shape[2] <= 16):
        args = operands(*shape)
        torch.testing.assert_close(ours(*args), einsum(*args), rtol=1e-3, atol=1e-3)
        a, b = compare({fn: functools.partial(fn, *args) for fn in (ours, einsum)}).values()
        print(f"{shape!s:<24}{a * 1e6:8.0f} us{b / a:8.2f}x   {verdict(b >= 2.5 * a)}", flush=True)


def as_a_weight() -> None:
    print("\nF.linear on a BlockDiagonal, time over block_diag_addmm. Target: 1.4x in inference.")
    for shape in [(1, 16, 64, 64), (64, 16, 64, 64), (1, 4, 8, 8)]:
        bias, X, W = operands(*shape)
        ratios = []
        for trains in (False, True):
            weight = sk.BlockDiagonal(W.mT.contiguous()).requires_grad_(trains)
            blocks = weight.blocks.mT.detach().requires_grad_(trains)
            work = {
                "weight": functools.partial(F.linear, X, weight, bias),
                "blocks": functools.partial(sk.block_diag_addmm, bias, X, blocks),
            }
            torch.testing.assert_close(*(fn() for fn in work.values()))
            a, b = compare(work).values()
            ratios.append(a / b)
        met = verdict(ratios[0] <= 1.4)
        print(f"{shape!s:<24}{ratios[0]:.2f}x {met}; recording a gradient, {ratios[1]:.2f}x")


def main() -> None:
    parse_arguments()
    torch.manual_seed(0)
    print(f"{machine()}; float32, one thread; shapes are (rows, blocks, k, n)")
    forward = table("forward", backward=False)
    both = table("forward and backward", backward=True)
    compiled()
    as_a_weight()
    print()
    for name, value, target in [
        ("forward over einsum, geometric mean", statistics.geometric_mean(forward), 1.45),
        ("forward over einsum, worst shape", min(forward), 0.97),
        ("with backward over einsum, geometric mean", statistics.geometric_mean(both), 1.0),
    ]:
        print(f"{name}: {value:.2f}x, target {target}x: {verdict(value >= target)}")


if __name__ == "__main__":
    main()
