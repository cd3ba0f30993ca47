"""pytest's own process loads each conftest file too. One that expects torchrun gets a world of one.

That world is on the host, and no test runs in it.
"""

import os
from pathlib import Path

from shardcheck.adoption.under_torchrun import expects_torchrun_to_load
from shardcheck.compat.imports import register_post_import_hook

_VARIABLES = {
    **dict.fromkeys(("RANK", "LOCAL_RANK", "GROUP_RANK", "MASTER_PORT"), "0"),
    **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), "1"),
    "MASTER_ADDR": "127.0.0.1",
}
lent: set[str] = set()
"""The variables that were set for that. Ranks do not inherit them."""


def prepare_for(folder: Path, root: Path) -> None:
    """Prepares for loading the conftest files of this folder and of those above it."""
    if lent or "TORCHELASTIC_RUN_ID" in os.environ:
        return
    files = (
        each / "conftest.py" for each in (folder, *folder.parents) if each.is_relative_to(root)
    )
    if any(file.is_file() and expects_torchrun_to_load(file, root) for file in files):
        lent.update(_VARIABLES.keys() - os.environ.keys())
        os.environ.update({name: _VARIABLES[name] for name in lent})
        register_post_import_hook(_translate_to_the_host, "torch")


def _translate_to_the_host(torch: object) -> None:
    from shardcheck.backend.registry import create
    from shardcheck.translation import Devices, translate

    backend = create("cpu")
    translate(Devices(backend, backend.bind(0), 1, "H100"))
