"""Encoded and exposed models in transformers. Importing this registers its quantizer."""

try:
    from .config import EncodeConfig
    from .quantizer import attach
except ImportError as error:
    error.add_note(
        "subclasskit.hf needs transformers 5.27 or later, which the `hf` extra installs."
    )
    raise

__all__ = ["EncodeConfig", "attach"]
