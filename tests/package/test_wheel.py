"""A built wheel, installed outside the checkout with its required dependencies and no extra."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path
from typing import NamedTuple

import pytest
from packaging.requirements import Requirement

from .sources import PACKAGE, ROOT, TREES

EXAMPLE = re.search(r"^```python\n(.*?)^```", (ROOT / "README.md").read_text("utf-8"), re.S | re.M)[
    1
]
SUBJECTS = """
import torch
import subclasskit as sk

@sk.tensor
class Tagged:
    elem: torch.Tensor

def doubled(dense):
    return Tagged(2 * dense)
"""


class Installation(NamedTuple):
    home: Path
    site: Path

    def python(self, *args):
        env = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
        command = [self.home / "venv/bin/python", *args]
        return subprocess.run(command, cwd=self.home, env=env, capture_output=True, text=True)


def pip(*args):
    subprocess.run(
        [sys.executable, "-m", "pip", "-q", *args, "--no-deps", "--no-index"], check=True
    )


def link_requirements(distribution, site):
    """Links to the copies of this environment, since installing another torch takes a minute."""
    for requirement in map(Requirement, distribution.requires or []):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            needed = importlib.metadata.distribution(requirement.name)
            for entry in {file.parts[0] for file in needed.files} - {"..", "__pycache__"}:
                if not (site / entry).is_symlink():
                    (site / entry).symlink_to(needed.locate_file(entry))
            link_requirements(needed, site)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    # Built from a copy: setuptools would pack whatever an earlier build left in the checkout.
    source = tmp_path_factory.mktemp("source")
    shutil.copytree(PACKAGE, source / PACKAGE.name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    home = tmp_path_factory.mktemp("home")
    pip("wheel", "--no-build-isolation", "--wheel-dir", home, source)
    shutil.rmtree(source)

    venv.create(home / "venv", symlinks=True)
    (site,) = home.glob("venv/lib/*/site-packages")
    pip("install", "--target", site, *home.glob("*.whl"))
    (distribution,) = importlib.metadata.distributions(path=[str(site)])
    link_requirements(distribution, site)
    (home / "subjects.py").write_text(SUBJECTS)
    return Installation(home, site)


def test_it_holds_every_module_and_the_typing_marker(installed):
    package = installed.site / PACKAGE.name
    files = [path for path in package.rglob("*") if path.is_file() and path.suffix != ".pyc"]
    assert {path.relative_to(package).as_posix() for path in files} == {*TREES, "py.typed"}


def test_it_runs_the_first_example_of_the_readme(installed):
    (installed.home / "example.py").write_text(f"{EXAMPLE}\nprint(sk.__file__)", "utf-8")
    result = installed.python("example.py")
    assert result.returncode == 0, result.stderr
    assert Path(result.stdout.splitlines()[-1]).is_relative_to(installed.site)


@pytest.mark.parametrize(("make", "status"), [("Tagged", 0), ("doubled", 1)])
def test_it_checks_from_the_command_line(installed, make, status):
    result = installed.python("-m", "subclasskit", "check", f"subjects:{make}", "--checks", "value")
    assert result.returncode == status, result.stdout + result.stderr
    assert "value" in result.stdout


def test_the_sweep_names_the_missing_extra(installed):
    result = installed.python("-m", "subclasskit", "check", "subjects:Tagged", "--opinfo")
    assert result.returncode == 2
    assert "`check` extra" in result.stderr and "Traceback" not in result.stderr


def test_saving_names_the_missing_extra(installed):
    result = installed.python(
        "-c", "import torch, subclasskit as sk; sk.save(torch.nn.Linear(2, 2), 'm')"
    )
    assert re.search(r"^subclasskit\.errors\.\w+Error", result.stderr, re.M), result.stderr
    assert re.search("pip install .*safetensors", result.stderr)
    assert not (installed.home / "m").exists()


def test_its_version_is_the_one_that_pip_shows(installed):
    (distribution,) = importlib.metadata.distributions(name="subclasskit", path=[installed.site])
    result = installed.python("-c", "import subclasskit; print(subclasskit.__version__)")
    assert result.stdout.split() == [distribution.version]
