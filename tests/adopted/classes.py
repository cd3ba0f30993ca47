"""Each of PyTorch's classes, used rightly. A test's name starts with its outcome."""

import os
import sys
import time
import unittest
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from bases import TwoRanks, total
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.testing._internal import common_distributed as distributed
from torch.testing._internal import common_utils as utils
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_fsdp import FSDPTest, get_devtype
from torch.testing._internal.distributed._shard import sharded_tensor
from torch.testing._internal.distributed._tensor.common_dtensor import DTensorTestBase, with_comms

Continuous = getattr(distributed, "MultiProcContinuousTest", None) or (
    distributed.MultiProcContinousTest
)
DEVICE = torch.zeros(1, device="cuda").device.type


def log(*words):
    with Path(__file__).with_name(f"{DEVICE}.log").open("a") as file:
        print(*words, file=file)


@utils.instantiate_parametrized_tests
class Processes(TwoRanks):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        log("setUpClass")

    def setUp(self):
        os.environ["SET_BY_THE_PARENT"] = self._testMethodName
        self.addCleanup(os.environ.pop, "SET_BY_THE_PARENT")
        super().setUp()

    def tearDown(self):
        super().tearDown()
        log("tearDown", self._testMethodName, self.rank)

    @distributed.requires_nccl()
    @distributed.skip_if_lt_x_gpu(2)
    @utils.parametrize("scale", [1, 5])
    def test_passed_sum(self, scale):
        self.assertFalse(dist.is_initialized())
        self.join()
        log("pid", os.getpid())
        if DEVICE == "sim":
            self.assertLess(torch.cuda.max_memory_allocated(), 2**20)
            torch.empty(2**20, device="cuda")  # The next test starts without this peak.
        self.assertEqual(total(scale * (self.rank + 1)), 3 * scale)
        self.assertEqual(os.environ["SET_BY_THE_PARENT"], self._testMethodName)

    def test_passed_though_one_rank_returns_first(self):
        """Its process would take longer than this to exit, and to close its connections."""
        self.join()
        total(1)
        if self.rank == 0:
            weakref.finalize(dist.group.WORLD, log, "closed")
        else:
            time.sleep(0.3)
            self.assertNotIn("closed", Path(__file__).with_name(f"{DEVICE}.log").read_text())

    def test_passed_with_gloo_on_the_host(self):
        self.join("gloo")
        self.assertEqual((total(1, "cpu"), dist.get_backend()), (2, "gloo"))

    @distributed.skip_if_lt_x_gpu(8)
    def test_skipped_for_want_of_devices(self):
        raise AssertionError

    @unittest.skip("not today")
    def test_skipped_by_a_decorator(self):
        raise AssertionError

    def test_skipped_in_its_body(self):
        self.skipTest("not here")

    def test_skipped_with_no_counterpart(self):
        self.join()
        if self.rank == 1:
            torch.cuda.CUDAGraph()
        total(1)

    @unittest.expectedFailure
    def test_xfailed_on_one_rank(self):
        self.assertEqual(self.rank, 0)


class ExitCodes(TwoRanks):
    def setUp(self):
        super().setUp()
        self.special_return_code_checks = {self.test_passed_with_its_code.__wrapped__: 7}
        self.skip_return_code_checks = [self.test_passed_with_any_code.__wrapped__]

    @distributed.requires_gloo()
    @distributed.skip_if_lt_x_gpu(2)
    def test_passed_with_its_code(self):
        sys.exit(7)

    @distributed.skip_if_lt_x_gpu(2)
    def test_passed_with_any_code(self):
        os._exit(3 + self.rank)


class Talkative(TwoRanks):
    def _spawn_processes(self):
        self._start_processes(lambda **arguments: None)

    def test_skipped_as_its_parent_has_a_part(self):
        raise AssertionError


class Sharded(FSDPTest):
    world_size = 2

    @distributed.skip_if_lt_x_gpu(2)
    def test_passed_subtests(self):
        self.run_subtests({"rows": [4, 6]}, self.check)

    def check(self, rows):
        sums = MixedPrecisionPolicy(reduce_dtype=torch.float16)  # gloo has no AVG before 2.9.
        model = fully_shard(torch.nn.Linear(3, rows).to(get_devtype()), mp_policy=sums)
        model(torch.ones(2, 3, device="cuda")).sum().backward()
        self.assertEqual(model.bias.grad.to_local().tolist(), [2.0] * (rows // 2))
        self.assertEqual(model.bias.device.type, DEVICE)
        log("subtest", rows)


class Tensors(DTensorTestBase):
    world_size = 2

    @with_comms
    def test_passed_on_a_mesh(self):
        x = distribute_tensor(torch.arange(4.0), self.build_device_mesh(), [Shard(0)])
        self.assertEqual((x.to_local().numel(), x.device.type), (2, DEVICE))


class ShardedTensors(sharded_tensor.ShardedTensorTestBase):
    world_size = 2

    @sharded_tensor.with_comms
    def test_passed_in_a_sharded_tensors_group(self):
        self.assertEqual(total(2), 4)


class Created(distributed.DistributedTestBase):
    world_size = 2

    def test_passed_for_each_device(self, device):
        self.create_pg(device)
        self.assertEqual((total(1, device), torch.device(device).type), (2, DEVICE))


instantiate_device_type_tests(Created, globals(), only_for=("cuda", "hpu"))


class Lasting(Continuous):
    world_size = 2

    @classmethod
    def backend_str(cls):
        return "nccl"

    def check(self):
        self.assertEqual(total(self.rank), 1)
        log("group", self.rank, id(dist.group.WORLD))

    def test_passed_in_a_new_group(self):
        self.check()

    def test_passed_in_the_same_group(self):
        self.check()


class Threaded(distributed.MultiThreadedTestCase):
    world_size = 3

    def setUp(self):
        super().setUp()
        self._spawn_threads()

    def test_passed_on_threads(self):
        self.assertEqual(total(self.rank), 3)

    def test_skipped_on_threads(self):
        self.skipTest("not here")


class Alone(utils.TestCase):
    @unittest.skipIf(not torch.cuda.is_available(), "needs CUDA")
    def test_passed_in_one_process(self):
        self.assertEqual(torch.ones(1).cuda().device.type, DEVICE)

    @pytest.mark.skipif(torch.cuda.device_count() != 4, reason="evaluated where the devices are")
    def test_passed_by_a_marks_condition(self):
        self.assertTrue(torch.ones(1).cuda().is_cuda)


def test_passed_as_an_ordinary_test():
    assert not dist.is_initialized()
