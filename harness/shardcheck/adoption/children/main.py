"""Follows a process, and those that it starts. It imports no torch, as a child may never do so."""

import atexit
import faulthandler
import multiprocessing.pool
import multiprocessing.queues
import multiprocessing.util
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from multiprocessing.process import BaseProcess
from typing import Any

from shardcheck.adoption.children.log import Log
from shardcheck.compat import patches, processes, python
from shardcheck.compat.imports import register_post_import_hook
from shardcheck.compat.patches import Reason
from shardcheck.protocol.channel import decode, encode
from shardcheck.protocol.children import SETTINGS, Blocked, ExitCodeRead, Started, TaskStarted
from shardcheck.protocol.messages import Exited
from shardcheck.protocol.role import AUTOLOAD, become_child

_wrap = partial(patches.wrap, Reason.CHILDREN)


def start() -> None:
    """Sets up a test's new child interpreter, before its program runs."""
    settings = decode(os.environ[SETTINGS])
    is_pythons_own = "multiprocessing.resource_tracker" in sys.orig_argv[-1]
    if is_pythons_own or not os.path.isdir(settings.folder):  # It may outlive the tests.
        return
    become_child()
    log, rank = Log(settings), os.environ.get("RANK", "")
    log.begin(Started(int(rank) if rank.isdecimal() else None, False))
    follow_children(log)

    def end() -> None:
        if log.pid == os.getpid() and (
            (error := vars(sys).get("last_value")) or not log.has_reported
        ):
            log.report(error)

    def load_device(torch: object) -> None:
        os.environ.pop(AUTOLOAD, None) if asked is None else os.environ.update({AUTOLOAD: asked})
        import_module("shardcheck.adoption.children.device").load(log)

    asked, os.environ[AUTOLOAD] = os.environ.get(AUTOLOAD), "0"  # The backend loads its vendor.
    atexit.register(end)
    register_post_import_hook(load_device, "torch")


def follow_children(log: Log) -> None:
    """A fork inherits these hooks, and a new interpreter installs its own."""
    _pass_settings_on(log)
    _report_ends(log)
    _report_tasks(log)


def with_settings(environment: Mapping[Any, Any], log: Log) -> dict[str, str]:
    variables = {os.fsdecode(name): os.fsdecode(value) for name, value in environment.items()}
    path = python.path_with_our_site(variables)
    return variables | {"PYTHONPATH": path, SETTINGS: encode(log.settings)}


def _pass_settings_on(log: Log) -> None:
    """Gives our settings to each child as it starts.

    They cannot stay in the environment, since tests may clear or compare that.
    """

    def exporting(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
        variables = with_settings(os.environ, log)
        for name in ("PYTHONPATH", SETTINGS):
            os.putenv(name, variables[name])
        return original(*args, **options)

    def environment(given: Mapping[Any, Any] | None) -> dict[str, str]:
        return with_settings(os.environ if given is None else given, log)

    patches.convert(Reason.CHILDREN, subprocess.Popen, "__init__", env=environment)
    _wrap(multiprocessing.util, "spawnv_passfds", exporting)
    _wrap(os, "system", exporting)


def _report_ends(log: Log) -> None:
    def begin(process: BaseProcess) -> None:
        log.begin(Started(processes.index_of(process), True))
        process.run = partial(run, process.run)  # type: ignore[method-assign]

    def run(original: Callable[[], None]) -> None:
        try:
            original()
        except BaseException as error:
            log.report(error)
            raise
        log.report(None)

    def exit_now(original: Callable[[int], None], status: int) -> None:
        if log.pid == os.getpid() and status and not log.has_reported:
            faulthandler.dump_traceback(log.stacks)
            log.send(Exited(f"exited with code {status}"))
        elif log.pid == os.getpid() and not log.has_reported:
            log.report(None)
        original(status)

    def exit_code(process: BaseProcess, read: Any = BaseProcess.exitcode) -> int | None:
        if code := read.fget(process):
            log.send(ExitCodeRead(process.pid or 0))
        return code

    processes.in_each_child(begin)
    _wrap(os, "_exit", exit_now)
    patches.replace(Reason.CHILDREN, BaseProcess, "exitcode", property(exit_code))


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _report_tasks(log: Log) -> None:
    """Between its tasks, a worker joins no collective."""

    def mapping(original: Callable[..., Any], chunk: Any) -> Any:
        results = original(chunk)
        if _is_main_thread():  # Not in a pool of threads.
            log.report(None)
        return results

    def get(original: Callable[..., Any], queue: Any, *args: Any, **options: Any) -> Any:
        if log.pid == os.getpid():
            found = original(queue, *args, **options)
            if log.has_reported:
                log.has_reported = False
                log.send(TaskStarted())
            return found
        if args or options or not _is_main_thread():
            return original(queue, *args, **options)
        log.send(Blocked("a queue"))
        try:
            return original(queue)
        finally:
            log.send(Blocked(""))

    processes.on_failed_task(log.report)
    for name in ("mapstar", "starmapstar"):
        _wrap(multiprocessing.pool, name, mapping)
    for queue in (multiprocessing.queues.Queue, multiprocessing.queues.SimpleQueue):
        _wrap(queue, "get", get)
