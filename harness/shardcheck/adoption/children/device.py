"""What a followed process sets up once it has torch: its device, and the record of its groups."""

import os
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch.distributed as dist

from shardcheck.adoption.children.log import Log
from shardcheck.adoption.children.store import GroupCount, name_of
from shardcheck.backend.registry import create
from shardcheck.compat import c10d, patches
from shardcheck.compat.patches import Reason
from shardcheck.compat.tensors import print_freed_tensors_safely
from shardcheck.protocol.children import Blocked, DeviceFault, DeviceUsed, Joined
from shardcheck.protocol.journal import Call
from shardcheck.translation import Devices, translate
from shardcheck.world.journal import SILENT_THREADS, journal
from shardcheck.world.recorder import CollectiveRecorder


def load(log: Log) -> None:
    """Loads the backend in a test's new child interpreter.

    As under any launcher, the program chooses its card.
    """
    settings = log.settings
    count, visible = settings.device_count, os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible not in (None, settings.visible_devices):
        count = min(count, sum(card not in ("", "-1") for card in str(visible).split(",")))
    if not count:
        return
    backend = create(settings.backend)
    if backend.shares_devices() and visible != settings.visible_devices:  # It names a made-up card.
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        os.environ.update(
            {"CUDA_VISIBLE_DEVICES": own} if (own := settings.visible_devices) else {}
        )
    backend.load()
    devices = Devices(backend, backend.unbound(0), count, settings.card)
    translate(devices)
    print_freed_tensors_safely()
    record(log, devices, CollectiveRecorder(None, backend), joins=True)
    if backend.collectives == "gloo":
        log.before_a_pass.append(GroupCount().wait_for_the_others)
    if settings.triage:
        checker = import_module("shardcheck.triage.checker").Checker
        (checker := checker(backend, settings.triage, log.send)).start()
        log.before_a_report.append(checker.report)


def record(log: Log, devices: Devices, recorder: CollectiveRecorder, joins: bool) -> None:
    """Logs this process's use of the device and its collectives.

    A rank does so too, for its forks. It `joins` if its own groups are no part of a pool's.
    """
    rank = None if joins else os.getpid()

    def note_faults(check: Callable[[], None]) -> None:
        try:
            check()
        except Exception as error:
            log.send(DeviceFault(f"{type(error).__name__}: {error}"))

    def on_call(call: Call) -> None:
        if log.pid == os.getpid():
            note_faults(devices.backend.raise_faults)
        devices.refuse_what_is_lacking(call)

    def touch() -> None:
        if log.pid == os.getpid() and not devices.is_host:
            log.send(DeviceUsed())

    def finish() -> None:
        if devices.touched:
            note_faults(devices.backend.finish_phase)
        devices.touched = False

    def join(store: dist.Store, own: int, size: int) -> None:
        if os.getpid() != rank:
            recorder.forget()
            journal.open(log.descriptor, prefix=f"{os.getpid()} ")
            journal.patience = SILENT_THREADS
            log.has_reported = False
            log.send(Joined(name_of(store), own, size))

    def leave(original: Callable[..., Any], group: Any = None) -> Any:
        """Reports this process's end before its peers lose their connection to it.

        The verdict would otherwise blame one of them.
        """
        if group in (None, dist.group.WORLD) and log.pid == os.getpid():
            log.report(sys.exc_info()[1])
            log.has_reported = False
        return original(group)

    def meet(original: Callable[..., Any], host: str, port: int, *args: Any, **options: Any) -> Any:
        log.send(Blocked("init_process_group"))
        try:
            return original(host, log.settings.ports.get(str(port), port), *args, **options)
        finally:
            log.send(Blocked(""))

    recorder.on_call, devices.on_touch, log.lack_behind = on_call, touch, devices.lack_behind
    log.before_a_report.append(finish)
    os.register_at_fork(after_in_child=lambda: setattr(devices, "touched", False))
    c10d.before_default_groups(join)
    c10d.around_rendezvous(meet)
    for module in (dist, dist.distributed_c10d):
        patches.wrap(Reason.CHILDREN, module, "destroy_process_group", leave)
