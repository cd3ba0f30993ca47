"""Run public training scripts under `shardcheck compare`, as they are and with a planted bug.
They also run under `shardcheck dry-run`, and those that can resume under `shardcheck resume`.

python ci/scripts/run.py CHECKOUTS [NAME ...]      # This is not part of CI.

CHECKOUTS is a folder with the repositories that scripts.toml lists, and the environment needs their
libraries. Each script runs in a copy, beside stand-ins for its data. Logs go to build/scripts.
"""

import argparse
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
KINDS = {"unchanged": "command", "planted": "bug", "resumed": "resume", "dry": "command"}
PLACE = {"size": "WORLD_SIZE", "rank": "RANK"}


def copy_of(script: dict, checkouts: Path, folder: Path) -> None:
    if package := script.get("package"):
        source = Path(find_spec(package).submodule_search_locations[0])
        shutil.copytree(source, folder / package)
    if part := script.get("folder"):
        ignored = shutil.ignore_patterns(".git", "*.ipynb", "*.png", "*.jpg")
        shutil.copytree(checkouts / part, folder, ignore=ignored, dirs_exist_ok=True)
    for name in script.get("inputs", ()):
        if not (made := LOGS / "inputs" / name).exists():
            subprocess.run([sys.executable, HERE / "inputs.py", name, made], check=True)
        shutil.copytree(made, folder, dirs_exist_ok=True)


def plant(folder: Path, file: str, pattern: str, replacement: str) -> None:
    for word, variable in PLACE.items():
        replacement = replacement.replace(
            f"<{word}>", f"int(__import__('os').environ['{variable}'])"
        )
    text, found = re.subn(pattern, replacement, (folder / file).read_text())
    if not found:
        raise LookupError(f"{file} has no {pattern}")
    (folder / file).write_text(text)


def arguments_of(script: dict, kind: str) -> list[str]:
    if kind == "dry":  # On four nodes, unless it starts its own ranks.
        command = script["command"].replace("--standalone", "--nnodes=4")
        return ["dry-run", *shlex.split(command)]
    if kind != "resumed":
        return ["compare", *shlex.split(script["command"])]
    resume = script["resume"]
    command = f"{resume.get('command') or script['command']} {resume.get('more', '')}"
    return ["resume", f"--resume-args={resume.get('arguments', '')}", *shlex.split(command)]


def run(name: str, script: dict, checkouts: Path, kind: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        copy_of(script, checkouts, Path(folder))
        if kind == "planted":
            plant(Path(folder), *script["bug"])
        command = [sys.executable, "-m", "shardcheck", *arguments_of(script, kind)]
        log = LOGS / f"{name}.{kind}.log"
        with log.open("w") as file:
            began, limit = time.monotonic(), ["timeout", "600"]
            code = subprocess.call(
                [*limit, *command], cwd=folder, stdin=subprocess.DEVNULL, stdout=file, stderr=file
            )
    verdict = VERDICTS.get(code, f"exit {code}")
    said = re.search(rf"^shardcheck: {verdict}: (.*)", log.read_text(), re.M)
    why = said[1][:150] if said else ""
    print(
        f"{log.stem:40}{verdict:12}{time.monotonic() - began:4.0f} s  {why}",
        flush=True,
    )
    return verdict


def main() -> None:
    scripts = tomllib.loads((HERE / "scripts.toml").read_text())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkouts", type=Path)
    parser.add_argument("names", nargs="*", default=list(scripts))
    parser.add_argument("--only", choices=KINDS)
    options = parser.parse_args()
    LOGS.mkdir(parents=True, exist_ok=True)
    for name in {each for chosen in options.names for each in scripts[chosen].get("inputs", ())}:
        with tempfile.TemporaryDirectory() as folder:
            copy_of({"inputs": [name]}, options.checkouts, Path(folder))
    for kind in [options.only] if options.only else KINDS:
        with ThreadPoolExecutor(2) as pool:
            names = [name for name in options.names if KINDS[kind] in scripts[name]]
            jobs = [(name, scripts[name], options.checkouts, kind) for name in names]
            verdicts = list(pool.map(lambda job: run(*job), jobs))
        print(f"{kind}: {', '.join(f'{verdicts.count(v)} {v}' for v in sorted({*verdicts}))}\n")


if __name__ == "__main__":
    main()
