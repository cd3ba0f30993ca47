"""How many reported bugs are caught, how many with their cause, and are there false alarms?

python benchmarks/corpus/score.py [-v] [NAME ...]
"""

import argparse
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

import checks  # noqa: F401
import hanging_scripts  # noqa: F401
import late_scripts  # noqa: F401
import resuming_scripts  # noqa: F401
import silent_scripts  # noqa: F401
from reports import REPORTS

HERE = Path(__file__).parent
TWINS = ("correct", "faulty")
KNOWN_MISSES = {
    "clipping_uses_up_its_generator",
    "ranks_stop_early_on_their_own_metrics",
    "tail_of_an_epoch_leaks_into_the_next",
}
"""docs/measurements.md says why. Any other miss, or a false alarm, makes this exit with 1."""
UNCHECKED = "unchecked"
"""Opens the message of a run that only crashed or timed out, or that could not be checked."""


def run_checks(names: list[str], backend: str, folder: str) -> dict[tuple[str, str], str]:
    """The message for each twin; empty if it passed."""
    if not names:
        return {}
    command = [sys.executable, "-m", "pytest", str(HERE / "checks.py"), "-k", " or ".join(names)]
    options = [f"--world-backends={backend}", "--world-timeout=30", "--junitxml=checks.xml"]
    subprocess.run([*command, *options, "-p", "no:cacheprovider"], cwd=folder, capture_output=True)
    messages = {}
    for case in ElementTree.parse(Path(folder, "checks.xml")).iter("testcase"):
        name, twin = case.attrib["name"].removesuffix("]").split("-")[-2:]
        text = "".join(part.text or part.tag for part in case if "system" not in part.tag)
        is_verdict = not text or ("ParityError: " in text and "not checked: " not in text)
        messages[name, twin] = text.partition("rerun:")[0] if is_verdict else f"{UNCHECKED} {text}"
    return messages


def run_script(name: str, twin: str, backend: str, folder: str) -> str:
    for command in REPORTS[name].commands:
        options = [f"--backend={backend}", f"--world-size={REPORTS[name].ranks}", "--timeout=60"]
        script = [str(HERE / "script.py"), name, twin]
        run = subprocess.run(
            [sys.executable, "-m", "shardcheck", *command.split(), *options, *script],
            cwd=folder,
            capture_output=True,
            text=True,
        )
        if run.returncode:
            text = (run.stdout + run.stderr).replace(name, "")
            is_verdict = run.returncode == 1 and not re.search(CRASH, text)
            return text if is_verdict else f"{UNCHECKED} {text}"
    return ""


CRASH = r"failed first.*Error: (?!.*race)|timed out"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(REPORTS))
    parser.add_argument("--backend", default="sim", help="races show only on sim")
    parser.add_argument("-v", "--verbose", action="store_true", help="show each message")
    options = parser.parse_args()
    scripts = [(name, twin) for name in options.names if REPORTS[name].commands for twin in TWINS]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as pool:
        tests = [name for name in options.names if not REPORTS[name].commands]
        checked = pool.submit(run_checks, tests, options.backend, folder)
        texts = pool.map(lambda key: run_script(*key, options.backend, folder), scripts)
        messages = dict(zip(scripts, texts, strict=True)) | checked.result()

    caught = explained = alarms = 0
    for name in options.names:
        report, (alarm, message) = REPORTS[name], (messages[name, twin] for twin in TWINS)
        is_caught = bool(message) and not message.startswith(UNCHECKED)
        is_explained = is_caught and all(re.search(part, message) for part in report.cause)
        caught, explained, alarms = (
            caught + is_caught,
            explained + is_explained,
            alarms + bool(alarm),
        )
        verdict = "explained" if is_explained else "caught" if is_caught else "MISSED"
        print(f"{verdict:10}{'FALSE ALARM ' if alarm else ''}{name}  {report.address}")
        if options.verbose:
            print(*filter(None, [alarm and f"correct: {alarm}", message]), sep="\n")
    count = len(options.names)
    print(
        f"\nof {count}: {caught} caught ({caught / count:.0%}), {explained} with their cause "
        f"({explained / count:.0%}); false alarms: {alarms}"
    )
    sys.exit(bool(alarms or explained < len({*options.names} - KNOWN_MISSES)))


if __name__ == "__main__":
    main()
