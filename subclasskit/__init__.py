"""PyTorch parameters, tensors and modes that are defined with one decorator and compose."""

from . import _aliases
from ._core.fields import field
from .codegen import autokernel
from .errors import ArgumentError, DefinitionError, DispatchError, SubclassError, SubclassWarning
from .flat import FlattenParamsWrapper, IndirectParameter
from .linalg import BlockDiagonal, FlexiLinear, block_diag_addmm, block_diagonal_hook, flexible_gemm
from .models.annotate import annotate
from .models.expose import expose
from .models.preserve import preserve, unpreserve
from .models.select import select
from .models.summary import summary
from .models.unwrap import unexpose, unwrap
from .models.wrap import wrap
from .modes import (
    Mode,
    ModeTensor,
    carry,
    compile_backend,
    current_module,
    function_mode,
    fuse,
    mode,
    observer,
    probe,
    tensors_in,
    wrapping,
)
from .parameters import annotations_of, combine, parameter, register, strip
from .serialization.json_codec import register_value
from .serialization.load import load
from .serialization.manifest import Manifest, manifest
from .serialization.save import save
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
    WrapperStager,
    fallbacks,
    fields_of,
    implements,
    layers,
    materialize,
    strict,
    tensor,
)

__version__ = "0.2.0"

_aliases.install()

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
    "SubclassWarning",
    "Wrapper",
    "WrapperStager",
    "annotate",
    "annotations_of",
    "autokernel",
    "block_diag_addmm",
    "block_diagonal_hook",
    "carry",
    "check",
    "check_suite",
    "combine",
    "compile_backend",
    "current_module",
    "expose",
    "extract_module_containers",
    "extract_state_dict",
    "fallbacks",
    "field",
    "fields_of",
    "flexible_gemm",
    "function_mode",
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
    "probe",
    "recover_state_dict",
    "register",
    "register_value",
    "save",
    "select",
    "stop_gradient",
    "strict",
    "strip",
    "summary",
    "tensor",
    "tensors_in",
    "unexpose",
    "unpreserve",
    "unwrap",
    "wrap",
    "wrapping",
]
