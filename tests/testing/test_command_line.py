import json
import subprocess
import sys
from pathlib import Path

import pytest

from subclasskit.__main__ import main

BROKEN = "tests.testing.broken"


def test_a_failure_gives_a_table_a_bar_json_and_status_1(tmp_path):
    command = f"-m subclasskit check {BROKEN}:ListsBackwards --checks value *.tolist --json"
    done = subprocess.run(
        [sys.executable, *command.split(), tmp_path / "report.json"],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 1, done.stderr
    assert done.stdout.count("conversions.tolist (wrong)") == 1
    assert f"[{'#' * 30}] 4/4" in done.stderr
    assert json.loads((tmp_path / "report.json").read_text())["failures"] == ["conversions"]


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ("Box --shape 3x4 --dtype float64", 0),
        ("Rounded.encode", 1),
        ("Rounded.encode --tolerance 0.01", 0),
        ("Rounded.encode --expect-failure value=lossy", 0),
        ("Rounded.encode --expect-raises value=lossy", 1),
        ("refuse", 1),
    ],
)
def test_the_exit_status_follows_the_report(arguments, code):
    assert main(["check", *f"{BROKEN}:{arguments}".split(), "--checks", "value"]) == code


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (BROKEN, "package.module:factory"),
        (f"{BROKEN}:Missing", "no attribute 'Missing'"),
        ("no_such_module:make", "No module named"),
        (f"{BROKEN}:Box --checks nope", "No check or case"),
        (f"{BROKEN}:Box --json no/such/folder.json", "Cannot write"),
    ],
)
def test_bad_usage_is_one_message_and_status_2(arguments, message, capsys):
    assert main(["check", *arguments.split()]) == 2
    assert message in capsys.readouterr().err


def test_a_terminal_gets_one_line_that_is_redrawn(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    main(["check", f"{BROKEN}:Box", "--checks", "value"])
    bar = capsys.readouterr().err
    assert (bar.count("\r"), bar.count("\n")) == (3, 1)
