"""The simulated device keeps a device's rules. The first test runs the rest on its ranks."""

import subprocess
import sys

from paths import TESTS


def test_the_device_keeps_its_rules(project):
    run = project.pytest(
        TESTS / "standins/on_sim.py",
        "--world-backends=sim",
        "--noconftest",
    )

    racy = run.cases.pop("test_a_race_fails_the_test[sim-ws1]")
    on_host = run.cases.pop("test_a_host_tensor_fails_the_test[sim-ws2]")
    assert "Hint: NCCL refuses host tensors, and so does sim" in on_host.text
    outcomes = {
        case.outcome for case in run.cases.values() if "has no get_kernel" not in case.message
    }
    assert outcomes == {"passed"} and len(run.cases) > 25, run.output
    assert "writes: aten::add" in racy.text and "reads: aten::mul on stream 0, at" in racy.text


def test_without_a_compiler_it_is_unavailable_and_auto_never_builds_it(project):
    variables = {"CXX": "no-such-compiler", "SHARDCHECK_CACHE": str(project.folder / "cache")}

    named, auto = (
        project.command("backends", "sim", **variables),
        project.command("backends", **variables),
    )

    assert named.status == 2 and "the C++ compiler no-such-compiler was not found" in named.output
    assert auto.status == 0 and "sim: simulated; runs when named" in auto.output


def test_concurrent_starts_build_once_and_show_progress(project):
    compiler = project.write(
        "compiler",
        '#!/bin/sh\necho >> builds; sleep 2; for last; do :; done; echo built > "$last"\n',
    )
    compiler.chmod(0o755)
    variables = project.environment | {
        "CXX": str(compiler),
        "SHARDCHECK_CACHE": str(project.folder / "cache"),
    }
    command = [
        sys.executable,
        "-c",
        "from shardcheck_sim.build import library; print(library().read_text())",
    ]

    starts = [
        subprocess.Popen(
            command, cwd=project.folder, env=variables, stdout=subprocess.PIPE, text=True
        )
        for _ in range(2)
    ]

    outputs = [start.communicate()[0] for start in starts]
    assert all(output.endswith("built\n\n") for output in outputs)
    assert sum("building the simulated device" in output for output in outputs) == 1
    assert (project.folder / "builds").read_text() == "\n"
