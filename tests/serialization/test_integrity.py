"""A damaged header never loads another model, and large ones are refused with the reason."""

import random

import pytest
import torch
from torch import nn

import subclasskit as sk
from tests.samples import Int8, LowRank
from tests.serialization.stored import Net, edited, holding, refused, state
from tests.serialization.test_checkpoints import dressed, exposed


def damaged(whole, rng):
    """The file with up to three bytes of its header flipped in one bit, or made another digit."""
    raw, end = bytearray(whole), 8 + int.from_bytes(whole[:8], "little")
    digits = [index for index in range(8, end) if whole[index] in b"0123456789"]
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        if rng.random() < 0.7:
            raw[rng.randrange(end)] ^= 1 << rng.randrange(8)
        else:
            raw[rng.choice(digits)] = rng.choice(b"0123456789")
    return raw


def with_views():
    model = dressed()
    model.steps = model.offsets[1]
    return model


@pytest.mark.filterwarnings("ignore:sk.load makes new parameters")
@pytest.mark.parametrize("build", [with_views, exposed])
def test_random_damage_is_refused_or_changes_nothing(tmp_path, build):
    path, rng = tmp_path / "model", random.Random(0)
    sk.save(build(), path)
    whole, expected, refusals = path.read_bytes(), state(sk.load(Net(), path)), 0
    model = Net()
    for _ in range(1250):
        path.write_bytes(damaged(whole, rng))
        try:
            sk.load(model, path)
        except sk.SubclassError:
            refusals += 1
        else:
            assert state(model) == expected
            model = Net()
    assert refusals > 1100


def test_two_tensors_that_have_changed_places(tmp_path):
    path, model = tmp_path / "model", holding(a=torch.zeros(1), b=torch.ones(1))
    sk.save(model, path)
    raw = path.read_bytes().replace(b"[0,4]", b"[?]").replace(b"[4,8]", b"[0,4]")
    path.write_bytes(raw.replace(b"[?]", b"[4,8]"))
    with refused(model, "checksum"):
        sk.load(model, path)


def test_a_file_that_safetensors_has_written_again_keeps_its_checksum(tmp_path):
    sk.save(model := dressed(), tmp_path / "model")
    with edited(tmp_path / "model", keep_checksum=True):
        pass
    assert state(sk.load(Net(), tmp_path / "model")) == state(model)


@pytest.mark.parametrize("key", ["requires_grad", "annotations", "tied"])
def test_a_misspelt_key_in_a_file_with_no_checksum(tmp_path, key):
    sk.save(dressed(), tmp_path / "model")
    with edited(tmp_path / "model") as header:
        entry = header["entries"]["embed.weight"]
        entry[key.upper()] = entry.pop(key)
    with refused(model := Net(), f"unknown key '{key.upper()}'"):
        sk.load(model, tmp_path / "model")


@pytest.mark.parametrize(("key", "value"), [("shape", [5, 2]), ("stride", [2, 3])])
def test_a_form_that_the_fields_do_not_give_in_a_file_with_no_checksum(tmp_path, key, value):
    nested = LowRank(Int8.encode(torch.randn(4, 2)), torch.randn(2, 4))
    sk.save(holding(w=nested), tmp_path / "model")
    with edited(tmp_path / "model") as header:
        header["entries"]["w"]["wrapper"]["fields"]["left"]["wrapper"]["form"][key] = value
    with refused(model := holding(w=torch.ones(4, 4)), r"fields of w\.left do not give"):
        sk.load(model, tmp_path / "model")


def test_a_header_that_is_too_large(tmp_path):
    class Wordy(nn.Module):
        def get_extra_state(self):
            return "x" * 10**8

    with pytest.raises(sk.SubclassError, match="limit of 100 MB"):
        sk.save(Wordy(), tmp_path / "model")
    assert not list(tmp_path.iterdir())
