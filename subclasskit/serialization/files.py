"""What manifests and checkpoints share: reading, atomic writing and a versioned JSON header."""

from __future__ import annotations

import contextlib
import gc
import io
import json
import os
import stat
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

from ..errors import ArgumentError, SubclassError

Path = str | os.PathLike[str]

# The newest that can be read. A file has the lowest version that holds its contents.
VERSION = 2

# Reading JSON of the wrong structure raises one of these.
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, OverflowError, RuntimeError)


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """Making many small records would have the cycle collector walk the whole model repeatedly."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


def checked_path(path: Path, caller: str) -> str:
    name = os.fspath(path) if isinstance(path, (str, os.PathLike)) else None
    if not isinstance(name, str) or not name or "\0" in name:
        raise ArgumentError(f"{caller}: `path` is {path!r:.60}.\nPass the name of a file.")
    if os.path.exists(name) and not os.path.isfile(name):
        what = "a folder" if os.path.isdir(name) else "not an ordinary file"
        raise ArgumentError(f"{caller}: {name} is {what}.\nPass the name of a file.")
    return name


@contextlib.contextmanager
def replacing(path: str) -> Iterator[str]:
    """Yields a file to write, which takes the place of `path` if the block completes."""
    target = os.path.realpath(path)
    draft = os.path.join(os.path.dirname(target), f".{os.urandom(8).hex()}.partial")
    try:
        with open(draft, "xb"):
            pass
        # safetensors puts a file of its own there, which only its owner could read.
        mode = stat.S_IMODE(os.stat(target if os.path.exists(target) else draft).st_mode)
        yield draft
        os.chmod(draft, mode)
        os.replace(draft, target)
    except OSError as error:
        raise ArgumentError(
            f"Cannot write {path}: {error.strerror or error}.\n"
            "Check that its folder exists, can be written to and has room."
        ) from error
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)


def opened(path: str) -> io.BufferedReader:
    try:
        return open(path, "rb")
    except OSError as error:
        raise ArgumentError(f"Cannot read {path}: {error.strerror}.\nCheck the path.") from error


def new_header(kind: str, version: int) -> dict[str, Any]:
    return {"format": f"subclasskit.{kind}", "version": version}


def parse_json(text: str | bytes, kind: str, path: str, *, has_checksum: bool = False) -> Any:
    try:
        on_object = None if has_checksum else _without_repeats
        # Given bytes, json finds the encoding itself and skips a byte order mark.
        return json.loads(text, object_pairs_hook=on_object, parse_constant=_refuse_constant)
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
        cause = cause if text.strip() else "it is empty"
        raise ArgumentError(
            f"{path} is damaged or is not a {kind}: its JSON cannot be read ({cause}).\n"
            "Check the path, or save it again."
        ) from error


def parse_header(
    text: str | bytes, kind: str, path: str, *, has_checksum: bool = False
) -> dict[str, Any]:
    """The JSON object in `text`, if it is of this kind and of a version that we know."""
    header = parse_json(text, kind, path, has_checksum=has_checksum)
    if not isinstance(header, dict) or header.get("format") != f"subclasskit.{kind}":
        raise ArgumentError(
            f'{path} is not a {kind}: it lacks "format": "subclasskit.{kind}".\nCheck the path.'
        )
    with parsing(path):
        version = header["version"]
        if type(version) is not int or version < 1:
            raise ValueError(f"its version is {version!r:.40}, not a whole number such as 1")
    if version > VERSION:
        raise ArgumentError(
            f"{path} has format version {version}, and this release reads up to {VERSION}.\n"
            "Upgrade subclasskit."
        )
    return header


def _refuse_constant(word: str) -> None:
    raise ValueError(f'{word} is not JSON; write {{"float": "{float(word)}"}} if it is meant')


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} appears twice")
    return found


@contextlib.contextmanager
def parsing(path: str) -> Iterator[None]:
    """Reports whatever a header of the wrong structure raises as damage to the file."""
    try:
        yield
    except SubclassError as error:
        raise ArgumentError(f"{path}: {error}") from error
    except torch.OutOfMemoryError:
        raise
    except _MALFORMED as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise ArgumentError(
            f"{path} cannot be read: {cause:.300}.\nIf it is damaged, save it again."
        ) from error


def expect(value: Any, kind: type, what: str) -> Any:
    """Returns a value read from JSON if it has this type. Call it inside `parsing`."""
    if type(value) is not kind:
        raise ValueError(f"{what} should be a {kind.__name__}, but is {value!r:.60}")
    return value


def check_names(groups: list[Any], *, at_least: int) -> None:
    """Checks that each group is a list of names, and none repeats. Call it inside `parsing`."""
    seen = set()
    for names in groups:
        if len(expect(names, list, "a group of names")) < at_least:
            raise ValueError(f"the group {names} has too few names")
        for name in names:
            if expect(name, str, "a name") in seen:
                raise ValueError(f"the name {name!r} appears twice")
            seen.add(name)
