"""docs/api.md names every export, and nothing else, with the signature that it really has."""

import functools
import inspect
import re
from dataclasses import MISSING
from pathlib import Path

import pytest
import torch

import subclasskit as sk
from subclasskit import formats

DOCS = Path(__file__).parent.parent / "docs"
ROWS = re.findall(r"^\| (`sk\..*?) \|", (DOCS / "api.md").read_text("utf-8"), re.MULTILINE)
ENTRIES = dict(entry for row in ROWS for entry in re.findall(r"`sk\.([\w.]+)(\(.*?\))?`", row))


def resolve(name):
    return functools.reduce(getattr, name.split("."), sk)


def real_parameters(name):
    target = resolve(name)
    if isinstance(target, type) and issubclass(target, sk.Wrapper):
        empty, kind = inspect.Parameter.empty, inspect.Parameter.POSITIONAL_OR_KEYWORD
        return [(f.name, kind, f.default if f.has_default else empty) for f in target._sk_fields]
    return [entry for entry in parameters(target) if entry[0] != "self"]


def parameters(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


def test_it_lists_exactly_the_exports():
    assert sorted(name for name in ENTRIES if "." not in name) == sorted(sk.__all__)


@pytest.mark.parametrize("name", ENTRIES)
def test_signature_is_the_real_one(name):
    if ENTRIES[name]:
        written = eval(f"lambda {ENTRIES[name][1:-1]}: None", {"torch": torch, "MISSING": MISSING})
        assert parameters(written) == real_parameters(name)
    else:
        # Only a class that users never call may go without one.
        raised = (sk.SubclassError, sk.SubclassWarning)
        assert name in ("Wrapper", "Report") or issubclass(resolve(name), raised)


def test_the_manual_mentions_only_exports():
    pages = [DOCS.parent / "README.md", *DOCS.glob("*.md"), *DOCS.parent.glob("recipes/*.md")]
    unknown = {
        f"{page.name}: sk.{name}"
        for page in pages
        for name in re.findall(r"\bsk\.(\w+)", page.read_text("utf-8"))
        if name not in (*sk.__all__, "__all__", "__version__")
    }
    assert unknown == set()


def test_the_contents_list_every_page():
    listed = set(re.findall(r"\]\(([\w-]+\.md)\)", (DOCS / "README.md").read_text("utf-8")))
    assert listed == {page.name for page in DOCS.glob("*.md")} - {"README.md"}


def test_it_lists_each_format_with_the_signature_of_its_encode():
    page = (DOCS / "api.md").read_text("utf-8")
    listed = dict(re.findall(r"^\| `subclasskit\.formats\.(\w+)\.encode\((.*?)\)`", page, re.M))
    assert sorted(listed) == sorted(formats.__all__)
    for name, written in listed.items():
        real = parameters(getattr(formats, name).encode)
        assert parameters(eval(f"lambda {written}: None")) == real
