"""The `shardcheck` command, installed as a vendor would install it."""

import re
import shutil
import subprocess
import sys
from importlib.util import find_spec

from paths import ROOT

ONE_TEST = "fsdp2/test_state.py::test_deepcopy_is_refused"


def run_python(*arguments, **options):
    run = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, **options
    )
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


def install(project, source):
    target = project.folder / "site"
    run_python(
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-compile",
        "--no-build-isolation",
        "--target",
        target,
        source,
    )
    project.environment["PYTHONPATH"] = str(target)


def installed_files(project):
    site = project.folder / "site"
    paths = (path for path in site.glob("shardcheck*/**/*") if path.is_file())
    skipped = ("__pycache__", "RECORD", "direct_url.json")
    return {str(p.relative_to(site)): p.read_bytes() for p in paths if not {*p.parts} & {*skipped}}


def test_the_installed_suites_run_outside_the_checkout(project, new_project, tmp_path):
    copy = tmp_path / "copy"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "build", "__pycache__"))
    for command in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "copy"],
    ):
        subprocess.run(["git", *command], cwd=copy, check=True, capture_output=True)
    run_python("-m", "build", "--no-isolation", "--wheel", "--sdist", "-o", tmp_path, ROOT)
    install(project, *tmp_path.glob("*.whl"))
    for source in (*tmp_path.glob("*.tar.gz"), f"git+{copy.as_uri()}"):
        install(other := new_project(), source)
        assert installed_files(other) == installed_files(project)
    project.write("pytest.ini", "[pytest]\naddopts = --no-such-option")

    run = project.command(
        "run", "--backend", "cpu", ONE_TEST, "-v", "-W", "error", "--junitxml", "junit.xml"
    )

    run.assert_all_passed(1)
    assert (
        f"rootdir: {project.folder}/site/shardcheck_suites" in run.output
        and f"\n{ONE_TEST}[cpu-ws2]" in run.output
    )
    for shipped in (
        "shardcheck_sim/csrc/device.h",
        "shardcheck/results/page.html",
        "shardcheck_suites/inventory.tsv",
    ):
        assert (project.folder / "site" / shipped).exists()


def test_the_example_backend_is_short_and_passes_the_smoke_tests(project):
    example = ROOT / "examples" / "backend"
    assert (
        sum(
            len(path.read_text().splitlines())
            for path in example.rglob("*.*")
            if path.suffix in (".py", ".toml")
        )
        < 40
    )
    install(project, example)

    keywords = "(ws2 and smoke) or (fsdp1 and unsafe) or (streams and a_child_called_alone)"

    run = project.command("run", "--backend", "acme", "-k", keywords, "--world-require", "acme=16")

    assert run.status == 0 and "no AVG, so gradients are reduced by sum" in run.output, run.output
    assert "acme skipped 6: Acme supports FSDP2 only" in run.output
    assert re.search(r"^fsdp2/test_streams.py \. ", run.output, re.M), run.output


def test_a_capability_that_is_claimed_and_does_not_work_fails(project):
    project.write(
        "site/boaster.py",
        "from shardcheck_backends.cpu import Cpu\nclass Boaster(Cpu):\n    lacks = {}",
    )
    project.install("boaster", "[shardcheck.backends]\nboaster = boaster:Boaster")

    run = project.command(
        "run",
        "--backend",
        "boaster",
        "contract",
        "-k",
        "premul or _memory or stats or streams or bf16",
        "--junitxml=junit.xml",
    )

    failed = {
        name.rpartition("-")[2][:-1]
        for name, outcome in run.outcomes().items()
        if outcome == "failed"
    }
    assert (
        failed >= {"reduce_premul_sum", "device_memory", "memory_stats", "streams"}
        and "bf16" not in failed
    )
    assert "rerun: shardcheck run 'contract/test_claims.py::" in run.output


def test_backends_says_what_is_missing_and_can_try_a_collective(project):
    listed = project.command("backends", "auto", "cpu:nothing", "hpu")
    tried = project.command("backends", "cpu", "--try")

    assert (
        "hpu: unavailable: habana_frameworks.torch is not installed; it needs a Gaudi card"
        in listed.output
    )
    assert "    lacks streams: its streams are placeholders" in listed.output
    assert "has no collective library 'nothing'" in listed.output
    assert (listed.status, tried.status) == (2, 0) and "1 passed" in tried.output
    assert "warning" not in tried.output


def test_no_name_in_the_suites_holds_a_backends_name(project):
    run = project.command("run", "--backend", "cpu", "--collect-only", "-q")

    ids = [line.replace("cpu-ws", "") for line in run.output.splitlines() if "::" in line]
    assert len(ids) > 900 and not [
        name for name in ids if re.search("cpu|cuda|xpu|hpu|sim", name, re.I)
    ]


def test_coverage_fails_on_a_row_that_is_neither_covered_nor_excluded(project):
    shutil.copytree(
        ROOT / "suites" / "shardcheck_suites", project.folder / "site" / "shardcheck_suites"
    )
    project.install("nothing")
    (project.folder / "site" / "shardcheck_suites" / "fsdp2" / "test_logging.py").unlink()

    run = project.command("coverage")

    assert (
        run.status == 1
        and run.output.count("neither covered nor excluded") == 1
        and "test_fsdp_logging" in run.output
    )


def test_the_examples_of_moving_in_pass(project):
    run = project.pytest(ROOT / "examples" / "moving_in" / "after.py", "--noconftest")

    assert run.status == 0 and list(run.outcomes().values())[:3] == ["passed"] * 3, run.output
    assert run["test_accelerate"].outcome == ("passed" if find_spec("accelerate") else "skipped")


def test_the_fuzzer_shrinks_a_planted_fault_to_a_test_that_fails(project):
    project.write(
        "site/planted.py",
        """
        import shardcheck
        if shardcheck.on_rank():
            from torch.distributed.fsdp import FSDPModule
            FSDPModule.set_gradient_divide_factor = lambda self, factor: None
        """,
    )
    project.install("planted", "[pytest11]\nplanted = planted")
    program = (
        "from shardcheck_suites.generated import hunt;"
        "from shardcheck_suites.generated.cases import Case, Layer;"
        "hunt.DRAWS['fsdp2'] = lambda seed, size: Case(size=2, layers=(Layer(),), factor=3, forces_sum=True, clips=True);"
        "raise SystemExit(hunt.hunt('cpu', [2], 0, 0, batch=1) != 1)"
    )

    output = run_python("-c", program, cwd=project.folder, env=project.environment)

    assert "run_case(world, Case(factor=3, forces_sum=True))" in output
    project.write("test_found.py", output[output.index("import pytest") :].rpartition("\n\n")[0])
    assert "the gradient of head.weight is wrong" in project.pytest()["test_found"].message
