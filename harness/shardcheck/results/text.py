"""The matrix for a terminal, and as Markdown for a CI job's summary."""

import re
from collections import Counter

from shardcheck.protocol.capabilities import SHARING, is_shared
from shardcheck.protocol.wording import count, first_line, table
from shardcheck.results.causes import by_cause, flakiness
from shardcheck.results.files import BAD
from shardcheck.results.matrix import SHOWN, Matrix, label

Sections = dict[str, list[str]]
_MOST_LISTED = 50


def cell(outcomes: Counter[str]) -> str:
    if outcomes.keys() <= {"not run"}:
        return "not run"
    return ", ".join(f"{outcomes[outcome]} {outcome}" for outcome in SHOWN if outcomes[outcome])


def failures(matrix: Matrix) -> Sections:
    found = [
        f"{label(result)} on {column}: {first_line(result.reason)}"
        for column, result in matrix.results()
        if result.outcome in BAD
    ]
    return {"failures": found} if found else {}


def verdicts(matrix: Matrix) -> Sections:
    """Lists the verdicts of scripts that did not fail. A test has a report only if it did."""
    found = [
        f"{label(result)} on {column}: {first_line(result.detail)}"
        for column, result in matrix.results()
        if result.detail and result.outcome not in BAD
    ]
    return {"scripts": found} if found else {}


def diagnoses(matrix: Matrix) -> Sections:
    sections: Sections = {"changed outcome": matrix.changes(), "flaky": []}
    causes = [
        (len(group), f"{cause}: {count(len(group), 'test')} on {column}")
        for column, results in matrix.columns.items()
        for cause, group in by_cause(results.values()).items()
    ]
    for column, result in matrix.results():
        if result.flaky:
            sections["flaky"].append(f"{label(result)} on {column}: {flakiness(result)}")
    largest_first = [text for _, text in sorted(causes, key=lambda cause: -cause[0])]
    return {
        title: lines for title, lines in ({"causes": largest_first} | sections).items() if lines
    }


def warnings(matrix: Matrix) -> Sections:
    backends = sorted({column.backend for column in matrix.columns})
    lines = [f"{backend}: {SHARING}" for backend in backends if is_shared(backend)]
    lines += [f"{count(matrix.unfinished, 'run')} did not finish"] if matrix.unfinished else []
    return {"warnings": lines} if lines else {}


def _rows(matrix: Matrix) -> list[list[str]]:
    body = [[area, *map(cell, cells)] for area, cells in matrix.counts().items()]
    return [["area", *map(str, matrix.columns)], *body]


def _listed(lines: list[str]) -> list[str]:
    more = len(lines) - _MOST_LISTED
    return lines[:_MOST_LISTED] + ([f"and {more} more"] if more > 0 else [])


def terminal(matrix: Matrix, sections: Sections) -> str:
    lines = table(_rows(matrix))
    for title, entries in sections.items():
        lines += ["", f"{title} ({len(entries)}):", *(f"  {entry}" for entry in _listed(entries))]
    return "\n".join(re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", "?", line) for line in lines)


def markdown(matrix: Matrix, sections: Sections) -> str:
    head, *body = ([_literal(text) for text in row] for row in _rows(matrix))
    body = [[re.sub(r"\d+ (failed|error)\b", r"**\g<0>**", text) for text in row] for row in body]
    lines = ["## shardcheck", ""]
    lines += [f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *body)]
    for title, entries in sections.items():
        lines += ["", f"### {title.capitalize()} ({len(entries)})", ""]
        lines += [f"- {_literal(entry)}" for entry in _listed(entries)]
    return "\n".join(lines) + "\n"


def _literal(text: str) -> str:
    text = " ".join(text.split()).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"[\\`*_\[\]|#~$@!]", r"\\\g<0>", text)
