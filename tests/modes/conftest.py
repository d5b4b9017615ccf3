import pytest
from torch.nn.modules import module
from torch.overrides import _get_current_function_mode_stack

from subclasskit.modes.backend import BACKENDS
from tests.modes.examples import stack


@pytest.fixture(autouse=True)
def _leaves_nothing_behind():
    hooks = len(module._global_forward_hooks)
    function_modes = _get_current_function_mode_stack()
    yield
    # dynamo keeps them alive, and later tests would be warned that they run without these modes.
    BACKENDS.clear()
    assert stack() == []
    assert _get_current_function_mode_stack() == function_modes
    assert len(module._global_forward_hooks) == hooks
