"""What a package may ask of a tensor class that a later package defines.

A class declares that it follows a protocol by deriving from it. The members start with `_sk_`
because they share a namespace with the user's fields.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Protocol

import torch


class WrapperTensor:
    """An instance of an `@sk.tensor` class."""

    __slots__ = ()

    def _sk_inner_tensors(self) -> dict[str, torch.Tensor]:
        """The tensor fields that are not None, by name."""
        raise NotImplementedError

    def _sk_unwrap_transparent(self) -> torch.Tensor:
        """The tensor under all the transparent layers, which is `self` if that is encoded."""
        raise NotImplementedError

    @classmethod
    def _sk_use_products(cls, products: Products, min_numel: int) -> None:
        """Has `products` asked for each matrix of this class that has so many elements."""
        raise NotImplementedError


class OperatorRunner:
    """A transparent wrapper that runs the operator on the inner tensors itself."""

    __slots__ = ()

    def _sk_run_operator(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Called in place of `op`, on a wrapper with the static fields of the result."""
        raise NotImplementedError


class BlockTensor:
    """An encoded matrix that is sharded by whole blocks, and whose fields add up as it does."""

    __slots__ = ()
    # Every field has the dtype of the value.
    _sk_one_dtype = True

    def _sk_block_shape(self) -> tuple[int, int]:
        raise NotImplementedError

    def _sk_narrow(self, dim: int, start: int, length: int) -> torch.Tensor:
        """A `BlockTensor` over views of these fields. The range cuts no block."""
        raise NotImplementedError


class AnnotatedTensor:
    """A tensor with at least one annotation."""

    __slots__ = ()

    def _sk_copy_annotations_to(self, other: torch.Tensor, convert: Callable[[Any], Any]) -> None:
        """Annotates `other` in place, with `convert` applied to the value of each field."""
        raise NotImplementedError


class ManagedTensor:
    """A tensor whose memory belongs to another object, such as a flat buffer or its member.

    Its class implements `OWN_METHODS` for annotated instances too, so annotations do not override
    them.
    """

    __slots__ = ()

    # True if the class only says where the data lies, so that its values are a plain tensor's.
    _sk_holds_plain_data: ClassVar[bool] = False

    def _sk_without_annotations(self) -> torch.Tensor:
        """A new tensor for the same values, detached and with no annotation."""
        raise NotImplementedError


OWN_METHODS = ("detach", "__copy__", "__deepcopy__", "__reduce_ex__")


class Decoder(Protocol):
    """An encoded wrapper less its plain tensors. Equal decoders compute the same from those."""

    @property
    def cls(self) -> type: ...

    def materializers(self, *leaves: torch.Tensor) -> list[tuple[type, Callable[[], torch.Tensor]]]:
        """For the wrapper and for each one in its fields: the class, and the user's own method."""

    def __call__(self, *leaves: torch.Tensor) -> torch.Tensor: ...


# It takes one contiguous row and the leaves, and gives a vector, or None once it is out of date.
RowKernel = Callable[[torch.Tensor, Sequence[torch.Tensor]], torch.Tensor | None]


class Products(Protocol):
    """What multiplies by the matrices of an encoded class, where no rule does."""

    def product(
        self,
        x: torch.Tensor,
        decoder: Decoder,
        leaves: Sequence[torch.Tensor],
        dim: int,
        width: int,
        required: bool,
    ) -> torch.Tensor | None:
        """The product that sums over the last dimension of `x` and over `dim` of the matrix.

        `width` is the matrix's other size. None leaves the product to the dense fallback, and
        `required` says that `sk.strict` forbids that.
        """

    def for_one_row(
        self, decoder: Decoder, leaves: Sequence[torch.Tensor], dim: int
    ) -> RowKernel | None:
        """What `product` has just used. It is only for leaves that are laid out as these are."""
