"""Sets a dry run of each job beside what a card measured: its peak, and the limits in which it ran.

python benchmarks/memory/compare.py [NAME...]
"""

import csv
import re
import subprocess
import sys
import time
from pathlib import Path

from shardcheck.dry_run.capacity import CONTEXT

HERE = Path(__file__).parent


def dry_run(job, *options):
    command = [sys.executable, "-m", "shardcheck", "dry-run", f"--world-size={job['ranks']}"]
    command += ["--results=/dev/null", *options, HERE / "jobs.py", job["job"]]
    return subprocess.run(command, capture_output=True, text=True)


def within(job, column, share):
    """The exit code on a card with that share of the limit, and room for the context."""
    size = (int(job[column]) * share + CONTEXT) / 2**20
    return dry_run(job, f"--device-memory={size:.0f}MiB")


with (HERE / "measured.tsv").open() as file:
    jobs = list(csv.DictReader(file, delimiter="\t"))
print("job\tcard, GiB\tdry run\tseconds\texit at runs in + 5%\tat fails in - 2%")
for job in (job for job in jobs if job["job"] in sys.argv or len(sys.argv) == 1):
    began = time.monotonic()
    roomy = within(job, "runs in", 1.05) if job["runs in"] else dry_run(job)
    seconds, found = time.monotonic() - began, re.search(r"\(([\d,]+) bytes\)", roomy.stdout)
    peak, real = int(found[1].replace(",", "")) if found else 0, int(job["allocated"])
    tight = within(job, "fails in", 0.98).returncode if job["fails in"] else ""
    row = job["job"], f"{real / 2**30:.2f}", f"{peak / real - 1:+.1%}", f"{seconds:.0f}"
    print(*row, roomy.returncode, tight, sep="\t", flush=True)
