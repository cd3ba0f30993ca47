"""The table in docs/patches.md: the targets that it lists under each reason."""

import re

from paths import ROOT

ROWS = {
    cells[1].strip(): set(re.findall(r"`([^`]+)`", cells[2]))
    for line in (ROOT / "docs" / "patches.md").read_text().splitlines()
    if len(cells := line.split("|")) == 4 and "`" in cells[2]
}
