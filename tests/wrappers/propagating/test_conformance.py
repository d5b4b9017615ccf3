import collections
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.wrappers.propagating import sweep
from tests.wrappers.propagating.kinds import Dual, Twin


@pytest.fixture(scope="module")
def outcomes():
    """In a process of its own, as importing the database changes global settings."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(sweep.run).result()


def by_status(outcomes):
    found = collections.defaultdict(dict)
    for name, (status, reason) in outcomes.items():
        found[status][name] = reason
    return found


def test_a_twin_of_ten_lines_equals_plain_torch_in_both_fields(outcomes):
    assert sweep.lines_of(Twin) <= 10
    found = by_status(outcomes["twin"])
    assert found["wrong"] == {}
    failed = found["raises"] | found["crashes"]
    assert len(found["equal"]) >= max(600, 99 * len(failed)), failed


def test_dual_numbers_with_forty_rules_equal_jvp_or_raise(outcomes):
    assert len(sweep.ruled_operators(Dual)) <= 40
    found = by_status(outcomes["dual"])
    assert found["wrong"] | found["crashes"] == {}
    assert len(found["equal"]) >= 250
