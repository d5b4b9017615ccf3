import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader, default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

import subclasskit as sk


@sk.tensor
class Sourced:
    elem: torch.Tensor
    sources: str = ""

    def merge(self, other):
        return {"sources": self.sources + other.sources}


@sk.tensor
class Halved:
    half_of: torch.Tensor

    def materialize(self):
        return self.half_of * 2


@pytest.mark.parametrize("workers", [0, 1])
def test_a_batch_has_the_layers_and_merged_fields_of_its_samples(workers):
    rows = torch.arange(6.0).view(2, 3)
    samples = [{"x": Sourced(Halved(row / 2), name)} for row, name in zip(rows, "ab", strict=True)]
    (batch,) = DataLoader(samples, batch_size=2, num_workers=workers)
    assert sk.layers(batch["x"]) == [Sourced] and batch["x"].sources == "ab"
    assert_close(batch["x"].elem, rows)


def test_an_unbatched_sample_leaves_a_worker_whole():
    (got,) = DataLoader([Sourced(Halved(torch.ones(2, 3))[1], "a")], batch_size=None, num_workers=1)
    assert sk.layers(got) == [Sourced, Halved] and got.sources == "a" and got.is_shared()
    assert_close(sk.materialize(got), torch.full((3,), 2.0))


def test_a_users_collation_of_tensors_gets_wrappers_too(monkeypatch):
    monkeypatch.setitem(default_collate_fn_map, torch.Tensor, lambda batch, **_: torch.cat(batch))
    assert default_collate([Sourced(torch.ones(2)), Sourced(torch.ones(3))]).shape == (5,)
