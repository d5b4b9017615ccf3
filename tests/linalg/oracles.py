"""Plain torch versions of the products, and inputs for them."""

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

ACTIVATIONS = {
    None: lambda t: t,
    "pow2": lambda t: 2**t,
    "relu": lambda t: t.clamp(min=0),
    "gelu": F.gelu,
    "silu": lambda t: t * t.sigmoid(),
    torch.tanh: torch.tanh,
}
LAYOUTS = st.sampled_from(["contiguous", "transposed", "sliced", "expanded"])


def dense_addmm(bias, X, W):
    dense = torch.block_diag(*W) if len(W) else W.sum() + W.new_zeros(0, 0)
    return X @ dense if bias is None else X @ dense + bias


def plus_eye(t):
    t = t.clone()
    t.diagonal(dim1=-2, dim2=-1).add_(1)
    return t


def randn(*shape, dtype=torch.float64, layout="contiguous", grad=False):
    if layout == "transposed":
        t = torch.randn(shape[::-1], dtype=dtype).permute(tuple(range(len(shape)))[::-1])
    elif layout == "sliced":
        t = torch.randn((*shape, 2), dtype=dtype)[..., 1]
    elif layout == "expanded":
        t = torch.randn(shape[-1:], dtype=dtype).expand(shape)
    else:
        t = torch.randn(shape, dtype=dtype)
    return t.requires_grad_(grad)


@st.composite
def bias_shapes(draw, shape):
    """Any shape that broadcasts to `shape`."""
    kept = shape[draw(st.integers(0, len(shape))) :]
    return tuple(draw(st.sampled_from([size, 1])) for size in kept)


def assert_same_gradients(actual, expected, inputs):
    torch.testing.assert_close(actual, expected)
    inputs = [t for t in inputs if isinstance(t, torch.Tensor) and t.requires_grad]
    if inputs:
        seed = torch.randn_like(expected)
        torch.testing.assert_close(
            torch.autograd.grad(actual, inputs, seed), torch.autograd.grad(expected, inputs, seed)
        )


def allocated_bytes(fn):
    """The total size of the CPU allocations that `fn` makes."""
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        fn()
    return sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
