"""The life of a rank that runs a script: it is torchrun's worker, with our hooks."""

import os
import random
import runpy
import sys
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy
import torch
import torch.distributed as dist

from shardcheck.compat import patches, python
from shardcheck.compat.patches import Reason
from shardcheck.compat.tensors import print_freed_tensors_safely
from shardcheck.protocol.channel import Endpoints
from shardcheck.protocol.journal import Call
from shardcheck.protocol.messages import MayExit, RankSpec, Report
from shardcheck.protocol.scripts import RunScript
from shardcheck.rank import process
from shardcheck.rank.hints import hints_for
from shardcheck.rank.join import join
from shardcheck.scripts.hooks import Listener, Training
from shardcheck.scripts.invariants import Invariants
from shardcheck.scripts.reductions import SumReductions
from shardcheck.scripts.reporter import Reporter
from shardcheck.translation import Devices, translate
from shardcheck.verdict import stacks
from shardcheck.world import World
from shardcheck.world.journal import caller, journal
from shardcheck.world.recorder import Recorder

_PATIENCE = 5.0
"""Loggers and progress bars keep threads, which would otherwise put off a deadlock for ever."""
_PARSERS = ("argparse", "click", "typer", "tyro", "fire", "jsonargparse", "hf_argparser")


def main(
    endpoints: Endpoints, spec: RankSpec, observer: Callable[..., Listener] | None = None
) -> None:
    process.prepare(endpoints.stacks)
    world, _ = join(spec, endpoints.folder)
    _set_torchruns_variables(spec, endpoints.folder)
    endpoints.channel.send(Report("passed"))
    request = endpoints.channel.expect(RunScript)
    reporter = Reporter(endpoints.channel, world.backend)
    reporter.send(MayExit([0]))
    devices = Devices(world.backend, world.device, max(request.devices, world.size))
    _compile_only_where_it_can(world, reporter, request)
    translate(devices, is_script=True)
    _keep_to_our_ranks(world.size, reporter)
    print_freed_tensors_safely()
    _seed(world, request.seed)

    def stop() -> None:
        reporter.raise_device_faults(waits=True)
        if not (devices.is_host or devices.touched):
            reporter.note(f"anything on {world.backend}, as the script kept to the host")
        for change in list(devices.changes):
            reporter.changed(change)
        reporter.end(Report("passed"))

    def vet(call: Call) -> None:
        reporter.raise_device_faults()
        devices.refuse_what_is_lacking(call)
        training.note_collective(call)

    # It is made first, so that its patches are innermost, and told last, as it changes values.
    observers = [observer(world, reporter, request)] if observer else []
    checks = Invariants(reporter, request.ignored)
    listeners = [SumReductions(world.backend, reporter), checks, *observers]
    training = Training(listeners, request.steps, stop)
    recorder = Recorder(endpoints.journal)
    recorder.vet, journal.patience = vet, _PATIENCE
    try:
        _run(request)
    except BaseException as error:
        if not (isinstance(error, SystemExit) and error.code in (0, None)):
            reporter.end(_report(error, devices))
    training.end_step()
    python.join_threads()
    python.run_exit_handlers()
    stop()


def _set_torchruns_variables(spec: RankSpec, folder: str) -> None:
    """`join` has set those of the rank's place, and of the store."""
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    os.environ.update(
        GROUP_RANK="0",
        GROUP_WORLD_SIZE="1",
        ROLE_NAME="default",
        ROLE_RANK=str(spec.rank),
        ROLE_WORLD_SIZE=str(spec.size),
        TORCHELASTIC_MAX_RESTARTS="0",
        TORCHELASTIC_RUN_ID="none",
        TORCHELASTIC_ERROR_FILE=os.path.join(folder, f"error{spec.rank}.json"),
    )


def _keep_to_our_ranks(size: int, reporter: Reporter) -> None:
    """A script that names a port or a size of its own would wait for ever for what is not there."""
    store = {name: os.environ[name] for name in ("MASTER_ADDR", "MASTER_PORT")}

    def checked(given: int) -> int:
        os.environ.update(store)
        if given > size:
            why = f"the script starts a group of {given} ranks at {caller()}, and has only {size}"
            reporter.end(Report("skipped", f"{why}. Hint: pass --world-size.", skips_all=True))
        return given

    name = "init_process_group"
    patches.convert(Reason.LAUNCH, dist.distributed_c10d, name, world_size=checked)
    patches.replace(Reason.LAUNCH, dist, name, dist.distributed_c10d.init_process_group)


def _compile_only_where_it_can(world: World, reporter: Reporter, request: RunScript) -> None:
    def noted(disable: bool) -> bool:
        if not disable and request.compiles:
            reporter.changed(f"torch.compile was off, as {world.backend} has no compiler")
        return True

    if not (request.compiles and world.backend.has("codegen")):
        patches.convert(Reason.COMPILE, torch, "compile", disable=noted)
    warnings.filterwarnings("ignore", "Using `torch.compile.*global hooks")


def _seed(world: World, seed: int | None) -> None:
    """Forked ranks start with the same generators, and torchrun's do not."""
    chosen = random.SystemRandom().getrandbits(32) if seed is None else seed
    random.seed(chosen)
    numpy.random.seed(chosen)
    torch.default_generator.manual_seed(chosen)
    world.backend.seed(chosen)


def _run(request: RunScript) -> Any:
    sys.argv[:] = [request.target, *request.arguments]
    if request.is_module:
        sys.path.insert(0, os.getcwd())
        return runpy.run_module(request.target, run_name="__main__", alter_sys=True)
    sys.path.insert(0, str(Path(request.target).resolve().parent))
    return runpy.run_path(os.path.abspath(request.target), run_name="__main__")


def _report(error: BaseException, devices: Devices) -> Report:
    summary = traceback.TracebackException.from_exception(error)
    summary.stack[:] = [frame for frame in summary.stack if not stacks.is_runner(frame.filename)]
    frames = [stacks.Frame(f.filename, f.lineno or 0, f.name) for f in summary.stack]
    lines = [line for line in summary.format_exception_only() if not line.startswith(" ")]
    message, text, where = lines[0].strip(), "".join(summary.format()), stacks.own_line(frames)
    if isinstance(error, SyntaxError):
        where = f"{error.filename}:{error.lineno}"
    if lack := devices.lack_behind(f"{message} {text}"):
        return Report("skipped", f"{lack}, at {where}", where, skips_all=True)
    if frames and {*Path(frames[-1].path).with_suffix("").parts[-3:]} & {*_PARSERS}:
        why = "" if isinstance(error, SystemExit) else f": {message}"
        if not why or "hf_argparser" in frames[-1].path:
            return Report("skipped", f"the script rejected its arguments{why}", skips_all=True)
    if not frames and isinstance(error, ImportError):  # runpy found no module of that name.
        return Report("skipped", str(error), skips_all=True)
    return Report(
        "failed", message, where, "\n".join([text.rstrip(), *hints_for(error, message, {})])
    )
