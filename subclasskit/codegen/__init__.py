"""Kernels for products with an encoded matrix, generated from its `materialize`."""

from .decorator import autokernel

__all__ = ["autokernel"]
