"""Finding the safetensors files of a checkpoint: one file, or the shards that an index names."""

from __future__ import annotations

import contextlib
import ntpath
import os

from ..errors import ArgumentError
from . import files
from .key_matching import format_names
from .safetensors_file import TensorFile

_INDEX = ".safetensors.index.json"


def find(path: files.Path) -> str:
    """The file or the index that `path` names, or that the folder `path` holds."""
    if not (isinstance(path, str | os.PathLike) and os.path.isdir(path)):
        return files.checked_path(path, "sk.load")
    try:
        names = sorted(name for name in map(os.fsdecode, os.listdir(path)) if name[0] != ".")
    except OSError as error:
        raise ArgumentError(f"Cannot read {path}: {error.strerror}.\nCheck the path.") from error
    found = [name for name in names if name.endswith(_INDEX)]
    # A whole file beside an index of the same name is another save, and either may be stale.
    whole = {name.removesuffix(".index.json") for name in found}
    found += [n for n in names if n.endswith(".safetensors") and (n in whole or not whole)]
    if len(found) != 1:
        holds = f"holds {format_names(found)}" if found else "holds no .safetensors file"
        raise ArgumentError(
            f"sk.load: {path} is a folder that {holds}.\nPass one safetensors file, or the "
            f"{_INDEX} file that lists the shards."
        )
    return files.checked_path(os.path.join(path, found[0]), "sk.load")


def is_index(path: str) -> bool:
    return path.lower().endswith(".index.json")


def open_file(path: str, stack: contextlib.ExitStack) -> TensorFile:
    return TensorFile(path, stack.enter_context(files.opened(path)))


def open_shards(index: str, stack: contextlib.ExitStack) -> dict[str, TensorFile]:
    """The shard that holds each tensor of the index."""
    with files.opened(index) as stream:
        content = files.parse_json(stream.read(), "checkpoint index", index)
    shards: dict[str, TensorFile] = {}
    found = {}
    with files.parsing(index):
        weight_map = files.expect(content, dict, "the index")["weight_map"]
        for key, name in files.expect(weight_map, dict, '"weight_map"').items():
            if files.expect(name, str, f"the shard of {key}") not in shards:
                shards[name] = open_file(_shard_path(index, key, name), stack)
            if not shards[name].is_ordinary:
                raise ArgumentError(
                    f"The shard {name} is a whole checkpoint that sk.save wrote.\n"
                    "Load that file by itself, with strict=False if it is part of a model."
                )
            if key not in shards[name].stored_keys:
                raise ArgumentError(
                    f"The index puts {key} in the shard {name}, which lacks it.\n"
                    "Copy the index and its shards again, all from the same save."
                )
            found[key] = shards[name]
    return found


def _shard_path(index: str, key: str, name: str) -> str:
    # Only the name is checked, since a hub's cache links each file to another folder.
    parts = name.replace("\\", "/").split("/")
    if not parts[0] or ".." in parts or ntpath.splitdrive(name)[0]:
        raise ArgumentError(
            f"The index puts {key} in {name!r}, which is outside its folder.\n"
            "Move the shard there, and give the index its bare name."
        )
    path = os.path.join(os.path.dirname(index), *parts)
    if not os.path.isfile(path):
        raise ArgumentError(f"The shard {name}, which holds {key}, is missing.\nCopy it again.")
    return path
