"""What a rank of a comparison is told."""

from dataclasses import dataclass

from shardcheck.protocol.scripts import RunScript

RANK_MODULE = "shardcheck.compare.rank"


@dataclass
class Observe(RunScript):
    """A reference saves its steps in `folder`. Any other run is measured against them."""

    folder: str = ""
    is_reference: bool = False
    jitter: float = 0.0
    """Disturbs activations by this share, to see how far rounding can move the results."""
