"""The text of the header and of the summary."""

from collections import Counter
from importlib.metadata import version

from shardcheck.plugin.runtime import Collected
from shardcheck.protocol.capabilities import SHARING, is_shared
from shardcheck.protocol.messages import BackendInfo
from shardcheck.protocol.wording import count, first_line, table
from shardcheck.results.causes import by_cause, flakiness
from shardcheck.results.files import OUTCOMES, Result
from shardcheck.results.matrix import label

_MOST_CAUSES, _MOST_TESTS = 20, 30


def describe(info: BackendInfo) -> str:
    if info.problem:
        return f"unavailable: {info.problem}"
    if not info.device_name:
        return f"simulated; runs when named, as in --world-backends auto,{info.name}"
    devices = count(info.devices, "device") if info.devices else "any number of ranks"
    versions = ", ".join(f"{name} {number}" for name, number in info.versions.items())
    text = f"{devices} ({info.device_name}) over {info.collectives}; {versions}"
    if "reduce_avg" in info.lacks:
        text += "; no AVG, so gradients are reduced by sum"
    if is_shared(info.name):
        text += f"; {SHARING}"
    return text


def header(collected: Collected) -> list[str]:
    rows = [[f"  {info.name}", first_line(describe(info))] for info in collected.found.values()]
    return [f"shardcheck {version('shardcheck')}, backends:", *table(rows)]


def summary(
    collected: Collected,
    results: list[Result],
    leaks: dict[str, list[str]],
    stale: list[str],
    lists_all: bool,
) -> list[str]:
    lines = []
    if results:
        counts = Counter((result.backend, result.outcome) for result in results)
        seen = {outcome for _, outcome in counts} | {"passed", "failed", "skipped"}
        outcomes = [outcome for outcome in OUTCOMES if outcome in seen]
        rows = [[name, *(str(counts[name, o]) for o in outcomes)] for name in collected.chosen]
        lines += table([["backend", *outcomes], *rows])
    skips = Counter((r.backend, r.reason) for r in results if r.outcome == "skipped")
    for (backend, reason), number in sorted(skips.items(), key=lambda s: (s[0][0], -s[1])):
        lines.append(f"{backend} skipped {number}: {first_line(reason)}")
    lines += collected.skipped_files
    lines += [f"{name}: {SHARING}" for name in {r.backend for r in results} if is_shared(name)]
    lines += [
        f"{info.name} is {describe(info)}" for info in collected.found.values() if info.broken
    ]
    for backend in collected.chosen:
        if on_host := [r for r in results if r.backend == backend and r.passed_on_host]:
            lines.append(f"{backend} passed {len(on_host)} that never touched the device:")
            lines += named([label(result) for result in on_host], lists_all)
    for test, what in leaks.items():
        listed = ", ".join([*what[:5], "..."] if len(what) > 5 else what)
        lines.append(f"LEAK: {test} {listed}; its ranks were replaced")
    return lines + [f"STALE: {entry}" for entry in stale]


def named(tests: list[str], lists_all: bool) -> list[str]:
    shown = tests if lists_all else tests[:_MOST_TESTS]
    rest = [f"  and {len(tests) - len(shown)} more; -v names them"] if shown != tests else []
    return [f"  {test}" for test in shown] + rest


def causes(results: list[Result], reproductions: dict[tuple[str, str], str]) -> list[str]:
    lines = [f"FLAKY: {label(r)} on {r.backend}: {flakiness(r)}" for r in results if r.flaky]
    for backend in dict.fromkeys(result.backend for result in results):
        groups = by_cause(r for r in results if r.backend == backend and r.size)
        if any(len(group) > 1 or group[0].cause for group in groups.values()):
            lines.append(f"{backend} failed, by cause:")
            for cause, group in list(groups.items())[:_MOST_CAUSES]:
                lines.append(f"  {cause}: {count(len(group), 'test')}")
                lines += [f"  {line}"] if (line := reproductions.get((backend, cause))) else []
            if len(groups) > _MOST_CAUSES:
                lines.append(f"  and {count(len(groups) - _MOST_CAUSES, 'more cause')}")
    return lines


def remarks(tests_by_remark: dict[str, list[str]]) -> list[str]:
    """Puts into each remark, of the form `heading: text`, the tests that it is about."""
    return [
        remark.replace(":", f" in {tests[0] if len(tests) == 1 else count(len(tests), 'test')}:", 1)
        for remark, tests in sorted(tests_by_remark.items())
    ]
