"""Make a folder with all that a machine with torch and no network needs to run the checks.

python ci/offline/prepare.py BUNDLE --python-version 3.12     # Then, there: python BUNDLE/run.py
"""

import argparse
import shutil
import subprocess
import sys
import zipfile
from email import message_from_bytes
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FILES = {
    "ci/offline/run.py": "run.py",
    "ci/offline/faults.py": "test_faults.py",
    "examples/train.py": "wrong.py",
    "tests/scripts/train.py": "train.py",
    "tests/adopted/bases.py": "adopted/bases.py",
    "tests/adopted/classes.py": "adopted/test_classes.py",
}


def requirements(wheel: Path) -> list[str]:
    """Not torch, which is the machine's own."""
    with zipfile.ZipFile(wheel) as archive:
        [name] = (name for name in archive.namelist() if name.endswith(".dist-info/METADATA"))
        listed = message_from_bytes(archive.read(name)).get_all("Requires-Dist")
    wanted = [line.partition(";")[0] for line in listed if "extra" not in line]
    # pip reads markers for the Python that runs it, and pytest needs these on 3.10.
    return [line for line in wanted if not line.startswith("torch")] + ["exceptiongroup"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--python-version", default="{}.{}".format(*sys.version_info))
    parser.add_argument("--machine", default="x86_64", help="or aarch64")
    options = parser.parse_args()
    if options.bundle.exists():
        sys.exit(f"{options.bundle} exists; name a new folder")
    pip, wheels = [sys.executable, "-m", "pip", "--quiet"], options.bundle / "wheels"
    subprocess.run([*pip, "wheel", "--no-deps", f"--wheel-dir={wheels}", ROOT], check=True)
    target = [f"--python-version={options.python_version}", "--only-binary=:all:"]
    target += [f"--platform=manylinux{v}_{options.machine}" for v in ("_2_28", "_2_17", "2014")]
    needed = requirements(next(wheels.glob("shardcheck-*.whl")))
    subprocess.run([*pip, "download", *target, f"--dest={wheels}", *needed], check=True)
    for source, name in FILES.items():
        (options.bundle / name).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / source, options.bundle / name)
    size = sum(path.stat().st_size for path in options.bundle.rglob("*")) / 2**20
    print(f"{options.bundle} has {size:.0f} MiB. There, run: python {options.bundle}/run.py")


if __name__ == "__main__":
    main()
