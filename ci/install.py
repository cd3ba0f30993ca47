"""Install this checkout into the running Python, unless it is there. torch is never replaced."""

import hashlib
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def main(extras: str) -> int:
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit("shardcheck needs Python 3.10 or newer; set PYTHON to one")
    key = hashlib.sha256(bytes(ROOT) + (ROOT / "pyproject.toml").read_bytes()).hexdigest()
    stamp_name = f"checkout-{key[:16]}-{extras.replace(',', '-')}"
    if (folder := _metadata_folder()) and (folder / stamp_name).exists():
        return 0
    print(f"installing shardcheck into {sys.prefix}", file=sys.stderr)
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as constraints:
        print(f"torch=={metadata.version('torch')}", file=constraints, flush=True)
        project = f"{ROOT}[{extras}]" if extras else str(ROOT)
        command = [
            sys.executable,
            "-m",
            "pip",
            "install",
            "-q",
            "-c",
            constraints.name,
            "-e",
            project,
        ]
        status = subprocess.run(command).returncode
    if status == 0 and (folder := _metadata_folder()):
        (folder / stamp_name).touch()
    return status


def _metadata_folder() -> Path | None:
    return next(
        (path for folder in sys.path for path in Path(folder).glob("shardcheck-*.dist-info")), None
    )


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
