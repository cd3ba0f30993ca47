"""The registry of patches."""

import types

import pytest
import torch

from documented_patches import ROWS
from paths import ROOT
from shardcheck.compat import patches
from shardcheck.compat.patches import Reason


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
