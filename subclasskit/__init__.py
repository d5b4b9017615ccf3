"""PyTorch parameters, tensors and modes that are defined with one decorator and compose."""

import gc as _gc

# Loads torch while the collector is still on.
from . import _torch as _torch

# All that the import allocates stays alive, so a collection would free nothing, and a full one
# walks every object of torch, which takes longer than the import itself.
_collecting = _gc.isenabled()
_gc.disable()
try:
    from .errors import ArgumentError, DefinitionError, DispatchError, SubclassError
    from .flat import FlattenParamsWrapper, IndirectParameter
    from .linalg import BlockDiagonal, FlexiLinear, block_diag_addmm, flexible_gemm
    from .models.annotating import annotate
    from .models.checkpoints import load, save
    from .models.exposing import expose
    from .models.manifests import Manifest, manifest
    from .models.preserving import preserve, unpreserve
    from .models.rewrapping import wrap
    from .models.summaries import summary
    from .modes import (
        Mode,
        ModeTensor,
        carry,
        current_module,
        fuse,
        mode,
        observer,
        tensors_in,
        wrapping,
    )
    from .parameters import annotations_of, combine, parameter, register, strip
    from .testing import Report, check, check_suite
    from .training import (
        ModuleOptimizer,
        ModuleState,
        extract_module_containers,
        extract_state_dict,
        module_clone,
        module_detach_,
        recover_state_dict,
        stop_gradient,
    )
    from .wrappers import (
        Wrapper,
        fallbacks,
        fields_of,
        implements,
        layers,
        materialize,
        strict,
        tensor,
    )
finally:
    if _collecting:
        _gc.enable()

__all__ = [
    "ArgumentError",
    "BlockDiagonal",
    "DefinitionError",
    "DispatchError",
    "FlattenParamsWrapper",
    "FlexiLinear",
    "IndirectParameter",
    "Manifest",
    "Mode",
    "ModeTensor",
    "ModuleOptimizer",
    "ModuleState",
    "Report",
    "SubclassError",
    "Wrapper",
    "annotate",
    "annotations_of",
    "block_diag_addmm",
    "carry",
    "check",
    "check_suite",
    "combine",
    "current_module",
    "expose",
    "extract_module_containers",
    "extract_state_dict",
    "fallbacks",
    "fields_of",
    "flexible_gemm",
    "fuse",
    "implements",
    "layers",
    "load",
    "manifest",
    "materialize",
    "mode",
    "module_clone",
    "module_detach_",
    "observer",
    "parameter",
    "preserve",
    "recover_state_dict",
    "register",
    "save",
    "stop_gradient",
    "strict",
    "strip",
    "summary",
    "tensor",
    "tensors_in",
    "unpreserve",
    "wrap",
    "wrapping",
]
