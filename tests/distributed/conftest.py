import pytest
import torch

collect_ignore_glob = [] if torch.distributed.is_available() else ["test_*.py"]


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    from tests.distributed.ranks import Ranks

    workers = Ranks(tmp_path_factory.mktemp("ranks"))
    yield workers
    workers.stop()
