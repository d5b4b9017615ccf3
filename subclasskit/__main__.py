"""The command line: `python -m subclasskit check package.module:factory`."""

from __future__ import annotations

import argparse
import pkgutil
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from .errors import ArgumentError, SubclassError
from .testing import check

_BAR = 30


def _shape(text: str) -> tuple[int, ...]:
    try:
        return tuple(int(size) for size in text.replace("x", ",").split(","))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape such as 16,32") from None


def _dtype(text: str) -> torch.dtype:
    dtype = getattr(torch, text.removeprefix("torch."), None)
    if not isinstance(dtype, torch.dtype):
        raise argparse.ArgumentTypeError(f"{text!r} is not a dtype such as float32")
    return dtype


def _excuse(text: str) -> tuple[str, str]:
    name, _, reason = text.partition("=")
    if not reason:
        raise argparse.ArgumentTypeError(f"{text!r} gives no reason; write NAME=REASON")
    return name, reason


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m subclasskit")
    command = parser.add_subparsers(dest="command", required=True).add_parser(
        "check",
        help="compare a tensor subclass with plain torch",
        description="Compares a tensor subclass with plain torch.",
        epilog="Exit status: 0 if no check failed, 1 if one did or nothing ran, 2 for bad usage.",
        # An option that is left out keeps the default of `sk.check`.
        argument_default=argparse.SUPPRESS,
    )
    add = command.add_argument
    add("make", metavar="package.module:factory", help="turns a dense tensor into the subclass")
    add("--checks", nargs="+", metavar="NAME", help="checks or cases to run; globs work")
    add("--shape", type=_shape, help="of the samples (default: 16,32)")
    add("--dtype", type=_dtype, help="of the samples (default: float32)")
    add("--device", help="of the samples (default: cpu)")
    add("--tolerance", type=float, help="error of the encoding, relative to the largest element")
    add("--compute-tolerance", type=float, help="the same for plain results")
    add("--structured", action="store_true", help="the factory keeps only part of a tensor")
    add("--dense", metavar="package.module:function", help="reads the subclass's value")
    excuse: dict[str, Any] = {"type": _excuse, "action": "append", "metavar": "NAME=REASON"}
    add("--expect-failure", dest="expected_failures", help="excuse any failure", **excuse)
    add("--expect-raises", dest="expected_raises", help="excuse only an exception", **excuse)
    add("--backend", help="for torch.compile (default: aot_eager)")
    add("--opinfo", action="store_true", help="also sweep torch's operator database")
    add("--max-samples", type=int, metavar="N", help="for each operator of that sweep")
    add("--timeout", type=float, metavar="SECONDS", help="for each case (default: 300)")
    add("--no-isolate", dest="isolate", action="store_false", help="use no worker process")
    add("--json", type=Path, metavar="PATH", help="also write the report here")
    return parser


def _resolve(target: str) -> Any:
    if ":" not in target:
        raise ArgumentError(f"{target!r} names no function. Write it as package.module:factory.")
    try:
        return pkgutil.resolve_name(target)
    except Exception as error:
        raise ArgumentError(f"Cannot import {target}: {type(error).__name__}: {error}") from error


def _show_progress(done: int, total: int, name: str) -> None:
    filled = _BAR * done // total
    line = f"[{'#' * filled:.<{_BAR}}] {done}/{total} {name}"
    if sys.stderr.isatty():
        width = shutil.get_terminal_size().columns - 1
        end = "\n" if done == total else ""
        print(f"\r{line[:width]:<{width}}", end=end, file=sys.stderr, flush=True)
    elif 10 * done // total > 10 * (done - 1) // total:
        # A log cannot redraw a line, so it gets one for each tenth.
        print(line, file=sys.stderr, flush=True)


def main(argv: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(argv))
    del options["command"]
    target, path = options.pop("make"), options.pop("json", None)
    for name in options.keys() & {"expected_failures", "expected_raises"}:
        options[name] = dict(options[name])
    try:
        if path is not None and (path.is_dir() or not path.parent.is_dir()):
            raise ArgumentError(f"Cannot write {path}. Name a file in a folder that exists.")
        if "dense" in options:
            options["dense"] = _resolve(options["dense"])
        report = check(_resolve(target), progress=_show_progress, **options)
        report.subject = target
        print(report)
        if path is not None:
            report.to_json(path)
    except (SubclassError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0 if report else 1


if __name__ == "__main__":
    sys.exit(main())
