"""The weights that an RNN keeps from one forward to the next."""

from __future__ import annotations

from typing import Any

from torch import nn


def cached_rnn_weights(rnn: nn.RNNBase) -> list[Any]:
    """The RNN fills this list again at its next forward if any weight is another object."""
    return rnn._flat_weights
