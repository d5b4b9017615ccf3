"""Block-diagonal and flexible matrix products."""

# These register the rules of BlockDiagonal.
from . import pointwise as pointwise
from . import products as products
from .block_diagonal import BlockDiagonal
from .functional import block_diag_addmm, flexible_gemm
from .interop import block_diagonal_hook
from .linear import FlexiLinear

__all__ = [
    "BlockDiagonal",
    "FlexiLinear",
    "block_diag_addmm",
    "block_diagonal_hook",
    "flexible_gemm",
]
