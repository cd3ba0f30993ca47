"""Say what each backend found on this machine, what is missing, and how to fix it.

Exits with 0, with 1 if --try fails, and with 2 if a backend that you name is not available.

example:
  shardcheck backends cuda --try
"""

import argparse
import sys
import textwrap
from contextlib import closing
from functools import partial

from shardcheck.cli import run
from shardcheck.cli.common import CommandError
from shardcheck.plugin.summary import describe
from shardcheck.protocol.capabilities import UNCOMMON, backend_for, why_devices_do_not_fit
from shardcheck.protocol.marker import WorldId
from shardcheck.protocol.messages import BackendInfo

_TRIAL = "contract/test_claims.py::test_the_library_sums_over_any_number_of_ranks"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help="the backends that must be available"
    )
    parser.add_argument("--try", dest="tries", action="store_true", help="run a real all-reduce")


def main(options: argparse.Namespace) -> int:
    if sys.platform == "win32":
        raise CommandError("shardcheck needs POSIX processes. On Windows, use WSL.")
    from shardcheck.launch.fork_server import LocalForkServer
    from shardcheck.launch.probes import BackendError, Probes, choose

    requested = options.names or ["auto"]
    with closing(LocalForkServer()) as server:
        found = Probes(server, requested, partial(print, end="", flush=True)).found()
    for info in found.values():
        print(_entry(info))
    try:
        chosen = choose(requested, found)
    except BackendError as error:
        raise CommandError(str(error)) from None
    if not options.tries:
        return 0
    worlds = [_trial_world(info) for info in chosen]
    print(f"\ntrying an all-reduce on {', '.join(map(str, worlds))}")
    rest = [f"{_TRIAL}[{world}]" for world in worlds]
    names = [world.backend for world in worlds]
    rest += ["-q", "-p", "no:cacheprovider"]
    return run.main(argparse.Namespace(backend=names, world_size=[], rest=rest))


def _trial_world(info: BackendInfo) -> WorldId:
    """Returns a world of two ranks, or of one if the backend cannot share its only device."""
    info = backend_for(info, 2)
    return WorldId(info.name, 1 if why_devices_do_not_fit(info, 2) else 2)


def _entry(info: BackendInfo) -> str:
    lines = [f"lacks {name}: {why}" for name, why in info.lacks.items() if name not in UNCOMMON]
    if info.device_name and (offered := sorted(UNCOMMON - info.lacks.keys())):
        lines.append(f"also has {', '.join(offered)}")
    if info.shared:
        lines.append(f"more ranks than devices share them, as {info.shared.name}")
    return "\n".join(
        [f"{info.name}: {describe(info)}", *(textwrap.indent(x, "    ") for x in lines)]
    )
