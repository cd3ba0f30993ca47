"""Sets `shardcheck dry-run` beside the memory that torchtitan published for H100s.

python benchmarks/torchtitan_memory.py CHECKOUT [ROW ...]      # torchtitan v0.2.2

The rows are those of its benchmarks/llama3_h100_202412_torchtitan.md. The checkout's test tokenizer
and random text stand in for Llama's and for C4. What a dry run cannot run is left out of a row:
torch.compile, and Float8 and async tensor parallelism, which go with it.
"""

import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LONG = "--activation_checkpoint.mode full --training.seq_len"
CONTEXT = "--parallelism.context_parallel_degree"
# The torchtitan of 2024 cut a batch into as many microbatches as there are stages.
MICROBATCH = "--parallelism.pipeline_parallel_microbatch_size"
PIPELINE = (
    "--parallelism.pipeline_parallel_degree 8 --parallelism.pipeline_parallel_schedule 1F1B "
    "--compile.no-enable --parallelism.no-enable-async-tensor-parallel"
)
ROWS = {
    "8b-8": (82.4, "8b", 8, 2, ""),
    "8b-128": (67.0, "8b", 128, 2, ""),
    "8b-long": (83.9, "8b", 8, 1, f"{LONG} 32768"),
    "8b-cp2": (84.2, "8b", 8, 1, f"{LONG} 65536 {CONTEXT} 2"),
    "8b-cp4": (84.0, "8b", 8, 1, f"{LONG} 131072 {CONTEXT} 4"),
    "8b-cp8": (84.5, "8b", 8, 1, f"{LONG} 262144 {CONTEXT} 8"),
    "70b-256": (71.9, "70b", 256, 16, ""),
    "405b-long": (75.3, "405b", 512, 8, f"{LONG} 32768 {PIPELINE} {MICROBATCH} 1"),
    "405b-1f1b": (82.5, "405b", 512, 32, f"{PIPELINE} {MICROBATCH} 4"),
}


def prepare(checkout: Path, folder: Path) -> None:
    shutil.copytree(checkout / "torchtitan", folder / "torchtitan")
    config = folder / "torchtitan/models/llama3/train_configs/llama3_405b.toml"
    config.write_text(config.read_text().replace('["float8"]', "[]"))  # No option empties a list.
    for size in ("8B", "70B", "405B"):
        shutil.copytree(checkout / "tests/assets/tokenizer", folder / f"assets/hf/Llama-3.1-{size}")
    (data := folder / "allenai/c4").mkdir(parents=True)
    line = json.dumps({"text": "the quick brown fox jumps over the lazy dog " * 200})
    (data / "train.jsonl").write_text(f"{line}\n" * 4096)
    files = "  data_files:\n  - split: train\n    path: train.jsonl\n"
    (data / "README.md").write_text(f"---\nconfigs:\n- config_name: en\n{files}---\n")


def measure(name: str, folder: Path) -> str:
    published, model, ranks, batch, more = ROWS[name]
    config = f"--job.config_file torchtitan/models/llama3/train_configs/llama3_{model}.toml"
    script = f"-m torchtitan.train {config} --training.local_batch_size {batch} {more}".split()
    command = [sys.executable, "-m", "shardcheck", "dry-run", f"--world-size={ranks}", *script]
    began = time.monotonic()
    said = subprocess.run(command, cwd=folder, input="", capture_output=True, text=True).stdout
    sizes = [float(n) for n in re.findall(r"(?:peak memory:|reserve up to) ([\d.]+) GiB", said)]
    shown = "  ".join(f"{size:5.1f} ({size / published - 1:+.0%})" for size in sizes)
    return f"{name:10} {published:5.1f}  {shown or said}  {time.monotonic() - began:.0f} s"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        prepare(Path(sys.argv[1]), Path(scratch))
        print("row, and in GiB: published (reserved), our allocated, our reserved")
        for row in sys.argv[2:] or ROWS:
            print(measure(row, Path(scratch)), flush=True)
