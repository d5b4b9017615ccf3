import pytest
from torch.nn.modules import module
from torch.overrides import _get_current_function_mode_stack

from subclasskit.modes.backend import BACKENDS
from tests.devices.default_device import DefaultDevice
from tests.modes.examples import stack


def function_modes():
    """Less the default device of a run on another device, which is off during teardown."""
    return [m for m in _get_current_function_mode_stack() if not isinstance(m, DefaultDevice)]


@pytest.fixture(autouse=True)
def _leaves_nothing_behind():
    hooks = len(module._global_forward_hooks)
    before = function_modes()
    yield
    # dynamo keeps them alive, and later tests would be warned that they run without these modes.
    BACKENDS.clear()
    assert stack() == []
    assert function_modes() == before
    assert len(module._global_forward_hooks) == hooks
