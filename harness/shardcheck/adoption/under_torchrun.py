"""Tells from a test file's source whether it is meant to be run by each of torchrun's ranks.

It is if it reads its rank from the environment, and neither sets that nor starts processes. What
counts is the file, and what it uses of its conftest files and of the project's other modules.
"""

import ast
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from shardcheck.protocol.sources import imports_of, parse

_PLACE = {"RANK", "WORLD_SIZE", "LOCAL_RANK"}
_LAUNCHERS = {
    *("spawn", "start_processes", "Process", "Pool", "ProcessPoolExecutor", "elastic_launch"),
    *(
        "launch_agent",
        "notebook_launcher",
        "subprocess",
        "Popen",
        "create_subprocess_exec",
        "runpy",
    ),
}
_COMMANDS = {"torchrun", "torch.distributed.run", "torch.distributed.launch"}
_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_TEST_CODE = re.compile(r"(^|_)(unit)?test(s|ing)?($|_)|^conftest$")


@dataclass
class TorchrunSigns:
    """What some code does about ranks."""

    reads: bool = False
    starts_a_group: bool = False
    """One that takes its rank from the environment."""
    provides: bool = False

    def add(self, other: "TorchrunSigns") -> None:
        vars(self).update({name: True for name, value in vars(other).items() if value})


def expects_torchrun(test_file: Path, root: Path) -> bool:
    folders = [folder for folder in test_file.parents if folder.is_relative_to(root)]
    conftests = [path for folder in folders if (path := folder / "conftest.py").is_file()]
    reading = _SourceScan([test_file.parent, *folders, root / "src"], root)
    names = reading.read(test_file, None)
    for conftest in conftests:
        reading.read(conftest, names | _always_used(conftest))
    signs = reading.signs
    return reading.reads_on_import or ((signs.reads or signs.starts_a_group) and not signs.provides)


def expects_torchrun_to_load(conftest: Path, root: Path) -> bool:
    """Whether its import or its hooks do. pytest's own process runs those too."""
    reading = _SourceScan([conftest.parent, root], root)
    reading.read(conftest, {name for name in _definitions(conftest) if name.startswith("pytest_")})
    return (reading.signs.reads or reading.signs.starts_a_group) and not reading.signs.provides


class _SourceScan:
    """Follows names from module to module."""

    def __init__(self, folders: list[Path], root: Path) -> None:
        self._folders, self._root = folders, root
        self._seen: set[ast.AST] = set()
        self.signs, self.reads_on_import = TorchrunSigns(), False

    def read(self, path: Path, wanted: set[str] | None, depth: int = 0) -> set[str]:
        """Returns the names used by those definitions, by default by the whole file."""
        definitions, tree = _definitions(path), parse(path)
        is_test_code = wanted is None or self._is_test_code(path) or path.parent == self._folders[0]
        due: list[ast.AST] = list(tree.body) if wanted is None else []
        due += [node for name, node in definitions.items() if name in (wanted or ())]
        if is_test_code:
            due += (on_import := list(_run_on_import(tree.body)))
            self.reads_on_import |= _signs(on_import).reads and not _signs([tree]).provides
        else:  # A library's classes serve programs of all kinds.
            due = [node for node in due if not isinstance(node, ast.ClassDef)]
        names, signs = set(wanted or ()), TorchrunSigns()
        while due := [node for node in due if node not in self._seen]:
            self._seen.update(due)
            signs.add(_signs(due))
            names |= (used := {name for node in due for name in _names(node)})
            due = [definitions[name] for name in used & definitions.keys() if is_test_code]
        signs.reads &= is_test_code
        self.signs.add(signs)
        if is_test_code and depth < 3:
            for files, imported in _imports_of(path, tuple(self._folders)):
                for module in files[-1:]:
                    self.read(module, names & imported if imported else names, depth + 1)
        return names

    def _is_test_code(self, path: Path) -> bool:
        inside = (
            path.relative_to(self._root) if path.is_relative_to(self._root) else Path(path.name)
        )
        return any(map(_TEST_CODE.search, inside.with_suffix("").parts))


@cache
def _imports_of(path: Path, folders: tuple[Path, ...]) -> list[tuple[list[Path], set[str]]]:
    return list(imports_of(path, list(folders)))


def _definitions(path: Path) -> dict[str, ast.AST]:
    return {node.name: node for node in parse(path).body if isinstance(node, _Definition)}


def _always_used(conftest: Path) -> set[str]:
    return {
        name
        for name, node in _definitions(conftest).items()
        if name.startswith("pytest_") or "autouse" in _names(node)
    }


def _run_on_import(body: list[ast.stmt]) -> Iterator[ast.AST]:
    for node in body:
        if isinstance(node, _Definition):
            yield from node.decorator_list
            yield from _run_on_import(node.body if isinstance(node, ast.ClassDef) else [])
        elif not (isinstance(node, ast.If) and "__name__" in _names(node.test)):
            yield node


@cache
def _walk(node: ast.AST) -> list[ast.AST]:
    return list(ast.walk(node))


@cache
def _names(node: ast.AST) -> set[str]:
    """A fixture is named by an argument, or by a string."""
    fields = ("id", "attr", "arg", "value")
    values = (getattr(each, field, None) for each in _walk(node) for field in fields)
    return {value for value in values if isinstance(value, str)}


def _signs(nodes: Iterable[ast.AST]) -> TorchrunSigns:
    signs = TorchrunSigns()
    for node in nodes:
        signs.add(_signs_of(node))
    return signs


@cache
def _signs_of(top: ast.AST) -> TorchrunSigns:
    signs = TorchrunSigns()
    for node in _walk(top):
        match node:
            case ast.Name(name) | ast.Attribute(attr=name) if name in _LAUNCHERS:
                signs.provides = True
            case ast.Constant(str(text)) if text in _COMMANDS:
                signs.provides = True
            case ast.Subscript(slice=ast.Constant(key), ctx=ast.Store()) if key in _PLACE:
                signs.provides = True
            case ast.Subscript(slice=ast.Constant(key)) if key in _PLACE:
                signs.reads = True
            case ast.Compare(ast.Constant(key), [ast.In() | ast.NotIn()]) if key in _PLACE:
                signs.reads = True
            case ast.Dict(keys) if any(
                getattr(key, "value", 0) in ("RANK", "WORLD_SIZE") for key in keys
            ):
                signs.provides = True
            case ast.Call():
                signs.add(_signs_of_call(node))
    return signs


def _signs_of_call(call: ast.Call) -> TorchrunSigns:
    name = getattr(call.func, "attr", None) or getattr(call.func, "id", "")
    first = getattr(call.args[0], "value", None) if call.args else None
    keywords = {keyword.arg for keyword in call.keywords}
    if name == "init_process_group":
        is_told = len(call.args) > 3 or bool(keywords & {"rank", "store", None})
        return TorchrunSigns(starts_a_group=not is_told)
    if isinstance(first, str) and first in _PLACE:
        return TorchrunSigns(
            reads=name in ("get", "getenv", "setdefault"), provides=name in ("setenv", "putenv")
        )
    return TorchrunSigns(
        provides=bool({str(keyword).upper() for keyword in keywords} & _PLACE)
        and "env" in ast.unparse(call.func)
    )
