"""The checker on a device, and its check for moving between devices."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

import subclasskit as sk
from subclasskit.__main__ import main
from tests.device import DEVICE, needs_accelerator
from tests.wrappers.interop.test_data_parallel import Labelled, Noted

aten = torch.ops.aten


@sk.tensor
class Doubled:
    half_of: torch.Tensor

    def materialize(self):
        return self.half_of * 2

    @classmethod
    def encode(cls, dense):
        return cls(dense / 2)


class StaysBehind(torch.Tensor):
    """Shows the device that it was moved to, and leaves its data where it was."""

    def __new__(cls, elem, device=None):
        self = cls._make_wrapper_subclass(
            cls, elem.shape, dtype=elem.dtype, device=device or elem.device
        )
        self.elem = elem
        return self

    def __tensor_flatten__(self):
        return ["elem"], None

    @staticmethod
    def __tensor_unflatten__(inner, context, size, stride):
        return StaysBehind(inner["elem"])

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op is aten._to_copy.default:
            return cls(args[0].elem, kwargs.get("device"))
        args, kwargs = tree_map_only(cls, lambda t: t.elem, (args, kwargs or {}))
        return op(*args, **kwargs)


@sk.tensor
class LostInTransit:
    elem: torch.Tensor


@LostInTransit.implements(aten._to_copy.default)
def _(x, **options):
    return aten._to_copy.default(x.elem, **options)


def on_device(dense):
    assert dense.device == DEVICE
    return Labelled(dense)


@needs_accelerator
@pytest.mark.parametrize("make", [Labelled, Doubled.encode, Noted])
def test_sound_classes_pass_on_the_device(make):
    # An annotation needs sk.preserve to survive the meta device.
    checks = ["devices"] if make is Noted else None
    report = sk.check(make, checks=checks, device=DEVICE, isolate=False)
    assert report, str(report)
    assert {case.status for case in report["devices"].cases} == {"passed"}
    assert {result.status for result in report.results} == {"passed"}


@needs_accelerator
@pytest.mark.parametrize("device", ["cpu", DEVICE])
@pytest.mark.parametrize(
    ("make", "detail"), [(StaysBehind, "has an inner tensor on"), (LostInTransit, "is a Tensor")]
)
def test_a_class_that_moves_wrongly_is_caught(make, detail, device):
    (result,) = sk.check(make, checks="devices.to", device=device, isolate=False)
    assert result.status == "wrong"
    assert detail in result.explain()


@needs_accelerator
@pytest.mark.filterwarnings("error::subclasskit.SubclassWarning")
def test_a_worker_uses_a_device_that_its_caller_has_started():
    torch.ones(1, device=DEVICE, requires_grad=True).neg().sum().backward()
    arguments = ["--device", str(DEVICE), "--checks", "devices.gradient"]
    assert main(["check", f"{__name__}:on_device", *arguments]) == 0


@pytest.mark.skipif(torch.accelerator.is_available(), reason="there is another device")
def test_the_check_is_skipped_where_there_is_nowhere_to_move():
    result = sk.check(Labelled, checks=["value", "devices"], isolate=False)["devices"]
    assert (result.status, "no other device" in result.detail) == ("skipped", True)


@pytest.mark.parametrize("device", ["meta", "gpu", "cuda:99", None, 1.5])
def test_a_device_that_cannot_be_used_is_refused(device):
    with pytest.raises(sk.SubclassError, match="`device` is"):
        sk.check(Labelled, device=device)
