"""The docs list every patch that a rank has."""

import json
import re

import pytest
import torch

from documented_patches import ROWS
from shardcheck.compat import patches
from shardcheck.compat.patches import Reason


def unlisted(installed):
    """The docs give a target by its last parts, perhaps with a star for its end or start."""

    def is_listed(target, reason):
        patterns = (re.escape(each).replace(r"\*", r"\w*") for each in ROWS[reason])
        return any(re.search(rf"(^|\.){pattern}$", target) for pattern in patterns)

    return sorted({target for target, reason in installed if not is_listed(target, reason)})


def test_a_ranks_patches_are_listed(world):
    from shardcheck import check_parity

    def loss(model, batch):
        installed.update((target, reason.value) for target, reason in patches.installed())
        return model(batch).mean()

    def shard(model, mesh):
        return torch.nn.parallel.DistributedDataParallel(model)

    installed = set()
    given = lambda: torch.nn.Linear(2, 2), lambda _: torch.randn(2, 2), loss, shard
    check_parity(world, *given, global_batch=True)

    assert {Reason.ONE_PROCESS.value, Reason.WAITS.value} <= {reason for _, reason in installed}
    assert unlisted(installed) == []


@pytest.mark.parametrize("backend", ["cpu", "sim"])
def test_a_scripts_patches_are_listed(project, backend):
    project.write(
        "train.py",
        """
        import json, sys, torch
        from shardcheck.compat import patches
        listed = [(target, reason.value) for target, reason in patches.installed()]
        sys.exit(f"patched {json.dumps(listed)} in all")
        """,
    )
    run = project.command("compare", f"--backend={backend}", "--reference-size=1", "train.py")

    installed = json.loads(re.search(r"patched (\[.*\]) in all", run.output)[1])
    assert len(installed) > 50 and unlisted(installed) == []
