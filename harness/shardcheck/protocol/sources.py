"""Follows imports through a project's own source. Nothing is imported."""

import ast
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path


@cache
def parse(path: Path) -> ast.Module:
    try:
        return ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError):  # If it matters, its import will say so.
        return ast.Module([], [])


def imports_of(path: Path, roots: list[Path]) -> Iterator[tuple[list[Path], set[str]]]:
    """Yields each import in a file: the module's files, outermost package first, and its names."""
    for node in ast.walk(parse(path)):
        if isinstance(node, ast.Import):
            yield from ((_files_of(alias.name, roots), set()) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module, names = node.module or "", {alias.name for alias in node.names} - {"*"}
            bases = [*path.parents][node.level - 1 :][:1] if node.level else roots
            yield _files_of(module, bases), names
            yield from ((_files_of(f"{module}.{name}", bases), set()) for name in sorted(names))


def _files_of(module: str, roots: list[Path]) -> list[Path]:
    """Under the first root that has the module. Empty if none does."""
    names = [*filter(None, module.split("."))]
    for root in roots:
        stem = root.joinpath(*names)
        packages = [root.joinpath(*names[:end], "__init__.py") for end in range(1, len(names))]
        if own := [*filter(os.path.isfile, (Path(f"{stem}.py"), stem / "__init__.py"))]:
            return [*filter(os.path.isfile, packages), own[0]]
    return []


def project_sources(target: str, is_module: bool) -> Iterator[ast.Module]:
    """A script's code. The project is its folder, the current one and PYTHONPATH."""
    roots = [Path(each).resolve() for each in ["", *os.getenv("PYTHONPATH", "").split(os.pathsep)]]
    if is_module:
        pending = _files_of(f"{target}.__main__", roots) or _files_of(target, roots)
    else:
        pending = [Path(target).resolve()]
        roots.insert(0, pending[0].parent)
    seen = set[Path]()
    for path in pending:
        if path not in seen and parse(path).body:
            yield parse(path)
            pending += [file for files, _ in imports_of(path, roots) for file in files]
        seen.add(path)
