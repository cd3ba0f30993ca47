"""Run public training scripts under `compare`, `resume` and `dry-run`, as they are and with a bug.

python ci/scripts/run.py CHECKOUTS [NAME ...]      # This is not part of CI.

CHECKOUTS is a folder with the repositories that the .toml files here list, and the environment
needs their libraries. Each script runs in a copy, beside stand-ins for its data. A NAME is a
script's, or a file's such as round1. Logs go to build/scripts.
"""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import tomllib

HERE = Path(__file__).resolve().parent
LOGS = HERE.parents[1] / "build" / "scripts"
VERDICTS = {0: "passed", 1: "FAILED", 2: "not checked"}
COMMANDS = ("compare", "resume", "dry-run")
KINDS = [f"{name}{bug}" for name in COMMANDS for bug in ("", "-planted")]
PLACE = {"size": "WORLD_SIZE", "rank": "RANK"}
LONE_REDUCTION = (
    r"\1if __import__('torch').distributed.get_rank() == 0: "
    r"__import__('torch').distributed.all_reduce(__import__('torch').ones(1, device='cuda'))\n\g<0>"
)
"""The bug for a dry run: only the first rank reduces a metric."""


def made_once(folder: Path, command: list) -> Path:
    if not folder.exists():
        subprocess.run([sys.executable, *command, folder], check=True)
    return folder


def inputs_of(script: dict) -> list[Path]:
    names = script.get("inputs", ())
    return [made_once(LOGS / "inputs" / name, [HERE / "inputs.py", name]) for name in names]


def libraries_of(script: dict) -> list[Path]:
    """Installs the releases that a script pins, each in a folder of its own."""
    pip = ["-m", "pip", "install", "-q", "--no-deps"]
    pins = script.get("pins", ())
    return [made_once(LOGS / "pins" / pin, [*pip, pin, "--target"]) for pin in pins]


def copy_of(script: dict, checkouts: Path, folder: Path) -> None:
    if package := script.get("package"):
        source = Path(find_spec(package).submodule_search_locations[0])
        shutil.copytree(source, folder / package)
    if part := script.get("folder"):
        ignored = shutil.ignore_patterns(".git", "*.ipynb", "*.png", "*.jpg")
        into = folder / script.get("into", ".")
        shutil.copytree(checkouts / part, into, ignore=ignored, dirs_exist_ok=True)
    for made in inputs_of(script):
        shutil.copytree(made, folder, dirs_exist_ok=True)
    for name, text in script.get("files", {}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    for edit in script.get("edits", ()):
        plant(folder, *edit)


def plant(folder: Path, file: str, pattern: str, replacement: str) -> None:
    for word, variable in PLACE.items():
        replacement = replacement.replace(
            f"<{word}>", f"int(__import__('os').environ['{variable}'])"
        )
    text, found = re.subn(pattern, replacement, (folder / file).read_text())
    if not found:
        raise LookupError(f"{file} has no {pattern}")
    (folder / file).write_text(text)


def bug_of(script: dict, command: str) -> list[str] | None:
    if command == "dry-run":
        file, line = script.get("loop", ("", ""))
        return [file, f"(?m)^( +){line}", LONE_REDUCTION] if file else None
    return script.get("resume", {}).get("bug") if command == "resume" else script.get("bug")


def applies(script: dict, kind: str) -> bool:
    command = kind.removesuffix("-planted")
    return bool(bug_of(script, command)) if kind != command else kind != "resume" or kind in script


def arguments_of(script: dict, command: str) -> list[str]:
    if command == "dry-run":  # On four nodes, unless it starts its own ranks.
        return shlex.split(script["command"].replace("--standalone", "--nnodes=4"))
    if command == "compare":
        return shlex.split(script["command"])
    resume = script["resume"]
    line = f"{resume.get('command') or script['command']} {resume.get('more', '')}"
    return [f"--resume-args={resume.get('arguments', '')}", *shlex.split(line)]


def run(name: str, script: dict, checkouts: Path, kind: str) -> int:
    command, log = kind.removesuffix("-planted"), LOGS / f"{name}.{kind}.log"
    with tempfile.TemporaryDirectory() as temporary, log.open("w") as file:
        copy_of(script, checkouts, folder := Path(temporary))
        if kind != command:
            plant(folder, *bug_of(script, command))
        paths = [*libraries_of(script), folder / script.get("path", "."), os.getenv("PYTHONPATH")]
        variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, paths)))}
        if code := script.get("prepare"):
            subprocess.run([sys.executable, "-c", code], cwd=folder, env=variables, check=True)
        line = [sys.executable, "-m", "shardcheck", command, *arguments_of(script, command)]
        began = time.monotonic()
        code = subprocess.call(
            ["timeout", "600", *line],
            cwd=folder / script.get("cwd", "."),
            env=variables | script.get("environment", {}),
            stdin=subprocess.DEVNULL,
            stdout=file,
            stderr=file,
        )
    verdict, seconds = VERDICTS.get(code, f"exit {code}"), time.monotonic() - began
    said = re.search(rf"^shardcheck: {verdict}: (.*)", log.read_text(), re.M)
    print(f"{log.stem:34}{verdict:12}{seconds:4.0f} s  {said[1][:200] if said else ''}", flush=True)
    return code


def run_command(name: str, script: dict, checkouts: Path, kinds: list[str]) -> None:
    """A planted bug shows something only in a script that passes without it."""
    for kind in kinds:
        if applies(script, kind) and run(name, script, checkouts, kind):
            return


def main() -> None:
    files = {path.stem: tomllib.loads(path.read_text()) for path in sorted(HERE.glob("*.toml"))}
    scripts = {name: script for listed in files.values() for name, script in listed.items()}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkouts", type=Path)
    parser.add_argument("names", nargs="*", default=list(scripts))
    parser.add_argument("--only", choices=KINDS, nargs="+", default=KINDS)
    options = parser.parse_args()
    names = [name for given in options.names for name in files.get(given, [given])]
    LOGS.mkdir(parents=True, exist_ok=True)
    for name in names:  # Now, so that two runs do not both make them.
        inputs_of(scripts[name]), libraries_of(scripts[name])
    jobs = [
        (name, scripts[name], options.checkouts, [k for k in options.only if k.startswith(command)])
        for command in COMMANDS
        for name in names
    ]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda job: run_command(*job), jobs))


if __name__ == "__main__":
    main()
