import pytest

from shardcheck.dry_run.branches import depends_on_a_read


@pytest.mark.parametrize(
    ("source", "depends"),
    [
        ("assert loss.item() < 1", True),
        ("if loss.item() > 1:\n  raise Diverged", True),
        ("value = loss.item()\nif value > 1:\n  sys.exit(1)", True),
        ("dist.all_gather_object(names, name)\nassert len(set(names)) == size", True),
        ("print(rank, loss.item())\nif rank == 3:\n  raise OSError", False),
        ("value = loss.item()\nopen(path)", False),
    ],
)
def test_only_a_condition_that_takes_the_value_depends_on_it(tmp_path, source, depends):
    (path := tmp_path / "train.py").write_text(source)

    found = depends_on_a_read(f"{path}:{len(source.splitlines())}", [f"{path}:1"])

    assert found == (f"{path}:1" if depends else "")
