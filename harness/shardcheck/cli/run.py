"""Run the installed suites.

Other arguments go to pytest. Paths of tests are relative to the suites. Exits as pytest does: with
0 if all passed, 1 if a test failed, and 2 or more if the run could not be made.

example:
  shardcheck run --backend cuda --world-size 2,4 fsdp2/test_training.py
"""

import argparse
import os

import pytest

from shardcheck.cli.common import add_world_arguments, suite_settings, suites_folder, world_options
from shardcheck.compat.pytest import run_from_elsewhere
from shardcheck.plugin.failure import COMMAND


def configure(parser: argparse.ArgumentParser) -> None:
    add_world_arguments(parser, "the numbers of ranks, for tests that do not fix theirs")


def main(options: argparse.Namespace) -> int:
    os.environ[COMMAND] = "shardcheck run"
    settings = suite_settings()
    if "no:cacheprovider" not in options.rest:  # Or pytest would warn of an unknown setting.
        settings.append(f"--override-ini=cache_dir={os.path.abspath('.pytest_cache')}")
    return pytest.main([*settings, *world_options(options), *options.rest], [InSuites()])


class InSuites:
    """Finds the tests in the suites, while other paths stay relative to the user's folder."""

    @pytest.hookimpl(tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config, args: list[str]) -> None:
        folder, given = suites_folder(), early_config.known_args_namespace.file_or_dir
        inside = {
            text: f"{folder}/{text}"
            for text in given
            if (folder / text.partition("::")[0]).exists()
        }
        inside = {text: path for text, path in inside.items() if not os.path.isabs(text)}
        # From the end, because the same word may also be an option's value.
        for text, path in inside.items():
            args[len(args) - 1 - args[::-1].index(text)] = path
        args += [] if given else [str(folder)]
        paths = [inside.get(text, text) for text in given] or [str(folder)]
        early_config.known_args_namespace.file_or_dir = paths
        run_from_elsewhere(early_config, args)

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        """Show progress by the paths that this command takes, not through site-packages."""
        if reporter := session.config.pluginmanager.get_plugin("terminalreporter"):
            reporter.startpath = suites_folder()
