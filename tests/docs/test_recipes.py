"""The recipes in the docs run as they are written."""

import re

from paths import ROOT

PAGE = ROOT / "docs" / "recipes.md"


def test_every_recipe_passes_and_says_what_it_left_out(project):
    source = "\n".join(re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL))
    project.write("test_recipes.py", source)

    run = project.pytest("--world-backends=cpu,sim")

    assert run.cases.pop("test_context_parallelism[cpu-ws2]").outcome == "skipped"
    run.assert_all_passed(2 * source.count("def test_") - 1)
    assert re.search(r"not compared in \d+ tests: the loss, because of `run`", run.output)
