"""`shardcheck watch` beside torchrun: its time, and its memory and disk in a long run."""

import os
import re
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

SCRIPTS = Path(__file__).with_name("scripts")
STEPS, RUNS, COLLECTIVES = 100, 5, 100_000
LAUNCHERS = {
    "torchrun": ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"],
    "watch": ["shardcheck", "watch", "--world-size=2", "--backend=cpu"],
}


def start(launcher: str, script: str, *arguments: int) -> subprocess.Popen[str]:
    command = [sys.executable, "-m", *LAUNCHERS[launcher], SCRIPTS / script, *map(str, arguments)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def timed(launcher: str, steps: int, tokens: int) -> tuple[float, float]:
    """The whole command, and its steps alone."""
    began, process = time.monotonic(), start(launcher, "steps.py", steps, tokens)
    output = process.communicate()[0]
    assert process.returncode == 0, output
    return time.monotonic() - began, float(re.findall(r"seconds: (\S+)", output)[0])


def held_by(pid: int) -> tuple[int, int]:
    """Bytes of memory, and of open files, over a process and its descendants."""
    processes = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    files = {}
    for path in (path for each in processes for path in Path(f"/proc/{each.pid}/fd").iterdir()):
        with suppress(OSError):
            files[path.stat().st_ino] = path.stat().st_blocks * 512
    return sum(each.memory_full_info().pss for each in processes), sum(files.values())


def main() -> None:
    tokens = 32
    for _ in range(3):  # Towards a step of 100 ms.
        tokens = max(1, round(tokens * 0.1 / (timed("torchrun", 20, tokens)[1] / 20)))
    runs = [{name: timed(name, STEPS, tokens) for name in LAUNCHERS} for _ in range(RUNS)]
    step = statistics.median(run["torchrun"][1] for run in runs) / STEPS
    print(f"{STEPS} steps of {step * 1000:.0f} ms; watch over torchrun, in {RUNS} runs:")
    for part, name in enumerate(("the whole command", "the steps alone")):
        ratios = sorted(run["watch"][part] / run["torchrun"][part] for run in runs)
        print(f"  {name}: {statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})")

    process = start("watch", "collectives.py", COLLECTIVES)
    looks = [held_by(process.pid) for line in process.stdout or () if line == "look\n"]
    assert process.wait() == 0
    for name, (first, *_, last) in zip(("memory", "files"), zip(*looks, strict=True), strict=True):
        after = f"after {COLLECTIVES // 10:,} and {COLLECTIVES:,} collectives"
        print(f"{name} {after}: {first / 2**20:.1f} and {last / 2**20:.1f} MiB")


if __name__ == "__main__":
    main()
