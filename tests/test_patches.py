"""The registry of patches, and the list of them in the docs."""

import json
import re
import types
from pathlib import Path

import pytest
import torch

from shardcheck.compat import patches
from shardcheck.compat.patches import Reason

ROOT = Path(__file__).parents[1]
ROWS = {
    cells[1].strip(): set(re.findall(r"`([^`]+)`", cells[2]))
    for line in (ROOT / "docs" / "patches.md").read_text().splitlines()
    if len(cells := line.split("|")) == 4 and "`" in cells[2]
}


def unlisted(installed):
    """The docs give a target by its last parts, perhaps with a star for its end or start."""

    def is_listed(target, reason):
        patterns = (re.escape(each).replace(r"\*", r"\w*") for each in ROWS[reason])
        return any(re.search(rf"(^|\.){pattern}$", target) for pattern in patterns)

    return sorted({target for target, reason in installed if not is_listed(target, reason)})


@pytest.fixture
def module():
    module = types.ModuleType("subject")
    module.add = lambda a, b=1: a + b
    return module


def test_layers_share_one_wrapper_and_go_in_any_order(module):
    original = module.add
    doubling = patches.wrap(Reason.DATA, module, "add", lambda add, *args: 2 * add(*args))
    imported = module.add
    shifting = patches.convert(Reason.RANDOM, module, "add", b=lambda b: b + 10)

    assert module.add is imported and imported(1) == 24
    assert [r for t, r in patches.installed() if t == "subject.add"] == [Reason.DATA, Reason.RANDOM]
    doubling.close()
    assert module.add(1) == 12
    shifting.close()
    assert module.add is original and "subject.add" not in dict(patches.installed())


def test_an_inherited_method_is_not_left_on_the_class():
    with patches.wrap(Reason.DATA, torch.Tensor, "add", lambda add, x, y: add(x, y) * 2):
        assert torch.ones(1).add(1) == 4

    assert "add" not in vars(torch.Tensor) and torch.ones(1).add(1) == 2


def test_a_wrapped_builtin_is_found_in_torchs_tables():
    table = {torch.randn: "found"}
    with patches.wrap(Reason.RANDOM, torch, "randn", lambda randn, *size: randn(*size) * 0):
        assert table[torch.randn] == "found" and not torch.randn(2).any()


def test_the_docs_have_each_reason_and_name_only_what_the_source_does():
    source = "".join(path.read_text() for path in (ROOT / "harness").rglob("*.py"))
    words = {name.split(".")[-1].strip("*") for names in ROWS.values() for name in names}

    assert set(ROWS) == {reason.value for reason in Reason}
    assert [word for word in words if word not in source] == []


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
