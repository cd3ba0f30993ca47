"""The matrix as one HTML page that needs nothing else."""

import json
from importlib.resources import files

from shardcheck.results.matrix import SHOWN, Matrix
from shardcheck.results.text import Sections


def page(matrix: Matrix, sections: Sections) -> str:
    texts: dict[str, int] = {"": 0}  # Thousands of tests share a reason, so each is stored once.
    columns = []
    for column, results in matrix.columns.items():
        notes, errors = {}, {}
        for index, test in enumerate(matrix.tests):
            if result := results.get(test):
                reason = "; ".join(filter(None, [result.cause, result.reason]))
                if reason or result.detail:
                    notes[index] = [
                        texts.setdefault(t, len(texts)) for t in (reason, result.detail)
                    ]
                if result.worst_error:
                    errors[index] = f"{result.worst_error:.1e}"
        outcomes = "".join(str(SHOWN.index(matrix.outcome(column, test))) for test in matrix.tests)
        hardware = ", ".join(sorted(filter(None, matrix.hardware[column])))
        columns.append(
            {
                **column._asdict(),
                "hardware": hardware,
                "outcomes": outcomes,
                "notes": notes,
                "errors": errors,
            }
        )
    data = {
        "outcomes": SHOWN,
        "tests": [[test_id, size, matrix.area_of(test_id)] for test_id, size in matrix.tests],
        "columns": columns,
        "texts": list(texts),
        "sections": sections,
        "errors": list(map(vars, matrix.errors)),
        "memory": list(map(vars, matrix.memory)),
        "timings": [vars(each) | {"latency": each.latency} for each in matrix.timings],
    }
    template, plot = (
        files(__package__).joinpath(name).read_text(encoding="utf-8")
        for name in ("page.html", "plot.js")
    )
    template = template.replace("{{plot}}", plot)
    # With no "<" in it, no test's text can end the script element.
    return template.replace(
        "{{data}}", json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    )
