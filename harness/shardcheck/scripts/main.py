"""The life of a rank that runs a script: it is torchrun's worker, with our hooks.

It imports no torch, so that what a script sets before its own import takes effect.
"""

import os
import sys
import traceback
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from shardcheck.compat import python
from shardcheck.compat.imports import register_post_import_hook
from shardcheck.integrations import INTEGRATIONS
from shardcheck.protection import inside
from shardcheck.protocol.channel import Endpoints
from shardcheck.protocol.messages import MayExit, RankSpec, Report
from shardcheck.protocol.role import AUTOLOAD
from shardcheck.protocol.scripts import MayBeOurs, RunScript
from shardcheck.rank import process
from shardcheck.scripts import spawning
from shardcheck.scripts.reporter import Reporter
from shardcheck.verdict import stacks

_PARSERS = ("argparse", "click", "typer", "tyro", "fire", "jsonargparse")


def run_script(endpoints: Endpoints, spec: RankSpec, new_session: Callable[..., Any]) -> NoReturn:
    """`new_session` makes the command's `Session`, once the script has imported torch."""
    process.prepare(endpoints.stacks)
    request, reporter = endpoints.channel.expect(RunScript), Reporter(endpoints.channel)
    reporter.send(MayExit([0]))
    sessions: list[Any] = []

    def start(torch: ModuleType) -> None:
        os.environ.pop(AUTOLOAD, None)
        sessions.append(new_session(endpoints, spec, request, reporter))

    folder = os.getcwd() if request.is_module else Path(request.target).resolve().parent
    sys.path[0] = str(folder)
    call = request.spawned and spawning.prepare(request.spawned, spec.rank)
    os.environ[AUTOLOAD] = "0"  # The backend loads its vendor, and another's may be broken.
    inside.start()
    register_post_import_hook(start, "torch")
    left_at = ""
    try:
        call() if call else _run(request)
    except BaseException as error:
        if not (isinstance(error, SystemExit) and error.code in (0, None)):
            if any(session.may_be_ours(_cause_of(error)) for session in sessions):
                reporter.send(MayBeOurs())
            reporter.end(_report(_cause_of(error), sessions))
            sys.exit(1)
        left_at = stacks.describe(traceback.TracebackException.from_exception(error))[1]
    python.join_threads()
    python.run_exit_handlers()
    for session in sessions:
        session.finish()
    reporter.end(Report("passed", where=left_at))
    sys.exit(0)


def _run(request: RunScript) -> None:
    """Runs the script in a lasting `__main__`, from which exit handlers may still pickle."""
    sys.argv[:] = [request.target, *request.arguments]
    sys.modules["__main__"] = module = ModuleType("__main__")
    if request.is_module:
        return python.run_module_as_main(request.target)
    path = os.path.abspath(request.target)
    loader = SourceFileLoader("__main__", path)
    vars(module).update(__file__=path, __cached__=None, __loader__=loader)
    exec(loader.source_to_code(loader.get_data(path), path), vars(module))


def _cause_of(error: BaseException) -> BaseException:
    """Hydra and its like print a script's error and then exit, which would hide its line.

    A parser's exit stays, as it shows that the arguments were rejected.
    """
    is_for_an_error = isinstance(error, SystemExit) and error.code == 1
    return error.__context__ or error if is_for_an_error else error


def _report(error: BaseException, sessions: list[Any]) -> Report:
    summary = traceback.TracebackException.from_exception(error)
    message, where, text = stacks.describe(summary)
    innermost = summary.stack[-1].filename if summary.stack else ""
    if isinstance(error, SyntaxError):
        where = f"{error.filename}:{error.lineno}"
    lacks = (each.unsupported_reason(error, f"{message} {text}") for each in sessions)
    if lack := inside.our_part_in(error) or "".join(lacks):
        return Report("skipped", f"{lack}, at {where}", where, skips_all=True)
    modules = {*Path(innermost).with_suffix("").parts[-3:]} if innermost else set()
    has_exited = isinstance(error, SystemExit)
    if modules & {*(each.argument_parser for each in INTEGRATIONS), *_PARSERS * has_exited}:
        why = "" if has_exited else f": {message}"
        return Report("skipped", f"the script rejected its arguments{why}", skips_all=True)
    if not innermost and "No module named" in str(error):  # It is the one that -m names.
        return Report("skipped", str(error).rpartition(": ")[2], skips_all=True)
    if isinstance(error, ImportError) and inside.start():  # `watch` runs the real job.
        lack = f"an import fails in this environment, at {where}: {message}"
        return Report("skipped", lack, where, skips_all=True)
    hints = [hint for each in sessions for hint in each.hints(error, message)]
    return Report("failed", message, where, "\n".join([text, *hints]))
