"""docs/reference.md is true to the options and exit codes."""

import runpy
import shlex

import pytest

from paths import ROOT
from shardcheck import cli


def test_the_page_is_what_the_parsers_give():
    page = runpy.run_path(str(ROOT / "ci" / "reference.py"))["page"]()

    assert (ROOT / "docs" / "reference.md").read_text() == page, "run python ci/reference.py"


@pytest.mark.parametrize("name", cli.commands())
def test_each_command_states_its_exit_codes_and_takes_its_own_example(name):
    about, _, example = cli.commands()[name].__doc__.partition("\nexample:\n")
    parser, (_, command, *arguments) = cli.parser_for(name), shlex.split(example)

    _, rest = parser.parse_known_args(arguments)

    assert command == name and "Exits " in about and example.strip() in parser.format_help()
    assert rest == [] or name == "run"


@pytest.mark.parametrize(
    "arguments",
    [
        "report no.json",
        "draft no.json",
        "coverage no.json",
        "bench --baseline no.json",
        "check a.py",
    ],
)
def test_bad_input_exits_with_2(arguments, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    assert cli.main(arguments.split()) == 2
    assert capsys.readouterr().err.startswith("shardcheck: ")
