"""Cutting rows into groups, and packing a group's 4-bit codes into bytes."""

import torch

import subclasskit as sk


def rows_of(cls: type, dense: torch.Tensor) -> torch.Tensor:
    """`dense`, contiguous and in float32 at least, so that only the encoding rounds it."""
    if not dense.is_floating_point() or dense.dim() == 0:
        raise sk.ArgumentError(
            f"{cls.__name__} encodes rows of floating-point numbers, but got {dense.dtype} of "
            f"shape {tuple(dense.shape)}.\nLeave this tensor as it is."
        )
    for layer in sk.layers(dense):
        if hasattr(layer, "per_field"):
            raise sk.ArgumentError(
                f"{cls.__name__} would drop the companions of a {layer.__name__}.\nEncode each of "
                "its fields, or call sk.materialize first to keep only the value."
            )
    wide = torch.float64 if dense.dtype == torch.float64 else torch.float32
    return sk.materialize(dense).to(wide).contiguous()


def groups_of(cls: type, dense: torch.Tensor, size: int) -> torch.Tensor:
    """Those rows with the shape `(..., groups, size)`."""
    rows = rows_of(cls, dense)
    if not isinstance(size, int) or size < 2 or size % 2:
        raise sk.ArgumentError(
            f"{cls.__name__} keeps two codes in a byte, but got group_size={size!r}.\n"
            "Pass a positive even number."
        )
    if rows.shape[-1] % size:
        raise sk.ArgumentError(
            f"{cls.__name__} encodes groups of {size} values along the last dimension, which do "
            f"not divide a tensor of shape {tuple(dense.shape)}.\n"
            "Leave this tensor as it is, or use a format or a group size that fits its width."
        )
    return rows.unflatten(-1, (rows.shape[-1] // size, size))


def pack(codes: torch.Tensor) -> torch.Tensor:
    """The first half of each group goes in the low four bits, and the second half in the high."""
    low, high = codes.to(torch.uint8).chunk(2, -1)
    return low | high << 4


def unpack(packed: torch.Tensor) -> torch.Tensor:
    # The ONNX exporter gives a shift of unsigned bytes a signed type, which onnxruntime refuses.
    high = packed // 16 if torch.compiler.is_exporting() else packed >> 4
    return torch.cat([packed & 15, high], -1)
