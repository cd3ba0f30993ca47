"""The arguments with which a script's reference runs on a single rank."""

from pathlib import Path

import pytest

from shardcheck.launch.one_rank_arguments import for_one_rank


@pytest.mark.parametrize(
    ("typed", "converted"),
    [
        ("--tp 2 --lr 2", "--tp 1 --lr 2"),
        ("--tensor-model-parallel-size=4", "--tensor-model-parallel-size=1"),
        ("trainer.devices=4 +fabric.num_nodes=2", "trainer.devices=1 +fabric.num_nodes=1"),
        (
            "--parallelism.data_parallel_shard_degree 4",
            "--parallelism.data_parallel_shard_degree 1",
        ),
        ("--gpus 0,1,2,3", "--gpus 0"),
        ("devices=[4,5,6,7]", "devices=[4]"),
        ("--device-ids 0 1 2 3 --epochs 2", "--device-ids 0 --epochs 2"),
    ],
)
def test_a_number_of_ranks_becomes_one(typed, converted, tmp_path):
    result = for_one_rank(typed.split(), 4, tmp_path)

    assert result.arguments == converted.split()
    assert result.changes


@pytest.mark.parametrize(
    "typed",
    ["--tp 3", "--gpus 0,1", "--num-workers 4 --batch-size 4 4", "--device 2", "absent.json"],
)
def test_anything_else_is_left_as_it_is(typed, tmp_path):
    result = for_one_rank(typed.split(), 4, tmp_path)

    assert (result.arguments, result.changes) == (typed.split(), [])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", '{"tp_size": 2, "heads": 2}'),
        ("a.yaml", "\ufeff# caf\xe9\r\ndevices: 2\r\nheads: 2\r\n"),
        ("a.toml", "tensor_parallel_degree = 2\nheads = 2"),
    ],
)
def test_a_config_is_changed_in_a_copy_that_has_its_neighbours(name, text, tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / name).write_bytes(text.encode())
    (project / "base.yaml").write_text("base")

    [argument] = for_one_rank([f"--config={project / name}"], 2, tmp_path).arguments

    copy = Path(argument.removeprefix("--config="))
    assert copy.read_bytes().decode() == text.replace("2", "1", 1)
    assert copy.with_name("base.yaml").read_text() == "base"
    assert (project / name).read_bytes().decode() == text
