import pytest
from torch.nn.modules import module

from tests.modes.examples import stack


@pytest.fixture(autouse=True)
def _leaves_nothing_behind():
    hooks = len(module._global_forward_hooks)
    yield
    assert stack() == []
    assert len(module._global_forward_hooks) == hooks
