"""The pages' examples run as they are written.

A Python block whose first line is a comment with a file's name is saved as that file. In a console
block each command is run, and the lines below it must be in its output, where `...` stands for any
text. A command must exit with 0, unless it ends in a comment such as `# exits with 1`.

Whole numbers must be the same as on the page. Others may be 1% off, as kernels differ by machine.
"""

import math
import re
import shlex
import shutil

import pytest
import torch

from paths import ROOT

BLOCK = re.compile(r"^```(python|console)\n(.*?)^```", re.MULTILINE | re.DOTALL)
NUMBER = r"(?:(?<!\w)-)?\d(?:,?\d)*(?:\.\d+)?(?:e[-+]\d+)?"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def is_printed(line, output):
    texts = (
        r"\s+".join(map(re.escape, re.split(r"\s+", text)))
        for text in re.split(NUMBER, line.strip())
    )
    pattern = f"({NUMBER})".join(texts).replace(r"\.\.\.", ".*")
    shown = re.findall(NUMBER, line)
    matches = re.finditer(rf"(?<![\d.,])(?={pattern})", output)
    return any(all(map(is_the_same, shown, match.groups())) for match in matches)


def is_the_same(shown, printed):
    a, b = (float(number.replace(",", "")) for number in (shown, printed))
    return math.isclose(a, b, rel_tol=0.01 if "." in shown else 0)


@pytest.mark.parametrize(
    ("printed", "matches"),
    [
        ("12 of 0.0174", True),
        ("12 of 1.741e-02", True),
        ("112 of 0.0174", False),
        ("12 of 0.018", False),
        ("12 of nan", False),
    ],
)
def test_the_numbers_on_a_page_are_checked(printed, matches):
    assert is_printed("12 of 0.0174, ... more", f"got {printed}, and 3 more") == matches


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
            status = int((re.findall(r"# exits with (\d)$", command) or [0])[0])
            assert shown and (run.status, missing) == (status, []), f"{command}\n{run.output}"


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.stem)
def test_each_link_leads_to_a_file_and_a_heading(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`(?!\])", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        anchors = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
        assert not anchor or anchor in anchors, f"{path}#{anchor}"
