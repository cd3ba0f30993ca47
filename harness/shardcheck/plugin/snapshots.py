"""Under EXPECTTEST_ACCEPT, rewrite each snapshot once, after every test has said what it saw."""

import pytest

from shardcheck.plugin.items import notes_of


class Snapshots:
    """Gathers what the ranks saw at each `assert_expected_inline`."""

    def __init__(self, errors: list[str]) -> None:
        self._seen: dict[tuple[str, int], dict[str, str]] = {}
        self._old: dict[tuple[str, int], str] = {}
        self._errors = errors

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for path, line, actual, expected in (notes_of(report) or {}).get("snapshots", ()):
            self._seen.setdefault((path, line), {}).setdefault(actual, report.nodeid)
            self._old[path, line] = expected

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        if not self._seen:
            return
        import expecttest

        # From the bottom up, so that no rewrite moves a line that is still to come.
        for place, values in sorted(self._seen.items(), reverse=True):
            position = expecttest.PositionInfo(*place)
            try:
                if len(values) > 1:
                    raise AssertionError(f"{' and '.join(values.values())} disagree")
                [actual] = values
                if actual != self._old[place]:
                    expecttest.assert_expected_inline(actual, self._old[place], pos=position)
                    expecttest.EDIT_HISTORY.state[position.filename] = []
            except AssertionError as error:
                self._errors.append(f"the snapshot at {position} was not rewritten: {error}")
