"""A test that had new processes may count on its project's globals being as they were imported."""

import sys
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

_NOT_THE_PROJECT = (
    *(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")),
    str(Path(__file__).parents[1]),
)
_CONTAINERS = (dict, list, set)


class Namespaces:
    """A shallow copy of some modules' globals, of their classes' attributes, and of containers."""

    def __init__(self, renewed: Sequence[str]) -> None:
        """The `renewed` packages can be put back. The project's modules are only watched."""
        self._copies: list[tuple[Any, dict[str, Any], dict[str, Any], bool]] = []
        prefixes = tuple(f"{package}." for package in renewed)
        for name, module in list(sys.modules.items()):
            renews = f"{name}.".startswith(prefixes)
            if type(module) is ModuleType and (renews or _is_the_projects(module)):
                for owner in (module, *_classes(module)):
                    values = _state(owner)
                    contents = {k: v.copy() for k, v in values.items() if type(v) in _CONTAINERS}
                    self._copies.append((owner, values, contents, renews))

    def renew(self) -> list[str]:
        """Put back what can be, and return the other changes as leaks."""
        leaks = []
        for owner, values, contents, renews in self._copies:
            for name in _changed(values, contents, _state(owner)):
                if not renews:
                    leaks.append(f"changed {owner.__name__}.{name}")
                elif name in values:
                    setattr(owner, name, values[name])
                    if name in contents:
                        _refill(values[name], contents[name])
                elif isinstance(owner, type):
                    delattr(owner, name)
        return leaks


def _is_the_projects(module: ModuleType) -> bool:
    path = vars(module).get("__file__") or _NOT_THE_PROJECT[0]
    return not path.startswith(_NOT_THE_PROJECT) and "-packages" not in path


def _classes(module: ModuleType) -> Iterator[type]:
    for value in list(vars(module).values()):
        if issubclass(type(value), type) and value.__module__ == module.__name__:
            yield value


def _state(owner: Any) -> dict[str, Any]:
    """Python and dynamo keep their own notes under names with two underscores."""
    return {name: value for name, value in vars(owner).items() if not name.startswith("__")}


def _changed(
    values: dict[str, Any], contents: dict[str, Any], now: dict[str, Any]
) -> Iterator[str]:
    for name, value in now.items():
        if name not in values:
            if not (name.startswith("_") or isinstance(value, ModuleType)):
                yield name
        elif value is not values[name] or (
            name in contents and _ids(value) != _ids(contents[name])
        ):
            yield name


def _ids(container: Any) -> Any:
    """Identities, as a tensor has no plain equality."""
    if type(container) is set:
        return container
    return list(map(id, container.values() if type(container) is dict else container))


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.extend if type(container) is list else container.update)(contents)
