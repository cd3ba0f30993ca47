"""A stand-in for DeepSpeed's harness: the names that adoption knows it by, and no processes."""

import inspect
import os

import pytest
import torch.distributed as dist


class Launched:
    world_size = 2

    def __call__(self, request):
        self.body = getattr(self, "run" if self.is_dist_fixture else request.function.__name__)
        names = inspect.signature(self.body).parameters
        self.arguments = {name: request.getfixturevalue(name) for name in names}
        mark = None if self.is_dist_fixture else request.node.get_closest_marker("world_size")
        self._launch_with_file_store(request, mark.args[0] if mark else self.world_size)

    def _launch_with_file_store(self, request, world_size):
        raise AssertionError("its own processes were started")

    def _dist_run(self, local_rank, num_procs, master_port, init_method):
        os.environ["LOCAL_RANK"] = str(local_rank)
        dist.init_process_group("nccl", init_method, rank=local_rank, world_size=num_procs)
        try:
            self.body(**self.arguments)
        except pytest.skip.Exception as skip:
            return skip.msg
        return ""


class DistributedTest(Launched):
    is_dist_test, is_dist_fixture = True, False


class DistributedFixture(Launched):
    is_dist_fixture = True


def pytest_configure(config):
    config.addinivalue_line("markers", "world_size: the number of processes")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item):
    if getattr(item.cls, "is_dist_test", False):
        item.cls()(item._request)
        item.runtest = lambda: None


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef, request):
    if launched := getattr(fixturedef.func, "launched", None):
        launched()(request)


def as_fixture(cls):
    """pytest 8.4 stopped taking a class for a fixture, so a function carries its attributes."""

    def function():
        pass

    function.launched = cls
    for name in ("is_dist_fixture", "world_size", "__mro__"):
        setattr(function, name, getattr(cls, name))
    return pytest.fixture(function)
