"""Other harnesses' tests, run as they are. Their sources are in `adopted/`."""

import re

import pytest

from shardcheck.results import files

BACKENDS = ["cpu", "sim"]


@pytest.fixture(scope="module")
def right(new_project):
    project = new_project()
    project.adopt("classes", "names_cuda")
    run = project.pytest("--world-adopt", "--world-backends=cpu,sim", "--world-results=r.json")
    return project, run


@pytest.fixture(scope="module")
def wrong(new_project):
    project = new_project()
    project.adopt("faults", "on_pools")
    return project, project.pytest("--world-adopt", "--world-backends=sim")


def logged(project, backend, word):
    spelled = {"sim": "cuda"}.get(backend, backend)
    lines = (project.folder / f"{spelled}.log").read_text().splitlines()
    return [rest for first, *rest in map(str.split, lines) if first == word]


def test_each_test_has_the_outcome_in_its_name_on_each_backend(right):
    project, run = right
    sources = "".join(path.read_text() for path in project.folder.glob("test_*.py"))

    assert run.outcomes() == {name: name.split("_")[1] for name in run.cases}, run.output
    assert (run.status, len(run.cases)) == (0, 2 * (sources.count("def test_") + 1))
    project.assert_nothing_is_left()


def test_ids_have_the_backend_and_the_size_and_no_other_device(right):
    assert right[1].cases.keys() >= {
        "test_passed_sum_scale_5[sim-ws2]",
        "test_passed_for_each_device[cpu-ws2]",
        "test_passed_for_each_device[sim-ws2]",
        "test_passed_on_threads[cpu-ws3]",
        "test_passed_in_one_process[sim-ws1]",
    }


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_parent_sets_up_once_and_ranks_stay_warm(right, backend):
    project, _ = right
    processes, groups = (logged(project, backend, word) for word in ("pid", "group"))

    assert len(logged(project, backend, "setUpClass")) >= 1
    assert logged(project, backend, "tearDown").count(["test_passed_sum_scale_1", "-1"]) == 1
    assert (len(processes), len({*map(tuple, processes)})) == (4, 2)
    assert (len(groups), len({*map(tuple, groups)})) == (4, 2)
    assert sorted(logged(project, backend, "subtest")) == [["4"], ["4"], ["6"], ["6"]]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_skip_names_what_is_missing(right, backend):
    _, run = right

    assert run[f"test_skipped_for_want_of_devices[{backend}-ws2]"].message.startswith("Need at")
    for test, name in {
        f"with_no_counterpart[{backend}-ws2]": "torch.cuda.CUDAGraph",
        f"a_wrapped_refusal[{backend}-ws1]": "torch.cuda.memory_snapshot",
        f"a_kernel_for_cuda_alone[{backend}-ws1]": "acme::fused",
        f"nccls_own_group[{backend}-ws2]": "torch.distributed.ProcessGroupNCCL",
    }.items():
        assert run[f"test_skipped_{test}"].message == f"{name} has no counterpart on {backend}"


def test_passes_that_never_touched_the_device_are_named(right):
    project, run = right
    results = files.read(project.folder / "r.json").tests

    on_host = {(r.backend, r.id.rpartition("::")[2]) for r in results if r.passed_on_host}

    assert on_host == {
        ("sim", f"test_passed_{name}")
        for name in ("with_gloo_on_the_host", "with_its_code", "as_an_ordinary_test")
    }
    assert re.search(r"sim passed 3 that never touched the device:\n.*with_gloo", run.output)


@pytest.mark.parametrize(
    ("test", "start", "line", "more"),
    [
        ("assertion", "rank 1 of 2 failed first", "# differs", "waiting for rank 1 in barrier"),
        ("crash", "rank 1 of 2 was killed by SIGABRT", "# crashes", "os.abort()"),
        ("nothing_raised", "rank 1 of 2 failed first", "# is not raised", "DID NOT RAISE"),
        ("exit", "rank 1 of 2 failed first", "# exits", "sys.exit(3)"),
        ("no_exit", "rank 0 of 2 failed first: it returned", "", "exit code 7"),
        ("mismatch", "ranks entered all_reduce with arguments", "# mismatches", "float32[2]"),
        ("deadlock", "deadlock", "# never arrives", "rank 0 -> rank 1 -> rank 0"),
        ("race", "ranks 0-1 of 2 failed: Race", "# races", "aten::mul on stream 0"),
        ("mended", "[XPASS(strict)]", "", "expectedFailure"),
        ("1_breaks_the_group", "rank 1 of 2 failed first", "# breaks it", "in all_reduce"),
        ("nothing_raised_in_a_thread", "rank 1 of 2 failed", "# in a thread", "DID NOT RAISE"),
        ("lone_thread", "rank 1 of 2 failed", "# alone", "rank 0 finished while rank 1 waited"),
    ],
)
def test_a_fault_gets_its_rank_and_line(wrong, test, start, line, more):
    project, run = wrong
    case = run[f"test_{test}"]

    assert case.outcome == "failed" and case.message.startswith(start), case.text
    assert more in case.text and (not line or project.line(line, "test_faults.py") in case.text)
    assert f"::test_{test}[sim-ws2]' --world-backends sim --world-adopt" in case.text


def test_a_failure_or_a_leak_does_not_reach_the_next_test(wrong):
    project, run = wrong

    for following in ("2_has_a_new_one", "state_2_is_clean", "helper_2_is_clean"):
        assert run[f"test_{following}"].outcome == "passed"
    assert "test_state_1_leaks[sim-ws2] changed test_faults.registry" in run.output
    assert "test_memory_is_left[sim-ws2] left 2 MiB on the device" in run.output
    project.assert_nothing_is_left()


def test_inductor_is_not_swapped_for_another_compiler(wrong):
    assert wrong[1]["test_inductor"].message == "Inductor has no counterpart on sim"


def test_deepspeeds_sizes_fixtures_and_skips_keep_their_meaning(wrong):
    project, run = wrong
    expected = {
        "test_sum[sim-ws1-3]": "passed",
        "test_sum[sim-ws2-3]": "passed",
        "test_resume[sim-ws2]": "passed",
        "test_skip[sim-ws2]": "skipped",
        "test_skip_in_a_smaller_fixture[sim-ws2]": "skipped",
        "test_wrong[sim-ws2]": "failed",
    }

    assert {name: run[name].outcome for name in expected} == expected
    assert run["test_wrong"].message.startswith(
        f"rank 1 of 2 failed first, at {project.line('# differs', 'test_on_pools.py')}"
    )
