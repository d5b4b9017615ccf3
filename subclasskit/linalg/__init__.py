"""Block-diagonal and flexible matrix products."""

from .functional import block_diag_addmm, flexible_gemm
from .linear import FlexiLinear

__all__ = ["FlexiLinear", "block_diag_addmm", "flexible_gemm"]
