"""Module state for meta-learning, and an optimizer that steps during backward."""

from .optimizer import ModuleOptimizer
from .recovery import recover_state_dict
from .state import (
    extract_module_containers,
    extract_state_dict,
    module_clone,
    module_detach_,
    stop_gradient,
)
from .targets import ModuleState

__all__ = [
    "ModuleOptimizer",
    "ModuleState",
    "extract_module_containers",
    "extract_state_dict",
    "module_clone",
    "module_detach_",
    "recover_state_dict",
    "stop_gradient",
]
