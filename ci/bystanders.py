"""Run other packages' test suites with our plugin and without it, and compare each outcome.

python ci/bystanders.py [PACKAGE==VERSION ...]    # downloads their source packages
"""

import os
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

PACKAGES = ["toolz==1.0.0", "einops==0.8.1"]
SETTINGS = {"EINOPS_TEST_BACKENDS": "numpy,torch"}


def pip(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "pip", "-q", *map(str, arguments)], check=True)


def outcomes(source: Path, site: Path, *options: str) -> dict[str, str]:
    report = site.with_name("junit.xml")
    report.unlink(missing_ok=True)
    command = [sys.executable, "-m", "pytest", "-pno:randomly", f"--junitxml={report}", *options]
    run = subprocess.run(
        [*command, "--continue-on-collection-errors"],
        cwd=source,
        env=os.environ | SETTINGS | {"PYTHONPATH": str(site)},
        capture_output=True,
    )
    found = {"the exit status": f"exit status {run.returncode}"}
    for case in ElementTree.parse(report).iter("testcase"):
        verdicts = [child.tag for child in case if child.tag in ("failure", "error", "skipped")]
        found[f"{case.get('classname')}::{case.get('name')}"] = ", ".join(verdicts) or "passed"
    return found


def is_unharmed(package: str, folder: Path) -> bool:
    name = package.partition("=")[0]
    pip("download", "--no-deps", f"--no-binary={name}", "-d", folder / "download", package)
    shutil.unpack_archive(*(folder / "download").iterdir(), folder / "source")
    [source], site = (folder / "source").iterdir(), folder / "site"
    pip("install", "--no-deps", "--target", site, source)
    installed, absent = outcomes(source, site), outcomes(source, site, "-pno:shardcheck")
    differences = sorted(installed.items() ^ absent.items())
    print(f"{package}: {dict(Counter(installed.values()))}; {len(differences)} differences")
    for test, outcome in differences:
        print(f"  {test}: {outcome} {'with' if installed.get(test) == outcome else 'without'} us")
    return not differences and "passed" in installed.values()


if __name__ == "__main__":
    results = []
    for package in sys.argv[1:] or PACKAGES:
        with tempfile.TemporaryDirectory() as folder:
            results.append(is_unharmed(package, Path(folder)))
    sys.exit(not all(results))
