"""Applies expectations files to the collected tests."""

from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path

import pytest

from shardcheck.backend.registry import base_name, declared
from shardcheck.plugin.items import PLAN, SUITES
from shardcheck.plugin.runtime import Collected, Runtime
from shardcheck.results.expectations import Expectation, load


def apply_expectations(runtime: Runtime, collected: Collected, items: list[pytest.Item]) -> None:
    ids = {item: item.stash[PLAN].id for item in items}
    suites = next((p for item in items for p in item.path.parents if p.name == SUITES), None)
    given = [entry for path in runtime.options.expectations for entry in load(path)]
    if suites and (suites / "expectations.toml").exists():
        given += load(suites / "expectations.toml")
    matched: dict[Expectation, bool] = {}
    for info in collected.backends:
        shipped = load(Path(info.expectations)) if info.expectations and suites else []
        own = [item for item in items if item.stash[PLAN].world.backend == info.name]
        for entry in (*shipped, *given):
            if entry.applies(info.name, info.versions["torch"]):
                named = [item for item in own if entry.names(ids[item])]
                matched[entry] = matched.get(entry, False) or bool(named)
                for item in named:
                    _apply(entry, item)

    known = {*map(str.lower, declared()), *(name.lower() for name in collected.found)}
    misspelt = [
        f"{entry.origin} names the backend {name!r}, so it never applies; did you mean {near[0]!r}?"
        for entry in given
        for name in map(base_name, entry.backends)
        if name not in known and (near := get_close_matches(name, known, n=1, cutoff=0.7))
    ]
    files = {test_id.partition("::")[0] for test_id in ids.values()}
    unmatched = [entry for entry, found in matched.items() if not found]
    stale = _stale(unmatched, files, suites or runtime.config.rootpath, runtime.config)
    collected.stale = [*dict.fromkeys(misspelt), *(f"{entry} matches no test" for entry in stale)]


def _apply(entry: Expectation, item: pytest.Item) -> None:
    plan = item.stash[PLAN]
    if entry.sizes and plan.world.size not in entry.sizes:
        return
    plan.expectations[str(entry)] = "cause" if entry.cause else entry.kind
    if entry.cause or entry.kind == "flaky":
        plan.allowances.append(entry)
    elif entry.kind == "tolerance":
        plan.tolerance = entry.factor
    elif entry.kind == "skip":
        item.add_marker(pytest.mark.skip(reason=entry.reason))
    else:
        item.add_marker(pytest.mark.xfail(reason=entry.reason, strict=True), append=False)


def _stale(
    unmatched: list[Expectation], collected: set[str], root: Path, config: pytest.Config
) -> list[Expectation]:
    """Less those that may name tests that exist, but that this run was not asked to collect."""
    picks_tests = any("::" in argument for argument in config.args) or config.getoption("lf", False)
    if picks_tests or not unmatched:
        return []
    missing = {path.relative_to(root).as_posix() for path in root.rglob("test_*.py")} - collected
    asked = [(config.invocation_params.dir / argument).resolve() for argument in config.args]
    unasked = [name for name in missing if not any(map((root / name).is_relative_to, asked))]

    def was_left_out(entry: Expectation) -> bool:
        in_file = replace(entry, pattern=entry.pattern.partition("::")[0])
        # A `*` may stand for the rest of a file's name and part of a test's.
        start, star, _ = in_file.pattern.partition("*")
        from_star = replace(entry, pattern=start + star)
        return any(map(in_file.names, missing)) or any(map(from_star.names, unasked))

    return [entry for entry in unmatched if not was_left_out(entry)]
