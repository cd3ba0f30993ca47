"""Result files, expectations and the matrix."""

import random
import re
from dataclasses import replace
from pathlib import Path

import pytest

from result_files import FORMATS, saved
from shardcheck.cli import main
from shardcheck.results import expectations, files
from shardcheck.results.causes import by_cause
from shardcheck.results.files import Result, Run, Writer


def test_version_1_of_each_format_opens_whole():
    run = files.read(FORMATS / "results-v1.json")
    entries = expectations.load(FORMATS / "expectations-v1.toml")

    assert [(r.outcome, r.reason, r.worst_error) for r in run.results()] == [
        ("failed", "why", 0.5),
        ("not run", "", None),
    ]
    assert run.torch_version("cuda") == "2.13.0"
    assert [(e.kind, e.pattern, e.factor, e.sizes) for e in entries] == [
        ("xfail", "fsdp2/test_a.py::test_a[x*]", 1, (2, 4)),
        ("skip", "fsdp1", 1, ()),
        ("skip", "contract", 1, ()),
        ("tolerance", "*bfloat16*", 2.5, ()),
    ]
    applies = entries[0].applies
    assert (
        applies("cuda", "2.9.0a0+git12")
        and not applies("cuda", "2.11.0")
        and not applies("xpu", "2.9.1")
    )


def test_version_2_of_results_opens_whole_and_tells_a_pass_on_the_host(tmp_path, capsys):
    path, old = FORMATS / "results-v2.json", tmp_path / "old.json"
    old.write_text(path.read_text().replace('"touched_device": false', '"touched_device": true'))

    assert [result.touched_device for result in files.read(path).tests] == [True, False, None]
    assert main(["report", str(path), "--require", "cuda=2"]) == 0
    rows = [line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines()]
    assert ["theirs/deep", "1 passed, 1 passed on the host"] in rows
    assert ["fsdp2/a", "1 passed"] in rows
    assert main(["report", str(path), "--require", "cuda=3"]) == 1
    assert main(["report", str(path), "--baseline", str(old)]) == 1
    assert "was passed, now passed on the host" in capsys.readouterr().out


def test_version_4_of_results_shows_causes_largest_first_and_flaky_tests(capsys):
    assert main(["report", str(FORMATS / "results-v4.json")]) == 0

    output = capsys.readouterr().out
    causes = output.partition("causes (3):\n")[2].splitlines()
    assert causes[0].startswith("  `aten.silu_backward` is wrong in bfloat16: 2 tests on acme")
    assert causes[1].startswith("  KeyError: 7: 1 test") and "1 flaky, 4 failed" in output
    assert "test_rerun (world size 2) on acme, torch 2.13.0: it failed 2 of 3 runs" in output


def test_errors_that_differ_in_numbers_and_lines_have_one_cause():
    reasons = [f"ranks 0-{n} of 4 failed, at a.py:{n}: off by {n}.5e-3 in float16" for n in (1, 2)]
    results = [Result("", "", 2, "failed", reason) for reason in ["in float32", *reasons]]

    assert list(by_cause(results)) == ["off by N in float16", "in float32"]


def test_version_2_of_expectations_allows_causes_and_flaky_tests():
    exact, any_fault, flaky = expectations.load(FORMATS / "expectations-v2.toml")

    assert exact.names("any.py::test") and not any_fault.names("any.py::test")
    assert exact.allows("`aten.silu_backward` is wrong in bfloat16", False)
    assert not exact.allows("`aten.silu_backward` is wrong in float32", False)
    assert any_fault.allows("`aten.mm` raises in float16", False)
    assert not any_fault.allows("`aten.mm_` raises", False) and not any_fault.allows("", True)
    assert flaky.allows("", True) and not flaky.allows("", False)


def test_a_draft_has_an_entry_for_each_cause(tmp_path):
    main(["draft", str(FORMATS / "results-v4.json"), "-o", str(path := tmp_path / "new.toml")])

    assert [(e.kind, e.cause or e.pattern) for e in expectations.load(path)] == [
        ("xfail", "aten.silu_backward is wrong in bfloat16"),
        ("xfail", "test_a.py::test_own"),
        ("flaky", "test_a.py::test_red"),
    ]
    assert "2 tests.\n[[xfail]]" in path.read_text()


def test_a_report_of_several_runs_lists_what_changed_outcome(tmp_path, capsys):
    outcomes = enumerate(["passed", "failed", "passed"])
    main(["report", *(saved(tmp_path / f"{n}.json", a=o, b="passed") for n, o in outcomes)])

    changes = capsys.readouterr().out.partition("changed outcome (1):\n")[2]
    assert "::a (world size 2) on cpu, torch 2.13.0: passed in 2 runs, failed in 1 run" in changes


@pytest.mark.parametrize(("seconds", "status"), [("1.3e-3, 9e-3", 0), ("1.4e-3, 1.5e-3", 1)])
def test_only_a_slowdown_beyond_the_noise_fails(tmp_path, seconds, status):
    old, new = FORMATS / "results-v4.json", tmp_path / "new.json"
    new.write_text(old.read_text().replace("1e-3, 1e-3, 1.2e-3", seconds))

    assert main(["report", str(new), "--baseline", str(old)]) == status


def test_releases_are_shown_in_their_order(tmp_path, capsys):
    releases = ["2.8.0", "2.10.0", "2.14.1+cu130"]
    paths = [saved(tmp_path / f"{r}.json", torch=r, a="passed") for r in reversed(releases)]

    assert main(["report", *paths]) == 0

    assert sorted(releases, key=capsys.readouterr().out.index) == releases


def test_the_file_is_whole_after_every_test(tmp_path):
    writer = Writer(path := tmp_path / "r.json")
    writer.write(run := Run(planned=[[name, "cpu", 2] for name in "abc"]))

    for number, name in enumerate("ab", 1):
        run.tests.append(Result(name, "cpu", 2, "passed"))
        writer.append(run)
        assert [r.outcome for r in files.read(path).results()] == ["passed"] * number + [
            "not run"
        ] * (3 - number)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:-20], "is damaged or is not JSON"),
        (lambda text: "", "is damaged or is not JSON"),
        (lambda text: '{"tests": []}', "not a shardcheck results file"),
        (lambda text: "[]", "not a shardcheck results file"),
        (lambda text: text.replace('"version": 6', '"version": 7'), "Upgrade shardcheck"),
        (lambda text: text.replace('"passed"', '"fine"'), "is not valid"),
        (lambda text: text.replace('"size": 2', '"size": "2"'), "is not valid"),
        (lambda text: text.replace('"touched_device": null', '"touched_device": 0'), "not valid"),
        (lambda text: text.replace('"adopted": []', '"adopted": [1]'), "not valid"),
        (lambda text: text.replace('"outcome"', '"result"'), "'outcome' is missing"),
        (
            lambda text: text.replace('"worst_error": null', '"worst_error": 1' + "0" * 400),
            "not valid",
        ),
        (lambda text: text.replace('"size": 2', '"size": ' + "9" * 10_000), "is damaged"),
        (lambda text: "[" * 100_000, "is damaged"),
    ],
)
def test_a_bad_results_file_gets_a_clear_message(tmp_path, capsys, change, message):
    path = Path(saved(tmp_path / "r.json", a="passed"))
    path.write_text(change(path.read_text()))

    assert main(["report", str(path)]) == 2
    error = capsys.readouterr().err
    assert message in error and str(path) in error


def test_the_matrix_tells_passed_from_never_run_and_a_failure_outranks_a_pass(tmp_path, capsys):
    paths = [
        saved(tmp_path / "1.json", a="passed", b="passed"),
        saved(tmp_path / "2.json", a2="skipped", b="failed"),
        saved(tmp_path / "3.json", "cuda", complete=False, a="passed", a2="not run"),
    ]

    assert main(["report", *paths, "--markdown", str(tmp_path / "m.md")]) == 0

    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[1:3] == [
        "fsdp2/a 1 passed, 1 skipped 1 passed, 1 not run",
        "fsdp2/b 1 failed not run",
    ]
    assert "1 run did not finish" in lines
    markdown = (tmp_path / "m.md").read_text()
    assert "| fsdp2/b | **1 failed** | not run |" in markdown
    assert "<img" not in markdown and r"\| \*bold\* \[link\]" in markdown


@pytest.mark.parametrize("torch", ["2.13.0", "2.14.1"])
@pytest.mark.parametrize(
    ("now", "heading"),
    [
        ("passed", None),
        ("failed", "regressions"),
        ("xfailed", "regressions"),
        ("skipped", "newly skipped"),
        ("not run", "no longer run"),
    ],
)
def test_doing_worse_than_the_baseline_exits_with_1(tmp_path, capsys, now, heading, torch):
    old = saved(tmp_path / "old.json", a="passed", b="failed")
    new = saved(tmp_path / "new.json", torch=torch, a=now, b="failed")

    assert main(["report", new, "--baseline", old]) == (heading is not None)
    assert heading is None or f"{heading} (1):\n  fsdp2/test_a.py::a" in capsys.readouterr().out


def test_the_gate_counts_a_test_once_and_inputs_are_never_overwritten(tmp_path):
    paths = [saved(tmp_path / f"{n}.json", a="passed", b="skipped") for n in range(2)]

    assert [
        main(["report", *paths, "--require", floor]) for floor in ("cpu=1", "cpu=2", "cuda=1")
    ] == [0, 1, 1]
    assert main(["report", "--html", *paths]) == 2 and files.read(Path(paths[0])).tests


def test_version_3_of_results_opens_whole():
    [errors] = files.read(FORMATS / "results-v3.json").errors
    assert (errors.id, errors.not_compared) == ("train.py::compare", ["buffers, and the loss"])
    assert [tensor[3] for tensor in errors.tensors] == [0, 2e-6, 0.5, None]


ENTRY = 'version = 1\n[[xfail]]\ntests = "a.py"\nreason = "café"\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_expectations_saved_on_windows_read_the_same(tmp_path, encoding):
    (path := tmp_path / "e.toml").write_bytes(
        ENTRY.replace('"a.py"', r"'x\a.py'").replace("\n", "\r\n").encode(encoding)
    )

    assert [(entry.pattern, entry.reason) for entry in expectations.load(path)] == [
        ("x/a.py", "café")
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ENTRY.replace("xfail", "xfial"), "unknown name 'xfial'. Did you mean 'xfail'"),
        (
            ENTRY.replace("reason", "resaon"),
            r"\[\[xfail\]\] entry 1: unknown key 'resaon'. Did you mean 'reason'",
        ),
        (ENTRY.replace("café", " "), "entry 1: it needs a `reason`"),
        (ENTRY.replace("xfail", "tolerance"), "needs a positive `factor`"),
        (ENTRY + 'torch = "2.9"', "must be a range"),
        (ENTRY + 'sizes = ["2"]', "`sizes` must look like"),
        (ENTRY.replace("[[xfail]]", "[xfail]"), "in double brackets"),
        (ENTRY.replace("version = 1", ""), "must start with the line: version = 2"),
        (ENTRY.replace("= 1", "= 3"), "Upgrade shardcheck"),
        (ENTRY + "= =", "not valid TOML.*line 5"),
        (ENTRY + "sizes = [-2]", "`sizes` are numbers of ranks"),
        (ENTRY + "sizes = " + "[" * 100_000, "nested too deeply"),
        (ENTRY + "a" + ".a" * 100_000 + " = 1", "nested too deeply"),
        (ENTRY + "sizes = " + "9" * 10_000, "thousands of digits"),
        (ENTRY + "backends = 0x" + "f" * 10_000, "`backends` must look like"),
        (ENTRY + 'torch = ">=' + "9" * 10_000 + '"', "must be a range"),
        (ENTRY.replace("xfail", "tolerance") + "factor = 1" + "0" * 400, "of at most 1e9"),
        (ENTRY.replace("= 1", "= 0x" + "f" * 10_000), "must start with the line"),
        (ENTRY + "#" * 2**23, "over the limit of 8 MB"),
    ],
    ids=lambda text: text[-30:],
)
def test_a_mistake_in_expectations_names_file_entry_and_fix(tmp_path, text, message):
    (path := tmp_path / "mine.toml").write_text(text, encoding="utf-8")

    with pytest.raises(expectations.ExpectationsError, match=f"mine.toml.*{message}"):
        expectations.load(path)


def entry(tmp_path, pattern="a.py", more=""):
    (path := tmp_path / "e.toml").write_text(ENTRY.replace("a.py", pattern) + more, "utf-8")
    return expectations.load(path)[0]


def test_patterns_mean_what_a_regular_expression_would_and_many_stars_are_quick(tmp_path):
    chance, pieces = random.Random(0), ["a", "b", "/", "::", "[", "]"]
    base = entry(tmp_path)
    for _ in range(3000):
        pattern = "".join(chance.choices([*pieces, "*", "*"], k=chance.randint(1, 4)))
        test_id = "".join(chance.choices(pieces, k=chance.randint(1, 6)))
        literal = ".*".join(map(re.escape, pattern.rstrip("/").split("*")))
        expected = re.fullmatch(rf"{literal}(\[.*\]|::.*|/.*)?", test_id)
        assert replace(base, pattern=pattern).names(test_id) == bool(expected), (pattern, test_id)

    assert not entry(tmp_path, "*a" * 200 + "b").names("a" * 1000)


def test_the_moment_of_a_peak_came_with_version_6():
    old, new = (files.read(FORMATS / f"results-v{version}.json").memory[0] for version in (5, 6))

    assert (old.moment, old.points) == ("", new.points) and "evaluation" in new.moment
