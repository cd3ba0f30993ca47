"""What the commands share: where the suites are, and how a backend and size are named."""

import argparse
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType


class CommandError(Exception):
    """Shown to the user without a traceback."""


def name_of(command: ModuleType) -> str:
    return command.__name__.rpartition(".")[2].replace("_", "-")


def suites_folder() -> Path:
    spec = find_spec("shardcheck_suites")
    if spec is None or spec.origin is None:
        raise CommandError("the suites are not installed; reinstall shardcheck")
    return Path(spec.origin).parent


def suite_settings() -> list[str]:
    """pytest arguments that make ids and settings the same in any folder."""
    folder = suites_folder()
    return [f"--config-file={folder / 'pytest.ini'}", f"--rootdir={folder}"]


def add_world_arguments(parser: argparse.ArgumentParser, sizes: str) -> None:
    parser.add_argument(
        "--backend",
        action="append",
        default=[],
        help="as in cuda, or cpu,sim; default: every real one",
        metavar="NAMES",
    )
    parser.add_argument("--world-size", action="append", default=[], metavar="N", help=sizes)


def world_options(options: argparse.Namespace) -> list[str]:
    given = {"backends": options.backend, "sizes": options.world_size}
    return [f"--world-{name}={','.join(values)}" for name, values in given.items() if values]
