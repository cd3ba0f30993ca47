"""`shardcheck dry-run`: its peak beside a real run's on sim, and its cost as the world grows."""

import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]
SMALL, LARGE = ROOT / "tests/scripts/at_scale.py", ROOT / "examples/llama.py"
LAYOUTS = {
    **dict.fromkeys(("ddp", "ddp autocast scaler", "fsdp", "fsdp checkpointing", "fsdp bf16"), 2),
    **dict.fromkeys(("hsdp", "tp", "pp"), 4),
}


def run(*arguments: object) -> tuple[str, float, int]:
    """Its output, its seconds, and the most memory that one of its processes had."""
    command, began, most = (
        [sys.executable, "-m", "shardcheck", *map(str, arguments)],
        time.monotonic(),
        0,
    )
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w+") as log:
        process = psutil.Popen(
            command, cwd=folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
        while process.poll() is None:
            with suppress(psutil.Error):
                most = max([most, *(each.memory_info().rss for each in process.children(True))])
            time.sleep(0.2)
        return Path(log.name).read_text(), time.monotonic() - began, most


def peak_in(output: str) -> int:
    """Without cuBLAS's workspaces, which a real run on sim does not have."""
    peak = int(re.findall(r"peak memory: .*?\(([\d,]+) bytes", output)[0].replace(",", ""))
    return peak - int(re.findall(r"cuBLAS's workspaces +(\d+)", output)[0]) * 2**20


if __name__ == "__main__":
    for words, size in LAYOUTS.items():
        script = f"--world-size={size}", SMALL, *words.split()
        printed = run("watch", "--backend=sim", "--ignore=replicas", *script)[0]
        real = max(map(int, re.findall(r"peaks at (\d+)", printed)))
        print(f"{words:22}{peak_in(run('dry-run', *script)[0]) / real:.4f} of the real peak")
    costs = {size: run("dry-run", f"--world-size={size}", LARGE)[1:] for size in (8, 512, 4096)}
    for size, (seconds, memory) in costs.items():
        ratio = seconds / costs[8][0]
        print(
            f"8 B on {size:4} ranks: {seconds:.0f} s ({ratio:.1f} times), {memory / 2**20:.0f} MiB"
        )
