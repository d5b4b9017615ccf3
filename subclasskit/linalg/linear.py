"""A linear layer that is dense or block-diagonal."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

from ..errors import ArgumentError
from . import checks
from .functional import Activation, activation, block_diag_addmm, flexible_gemm, laid_out


class FlexiLinear(nn.Module):
    """`f_act(X @ weight + bias + accum)`, with a dense or a block-diagonal weight.

    Args:
        add_identity: Use the weight, or each of its blocks, plus the identity.
        colmajor_output: Make `result.mT` contiguous, not `result`.
        num_subspaces: If positive, the number of blocks. The weight is then
            (blocks, in_features / blocks, out_features / blocks), and otherwise
            (in_features, out_features).
        f_act: "pow2", "relu", "gelu", "silu" or a callable.
    """

    bias: nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = False,
        dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = None,
        add_identity: bool = False,
        colmajor_output: bool = False,
        num_subspaces: int = -1,
        f_act: Activation = None,
    ) -> None:
        super().__init__()
        shape = _weight_shape(in_features, out_features, num_subspaces)
        activation("FlexiLinear", f_act)
        self.in_features = in_features
        self.out_features = out_features
        self.add_identity = add_identity
        self.colmajor_output = colmajor_output
        self.num_subspaces = num_subspaces
        self.f_act = f_act
        self.weight = nn.Parameter(torch.empty(shape, dtype=dtype, device=device))
        if bias:
            self.bias = nn.Parameter(torch.empty(out_features, dtype=dtype, device=device))
        else:
            self.register_parameter("bias", None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws from the distribution that `nn.Linear` uses for one block's number of inputs."""
        fan_in = self.weight.shape[-2]
        bound = 1 / math.sqrt(fan_in) if fan_in else 0
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.uniform_(self.bias, -bound, bound)

    def forward(self, X: Tensor, accum: Tensor | None = None) -> Tensor:
        """`accum` broadcasts to the result, is added before the activation and is not changed."""
        weight, bias = self.weight, self.bias
        addend: Tensor | None = bias
        if accum is not None:
            checks.alike("FlexiLinear", weight=weight, X=X)
            checks.addend("FlexiLinear", "accum", accum, X, (*X.shape[:-1], self.out_features))
            addend = accum if bias is None else accum + bias
        identity, colmajor, f_act = self.add_identity, self.colmajor_output, self.f_act
        if self.num_subspaces > 0:
            result = block_diag_addmm(addend, X, weight, W_identity=identity, f_act=f_act)
            return laid_out(result, colmajor)
        return flexible_gemm(X, weight, addend, None, colmajor, W_identity=identity, f_act=f_act)

    def extra_repr(self) -> str:
        options = {
            "add_identity": self.add_identity,
            "colmajor_output": self.colmajor_output,
            "num_subspaces": max(self.num_subspaces, 0),
            # A module is printed as a child.
            "f_act": None if isinstance(self.f_act, nn.Module) else self.f_act,
        }
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}"
        ) + "".join(f", {name}={value!r}" for name, value in options.items() if value)


def _weight_shape(in_features: int, out_features: int, blocks: int) -> tuple[int, ...]:
    given = f"in_features={in_features!r}, out_features={out_features!r}, num_subspaces={blocks!r}"
    counts = (in_features, out_features, blocks)
    if any(isinstance(n, bool) or not hasattr(n, "__index__") for n in counts):
        raise ArgumentError(f"FlexiLinear was given {given}.\nPass three integers.")
    if in_features < 0 or out_features < 0:
        raise ArgumentError(f"FlexiLinear was given {given}.\nPass sizes that are not negative.")
    if blocks <= 0:
        return in_features, out_features
    if in_features % blocks or out_features % blocks:
        raise ArgumentError(
            f"FlexiLinear cannot make equal blocks from {given}.\n"
            f"Pass a num_subspaces that divides {math.gcd(in_features, out_features)}."
        )
    return blocks, in_features // blocks, out_features // blocks
