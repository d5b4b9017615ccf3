"""Block-diagonal and flexible matrix products."""

# These register the rules of BlockDiagonal, and those of DTensor.
from . import pointwise as pointwise
from . import products as products
from . import sharding as sharding
from .block_diagonal import BlockDiagonal
from .functional import block_diag_addmm, flexible_gemm
from .linear import FlexiLinear

__all__ = ["BlockDiagonal", "FlexiLinear", "block_diag_addmm", "flexible_gemm"]
