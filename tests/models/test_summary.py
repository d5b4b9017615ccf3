from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import subclasskit as sk
from tests.samples import Int8, Tagged
from tests.serialization.stored import Holds, Net, NoDecay, Sharded, holding

TABLE = """\
name              shape    dtype    layers         annotations           ties          stored    dense
----------------  -------  -------  -------------  --------------------  -----------  -------  -------
steps (buffer)    scalar   int64                                                          8 B      8 B
offsets (buffer)  32       float32                                                      128 B    128 B
embed.weight      6 x 32   float32                 Sharded(shard_dim=1)  head.weight    768 B    768 B
hidden.weight     32 x 32  float32  Tagged > Int8                                     1.1 KiB  4.0 KiB
hidden.bias       32       float32                 NoDecay                              128 B    128 B
----------------  -------  -------  -------------  --------------------  -----------  -------  -------
total                                                                                 2.1 KiB  5.0 KiB"""  # noqa: E501


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_the_table(device):
    with torch.device(device):
        model = Net(width=32)
    sk.wrap(model, lambda w: Tagged(Int8.encode(w)), "hidden.weight")
    sk.annotate(model, Sharded, "embed.weight", shard_dim=1)
    sk.annotate(model, NoDecay, "*.bias")
    summary = sk.summary(model)
    assert str(summary) == repr(summary) == TABLE
    assert (summary.stored_bytes, summary.dense_bytes) == (1032 + 1024 + 128, 1032 + 4096)
    assert summary.rows[3].layers == (Tagged, Int8)


def test_html_holds_the_same_cells_escaped():
    summary = sk.summary(holding(w=Holds(torch.ones(2), anything="<b>&")))
    rows = ElementTree.fromstring(summary._repr_html_()).iter("tr")
    assert [[cell.text for cell in row] for row in rows] == [
        ["name", "shape", "dtype", "annotations", "stored", "dense"],
        ["w", "2", "float32", "Holds(anything='<b>&')", "8 B", "8 B"],
        ["total", None, None, None, "8 B", "8 B"],
    ]


def test_shared_memory_counts_once():
    memory = torch.ones(10)
    summary = sk.summary(holding(a=memory[:6], b=memory[4:], c=Tagged(memory[2:4])))
    assert (summary.stored_bytes, summary.dense_bytes) == (40, 56)


def test_foreign_sparse_and_lazy_tensors():
    model = holding(
        lazy=nn.UninitializedParameter(),
        two=Sharded(TwoTensor(torch.ones(3), torch.ones(3))),
        sparse=torch.eye(10).to_sparse(),
    )
    rows = [(r.shape, r.layers, r.stored_bytes, r.dense_bytes) for r in sk.summary(model).rows]
    assert rows == [(None, (), 0, 0), ((3,), (TwoTensor,), 24, 12), ((10, 10), (), 200, 400)]


def test_long_values_stay_on_one_short_line():
    params = {"a": Holds(torch.ones(1), anything=list(range(999)))}
    params["b"] = Holds(torch.ones(1), anything=torch.ones(50, 50))
    lines = str(sk.summary(holding(**params))).splitlines()
    assert len(lines) == 6 and len(lines[2]) < 100 and "anything=tensor[50, 50]" in lines[3]


def test_many_fields_are_cut_short():
    body = {"__annotations__": dict.fromkeys("abcd", int), **dict.fromkeys("abcd", 0)}
    many = sk.parameter(type("Many", (), body))
    assert "Many(a=0, b=0, c=0, ...)" in str(sk.summary(holding(w=many(torch.ones(1)))))


def test_a_tensor_in_a_container_shows_its_shape_and_is_not_decoded():
    param = Holds(torch.ones(1), anything={"mask": Int8.encode(torch.ones(2, 3))})
    with sk.strict():
        assert "Holds(anything={'mask': tensor[2, 3]})" in str(sk.summary(holding(w=param)))


def test_an_empty_model():
    assert str(sk.summary(nn.ReLU())).split()[-5:] == ["total", "0", "B", "0", "B"]


def test_the_manual_shows_what_is_printed():
    model = nn.Sequential(nn.Embedding(100, 64), nn.Linear(64, 100))
    model[1].weight = model[0].weight
    sk.annotate(sk.wrap(model, Int8.encode, "*.weight"), Sharded, "*.weight", shard_dim=1)
    page = Path(__file__).parents[2] / "docs/checkpoints.md"
    assert str(sk.summary(model)) in page.read_text("utf-8")
