"""Tests with a fault each. PyTorch's harness passes or hangs in most of them."""

import os
import sys
import unittest

import pytest
import torch
import torch.distributed as dist
from bases import TwoRanks, total
from torch.testing._internal import common_distributed as distributed
from torch.testing._internal.common_fsdp import MLP

Continuous = getattr(distributed, "MultiProcContinuousTest", None) or (
    distributed.MultiProcContinousTest
)
registry = []


class Processes(TwoRanks):
    def setUp(self):
        super().setUp()
        self.special_return_code_checks = {self.test_no_exit.__wrapped__: 7}

    def test_assertion(self):
        self.join()
        self.assertEqual(self.rank, 0)  # differs
        dist.barrier()

    def test_crash(self):
        if self.rank == 1:
            os.abort()  # crashes

    def test_nothing_raised(self):
        with pytest.raises(ZeroDivisionError):  # is not raised
            _ = 1 / self.rank

    def test_exit(self):
        sys.exit(3 * self.rank)  # exits

    @distributed.skip_if_lt_x_gpu(2)
    def test_no_exit(self):
        pass

    def test_mismatch(self):
        self.join()
        dist.all_reduce(torch.ones(self.rank + 1, device="cuda"))  # mismatches

    def test_deadlock(self):
        self.join()
        dist.recv(torch.ones(1, device="cuda"), 1 - self.rank)  # never arrives

    def test_race(self):
        x, side = torch.ones(4, device="cuda"), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x.add_(1)  # races
        x.mul(x)

    @unittest.expectedFailure
    def test_mended(self):
        pass

    def test_state_1_leaks(self):
        registry.append(self.rank)

    def test_helper_1_is_patched(self):
        MLP.patched = True

    def test_helper_2_is_clean(self):
        self.assertFalse(hasattr(MLP, "patched"))

    def test_memory_is_left(self):
        sys.kept_by_a_library = torch.ones(2**19, device="cuda")

    def test_inductor(self):
        torch.compile(torch.sin)(torch.ones(1).cuda())

    def test_state_2_is_clean(self):
        self.assertEqual(registry, [])


class Lasting(Continuous):
    world_size = 2

    def test_1_breaks_the_group(self):
        self.assertEqual(self.rank, 0)  # breaks it
        total(1)

    def test_2_has_a_new_one(self):
        self.assertEqual(total(1), 2)


class Threaded(distributed.MultiThreadedTestCase):
    world_size = 2

    def setUp(self):
        super().setUp()
        self._spawn_threads()

    def test_nothing_raised_in_a_thread(self):
        with pytest.raises(ZeroDivisionError):  # in a thread
            _ = 1 / self.rank

    def test_lone_thread(self):
        if self.rank == 1:
            total(1)  # alone
