"""A rank gets the user's options, less what must happen once: reports, selection, reruns."""

import os
import sys
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from shardcheck.compat.pytest import COVERAGE_PLUGIN, mute_terminal
from shardcheck.protocol.messages import SessionSpec

_OPTIONS_OFF: dict[str, Any] = {
    **dict.fromkeys(("keyword", "markexpr"), ""),
    **dict.fromkeys(("lf", "failedfirst", "newfirst", "cacheclear", "usepdb", "trace"), False),
    **dict.fromkeys(
        ("stepwise", "stepwise_skip", "stepwise_reset", "distload", "looponfail"), False
    ),
    **dict.fromkeys(("deselect", "xmlpath", "pastebin", "htmlpath", "report_log"), None),
    **dict.fromkeys(("json_report", "allure_report_dir"), None),
    "log_file": os.devnull,
    "maxfail": 0,
    "numprocesses": 0,
    "dist": "no",
    "tx": [],
}
_PLUGINS_OFF = (
    *("lfplugin", "nfplugin", "stepwiseplugin", "faulthandler"),
    *("timeout", "randomly", "random_order", "rerunfailures", "flaky", COVERAGE_PLUGIN),
)


class RankOptions:
    """A pytest plugin that adjusts the options of a rank's session, and measures its coverage."""

    def __init__(self, rank: int, session: SessionSpec, basetemp: Path) -> None:
        self._basetemp = basetemp
        self._rank = rank
        self._session = session
        self._coverage: Any = None

    @pytest.hookimpl(specname="pytest_load_initial_conftests", wrapper=True, tryfirst=True)
    def pytest_before_conftests(self, early_config: pytest.Config) -> Generator[None]:
        options = early_config.known_args_namespace
        options.capture = "no"  # The fork server captures, so that a crash loses nothing.
        if self._session.coverage:
            options.cov_source = None
            self._measure(**self._session.coverage)
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        switch_off_what_happens_once(config)
        self._basetemp.mkdir(parents=True, exist_ok=True)
        config.option.basetemp = os.path.join(self._basetemp, f"rank{self._rank}")
        _switch_plugins_off(config.pluginmanager)
        try:
            return (yield)
        finally:
            if self._coverage:
                self._coverage.stop()
                self._coverage.save()

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        _switch_plugins_off(session.config.pluginmanager)  # Some appear only once configured.
        mute_terminal(session.config)

    def pytest_internalerror(self, excrepr: object) -> None:
        sys.stderr.write(f"{excrepr}\n")

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logfinish(self) -> None:
        if self._coverage:  # The pool may be killed before its next chance.
            self._coverage.save()

    def _measure(self, **settings: Any) -> None:
        import coverage

        self._coverage = coverage.Coverage(data_suffix=True, **settings)
        unhelpful = ["no-data-collected", "module-not-imported", "module-not-measured"]
        self._coverage.set_option("run:disable_warnings", unhelpful)  # A rank runs only a part.
        self._coverage.start()


def switch_off_what_happens_once(config: pytest.Config) -> None:
    for name, value in _OPTIONS_OFF.items():
        if hasattr(config.option, name):
            setattr(config.option, name, value)


def _switch_plugins_off(plugins: pytest.PytestPluginManager) -> None:
    for name in _PLUGINS_OFF:
        if plugin := plugins.get_plugin(name):
            plugins.unregister(plugin)
