"""What `watch` and `compare` share: their arguments, and the start of the fork server."""

import argparse
import math
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from shardcheck.cli.suites import CommandError
from shardcheck.protocol.capabilities import why_devices_do_not_fit
from shardcheck.protocol.messages import BackendInfo
from shardcheck.protocol.scripts import CHECKS, RunScript

if TYPE_CHECKING:
    from shardcheck.launch.fork_server import ForkServer

_DEFAULT_SIZE = 2
say = partial(print, file=sys.stderr, flush=True)


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        *("--world-size", "--nproc-per-node", "--nproc_per_node"),
        type=positive,
        metavar="N",
        help=f"default: one rank for each device, or {_DEFAULT_SIZE} on cpu and sim",
    )
    parser.add_argument("--backend", default="auto", help="default: an accelerator, or else cpu")
    parser.add_argument(
        "--ignore", action="append", default=[], choices=CHECKS, help="leave out one of the checks"
    )
    parser.add_argument(
        "--timeout", type=positive, default=math.inf, metavar="SECONDS", help="default: none"
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT names a module")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="SCRIPT ARGS")


def request_of(options: argparse.Namespace) -> RunScript:
    command = options.command[options.command[:1] == ["--"] :]
    if not command:
        raise CommandError("name the script after the options, as in: --world-size 2 train.py")
    target, *arguments = command
    if not options.is_module and not Path(target).is_file():
        raise CommandError(f"there is no file {target}. For a module, use -m.")
    return RunScript(target, options.is_module, arguments, options.ignore)


@contextmanager
def serving(rank_module: str, *names: str) -> Iterator[tuple["ForkServer", list[BackendInfo]]]:
    """A fork server, and the backend that each name stands for."""
    if sys.platform == "win32":
        raise CommandError("shardcheck needs POSIX processes. On Windows, use WSL.")
    from shardcheck.launch.fork_server import LocalForkServer
    from shardcheck.launch.probes import BackendError, Probes, choose

    with closing(LocalForkServer([rank_module, "shardcheck.backend.probe"])) as server:
        found = Probes(server, names, partial(say, end="")).found()
        try:
            usable = choose(names, found)
        except BackendError as error:
            raise CommandError(str(error)) from None
        best = max(usable, key=lambda info: (not info.simulated, info.device_type != "cpu"))
        yield server, [best if name == "auto" else found[name] for name in names]


def list_under(heading: str, texts: Iterable[str]) -> None:
    for text in dict.fromkeys(texts):
        print(f"{heading}: {text}")


def size_on(backend: BackendInfo, asked: int | None) -> int:
    from shardcheck.launch.limits import why_too_large

    has_cards = backend.devices and not (backend.simulated or backend.shares_devices)
    size = asked or (backend.devices if has_cards else None) or _DEFAULT_SIZE
    if problem := why_devices_do_not_fit(backend, size):
        raise CommandError(f"a world of {size} ranks {problem}")
    if problem := why_too_large(size):
        raise CommandError(problem)
    return size
