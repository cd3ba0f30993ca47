from collections.abc import Iterator

import pytest

import shardcheck

pytest.register_assert_rewrite("shardcheck_suites.support")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "smoke: a quick first check of a new device")
    config.addinivalue_line("markers", "slow: generates and compiles code")
    config.addinivalue_line("markers", "large: large buffers, and long runs")
    config.addinivalue_line("filterwarnings", "ignore:FSDP2-wrapped module .* returned a view")


@pytest.fixture(autouse=True)
def _reduce_as_the_library_can(request: pytest.FixtureRequest) -> Iterator[None]:
    """Where there is no AVG, every test but those about reduce ops forces sum reduction."""
    if not shardcheck.on_rank() or "default_reduction" in request.fixturenames:
        yield
        return
    from shardcheck_suites.support.internals import forcing_sum_reduction

    with forcing_sum_reduction(not request.getfixturevalue("world").backend.has("reduce_avg")):
        yield


@pytest.fixture(autouse=True)
def _full_precision() -> None:
    """NVIDIA's containers turn TF32 on, whose errors of 0.1% would fail exact comparisons."""
    if shardcheck.on_rank():
        import torch

        torch.set_float32_matmul_precision("highest")
        torch.backends.cudnn.allow_tf32 = False


@pytest.fixture
def default_reduction() -> None:
    """Leave FSDP2's choice of reduce op alone."""
