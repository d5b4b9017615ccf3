"""The quantizer that transformers asks how to load and save a model with wrappers."""

from __future__ import annotations

import copy
import functools
import re
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.integrations.accelerate import expand_device_map
from transformers.quantizers import HfQuantizer, register_quantizer

from .._compat import transformers as private
from .._core.fields import equal
from .._core.module_tree import named_modules, named_slots
from ..errors import ArgumentError
from ..models.fields import Fields
from ..models.integrations import saving_attached
from ..models.select import ModuleT, require_module, select
from ..models.unwrap import unwrap
from ..serialization.json_codec import DTYPE_NAMES, DTYPES
from ..serialization.key_matching import format_names
from ..wrappers import is_wrapper
from ..wrappers.wrapper_base import unwrap_transparent
from .config import METHOD, EncodeConfig, add_guard, description, is_guarded, remove_guard
from .loading import Encoding, Loading, Restoring, Shards
from .resume import LoadEncoded
from .state import PREFIX, class_names, flatten, weights_of
from .ties import tie_weights

_EXPOSED_FIELD = re.compile(r"\.parametrizations\.[^.]+\.0\.")


@register_quantizer(METHOD)
class EncodeQuantizer(HfQuantizer):
    """Pickled models name this class."""

    quantization_config: EncodeConfig
    loading: Loading | None = None
    hook: Any = None
    # A model that is built from a config shares it with whatever else was built from it.
    owns_config = False

    def __init__(self, quantization_config: EncodeConfig, **kwargs: Any) -> None:
        if quantization_config.cls is None and kwargs.get("pre_quantized") is False:
            raise ArgumentError(
                "This quantization_config describes a saved model, and cannot encode another.\n"
                "Pass EncodeConfig(cls)."
            )
        # transformers then reads one weight at a time, and hands each to `get_quantize_ops`.
        super().__init__(quantization_config, pre_quantized=False)

    # --------------------------------------------------------------------------- from_pretrained

    def update_attn_implementation(self, config: Any) -> Any:
        """The one hook that sees the config before the model is built."""
        remove_guard(config)
        # transformers saves the dtype of the first parameter, which may be an exposed scale's.
        saved = self.quantization_config.dtypes
        if saved and config.dtype == DTYPES.get(saved["first_parameter"]):
            config.dtype = DTYPES.get(saved["weights"], config.dtype)
        return config

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        config, paths = self.quantization_config, kwargs["checkpoint_files"] or []
        source = model.config.name_or_path
        if shards := Shards(paths, PREFIX):
            casts = config.dtypes.get("weights") != DTYPE_NAMES[model.config.dtype]
            self.loading = Restoring(model, shards, source, casts)
        elif exposed := [key for key in Shards(paths) if _EXPOSED_FIELD.search(key)]:
            raise ArgumentError(
                f"{source} has exposed fields, such as {exposed[0]}, and no record of their "
                "class.\nLoad them with load_state_dict into a model that is exposed alike, and "
                "call its save_pretrained."
            )
        elif config.cls is not None:
            self.loading = Encoding(model, config, paths)
        self.validate_environment(device_map=kwargs["device_map"])

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        if self.loading is None or not isinstance(device_map, dict):
            return
        places = expand_device_map(device_map, sorted(self.loading.names))
        if on_disk := [name for name, place in places.items() if place == "disk"]:
            raise ArgumentError(
                f"device_map puts {format_names(on_disk)} on the disk, where transformers keeps "
                "only dense weights.\nLoad the encoded model into memory, and then call "
                "accelerate's dispatch_model."
            )

    def update_weight_conversions(self, weight_conversions: Any, model: Any) -> Any:
        return self.loading.conversions(weight_conversions) if self.loading else weight_conversions

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return self.loading is not None and param_name in self.loading.names

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        if self.loading is None or param_name not in self.loading.names:
            return param.element_size()
        return self.loading.nbytes(param_name) / max(param.numel(), 1)

    def get_quantize_ops(self) -> Any:
        return self.loading

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        loading, self.loading = self.loading, None
        if loading is not None:
            if loading.error is not None:
                raise loading.error
            loading.finish()
        # The flag only forbids things that wrappers allow: `half`, `float` and full fine-tuning.
        model.is_quantized, self.owns_config = False, True
        self.quantization_config = description(class_names(weights_of(model)))
        model.config.quantization_config = self.quantization_config
        return attach(model)

    # ---------------------------------------------------------------------------- a loaded model

    def get_state_dict_and_metadata(self, model: Any) -> tuple[Any, dict[str, str]]:
        if private.saves_only_adapters(model):
            return None, {}
        if not _holds_fields(model):
            self.remove_quantization_config(model)
            return None, {}
        weights = weights_of(model)
        state = flatten(model, weights)
        params = (entry.tensor for _, entry in weights if entry.is_parameter)
        dtype = next((param.dtype for param in params if param.is_floating_point()), model.dtype)
        dtypes = {"weights": DTYPE_NAMES[dtype], "first_parameter": DTYPE_NAMES[model.dtype]}
        if not (self.owns_config or is_guarded(model.config)):
            old, new = model.config, copy.copy(model.config)
            for module in model.modules():
                if vars(module).get("config") is old:
                    module.config = new
        model.config.quantization_config = description(class_names(weights), dtypes)
        add_guard(model.config)
        private.save_under_own_names(model)
        return state, {}

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        if _holds_fields(model):
            unwrap(model, select(buffers=True))
        attach(model)
        return model if dtype is None else model.to(dtype)

    def remove_quantization_config(self, model: Any) -> None:
        super().remove_quantization_config(model)
        remove_guard(model.config)
        vars(model).pop("tie_weights", None)
        vars(model).pop("save_pretrained", None)
        if self.hook is not None:
            self.hook.remove()

    def is_serializable(self) -> bool:
        return True

    is_trainable = is_qat_trainable = is_compileable = True


def attach(model: ModuleT) -> ModuleT:
    """Readies each transformers model in `model` to save the wrappers that it holds; returns it.

    `sk.wrap`, `sk.expose` and `sk.load` call this. Call it yourself on the whole model if they were
    given only a part, or if you assigned the wrappers.
    """
    require_module(model, "subclasskit.hf.attach")
    for each in [module for module in model.modules() if isinstance(module, PreTrainedModel)]:
        _attach(each)
    return model


def _attach(model: Any) -> None:
    quantizer = getattr(model, "hf_quantizer", None)
    if not isinstance(quantizer, EncodeQuantizer | None):
        return
    if not _holds_fields(model):
        if quantizer is not None:
            quantizer.remove_quantization_config(model)
        return
    if quantizer is None:
        quantizer = model.hf_quantizer = EncodeQuantizer(description([]))
    if quantizer.hook is None:
        quantizer.hook = model.register_load_state_dict_pre_hook(LoadEncoded())
    model.save_pretrained = functools.partial(save_pretrained, model)
    sources = {name.rpartition(".")[0] for name in model.all_tied_weights_keys.values()}
    tied = (
        m for name, m in model.named_modules() if name in sources or isinstance(m, nn.Embedding)
    )
    if any(map(_is_exposed, tied)):
        model.tie_weights = functools.partial(tie_weights, model)
    else:
        vars(model).pop("tie_weights", None)


def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
    """Stands in for the method, which ignores `state_dict` on a model that has a quantizer."""
    state = args[2] if len(args) > 2 else kwargs.get("state_dict")
    fields = [k for k, t in (state or {}).items() if _EXPOSED_FIELD.search(k) or _is_encoded(t)]
    if state is not None and (not fields or private.saves_only_adapters(model)):
        model = copy.copy(model)
        model.config = copy.copy(model.config)
        HfQuantizer.remove_quantization_config(model.hf_quantizer, model)
        remove_guard(model.config)
    elif fields and not equal(state, model.state_dict()):
        raise ArgumentError(
            f"save_pretrained: `state_dict` is not the model's own, and {fields[0]} in it is "
            "encoded or exposed.\nLoad it into the model first, or pass plain weights."
        )
    token = saving_attached.set(True)
    try:
        return type(model).save_pretrained(model, *args, **kwargs)
    finally:
        saving_attached.reset(token)


def _is_encoded(value: Any) -> bool:
    return is_wrapper(unwrap_transparent(value))


def _is_exposed(model: nn.Module) -> bool:
    return any(isinstance(module, Fields) for module in model.modules())


def _holds_fields(model: nn.Module) -> bool:
    """Whether the state dict is more than the plain values under the usual names."""
    slots = named_slots(named_modules(model)).values()
    return any(_is_encoded(slot.get()) for slot in slots if slot.persistent) or _is_exposed(model)
