"""Tests in DeepSpeed's manner."""

import pytest
import torch
import torch.distributed as dist
from pooled import DistributedFixture, DistributedTest, as_fixture


class SavedByThree(DistributedFixture):
    world_size = 3

    def run(self, tmp_path):
        (tmp_path / f"{dist.get_rank()} of {dist.get_world_size()}").touch()


class Unsupported(DistributedFixture):
    world_size = 1

    def run(self):
        pytest.skip("not for this fixture")


unsupported = as_fixture(Unsupported)
saved_by_three = as_fixture(SavedByThree)


class TestPools(DistributedTest):
    world_size = [1, 2]

    @pytest.mark.parametrize("scale", [3])
    def test_sum(self, scale):
        dist.all_reduce(x := torch.tensor([scale]).cuda())
        assert x.item() == scale * dist.get_world_size()

    @pytest.mark.world_size(2)
    def test_resume(self, saved_by_three, tmp_path):
        assert dist.get_world_size() == 2
        assert sorted(path.name for path in tmp_path.iterdir()) == ["0 of 3", "1 of 3", "2 of 3"]

    @pytest.mark.world_size(2)
    def test_skip_in_a_smaller_fixture(self, unsupported):
        raise AssertionError

    @pytest.mark.world_size(2)
    def test_skip(self):
        pytest.skip("not here")

    @pytest.mark.world_size(2)
    def test_wrong(self):
        assert dist.get_rank() == 0  # differs
        dist.barrier()
