"""How test files are imported."""

import sys
from pathlib import Path


def prepare_as_script(path: Path) -> None:
    """PyTorch runs each file as a script, so files import their siblings and may share a name."""
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    namesake = sys.modules.get(path.stem)
    if path.stem.startswith("test") and getattr(namesake, "__file__", str(path)) != str(path):
        del sys.modules[path.stem]
