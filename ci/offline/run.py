"""Run the checks that have never run on a card first, on one with no network, in ten minutes.

The Python that runs this must have torch, and is not changed. After each check, OUT has
summary.txt, log.txt and results.tar.gz. It exits with 0 only if every check ran and passed.
"""

import argparse
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import TextIO
from urllib.parse import urlparse
from urllib.request import url2pathname

BUNDLE = Path(__file__).resolve().parent
UNREACHED = "dtensor fsdp2 generated pipeline -k 'ws4 or ws8'"
"""Most of the tests that no card has run."""


def checks(backend: str) -> dict[str, tuple[str, int]]:
    """Each has its arguments for Python, and the exit code that is right."""
    several = f"{backend}:shared" if backend == "cuda" else backend
    alone, shared = f"--backend={backend} --world-size=1", f"--backend={several}"
    train, wrong, faults, adopted = (
        shlex.quote(str(BUNDLE / name))
        for name in ("train.py", "wrong.py", "test_faults.py", "adopted")
    )

    def suites(where: str, which: str) -> tuple[str, int]:
        return f"shardcheck run {where} {which} -q --world-results={{results}}", 0

    def script(command: str, name: str, code: int = 0) -> tuple[str, int]:
        results = "" if command == "watch" else "--results={results}"
        return f"shardcheck {command} {shared} --world-size=2 {results} {name}", code

    pytest = f"pytest --world-backends={several} --world-results={{results}} -q -p no:cacheprovider"
    on_host = "checkpoint/test_storage.py ddp/test_training.py -k ws2"
    return {
        # These have never run on a card, or have changed since.
        "start": (f"shardcheck backends {backend} {several} --try", 0),
        "faults": (f"pytest {faults} -q -p no:cacheprovider -o world_backends={several}", 0),
        "contract": suites(shared, "contract"),
        "watch": script("watch", f"{train} ddp dropout"),
        "compare": script("compare", f"{train} ddp dropout"),
        "compare-wrong": script("compare", wrong, 1),
        "adopted": (f"{pytest} {adopted} --world-adopt --world-triage", 0),
        "mended": suites(shared, "tensor_parallel -k 'no_word or no_class or ignored_label'"),
        "unreached": suites(shared, UNREACHED),
        "large": suites(shared, "large"),
        "sim-beside-a-card": suites("--backend=sim", on_host),
        "bench": (f"shardcheck bench {shared} --max-bytes=16MiB --results={{results}}", 0),
        # These have.
        "smoke": suites(shared, "-m smoke --ignore-glob=*/contract/*"),
        "rest": suites(shared, "-m 'not large and not smoke' -k 'ws2 or ws3'"),
        "alone": suites(alone, "-m 'not large' -k ws1"),
    }


def install(site: Path) -> None:
    """Only what the machine lacks."""
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index"]
    [own] = (BUNDLE / "wheels").glob("shardcheck-*.whl")
    plan = [f"--find-links={own.parent}", "--dry-run", "--break-system-packages", "--report=-"]
    report = json.loads(subprocess.check_output([*pip, *plan, own]))
    urls = (urlparse(item["download_info"]["url"]) for item in report["install"])
    wheels = {own, *(Path(url2pathname(url.path)) for url in urls)}
    subprocess.run([*pip, "--no-deps", f"--target={site}", *wheels], check=True)


def attempt(command: list[str], folder: Path, log: TextIO, seconds: float) -> int | None:
    """None if the time ran out. Results are whole after each test, so they stay."""
    paths = filter(None, [str(folder.parent / "site"), os.environ.get("PYTHONPATH")])
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}
    streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
    process = subprocess.Popen(
        command, cwd=folder, env=variables, start_new_session=True, **streams
    )
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="cuda", help="default: cuda; rehearse with sim")
    parser.add_argument("--out", type=Path, default="shardcheck-out", help="a new or empty folder")
    parser.add_argument("--seconds", type=float, default=570, help="default: 570")
    parser.add_argument("--start", choices=checks(""), default="start", help="the first check")
    options = parser.parse_args()
    if options.out.exists() and any(options.out.iterdir()):
        sys.exit(f"{options.out} is not empty; name another folder with --out")
    options.out.mkdir(parents=True, exist_ok=True)
    deadline, backend = time.monotonic() + options.seconds, options.backend
    due = checks(backend)
    outcomes = dict.fromkeys(list(due)[list(due).index(options.start) :], "not run")
    with tempfile.TemporaryDirectory() as work, (options.out / "log.txt").open("w", 1) as log:
        install(Path(work, "site"))
        (folder := Path(work, "results")).mkdir()
        for name in outcomes:
            if (left := deadline - (began := time.monotonic())) <= 0:
                break
            arguments, right = due[name]
            log.write(
                f"\n==== {name}: {(arguments := arguments.replace('{results}', name + '.json'))}\n"
            )
            code = attempt([sys.executable, "-m", *shlex.split(arguments)], folder, log, left)
            outcome = {right: "passed", None: "cut short"}.get(code, f"FAILED with {code}")
            outcomes[name] = f"{outcome}, in {time.monotonic() - began:.0f} s"
            print(f"{name}: {outcomes[name]}", flush=True)
            lines = (f"{each}: {text}\n" for each, text in outcomes.items())
            (options.out / "summary.txt").write_text("".join(lines))
            shutil.make_archive(str(options.out / "results"), "gztar", folder)
    if left_out := [name for name, text in outcomes.items() if text.startswith(("not", "cut"))]:
        print(f"the time ran out; go on with --start {left_out[0]}")
    return int(not all(text.startswith("passed") for text in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
