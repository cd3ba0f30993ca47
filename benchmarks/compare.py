"""`shardcheck compare` on 300 million parameters, beside what it may take.

That is four times the same steps under torchrun, and one plain run on one rank.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SCRIPT = Path(__file__).with_name("scripts") / "large.py"


def seconds(*command: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        began, variables = time.monotonic(), os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        subprocess.run(
            [sys.executable, "-m", *command, SCRIPT], cwd=folder, env=variables, check=True
        )
        return time.monotonic() - began


def main() -> None:
    torchrun = "torch.distributed.run", "--master-addr=127.0.0.1"
    ranks, alone = (seconds(*torchrun, f"--nproc-per-node={size}") for size in (2, 1))
    ours = seconds("shardcheck", "compare", "--nproc-per-node=2", "--backend=cpu")
    print(f"torchrun {ranks:.0f} s, one rank {alone:.0f} s, compare {ours:.0f} s")
    print(f"that is {(ours - alone) / ranks:.1f} times torchrun's time, and one plain run")


if __name__ == "__main__":
    main()
