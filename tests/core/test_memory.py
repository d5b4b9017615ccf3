import itertools

import torch
from hypothesis import given
from hypothesis import strategies as st

from subclasskit._core.memory import MemoryIndex, byte_range

SLICES = st.lists(st.tuples(st.integers(0, 1), st.integers(0, 30), st.integers(0, 8)), max_size=8)


@given(SLICES, st.booleans())
def test_groups_are_the_connected_sets_of_overlapping_tensors(slices, one_by_one):
    bases = torch.zeros(40), torch.zeros(40)
    tensors = [bases[base][start : start + size] for base, start, size in slices]
    elements = [{(base, start + i) for i in range(size)} for base, start, size in slices]
    expected = [{i} for i in range(len(slices))]
    for i, j in itertools.combinations(range(len(slices)), 2):
        if elements[i] & elements[j]:
            joined = expected[i] | expected[j]
            expected = [joined if k in joined else group for k, group in enumerate(expected)]

    index = MemoryIndex(() if one_by_one else enumerate(tensors))
    for key, tensor in enumerate(tensors if one_by_one else ()):
        index.add(key, tensor)
    assert set(map(frozenset, index.groups())) == {frozenset(g) for g in expected if len(g) > 1}
    for key, tensor in enumerate(tensors):
        assert index.overlapping(tensor) == (expected[key] if tensor.numel() else set())


def test_two_storages_on_one_host_allocation_overlap():
    memory = bytearray(16)
    whole, half = (torch.frombuffer(memory, dtype=torch.uint8, offset=n) for n in (0, 8))
    assert MemoryIndex([("whole", whole)]).overlapping(half) == {"whole"}


def test_a_tensor_without_memory_has_no_range():
    tensors = [torch.ones(0), torch.ones(4, device="meta")[1:], torch.eye(2).to_sparse()]
    assert [byte_range(tensor) for tensor in tensors] == [None] * 3
