"""The pages' examples run as they are written.

A Python block whose first line is a comment with a file's name is saved as that file. In a console
block each command is run, and the lines below it must be in its output, where `...` stands for any
text, and a number for any other.
"""

import re
import shlex
import shutil

import pytest

from paths import ROOT

BLOCK = re.compile(r"^```(python|console)\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def pattern_of(line):
    pattern = r"\s+".join(map(re.escape, line.split())).replace(r"\.\.\.", ".*")
    return re.sub(r"\d(\d|,\d|\\\.\d)*", r"[\\d.,]+", pattern)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```console" in page.read_text()], ids=lambda page: page.stem
)
def test_each_command_prints_what_the_page_shows(project, page):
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

            missing = [line for line in shown if not re.search(pattern_of(line), run.output)]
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
