"""Hands what the ranks printed, logged, recorded and warned of to this process's pytest."""

import sys
import warnings
from pathlib import Path

import pytest

from shardcheck.plugin.items import PLAN
from shardcheck.protocol.messages import RecordedWarning
from shardcheck.verdict.phase import Phase


def forward(item: pytest.Item, when: str, phase: Phase, log_folders: list[Path]) -> None:
    warned: list[RecordedWarning] = []
    for rank, state in enumerate(phase.ranks):
        sections, log = list(state.output.items()), list(state.output.values())
        if report := state.report:
            if report.pytest_report:
                made = item.config.hook.pytest_report_from_serializable(
                    config=item.config, data=report.pytest_report
                )
                for title, text in made.sections:
                    sections.append(
                        (title.removeprefix("Captured ").removesuffix(f" {when}"), text)
                    )
                    log.append(text and f"{text}\n")
                properties = map(tuple, made.user_properties)
                item.user_properties += [p for p in properties if p not in item.user_properties]
            log.append(report.traceback and f"{report.traceback}\n")
            warned += [warning for warning in report.warnings if warning not in warned]
            if report.stops_session:
                item.session.shouldstop = f"rank {rank} called pytest.exit: {report.message}"
        for title, text in sections:
            item.add_report_section(when, f"{title} [rank {rank}]", text)
        for folder in log_folders if any(log) else ():
            _append_to_log(folder, item, rank, f"==== {item.nodeid} ({when})\n{''.join(log)}")
    for warning in warned:
        arguments = {"when": "runtest", "nodeid": item.nodeid, "location": None}
        item.ihook.pytest_warning_recorded.call_historic(
            kwargs={"warning_message": _rebuild(warning), **arguments}
        )


def _append_to_log(folder: Path, item: pytest.Item, rank: int, text: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    name = f"{item.stash[PLAN].world}-rank{rank}.log".replace(":", "-")
    with (folder / name).open("a", encoding="utf-8", errors="replace") as log:
        log.write(text)


def _rebuild(warning: RecordedWarning) -> warnings.WarningMessage:
    """Rebuilds a rank's warning, with its own class or the nearest that is loaded here.

    An import might touch a device.
    """
    classes = [_loaded(name) for name in warning.classes]
    category = next(filter(None, classes), Warning)
    text = warning.text
    if category is not classes[0]:
        text = f"{warning.classes[0].partition(':')[2]}: {text}"
    return warnings.WarningMessage(text, category, warning.filename, warning.lineno)


def _loaded(name: str) -> type[Warning] | None:
    module, _, attribute = name.partition(":")
    found = getattr(sys.modules.get(module), attribute, None)
    return found if isinstance(found, type) and issubclass(found, Warning) else None
