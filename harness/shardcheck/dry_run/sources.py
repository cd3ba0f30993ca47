"""A script's own code: its file, and the modules of its project that it imports."""

import ast
import os
from collections.abc import Iterator
from pathlib import Path


def project_sources(target: str, is_module: bool) -> Iterator[ast.Module]:
    """The project is the script's folder, the current one and PYTHONPATH. Nothing is imported."""
    roots = [Path(), *map(Path, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    if is_module:
        pending = [*_files_of(f"{target}.__main__", roots)]
    else:
        pending = [Path(target).resolve()]
        roots.append(pending[0].parent)
    seen = set[Path]()
    for path in pending:
        if path not in seen and (tree := _parse(path)):
            yield tree
            pending += _imported_by(tree, path, roots)
        seen.add(path)


def _parse(path: Path) -> ast.Module | None:
    try:
        return ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError):  # If it matters, the ranks will report it.
        return None


def _imported_by(tree: ast.Module, path: Path, roots: list[Path]) -> Iterator[Path]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _files_of(alias.name, roots)
        elif isinstance(node, ast.ImportFrom):
            bases = [*path.parents][node.level - 1 : node.level] if node.level else roots
            for alias in node.names:
                yield from _files_of(".".join(filter(None, [node.module, alias.name])), bases)


def _files_of(module: str, roots: list[Path]) -> Iterator[Path]:
    """Those of its packages too."""
    for place in dict.fromkeys(roots):
        for name in filter(str.isidentifier, module.split(".")):
            files, place = (place / f"{name}.py", place / name / "__init__.py"), place / name
            yield from (file.resolve() for file in files if os.path.isfile(file))
