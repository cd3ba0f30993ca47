"""The pages' examples run as they are written.

A Python block whose first line is a comment with a file's name is saved as that file. In a console
block each command is run, and the lines below it must be in its output, where `...` stands for any
text, and a number for any other.
"""

import re
import shlex
import shutil

import pytest
import torch

from paths import ROOT

BLOCK = re.compile(r"^```(python|console)\n(.*?)^```", re.MULTILINE | re.DOTALL)
NUMBER = re.compile(r"((?<!\w)-)?\d(,?\d)*(\.\d+)?(e[-+]\d+)?")
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def is_printed(line, output):
    words = map(re.escape, NUMBER.sub("0", line).split())
    return bool(re.search(r"\s+".join(words).replace(r"\.\.\.", ".*"), NUMBER.sub("0", output)))


@pytest.mark.parametrize("number", ["7", "-0.0174", "3.5e-03", "-6.1e+14", "17,116,534"])
def test_a_number_on_a_page_stands_for_any_other_and_for_no_word(number):
    assert is_printed("got 0.0174, expected ...", f"got {number}, expected 1")
    assert is_printed(f"got {number}, expected ...", "got 0.0174, expected 1")
    assert not is_printed(f"got {number}, expected ...", "got nan, expected 1")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```console" in page.read_text()], ids=lambda page: page.stem
)
def test_each_command_prints_what_the_page_shows(project, page):
    if "PLANTED=" in page.read_text() and not hasattr(torch.library, "get_kernel"):
        pytest.skip("planting a fault needs torch.library.get_kernel")
    for folder in ("examples", "ci/triage"):
        shutil.copytree(ROOT / folder, project.folder / folder)
    for kind, text in BLOCK.findall(page.read_text()):
        if kind == "python" and (name := re.match(r"# (\S+\.py)\n", text)):
            project.write(name[1], text)
        for session in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:] if kind == "console" else ():
            command, *shown = session.splitlines()
            words = shlex.split(command, comments=True)
            variables = dict(
                words.pop(0).split("=") for word in list(words) if re.match(r"[A-Z]+=", word)
            )

            run = project.finish(project.start(*words, CUDA_VISIBLE_DEVICES="", **variables))

            missing = [line for line in shown if not is_printed(line, run.output)]
            assert shown and missing == [], f"{command}\n{run.output}"


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.stem)
def test_each_link_leads_to_a_file_and_a_heading(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`(?!\])", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        anchors = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
        assert not anchor or anchor in anchors, f"{path}#{anchor}"
