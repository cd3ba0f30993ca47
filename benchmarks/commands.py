"""Times `compare`, `resume` and `dry-run` beside torchrun, which takes the same steps.

python benchmarks/commands.py [SIZE ...] [--only COMMAND ...] [--jobs N]

With `--jobs`, so many copies of each command run at once, as on a busy machine.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SCRIPT = Path(__file__).with_name("scripts") / "transformer.py"
SIZES = {"1M": (4, 128), "25M": (8, 512), "300M": (24, 1024)}
"""The layers and the width that give so many parameters."""
COMMANDS = {"compare": ["3"], "resume": ["3", "checkpoint.pt"], "dry-run": ["3"]}
"""The script's number of steps, and its checkpoint."""


def seconds(launcher: list[str], arguments: list[str]) -> float:
    command = [sys.executable, "-m", *launcher, "--standalone", "--nproc-per-node=2", SCRIPT]
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PET_LOCAL_ADDR": "127.0.0.1"}
    with tempfile.TemporaryDirectory() as folder:
        began = time.monotonic()
        done = subprocess.run(
            [*command, *arguments], cwd=folder, env=variables, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return time.monotonic() - began


def slowest_of(jobs: int, launcher: list[str], arguments: list[str]) -> float:
    with ThreadPoolExecutor(jobs) as pool:
        return max(pool.map(seconds, [launcher] * jobs, [arguments] * jobs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=list(SIZES))
    parser.add_argument("--only", nargs="+", choices=COMMANDS, default=list(COMMANDS))
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    subprocess.run([sys.executable, "-m", "shardcheck", "backends", "sim"], capture_output=True)
    for size in options.sizes:
        for command in options.only:
            arguments = [*map(str, SIZES[size]), *COMMANDS[command]]
            peer = slowest_of(options.jobs, ["torch.distributed.run"], arguments)
            ours = slowest_of(options.jobs, ["shardcheck", command], arguments)
            times = f"torchrun {peer:5.1f} s, {command:7} {ours:5.1f} s"
            print(f"{size:>4}: {times}, {ours / peer:.1f} times as long", flush=True)


if __name__ == "__main__":
    main()
