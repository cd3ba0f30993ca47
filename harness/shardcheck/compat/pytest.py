"""pytest's private names, and pytest-cov's. pytest has no interface for running one phase of a
test on request, nor for asking which definition a fixture's name resolves to.
"""

import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import pytest
from _pytest import skipping
from _pytest.config import default_plugins
from _pytest.fixtures import getfixturemarker
from _pytest.junitxml import LogXML
from _pytest.unittest import TestCaseFunction, UnitTestCase

_Function = TypeVar("_Function", bound=pytest.Function)
BUILTIN_MODULES = [f"_pytest.{name}" for name in (*default_plugins, "_argcomplete")]
"""What `pytest.main` imports, and `import pytest` does not."""
COVERAGE_PLUGIN = "_cov"


def is_builtin(definition: pytest.FixtureDef[Any]) -> bool:
    return definition.func.__module__.startswith("_pytest.")


def fixture_names(plugin: object) -> Iterator[str]:
    """The fixtures that a plugin defines, before pytest has a session to ask."""
    for attribute, value in (vars(type(plugin)) | getattr(plugin, "__dict__", {})).items():
        if marker := getfixturemarker(value):
            yield marker.name or attribute


def fixture_definitions(node: pytest.Item, name: str) -> Sequence[pytest.FixtureDef[Any]]:
    """Returns the fixtures that a test would be given for that name, the overriding one last."""
    info = getattr(node, "_fixtureinfo", None)
    return info.name2fixturedefs.get(name, ()) if info else ()


def parametrize_each_case(
    metafunc: pytest.Metafunc, name: str, values: Callable[[list[pytest.Mark]], Sequence[object]]
) -> None:
    """Parametrises each existing case with `values(its marks)`, and puts that first in its id.

    pytest's `parametrize` gives all cases the same values, and puts the latest last.
    """
    made = []
    cases: list[Any] = metafunc._calls
    metafunc.fixturenames.append(name)
    for case in cases or [None]:
        metafunc._calls = [case] if case else []
        if own := values(case.marks if case else []):
            metafunc.parametrize(name, own, ids=str, indirect=True, scope="function")
            for call in metafunc._calls:
                *others, ours = call._idlist
                made.append(dataclasses.replace(call, _idlist=[ours, *others]))
        else:
            made += metafunc._calls
    metafunc._calls = made


def marks_of_cases(metafunc: pytest.Metafunc) -> Iterator[pytest.Mark]:
    return (mark for case in metafunc._calls for mark in case.marks)


def prepare_to_run(item: pytest.Function) -> None:
    """What pytest's own protocol does first, so that a test can run again."""
    if not item._request:
        item._initrequest()


def forget_run(item: pytest.Function) -> None:
    """What pytest's own protocol does last, so that the fixtures' values are freed."""
    item._request, item.funcargs = False, None  # type: ignore[assignment]
    item._report_sections.clear()


def tear_down_until(session: pytest.Session, item: pytest.Item | None) -> None:
    """Finalise the fixtures that `item` does not share, with no test of their own to end."""
    session._setupstate.teardown_exact(item)


def temporary_folders(config: pytest.Config) -> pytest.TempPathFactory | None:
    """The value of `tmp_path_factory`, outside a test. None under `-p no:tmpdir`."""
    return getattr(config, "_tmp_path_factory", None)


def ungrouped_options(config: pytest.Config) -> dict[str, str]:
    """The flag and destination of each option that was added to no group, as a conftest's are."""
    return {option.names()[-1]: option.dest for option in config._parser._anonymous.options}


def mute_terminal(config: pytest.Config) -> None:
    """Unregistering the reporter would also take away assertion introspection's writer."""
    if reporter := config.pluginmanager.get_plugin("terminalreporter"):
        reporter._tw._file = open(os.devnull, "w")  # noqa: SIM115


def junit_writers(config: pytest.Config) -> list[object]:
    """Returns pytest's JUnit plugins, which are registered with no name."""
    return [plugin for plugin in config.pluginmanager.get_plugins() if isinstance(plugin, LogXML)]


def run_from_elsewhere(config: pytest.Config, arguments: list[str]) -> None:
    """Have ranks and xdist's workers parse these arguments, and show ids relative to the root."""
    object.__setattr__(config.invocation_params, "args", tuple(arguments))
    config.cwd_relative_nodeid = lambda nodeid: nodeid  # type: ignore[method-assign]


def coverage_settings(config: pytest.Config) -> dict[str, Any] | None:
    """Returns the settings under which pytest-cov measures.

    It combines the data files that lie beside its own.
    """
    controller = getattr(config.pluginmanager.get_plugin(COVERAGE_PLUGIN), "cov_controller", None)
    if controller is None:
        return None
    return {
        "data_file": str(Path(config.invocation_params.dir, controller.cov.config.data_file)),
        "source": controller.cov_source,
        "branch": controller.cov_branch,
        "config_file": controller.cov_config,
    }


def all_fixture_definitions(item: pytest.Function) -> list[pytest.FixtureDef[Any]]:
    """Every fixture that the test will be given, directly or not."""
    return [definitions[-1] for definitions in item._fixtureinfo.name2fixturedefs.values()]


def is_unittest(node: object) -> bool:
    return isinstance(node, UnitTestCase | TestCaseFunction)


def raise_stored_error(item: pytest.Item) -> None:
    """pytest keeps what a unittest method raised until it makes the report."""
    __tracebackhide__ = True
    if errors := getattr(item, "_excinfo", None):
        first = errors.pop(0)
        raise first.value.with_traceback(first.tb)


def reason_to_skip(item: pytest.Item) -> str | None:
    skip = skipping.evaluate_skip_marks(item)
    return skip.reason if skip else None


def expected_failure(item: pytest.Item) -> dict[str, Any] | None:
    """The arguments of the xfail mark whose condition holds."""
    xfail = skipping.evaluate_xfail_marks(item)
    names = ("reason", "run", "strict", "raises")
    return {name: getattr(xfail, name) for name in names} if xfail else None


def evaluate_xfail(item: pytest.Item) -> None:
    """What pytest's set-up hook does, so that the report of a failure honours the mark."""
    item.stash[skipping.xfailed_key] = skipping.evaluate_xfail_marks(item)


def new_function(kind: type[_Function], parent: Any, name: str, function: Any) -> _Function:
    """One whose name has parameters. pytest 9.2 leaves them out of its id, without a `callspec`."""
    original = name.partition("[")[0]
    item: Any = kind.from_parent(parent, name=name, callobj=function, originalname=original)
    if hasattr(item, "_id"):
        item._id = item._id.parse(f"{parent.nodeid}::{name}")
    return item


def hooks_without_conftests(item: pytest.Item, *names: str) -> Any:
    """The item's `ihook`, in which these hooks leave out the conftest files."""
    plugins, usual = item.config.pluginmanager, item.session.gethookproxy(item.path)

    class Hooks:
        """Stands in for pytest's own hook proxy of a folder."""

        def __getattr__(self, name: str) -> Any:
            if name in names:
                return plugins.subset_hook_caller(name, plugins._conftest_plugins)
            return getattr(usual, name)

    return Hooks()
