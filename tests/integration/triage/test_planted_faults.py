"""Whole runs on a copy of `sim` with a planted fault."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch

from paths import ROOT, TESTS

pytestmark = pytest.mark.skipif(
    not hasattr(torch.library, "get_kernel"), reason="planting needs torch.library.get_kernel"
)
SITE = ROOT / "ci" / "triage" / "site"
TRAINING = """
def train(world, dtype="float32"):
    x = torch.randn(9, 5).to(getattr(torch, dtype)).requires_grad_()
    ours = x.detach().to(world.device).requires_grad_()
    for each in (x, ours):
        each.tanh().sum().backward()  # The user's line.
    torch.testing.assert_close(ours.grad.cpu(), x.grad)

def run_number(world, name):
    with open(f"{name}.{world.rank}", "a") as file:
        file.write("x")
        return file.tell()
"""


def run(project, fault, *arguments):
    paths = os.pathsep.join(filter(None, [str(SITE), project.environment.get("PYTHONPATH")]))
    project.environment |= {"PYTHONPATH": paths}
    options = "--world-backends=planted", "--world-results=results.json"
    return project.pytest(*options, *arguments, PLANTED=fault)


def results_of(project):
    tests = json.loads((project.folder / "results.json").read_text())["tests"]
    return {test["id"].partition("::")[2]: test for test in tests}


def exit_code(project, text, fault):
    command = [sys.executable, re.search(r"reproduction: (.*)", text)[1]]
    variables = project.environment | {"PLANTED": fault}
    return subprocess.run(command, env=variables, capture_output=True).returncode


@pytest.fixture(scope="module")
def failures(shared_project):
    shared_project.tests(
        TRAINING
        + """
def test_green(world):
    assert run_number(world, "green") == 1

@pytest.mark.parametrize("number", range(12))
def test_many(world, number):
    run_number(world, "many")
    train(world, "bfloat16")

def test_own_mistake(world):
    x = torch.randn(300, 7, device=world.device).half()
    torch.nn.functional.dropout(x).sum(0).round().topk(3), torch.empty_like(x) * 0
    dist.all_reduce(x)
    with pytest.raises(RuntimeError):
        x + x.cpu()
    assert x.sum() == 0

def test_flaky(world):
    assert run_number(world, "flaky") > 1

@pytest.fixture
def untidy():
    yield
    raise KeyError("in the teardown")

def test_two_errors(world, untidy):
    assert not "right"
"""
    )
    return run(shared_project, "tanh-backward-bfloat16", "--world-triage")


def test_the_report_names_the_operator_its_inputs_and_the_line(failures, shared_project):
    text = failures["test_many[planted-ws2-0]"].text

    assert "triage: `aten.tanh_backward` is wrong in bfloat16: rank" in text
    assert shared_project.line("The user's line") in text.partition("triage: ")[2]
    assert "<bfloat16 (9, 5), strides (5, 1)>" in text and "bfloat16 allows" in text
    assert "shrunk to: grad_output=<bfloat16 (1, 1)" in text


def test_the_reproduction_fails_only_where_the_fault_is(failures, shared_project):
    text = failures["test_many[planted-ws2-11]"].text

    assert [exit_code(shared_project, text, f) for f in ("tanh-backward-bfloat16", "")] == [1, 0]


def test_failures_are_grouped_by_cause_and_few_run_again(failures, shared_project):
    assert "  `aten.tanh_backward` is wrong in bfloat16: 12 tests" in failures.output
    assert len((shared_project.folder / "many.0").read_text()) == 12 + 5


def test_no_outcome_changes_and_a_green_test_runs_once(failures, shared_project):
    outcomes = {name: test["outcome"] for name, test in results_of(shared_project).items()}

    assert outcomes.pop("test_green") == "passed" and {*outcomes.values()} == {"failed"}
    assert "in the teardown" in failures.output and "1 error" in failures.output
    shared_project.assert_nothing_is_left()


def test_a_right_device_is_not_blamed(failures):
    text = failures["test_own_mistake"].text

    assert "every operator is right" in text and "not checked (random)" in text


def test_a_failure_that_passes_again_is_flaky_and_red(failures, shared_project):
    assert "flaky: it failed 1 of 3 runs" in failures["test_flaky"].text
    assert "FLAKY: test_it.py::test_flaky" in failures.output
    assert results_of(shared_project)["test_flaky"]["flaky"] == [1, 3]


def test_expectations_allow_a_cause_and_a_flaky_test_and_nothing_else(project):
    project.tests(
        TRAINING
        + """
def test_for_the_cause(world):
    train(world)

def test_for_another(world):
    assert not "right"

def test_flaky(world):
    assert run_number(world, "flaky") > 1

def test_flaky_no_more(world):
    assert not "right"

def test_green(world): ...
"""
    )
    entries = """
    version = 2
    [[xfail]]
    cause = "aten::tanh_backward"
    reason = "known"
    [[xfail]]
    cause = "aten.mm is wrong in float16"
    reason = "mended"
    [[flaky]]
    tests = "*test_flaky*"
    reason = "a bad cable"
    """
    project.write("known.toml", entries)

    done = run(project, "tanh-backward", "--world-expectations=known.toml")

    assert [*done.outcomes().values()] == ["xfailed", "failed", "xfailed", "failed", "passed"]
    [stale] = re.findall("STALE: .*", done.output)
    assert "aten.mm" in stale and "FLAKY: test_it.py::test_flaky " in done.output


def test_an_expected_hang_is_not_run_again(project):
    source = """
@pytest.mark.xfail(strict=True)
def test_it(world):
    run_number(world, "it")
    dist.barrier() if world.rank else None
"""
    project.tests(TRAINING + source)

    assert run(project, "", "--world-triage")["test_it"].outcome == "xfailed"
    assert (project.folder / "it.0").read_text() == "x"


def test_a_pass_on_a_rerun_is_not_silent(project):
    project.tests(TRAINING + "def test_it(world):\n    assert run_number(world, 'it') > 2")

    done = project.pytest("--reruns=2", "--world-triage", "--world-results=results.json")

    assert done.status == 0 and "FLAKY: test_it.py::test_it" in done.output
    assert results_of(project)["test_it"]["flaky"] == [2, 3]


CASES = {
    "no-tanh-backward": ("train(world)", "`aten.tanh_backward` raises in float32"),
    "all-reduce-tail": (
        "dist.all_reduce(x := torch.ones(1003, device=world.device)); assert x.all()",
        "`c10d.all_reduce` is wrong in float32",
    ),
    "tanh-seldom": (
        "assert all(torch.ones(2, device=world.device).tanh().all() for _ in range(100))",
        "`aten.tanh` is wrong in float32, in some calls only",
    ),
}


@pytest.mark.parametrize("fault", CASES)
def test_each_kind_of_fault_is_named_and_reproduced(project, fault):
    body, cause = CASES[fault]
    project.tests(f"{TRAINING}\ndef test_it(world):\n    {body}")

    text = run(project, fault, "--world-triage")["test_it"].text

    assert f"triage: {cause}" in text and "by itself, it fails with" in text
    assert exit_code(project, text, "") == 0


def test_a_receive_of_another_size_is_not_blamed_on_the_device(project):
    project.tests(
        """
        def test_it(world):
            x = torch.ones(2 + world.rank, device=world.device)
            dist.recv(x, 0) if world.rank else dist.send(x, 1)
        """
    )

    text = run(project, "", "--world-triage")["test_it"].text

    assert "do not match" in text and "triage: " in text and "is wrong" not in text


def test_a_kernel_that_crashes_is_named_and_a_test_that_does_is_not(project):
    project.tests(
        """
        def test_kernel(world):
            library = torch.library.Library("aten", "IMPL")
            library.impl("tanh", lambda x: os.abort(), "PrivateUse1")
            torch.ones(2, device=world.device).tanh()

        def test_own(world):
            x = torch.ones(2, device=world.device).tanh()
            os.abort() if world.rank else dist.all_reduce(x)
        """
    )

    done = run(project, "", "--world-triage")

    assert "triage: `aten.tanh` never returns" in done["test_kernel"].text
    assert "never returns" not in done["test_own"].text


def test_adopted_tests_are_triaged_in_processes_and_in_threads(project):
    project.write(
        "test_it.py",
        """
        import torch
        from torch.testing._internal.common_distributed import MultiProcessTestCase, MultiThreadedTestCase

        class Body:
            world_size = 2

            def test_it(self):
                self.assertEqual(torch.ones(3).cuda().tanh().cpu(), torch.ones(3).tanh())

        class TestThreads(Body, MultiThreadedTestCase):
            def setUp(self):
                super().setUp()
                self._spawn_threads()

        class TestProcesses(Body, MultiProcessTestCase):
            def setUp(self):
                super().setUp()
                self._spawn_processes()
        """,
    )

    done = run(project, "tanh", "--world-triage", "--world-adopt")

    assert "`aten.tanh` is wrong in float32: 2 tests" in done.output


def test_compare_names_the_devices_operator(project):
    project.environment["PYTHONPATH"] = str(SITE)
    script = TESTS / "scripts" / "train.py"

    done = project.command("compare", "--backend=planted", script, "ddp", PLANTED="nll-backward")

    assert done.status == 1 and "triage: `aten.nll_loss_backward` is wrong" in done.output
    assert [path.name for path in project.folder.iterdir()] == ["shardcheck-compare.json"]
    assert "torch.ops.aten.nll_loss" in (project.folder / "shardcheck-compare.json").read_text()


def test_bench_measures_checks_values_and_fails_on_a_slowdown(project):
    def bench(*more, fault=""):
        small = "--collective=all_reduce", "--min-bytes=20", "--max-bytes=1KiB"
        return project.command("bench", "--backend=planted", *small, *more, PLANTED=fault)

    project.environment["PYTHONPATH"] = str(SITE)
    assert bench("--results=old.json").status == 0
    old = json.loads((project.folder / "old.json").read_text())
    assert [timing["bytes"] for timing in old["timings"]] == [20, 80, 320, 1024]
    old["timings"][0]["seconds"], old["timings"][1:] = (
        [1e-9],
        [t | {"seconds": [99]} for t in old["timings"][1:]],
    )
    project.write("old.json", json.dumps(old))

    slower, wrong = bench("--baseline=old.json"), bench(fault="all-reduce-tail")

    assert slower.status == 1 and re.findall(r"SLOWER: all_reduce of (\d+)", slower.output) == [
        "20"
    ]
    assert wrong.status == 1 and "all_reduce of 5 elements, at offset 0, is wrong" in wrong.output
