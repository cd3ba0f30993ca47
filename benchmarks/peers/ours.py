"""The same tests under shardcheck."""

import pytest
import work


@pytest.mark.world(size=work.RANKS)
@pytest.mark.parametrize("seed", range(work.CLASSES * work.TESTS))
def test_parity(world, seed):
    work.parity(world.rank, seed)
