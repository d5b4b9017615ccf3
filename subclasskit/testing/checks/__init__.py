"""The named checks. A check is a set of cases, and a case is one experiment on a `Trial`."""

from . import companions, contents, devices, execution, mutation, operations, persistence, training
from .trial import Check

CHECKS: dict[str, Check] = {
    check.name: check
    for check in (
        contents.value,
        contents.metadata,
        contents.conversions,
        operations.operators,
        operations.views,
        mutation.writes,
        companions.companions,
        training.autograd,
        persistence.copying,
        persistence.saving,
        persistence.modules,
        devices.devices,
        training.optimizers,
        execution.inference_mode,
        execution.compiled,
    )
}
