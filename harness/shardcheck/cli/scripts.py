"""What the commands for scripts share: torchrun's command line, the start, and the verdict."""

import argparse
import math
import os
import platform
import re
import select
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime, timezone
from functools import partial
from importlib.metadata import version
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, NoReturn
from unittest import mock

from shardcheck.cli.common import CommandError, name_of
from shardcheck.compat import argparsing
from shardcheck.oracle.outcome import Outcome, Status
from shardcheck.protocol.capabilities import backend_for, why_devices_do_not_fit
from shardcheck.protocol.messages import BackendInfo
from shardcheck.protocol.role import AUTOLOAD
from shardcheck.protocol.scripts import CHECKS, RunConfig, RunScript
from shardcheck.protocol.whole_job import WholeJob
from shardcheck.protocol.wording import first_line
from shardcheck.results.files import Result, Run, Writer
from shardcheck.results.output import is_stream

if TYPE_CHECKING:
    from shardcheck.launch.driver import Driver
    from shardcheck.launch.fork_server import LocalForkServer
    from shardcheck.launch.scripts import ScriptLauncher

_DEFAULT_SIZE, _MOST_INPUT, _FIRST_STEPS = 2, 2**30, 3
_OBEYED = "SHARDCHECK_PYTHON_EXEC"
_SPAWNS = re.compile(rb"\b(mp|multiprocessing)\.(spawn|start_processes)\(")
_TORCHRUNS_HELP = {
    "nnodes": ("N", "the number of nodes; default: 1"),
    "nproc_per_node": ("N", "the ranks of each node; default: one for each device, or 2 with none"),
    "module": (None, "SCRIPT is a module, as with python -m"),
}
_STORED = {Status.PASSED: "passed", Status.FAILED: "failed", Status.NOT_CHECKED: "skipped"}
say = partial(print, file=sys.stderr, flush=True)


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


@contextmanager
def serving(*preload: str) -> Iterator[tuple["LocalForkServer", list[int | str]]]:
    """A fork server, which imports torch while we do, and our standard streams as it has them."""
    if sys.platform == "win32":
        raise CommandError("shardcheck needs POSIX processes. On Windows, use WSL.")
    from shardcheck.launch.fork_server import LocalForkServer

    with ExitStack() as stack:
        streams = [os.dup(standard) for standard in range(3)]
        for each in streams:
            stack.callback(os.close, each)
        known = ["shardcheck.backend.probe", "shardcheck.watch.cross_rank"]  # It relays theirs.
        server = LocalForkServer([*known, *preload], streams)
        yield stack.enter_context(closing(server)), [*streams]


def parser_for(command: ModuleType) -> argparse.ArgumentParser:
    """torchrun's own, with the command's options. Its help leaves most of torchrun's out."""
    with mock.patch.dict(os.environ, {AUTOLOAD: "0"}):  # We touch no device.
        from torch.distributed.run import get_args_parser

    parser = get_args_parser()
    argparsing.keep_help_of(parser, _TORCHRUNS_HELP)
    parser.prog, parser.usage = (
        f"shardcheck {name_of(command)}",
        "%(prog)s [options] SCRIPT [ARGS...]",
    )
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.description = command.__doc__
    parser.epilog = "It also takes torchrun's other options; see torchrun --help."
    parser.set_defaults(nproc_per_node=os.environ.get("PET_NPROC_PER_NODE"), ignore=[])
    if "PET_MASTER_PORT" not in os.environ:  # Older releases default to one that may be taken.
        parser.set_defaults(master_port=None)
    about = "the number of ranks on all nodes together"
    parser.add_argument("--world-size", type=positive, metavar="N", help=about)
    about = "end a run that takes longer; default: none"
    parser.add_argument("--timeout", type=positive, default=math.inf, metavar="SECONDS", help=about)
    command.configure(parser)
    return parser


def add_check_options(parser: argparse.ArgumentParser) -> None:
    about = "as in cuda or sim; default: an accelerator, or else sim, or else cpu"
    parser.add_argument("--backend", default="auto", metavar="NAME", help=about)
    about = f"leave out a check of each step: {', '.join(CHECKS)}; may be repeated"
    parser.add_argument("--ignore", action="append", choices=CHECKS, metavar="CHECK", help=about)


def parse(arguments: list[str], command: ModuleType) -> argparse.Namespace:
    """The script's arguments are never taken for options."""
    parser = parser_for(command)

    def refuse(message: str) -> NoReturn:
        raise CommandError(
            message.replace(
                "the following arguments are required: training_script, training_script_args",
                "name the script after the options, as in: --world-size 2 train.py",
            )
        )

    parser.error = refuse  # type: ignore[method-assign]
    for end in (at + 1 for at, word in enumerate(arguments) if not word.startswith("-")):
        with suppress(CommandError):
            options = parser.parse_args(arguments[:end])
            # argparse drops a `--` that follows the script, so let it decide, as under torchrun.
            rest = arguments[end:]
            if rest[:1] == ["--"]:
                rest = [*parser.parse_args(arguments[: end + 1]).training_script_args, *rest[1:]]
            options.training_script_args += rest
            return options
    return parser.parse_args(arguments)


def request_of(options: argparse.Namespace, entry: ModuleType) -> RunScript:
    target, arguments, is_module = (
        options.training_script,
        options.training_script_args,
        options.module,
    )
    if options.no_python:
        target = shutil.which(target) or target
        if Path(target).name.startswith("python"):
            arguments = arguments[arguments[:1] == ["-u"] :]
            is_module = arguments[:1] == ["-m"]
            target, *arguments = arguments[is_module:] or [""]
        elif Path(target).is_file() and b"python" not in Path(target).open("rb").readline(200):  # noqa: SIM115
            raise CommandError(
                f"--no-python: {target} is no Python program, so it cannot be checked"
            )
    if not is_module and not Path(target).is_file():
        raise CommandError(f"there is no file {target}. For a module, use -m.")
    allows_writes = getattr(options, "allow_writes", False)
    return RunScript(
        target, is_module, arguments, entry.__name__, options.ignore, allows_writes=allows_writes
    )


def obey_python_exec(arguments: list[str]) -> None:
    """torchrun runs the script with that program. Ranks have our Python, so the command moves."""
    named = os.environ.get("PYTHON_EXEC")
    if not named or named in (sys.executable, os.environ.get(_OBEYED)):
        return
    command = [named, "-m", "shardcheck"]
    if (
        not shutil.which(named)
        or subprocess.run([*command, "--version"], capture_output=True).returncode
    ):
        raise CommandError(f"PYTHON_EXEC names {named}, which has no shardcheck. Install it there.")
    os.execvpe(named, [*command, *arguments], os.environ | {_OBEYED: named})


def backends_of(server: "LocalForkServer", *names: str) -> list[BackendInfo]:
    from shardcheck.launch.probes import BackendError, Probes, choose

    found = Probes(server, names, _say_each_line).found()
    try:
        usable = choose(names, found)
    except BackendError as error:
        raise CommandError(str(error)) from None
    best = max(usable, key=lambda info: (not info.simulated, info.device_type != "cpu"))
    if "auto" in names and best.device_type == "cpu":  # sim is nearer to CUDA than the host is.
        sim = (
            found["sim"]
            if "sim" in names
            else Probes(server, ["sim"], _say_each_line).found()["sim"]
        )
        if sim.problem:
            say(f"shardcheck: it runs on cpu, as sim is unavailable: {sim.problem}")
        best = best if sim.problem else sim
    return [best if name == "auto" else found[name] for name in names]


def _say_each_line(text: str) -> None:
    for line in filter(None, text.splitlines()):
        say(f"shardcheck: {line}")


def size_on(backend: BackendInfo, asked: int | str | None) -> int:
    """Returns the number of ranks on one node.

    `gpu`, `auto` and their like mean a rank for each of the backend's devices.
    """
    from shardcheck.launch.limits import why_too_large

    has_cards = backend.devices and not (backend.simulated or backend.shares_devices)
    size = (backend.devices if has_cards else None) or _DEFAULT_SIZE
    if str(asked).isdecimal() and int(str(asked)):
        size = int(str(asked))
    elif asked == "cpu":
        size = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    elif asked not in (None, "auto", "gpu", "xpu", backend.device_type):
        raise CommandError(
            f"--nproc-per-node: {asked!r} is no number of 1 or more, nor auto, gpu or cpu"
        )
    if problem := why_devices_do_not_fit(backend_for(backend, size), size):
        raise CommandError(f"a world of {size} ranks {problem}")
    if problem := why_too_large(size):
        raise CommandError(problem)
    return size


def nodes_of(options: argparse.Namespace) -> int:
    if not (most := options.nnodes.rpartition(":")[2]).isdecimal() or not int(most):
        raise CommandError(f"--nnodes: {options.nnodes!r} is not N or MIN:MAX")
    return int(most)


@contextmanager
def launching(
    server: "LocalForkServer",
    streams: list[int | str],
    options: argparse.Namespace,
    backend: BackendInfo,
    request: RunScript,
) -> Iterator["ScriptLauncher"]:
    from shardcheck.launch.node import Node
    from shardcheck.launch.scripts import ScriptLauncher
    from shardcheck.launch.torchrun import TorchrunError
    from shardcheck.protection import CannotProtect

    asked, nodes = options.nproc_per_node, nodes_of(options)
    if options.world_size:
        if options.world_size % nodes or (
            str(asked).isdecimal() and int(asked) * nodes != options.world_size
        ):
            raise CommandError("--world-size must be --nnodes times --nproc-per-node")
        asked = options.world_size // nodes
    request.devices = size = size_on(backend, asked)
    if not request.is_module and _SPAWNS.search(Path(request.target).read_bytes()):
        # It starts its own ranks, one for each device that it finds, unless it is asked for more.
        size, request.devices = (
            (1, size_on(backend, None)) if asked in (None, "1") else (size, size)
        )
    else:
        request.devices = 0
    options.nproc_per_node = str(size)
    try:
        with mock.patch.dict(os.environ, OMP_NUM_THREADS="1"):  # Or torch would set it for good.
            node = Node(options, streams)
        with node:
            grace = getattr(options, "shutdown_timeout", None) or 30
            yield ScriptLauncher(
                server, node, options.timeout, grace, may_resize=asked in (None, "1")
            )
    except (TorchrunError, CannotProtect) as error:
        raise CommandError(str(error)) from None


@contextmanager
def _ended_by_signals() -> Iterator[None]:
    """Makes SIGTERM and SIGHUP end the command as Ctrl-C does, so that its files are removed."""
    with ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is signal.SIG_DFL:
                signal.signal(number, lambda number, _: sys.exit(128 + number))
                stack.callback(signal.signal, number, signal.SIG_DFL)
        yield


def joined(arguments: list[str], flag: str) -> list[str]:
    """argparse would take the value in `--reference-args --fast` for an option."""
    if flag not in arguments[:-1]:
        return arguments
    at = arguments.index(flag)
    return [*arguments[:at], "=".join(arguments[at : at + 2]), *arguments[at + 2 :]]


def _keep_to_this_machine(options: argparse.Namespace, backend: BackendInfo) -> None:
    """All nodes' ranks run here, and leave no log."""
    if (nodes := nodes_of(options)) > 1 and not options.world_size:
        options.world_size = nodes * size_on(backend, options.nproc_per_node)
    if nodes > 1:
        say(f"shardcheck: the ranks of all {nodes} nodes run on this machine")
        options.nproc_per_node = None
    options.nnodes, options.standalone, options.local_ranks_filter = "1", True, ""
    options.log_dir, options.redirects, options.tee = os.devnull, "0", "0"
    options.duplicate_stdout_filters = options.duplicate_stderr_filters = []


def _saved_input(folder: Path) -> str:
    """Saves standard input to a file, so that each run of the script gets the same.

    A terminal, or a pipe with nothing in it yet, gives none.
    """
    with open(path := folder / "input", "wb") as file:
        while not os.isatty(0) and select.select([0], [], [], 0.2)[0] and file.tell() < _MOST_INPUT:
            if not file.write(os.read(0, 2**20)):
                break
    return str(path)


def show_progress(text: str) -> None:
    if sys.stderr.isatty():
        say(f"\r\033[K{text and 'shardcheck: '}{text}", end="")
    elif text:
        say(f"shardcheck: {text}")


def words_of(flag: str, given: str | None) -> list[str]:
    try:
        return shlex.split(given or "")
    except ValueError as error:
        raise CommandError(f"{flag}: {error}") from None


def add_protection_options(parser: argparse.ArgumentParser, command: str) -> None:
    about, default = "where the result goes; default: %(default)s", f"shardcheck-{command}.json"
    parser.add_argument("--results", type=Path, default=default, metavar="FILE", help=about)
    about = "let the script reach any server, and change files where they cannot be protected"
    parser.add_argument("--allow-writes", action="store_true", help=about)


def add_length_options(parser: argparse.ArgumentParser, steps: str) -> None:
    parser.add_argument("--steps", type=positive, metavar="K", help=steps)
    about = "how long to follow the job past its first steps; default: %(default)s"
    parser.add_argument("--budget", type=positive, default=60, metavar="SECONDS", help=about)


def _writer_of(options: argparse.Namespace) -> Writer:
    if options.results.suffix != ".json" and not is_stream(options.results):
        raise CommandError(f"--results: {options.results} must end in .json")
    return Writer(options.results)


@contextmanager
def driving(
    server: "LocalForkServer",
    options: argparse.Namespace,
    backend: BackendInfo,
    request: RunScript,
    standard_input: str = os.devnull,
) -> Iterator["Driver"]:
    """Yields a driver whose runs are protected, and whose output is not shown."""
    from shardcheck.launch.driver import Driver
    from shardcheck.protection import scratch

    _keep_to_this_machine(options, backend)
    with (
        launching(server, [standard_input, "", ""], options, backend, request) as launcher,
        scratch.folder() as folder,
    ):
        yield Driver(launcher, folder, show_progress)


@dataclass
class Check:
    """A command that runs a script under protection, from its command line to its results file."""

    name: str
    server: "LocalForkServer"
    options: argparse.Namespace
    request: RunScript
    writer: Writer
    stack: ExitStack
    started: datetime

    def driver(self, backend: BackendInfo) -> "Driver":
        given = _saved_input(self.server.scratch)
        arguments = self.server, self.options, backend, self.request, given
        return self.stack.enter_context(driving(*arguments))

    def results(self, outcome: Outcome, side: RunConfig) -> Run:
        """Print the verdict, and return it as the results file will hold it."""
        show_progress("")
        print(outcome, end="")
        backend, request = backend_for(side.backend, side.size), self.request
        test_id = f"{request.target}::{shlex.join([self.name, *request.arguments])}"
        result = Result(test_id, backend.name, side.size, _STORED[outcome.status])
        result.reason = "" if outcome.status == Status.PASSED else first_line(outcome.text)
        result.cause, result.detail = outcome.cause, f"{outcome}\n{outcome.reproduction}".strip()
        result.seconds = (datetime.now(timezone.utc) - self.started).total_seconds()
        return Run(
            self.started.isoformat(),
            complete=True,
            versions={"shardcheck": version("shardcheck"), "python": platform.python_version()},
            machine={"platform": platform.platform()},
            backends=[backend.stored()],
            tests=[result],
        )

    def offer_a_plot(self, of: str) -> None:
        results = shlex.quote(str(self.options.results))
        print(f"shardcheck: to plot {of}: shardcheck report {results} --html {self.name}.html")


def _use_one_thread() -> None:
    """torch's threads spin until all have finished an operator, which stalls on a busy machine."""
    import torch

    torch.set_num_threads(1)


@contextmanager
def checking(
    arguments: list[str], command: ModuleType, entry: ModuleType, *preload: str
) -> Iterator[Check]:
    """Sets up a command that checks a script. Each rank starts in the module `entry`."""
    started = datetime.now(timezone.utc)
    with (
        serving(entry.__name__, *preload) as (server, _),
        _ended_by_signals(),
        ExitStack() as stack,
    ):
        options = parse(arguments, command)
        _use_one_thread()
        request, writer = request_of(options, entry), _writer_of(options)
        request.steps = options.steps or _FIRST_STEPS
        request.whole_job = None if options.steps else WholeJob(options.budget, _FIRST_STEPS)
        yield Check(name_of(command), server, options, request, writer, stack, started)
