"""Check a model's parallel training with no test written.

Runs it under FSDP2 (plain, HSDP, mixed precision, checkpointed, offloaded and with accumulation),
DDP and tensor parallelism, and resumes it from a checkpoint. Compares each with the unsharded
model. Exits with 0 if all agree, 1 if one diverges, and 2 if one could not be checked.

example:
  shardcheck check my_package.models:build
"""

import argparse
import contextlib
import io
import json
import os
import re
import sys
from pathlib import Path
from typing import TextIO

import pytest

from shardcheck.cli.common import CommandError, add_world_arguments, world_options
from shardcheck.plugin.items import Notes, notes_of
from shardcheck.protocol.wording import first_line, table

_VARIANTS = Path(__file__).parents[1] / "check" / "variants.py"


def configure(parser: argparse.ArgumentParser) -> None:
    about = "package.module:factory, file.py:factory, or a Hugging Face name, config or model type"
    parser.add_argument("target", help=about)
    add_world_arguments(parser, "the numbers of ranks; default: 4")
    parser.add_argument(
        "--architecture",
        metavar="CLASS",
        help="a Hugging Face class, as in Qwen3ForSequenceClassification",
    )
    parser.add_argument(
        "-k",
        dest="keyword",
        metavar="WORDS",
        default="",
        help="run some variants, as in -k 'plain or hsdp'",
    )


def main(options: argparse.Namespace) -> int:
    if options.target.endswith(".py"):
        raise CommandError(
            f"{options.target} is a Python file. For a function in it that builds the model, run "
            f"`shardcheck check {options.target}:build`. For tests, run `pytest {options.target}`. "
            "For a training script, run `shardcheck compare` or `shardcheck watch`."
        )
    options.world_size = options.world_size or ["4"]
    sys.path.insert(0, os.getcwd())
    arguments = [
        str(_VARIANTS),
        *world_options(options),
        "-k",
        options.keyword,
        "--tb=short",
        "--capture=sys",
    ]
    arguments += [f"--config-file={os.devnull}", f"--rootdir={_VARIANTS.parent}", "--noconftest"]
    arguments += ["--import-mode=importlib", "-p", "no:cacheprovider", "-p", "no:randomly"]
    preloaded = ["torch.distributed.checkpoint.state_dict"]
    if ":" not in options.target:
        from shardcheck.integrations.transformers import MODEL_MODULES

        preloaded += MODEL_MODULES
    arguments += [f"--world-preload={','.join(preloaded)}"]
    progress = Progress(options, sys.stdout)
    with contextlib.redirect_stdout(io.StringIO()) as log:
        status = pytest.main(arguments, [progress])
    if progress.refusal:
        raise CommandError(progress.refusal)
    if status == pytest.ExitCode.USAGE_ERROR:
        return 2  # pytest has said why.
    if not progress.rows:
        raise CommandError(f"nothing was checked:\n{log.getvalue()[-2000:]}")
    for diagnosis, variants in progress.diagnoses.items():
        print(f"\n{', '.join(variants)}:\n{diagnosis}")
    print("", *table([["variant", "world", "result", "worst error", ""], *progress.rows]), sep="\n")
    for what, where in progress.remarks.items():
        print(what.replace(":", f" in {', '.join(where)}:", 1))
    outcomes = [row[2] for row in progress.rows]
    print(", ".join(f"{outcomes.count(outcome)} {outcome}" for outcome in dict.fromkeys(outcomes)))
    if "not checked" in outcomes and "FAILED" not in outcomes:
        return 2
    return int(status != 0 or "passed" not in outcomes)


class Progress:
    """A pytest plugin that examines the target first, and then prints a line for each variant."""

    def __init__(self, options: argparse.Namespace, out: TextIO) -> None:
        self._options, self._out = options, out
        self._total, self._outcome, self._note = 0, "passed", ""
        self.refusal = ""
        self.rows: list[list[str]] = []
        self.diagnoses: dict[str, list[str]] = {}
        self.remarks: dict[str, dict[str, None]] = {}

    @pytest.hookimpl(trylast=True)
    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        """The fork server has just started, and imports torch while we do."""
        if not isinstance(collector, pytest.Module):
            return
        from shardcheck.check import variants
        from shardcheck.check.default_inputs import CannotCheck
        from shardcheck.check.target import examine, examine_shrunk, find_factory, is_factory
        from shardcheck.integrations import huggingface_models

        target = self._options.target
        ranks = max(
            int(size) for size in ",".join(self._options.world_size).replace(",", " ").split()
        )
        try:
            if is_factory(target):
                order, parameters = target, examine(find_factory(target), ranks)
            else:
                order = huggingface_models.small_config(target, self._options.architecture)
                target, parameters = (
                    f"{order['architectures'][0]}, shrunk",
                    examine_shrunk(order, ranks),
                )
        except CannotCheck as error:
            self.refusal = str(error)
            pytest.exit("refused")
        os.environ[variants.ORDER] = json.dumps(order)
        print(f"checking {target}: {parameters:,} parameters", file=self._out, flush=True)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._total = len(session.items)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        variant, _, world = report.nodeid.rpartition("::test_")[2][:-1].partition("[")
        variant = variant.replace("_", " ")
        if report.failed:
            is_judged = "\nE   shardcheck.NotChecked: " not in report.longreprtext
            self._outcome = "FAILED" if is_judged else "not checked"
            self.diagnoses.setdefault(_diagnosis(report.longreprtext), []).append(variant)
        elif report.skipped and isinstance(report.longrepr, tuple):
            self._outcome, self._note = (
                "skipped",
                first_line(report.longrepr[2].removeprefix("Skipped: ")),
            )
        if report.when == "teardown":
            notes = notes_of(report) or Notes()
            error = notes.get("worst_error")
            for what in notes.get("remarks", []):
                self.remarks.setdefault(what, {})[variant] = None
            self.rows.append(
                [variant, world, self._outcome, "" if error is None else f"{error:.1e}", self._note]
            )
            line = f"[{len(self.rows)}/{self._total}] {variant} on {world}: {self._outcome}"
            print(line, file=self._out, flush=True)
            self._outcome, self._note = "passed", ""


def _diagnosis(report: str) -> str:
    """A `ParityError` says it all. Anything else needs its traceback."""
    report = report.rpartition("\nrerun: ")[0] or report
    *before, message = re.split("\nE   shardcheck.(?:ParityError|NotChecked): ", report, maxsplit=1)
    if not before:
        return report
    first, *rest = message.splitlines()
    return "\n".join([first, *(line[4:] for line in rest if line.startswith("E   "))])
