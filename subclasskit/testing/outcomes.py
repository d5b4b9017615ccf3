"""How one experiment on a subclass can end."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import warnings
from collections.abc import Callable, Iterator

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# A check that is skipped for one of these reasons is reported only if it was asked for.
NO_COMPANIONS = "it is not a propagating wrapper"
NO_OTHER_DEVICE = "there is no other device to move to"


class Wrong(Exception):
    """The subclass raised nothing and gave something other than plain torch gives."""


class Skip(Exception):
    """The experiment cannot be set up, so it says nothing about the subclass."""


@dataclasses.dataclass(frozen=True)
class Outcome:
    """`status` is "equal", "raises", "wrong", "crashed" or "skipped"."""

    name: str
    status: str
    detail: str = ""


def format_error(error: BaseException, limit: int = 240) -> str:
    text = " ".join(_COLOUR.sub("", f"{type(error).__name__}: {error}").split())
    return text if len(text) <= limit else text[: limit - 3] + "..."


@contextlib.contextmanager
def skip_on_error(reason: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise Skip(f"{reason} {format_error(error)}") from error


def attempt(name: str, experiment: Callable[[], object]) -> Outcome:
    try:
        with warnings.catch_warnings():
            # The caller's filters may turn one of torch's deprecation notes into an error.
            warnings.simplefilter("ignore")
            experiment()
    except Wrong as error:
        return Outcome(name, "wrong", str(error))
    except Skip as error:
        return Outcome(name, "skipped", str(error))
    except Exception as error:
        return Outcome(name, "raises", format_error(error))
    return Outcome(name, "equal")
