"""Whether the ranks, between them, read each sample of an epoch once. It only warns."""

from collections import Counter
from collections.abc import Iterator

from shardcheck.protocol.scripts import Epoch


class EpochCheck:
    """Samplers pad or drop a last batch, and so many samples are let pass."""

    def __init__(self, size: int) -> None:
        self._size, self._pending = size, dict[tuple[str, int], dict[int, Epoch]]()

    def take(self, rank: int, epoch: Epoch) -> Iterator[str]:
        ranks = self._pending.setdefault((epoch.where, epoch.length), {})
        ranks[rank] = epoch
        if len(ranks) < self._size:
            return
        # Ranks that read the same in the same order are peers, or a fault that is found elsewhere.
        shares = list({tuple(each.indices): each for each in ranks.values()}.values())
        slack, of = (
            len(shares) * epoch.batch_size,
            f"of the {epoch.length} samples of the loader at {epoch.where}",
        )
        reads = Counter(
            key for each in shares for key in zip(each.indices, each.digests, strict=True)
        )
        is_drawn = any(len({*each.indices}) < len(each.indices) - len(shares) for each in shares)
        if not is_drawn and (twice := sum(n > 1 for n in reads.values())) >= slack:
            yield f"in one epoch, {twice} {of} are read twice or more, by different ranks"
        never = epoch.length - len({index for index, _ in reads})
        if epoch.is_shared_out and never >= slack:
            yield f"in one epoch, {never} {of} are never read by any rank"
