"""block_diag_addmm beside a dense matmul, einsum and a transposed baddbmm.

Each figure is the other method's time over ours, so above 1 means that ours is faster.
"""

from __future__ import annotations

import statistics

import torch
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


def measure(shape: tuple[int, int, int, int], backward: bool) -> dict[str, float]:
    rows, blocks, k, n = shape
    sizes = [(blocks * n,), (rows, blocks * k), (blocks, k, n), (rows, blocks * n)]
    bias, X, W, grad = (torch.randn(size, device=device()) for size in sizes)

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


def main() -> None:
    parse_arguments()
    torch.manual_seed(0)
    print(f"{machine()}; float32, one thread; shapes are (rows, blocks, k, n)")
    forward = table("forward", backward=False)
    both = table("forward and backward", backward=True)
    print()
    for name, value, target in [
        ("forward over einsum, geometric mean", statistics.geometric_mean(forward), 1.3),
        ("forward over einsum, worst shape", min(forward), 0.9),
        ("with backward over einsum, geometric mean", statistics.geometric_mean(both), 1.0),
    ]:
        print(f"{name}: {value:.2f}x, target {target}x: {verdict(value >= target)}")


if __name__ == "__main__":
    main()
