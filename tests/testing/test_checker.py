"""Options, the report and the pytest form."""

import json

import pytest
import torch

import subclasskit as sk

from .broken import Box, double, faulty, refuse

aten = torch.ops.aten
WrongExp, NoExp = faulty(aten.exp, double), faulty(aten.exp, refuse)
SOME = ["value", "operators.exp", "operators.abs"]


def check(make, **options):
    return sk.check(make, **{"checks": SOME, "isolate": False, **options})


def test_the_report_names_the_failure_and_hints():
    report = check(WrongExp)
    (failure,) = report.failures
    assert (failure.name, failure.status) == ("operators", "wrong") and not report
    lines = str(report).splitlines()
    assert lines[1].split() == ["value", "passed", "3", "passed"]
    assert lines[2].split() == ["operators", "wrong", "1", "passed,", "1", "wrong"]
    assert lines[4].startswith("operators.exp (wrong): the result differs in 512 of 512")
    assert lines[5] == f"hint: {failure.hint}" and "rule" in failure.hint


def test_json_holds_every_case(tmp_path):
    text = check(NoExp).to_json(tmp_path / "report.json")
    assert (tmp_path / "report.json").read_text() == text
    document = json.loads(text)
    assert document["failures"] == ["operators"]
    assert document["checks"][1]["cases"][1] == {
        "name": "operators.exp",
        "status": "raises",
        "detail": "NotImplementedError: no aten.exp.default",
        "expected": None,
    }


@pytest.mark.parametrize("pattern", ["operators", "operators.exp", "*.e?p"])
def test_an_expected_failure_is_shown_and_is_no_failure(pattern):
    report = check(WrongExp, expected_failures={pattern: "known"})
    assert report and report.failures == []
    assert (report["operators"].status, report["operators"].expected) == ("wrong", "known")
    assert "expected: known" in str(report)


def test_an_excuse_covers_only_what_it_names():
    assert not check(WrongExp, expected_failures={"operators.abs": "known"})
    assert check(NoExp, expected_raises={"operators": "unsupported"})
    assert not check(WrongExp, expected_raises={"operators": "unsupported"})


def test_progress_counts_the_cases():
    steps = []
    check(Box, progress=lambda *step: steps.append(step))
    assert [step[:2] for step in steps] == [(done, 5) for done in range(1, 6)]
    assert steps[-1][2] == "operators.exp"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"make": torch.ones(2)}, "must be a function"),
        ({"checks": "write"}, "Did you mean 'writes'"),
        ({"checks": []}, "nothing would run"),
        ({"checks": 3}, "named by a string"),
        ({"shape": 8}, "tuple of positive sizes"),
        ({"shape": (0, 2)}, "tuple of positive sizes"),
        ({"dtype": "float32"}, "torch.dtype"),
        ({"tolerance": float("nan")}, "finite"),
        ({"compute_tolerance": -1}, "not negative"),
        ({"expected_failures": ["writes"]}, "a reason"),
        ({"expected_failures": {"writes": ""}}, "a reason"),
        ({"expected_raises": {"writes.nul": "typo"}}, "Did you mean 'writes.mul'"),
        ({"backend": "inductr"}, "no backend"),
        ({"max_samples": 0}, "at least 1"),
        ({"timeout": 0}, "above 0"),
        ({"progress": True}, "must be a function"),
    ],
)
def test_bad_options_are_errors(options, message):
    with pytest.raises(sk.SubclassError, match=message):
        check(**{"make": Box, **options})


def test_a_report_has_only_the_checks_that_ran():
    with pytest.raises(sk.SubclassError, match="It has: value, operators"):
        check(Box)["writes"]


test_box = sk.check_suite(Box, checks=["value", "views"])


def test_the_suite_has_one_test_for_each_check():
    (mark,) = sk.check_suite(Box).pytestmark
    assert len(mark.args[1]) == 15 and mark.args[1][0] == "value"
    with pytest.raises(sk.SubclassError, match="tolerence"):
        sk.check_suite(Box, tolerence=1)


@pytest.mark.parametrize(
    ("make", "options", "verdict"),
    [
        (WrongExp, {}, pytest.fail),
        (WrongExp, {"expected_failures": {"operators": "known"}}, pytest.xfail),
        (lambda t: 1 / 0, {}, pytest.fail),
        (Box, {"checks": "operators.matmul", "shape": (4,)}, pytest.skip),
    ],
)
def test_the_suite_gives_pytest_its_verdict(make, options, verdict):
    test = sk.check_suite(make, **{"checks": SOME, "isolate": False, **options})
    with pytest.raises(BaseException) as raised:
        test("operators")
    assert raised.type is verdict.Exception
