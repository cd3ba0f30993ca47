import ast

import pytest

from shardcheck.protocol.sources import project_sources

FILES = {
    "scripts/train.py": "import beside, torch, broken\nfrom app.loop import run\nimport shared.logs",
    "scripts/beside.py": "def later():\n    import beside",
    "scripts/unused.py": "",
    "app/__init__.py": "",
    "app/__main__.py": "from . import loop",
    "app/loop.py": "from .parts.data import *\nfrom ........................ import nothing",
    "app/parts/data.py": "from ..loop import run",
    "elsewhere/shared/logs.py": "",
}
APP = {"app/__init__.py", "app/loop.py", "app/parts/data.py"}


@pytest.fixture
def read(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{name!r}\n{text}")
    (tmp_path / "scripts/broken.py").write_text("def (")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", "elsewhere")
    return lambda *target: sorted(map(ast.get_docstring, project_sources(*target)))


def test_each_module_that_a_script_imports_from_its_project_is_read_once(read):
    own = {"scripts/train.py", "scripts/beside.py", "elsewhere/shared/logs.py"}

    assert read("scripts/train.py", False) == sorted(APP | own)


@pytest.mark.parametrize(
    ("module", "files"),
    [("app", APP | {"app/__main__.py"}), ("app.loop", APP), ("absent", []), (".", [])],
)
def test_a_module_is_found_as_python_m_finds_it(read, module, files):
    assert read(module, True) == sorted(files)
