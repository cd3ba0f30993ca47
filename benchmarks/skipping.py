"""What a skipped step costs, beyond the script's own loop with no model in it.

Each command runs a short and a long job, so that its start does not count.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

SCRIPT = Path(__file__).with_name("scripts") / "repeats.py"
SHORT, LONG = 100, 10_100


def seconds(command: str, *arguments: object) -> float:
    full = [sys.executable, "-m", "shardcheck", command, "--world-size=2", SCRIPT, *arguments]
    with tempfile.TemporaryDirectory() as folder:
        began = time.monotonic()
        subprocess.run(
            list(map(str, full)), cwd=folder, capture_output=True, check=command != "watch"
        )
    return time.monotonic() - began


def milliseconds(command: str, *words: str) -> float:
    extra = seconds(command, LONG, *words) - seconds(command, SHORT, *words)
    return 1000 * extra / (LONG - SHORT)


if __name__ == "__main__":
    own = milliseconds("watch", "no-model")
    print(f"the loop alone: {own:.2f} ms")
    for command in ("compare", "dry-run"):
        print(f"{command}: {milliseconds(command) - own:.2f} ms more")
