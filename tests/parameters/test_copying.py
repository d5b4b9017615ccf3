import copy
import dataclasses
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

import subclasskit as sk
from tests.parameters.annotations import MARKS, Loaded, NoDecay, Sharded, marked, saved_and_loaded
from tests.samples import Tagged

COPIES = [copy.copy, copy.deepcopy, lambda p: pickle.loads(pickle.dumps(p)), saved_and_loaded]


@sk.parameter
class Linked:
    partner: object = None
    seen: list = dataclasses.field(init=False, default_factory=list)

    def __post_init__(self):
        self.seen.append("post_init")
        self.undeclared = 3


@pytest.mark.parametrize("duplicate", COPIES)
@pytest.mark.parametrize("host", [torch.clone, Tagged])
def test_copies_keep_everything_and_rerun_nothing(duplicate, host):
    p = Linked(marked(host(torch.randn(2, 3).t()), False), partner=torch.ones(1))
    q = duplicate(p)
    assert type(q) is type(p) and torch.equal(q, p) and q.stride() == p.stride()
    assert (q.shard_dim, q.seen, q.undeclared, q.requires_grad) == (1, ["post_init"], 3, False)
    q.zero_()
    assert (q.partner is p.partner) == (p.abs().sum().item() == 0) == (duplicate is copy.copy)


@pytest.mark.parametrize("duplicate", COPIES[1:3])
def test_a_field_may_lead_back_to_the_model(duplicate):
    model = nn.Linear(2, 2)
    twin = duplicate(sk.annotate(model, Linked, partner=model))
    assert twin.weight.partner is twin and twin.bias.partner is twin


def test_a_pickle_of_version_one_loads():
    p = torch.load(Path(__file__).parent / "parameter_v1.pt")
    assert sk.annotations_of(p) == {
        **MARKS,
        Loaded: {"_output_dim": 1, "kind": "row"},
    }
    assert p.tolist() == [[1, 2], [3, 4]] and p.requires_grad


def versioned(**fields):
    body = {"__annotations__": dict.fromkeys(fields, int)}
    body |= {name: default for name, default in fields.items() if default is not None}
    return sk.parameter(name="tests.Versioned")(type("Versioned", (), body))


def test_an_old_pickle_meets_a_changed_class():
    old = pickle.dumps(versioned(a=0)(torch.ones(1), a=5))
    cls = versioned(a=0, b=7)
    assert sk.annotations_of(pickle.loads(old)) == {cls: {"a": 5, "b": 7}}
    versioned(a=0, b=None)
    with pytest.raises(sk.SubclassError, match=r"Versioned\.b"):
        pickle.loads(old)
    versioned(b=7)
    with pytest.raises(sk.SubclassError, match="no field `a`"):
        pickle.loads(old)


def test_a_newer_pickle_is_refused():
    rebuild, (record,) = NoDecay(torch.ones(1)).__reduce_ex__(2)
    with pytest.raises(sk.SubclassError, match="format 2"):
        rebuild(record | {"version": 2})


def step_in_child(p, answers):
    p.data.add_(1)
    answers.put((type(p).__name__, p.shard_dim, p.reason))


def test_another_process_shares_the_memory():
    context = torch.multiprocessing.get_context("spawn")
    p, answers = marked(torch.zeros(2)).share_memory_(), context.Queue()
    child = context.Process(target=step_in_child, args=(p, answers))
    child.start()
    assert answers.get(timeout=120) == (type(p).__name__, 1, "norm")
    child.join()
    assert p.tolist() == [1, 1]


def test_swapping_leaves_no_annotation_behind():
    a, b = Sharded(torch.zeros(2), shard_dim=1), nn.Parameter(Tagged(torch.ones(2)))
    torch.utils.swap_tensors(a, b)
    assert type(a) is sk.combine(Tagged, Sharded) and a.shard_dim == 1
    assert a.tolist() == [1, 1] and b.tolist() == [0, 0]
