"""Keeps a script to the ranks that there are, whatever way it has to start or find its own."""

import os
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch.distributed as dist

from shardcheck.compat import c10d, patches
from shardcheck.compat.patches import Reason
from shardcheck.integrations import INTEGRATIONS
from shardcheck.protocol.messages import RankSpec
from shardcheck.protocol.scripts import Resize, RunScript
from shardcheck.scripts import spawning
from shardcheck.scripts.reporter import Reporter
from shardcheck.world.journal import caller


def keep_to_our_ranks(spec: RankSpec, request: RunScript, reporter: Reporter, folder: str) -> None:
    _use_our_store(spec, request, reporter)
    _spawn_our_ranks(spec, request, reporter, folder)
    _follow_trainers(spec, request, reporter)
    if request.keeps_to_one_rank:
        _supply_a_group(reporter)


def _supply_a_group(reporter: Reporter) -> None:
    """Starts a group for a script that uses one, but starts it only on several ranks."""
    is_ours = False

    def start() -> None:
        nonlocal is_ours
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        reporter.changed("the reference got a process group, which the script did not start")
        is_ours = True

    def make_way(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """The script may only have been trying whether there is a group yet."""
        nonlocal is_ours
        if is_ours and dist.is_initialized():
            dist.destroy_process_group()
        is_ours = False
        return original(*args, **options)

    c10d.start_default_group_when_needed(start)
    patches.wrap(Reason.LAUNCH, dist, "init_process_group", make_way)


def _use_our_store(spec: RankSpec, request: RunScript, reporter: Reporter) -> None:
    """A script that names a port or a size of its own would wait for ever for what is not there."""
    assert spec.store
    store, pid = {"MASTER_ADDR": spec.store.host, "MASTER_PORT": str(spec.store.port)}, os.getpid()

    def checked(size: int) -> int:
        if os.getpid() != pid:
            os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)
        elif size > spec.size:
            why = (
                f"the script starts a group of {size} ranks at {caller()}, and has only {spec.size}"
            )
            reporter.refuse(
                why if request.keeps_to_one_rank else f"{why}. Hint: pass --nproc-per-node."
            )
        else:
            os.environ.update(store)
        return size

    def method(given: str | None) -> str | None:
        return None if os.getpid() == pid and str(given).startswith("tcp:") else given

    c10d.convert_everywhere(
        Reason.LAUNCH, "init_process_group", world_size=checked, init_method=method
    )


def _spawn_our_ranks(spec: RankSpec, request: RunScript, reporter: Reporter, folder: str) -> None:
    def start_processes(
        original: Callable[..., Any],
        fn: Any,
        args: Any = (),
        nprocs: int = 1,
        *more: Any,
        **options: Any,
    ) -> Any:
        if dist.is_initialized() or request.spawned:  # Helpers of a rank, then.
            return original(fn, args, nprocs, *more, **options)
        if spec.rank:  # The script expects to be run once, so the first rank goes on alone.
            sys.exit(0)
        if request.keeps_to_one_rank and nprocs > 1:
            if sum(type(each) is int and each == nprocs for each in args) == 1:
                args = [1 if type(each) is int and each == nprocs else each for each in args]
            reporter.changed(f"the reference spawned 1 process, where it asked for {nprocs}")
            nprocs = 1
        return spawning.start_ranks(reporter, folder, fn, args, nprocs)

    for name in ("torch.multiprocessing", "torch.multiprocessing.spawn"):
        patches.wrap(Reason.LAUNCH, import_module(name), "start_processes", start_processes)


def _follow_trainers(spec: RankSpec, request: RunScript, reporter: Reporter) -> None:
    """Some libraries' trainers name their own number of devices."""

    def devices(given: Any) -> Any:
        wanted = len(given) if isinstance(given, list | tuple) else given
        if str(wanted).isdecimal() and 0 < int(wanted) != spec.local_size:
            if request.keeps_to_one_rank:
                reporter.changed(
                    f"the reference's trainer had 1 device, where it asked for {wanted}"
                )
                return 1
            reporter.send(Resize(int(wanted)))
        return given

    for integration in INTEGRATIONS:
        integration.convert_device_count(devices)
