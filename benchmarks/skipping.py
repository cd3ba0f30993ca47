"""What a skipped step costs, beyond the script's own loop with no model in it.

python benchmarks/skipping.py
"""

import subprocess
import sys
import tempfile
from pathlib import Path

SCRIPT = Path(__file__).with_name("scripts") / "repeats.py"


def milliseconds(*command: str, words: tuple[str, ...] = ()) -> float:
    """Of a step, in the first run that the command starts."""
    with tempfile.TemporaryDirectory() as folder:
        full = [sys.executable, "-m", "shardcheck", *command, "--world-size=2", SCRIPT, *words]
        subprocess.run(full, cwd=folder, capture_output=True)
        return float(Path(folder, "milliseconds").read_text().split()[0])


if __name__ == "__main__":
    own = milliseconds("watch", words=("no-model",))
    print(f"the loop alone: {own:.2f} ms")
    for command in ("compare", "resume", "dry-run"):
        taken = milliseconds(command, "--allow-writes")
        print(f"{command}: {taken:.2f} ms, or {taken - own:.2f} ms more ({taken / own:.1f} times)")
