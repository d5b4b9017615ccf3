"""What to encode while a model loads, and what `config.json` says of an encoded model."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from .._core import registry
from .._core.pytree import tensors_in
from ..errors import ArgumentError
from ..models.select import Where, as_selection, matching, select
from ..serialization import files
from ..wrappers import is_wrapper
from ..wrappers.encoded.bands import encode_in_bands

METHOD = "subclasskit"
# transformers only logs a quantization method that it does not know, and its error for the
# placeholders then recommends `ignore_mismatched_sizes`, which would draw the weights at random.
# It does refuse a fusion that it does not know, and quotes the name.
_GUARD = "this model has encoded weights; import subclasskit.hf before from_pretrained"


@register_quantization_config(METHOD)
class EncodeConfig(QuantizationConfigMixin):
    """Has `from_pretrained` replace each weight by `cls.encode(weight, **options)` as it is read.

    `where` is as for `sk.wrap`. By default it takes the weights of `nn.Linear` and `Conv1D`, except
    the output head.
    """

    quant_method: Any = METHOD
    # One that describes a saved model has only `classes` and `dtypes`, and encodes nothing.
    cls: Any = None

    def __init__(self, cls: type, where: Where | None = None, **options: Any) -> None:
        if not isinstance(cls, type) or registry.kind_of(cls) != "wrapper":
            raise ArgumentError(
                f"EncodeConfig: `cls` is {cls!r:.80}.\nPass an @sk.tensor class, such as "
                "subclasskit.formats.Int4."
            )
        if not callable(encode := getattr(cls, "encode", None)):
            raise ArgumentError(
                f"EncodeConfig: {cls.__name__} has no `encode`.\nDefine the classmethod "
                f"{cls.__name__}.encode(dense), or call sk.wrap on the loaded model."
            )
        try:
            inspect.signature(encode).bind("dense", **options)
        except TypeError as error:
            raise ArgumentError(
                f"EncodeConfig: the options do not suit {cls.__name__}.encode ({error}).\n"
                "Pass its keyword arguments."
            ) from None
        if where is not None:
            as_selection(where, "EncodeConfig")
        self.cls, self.where, self.options = cls, where, options
        self.classes = [registry.name_of(cls)]
        self.dtypes: dict[str, str] = {}

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": METHOD, "classes": list(self.classes), "dtypes": dict(self.dtypes)}

    def __iter__(self) -> Any:
        return iter(self.to_dict().items())

    @classmethod
    def from_dict(cls, config_dict: Any, return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        with files.parsing("config.json"):
            classes = files.expect(config_dict["classes"], list, '"classes"')
            for name in classes:
                registry.lookup(files.expect(name, str, "the name of a class"))
            config = description(classes, files.expect(config_dict["dtypes"], dict, '"dtypes"'))
        return (config, kwargs) if return_unused_kwargs else config


def description(classes: list[str], dtypes: dict[str, str] | None = None) -> EncodeConfig:
    config = EncodeConfig.__new__(EncodeConfig)
    config.classes, config.dtypes = classes, dtypes or {}
    return config


def chosen_names(config: EncodeConfig, model: PreTrainedModel) -> set[str]:
    where = config.where
    if where is None:
        heads = {id(module.weight) for module in _output_heads(model)}
        where = select(nn.Linear, Conv1D, skip=lambda name, param: id(param) in heads)
    return {name for entry in matching(model, where, "EncodeConfig") for name in entry.names}


def _output_heads(model: PreTrainedModel) -> list[nn.Module]:
    if hasattr(head := model.get_output_embeddings(), "weight"):
        return [head]
    # A classifier has no output embeddings, and holds its head beside the base model.
    beside = () if model.base_model is model else model.children()
    return [module for module in beside if isinstance(module, nn.Linear)]


def encoded(config: EncodeConfig, dense: torch.Tensor, name: str) -> torch.Tensor:
    encode = functools.partial(config.cls.encode, **config.options)
    spec = config.cls._sk_spec
    # A tensor among the options may have an entry for each row.
    by_rows = spec.rowwise and not spec.shared_names and not tensors_in(config.options)
    try:
        value = encode_in_bands(encode, dense) if by_rows else encode(dense)
    except Exception as error:
        error.add_note(f"EncodeConfig was encoding {name}. `where` can leave it out.")
        raise
    if not is_wrapper(value) or value.shape != dense.shape:
        got = f"shape {tuple(value.shape)}" if is_wrapper(value) else f"a {type(value).__name__}"
        raise ArgumentError(
            f"{config.cls.__name__}.encode returned {got} for {name}, which has shape "
            f"{tuple(dense.shape)}.\nReturn a wrapper of that shape, or leave it out with `where`."
        )
    return value


def is_guarded(config: Any) -> bool:
    return _GUARD in (getattr(config, "fusion_config", None) or ())


def add_guard(config: Any) -> None:
    config.fusion_config = {**(getattr(config, "fusion_config", None) or {}), _GUARD: True}


def remove_guard(config: Any) -> None:
    if is_guarded(config):
        config.fusion_config = {k: v for k, v in config.fusion_config.items() if k != _GUARD}
        if not config.fusion_config:
            del config.fusion_config
