import pytest
import torch

collect_ignore_glob = [] if torch.distributed.is_available() else ["test_*.py"]


def workers(tmp_path_factory, world):
    from tests.distributed.ranks import Ranks

    started = Ranks(tmp_path_factory.mktemp("ranks"), world)
    yield started
    started.stop()


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    yield from workers(tmp_path_factory, 2)


@pytest.fixture(scope="session")
def four_ranks(tmp_path_factory):
    yield from workers(tmp_path_factory, 4)
