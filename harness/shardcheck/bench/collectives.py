"""The collectives, and their bytes and bus bandwidth as nccl-tests defines those."""

WHOLE = ("all_reduce", "reduce", "broadcast", "send_recv")
IN_PIECES = ("all_gather", "reduce_scatter", "all_to_all", "gather", "scatter")
"""The collectives whose largest buffer has a piece for each rank."""
COLLECTIVES = (*WHOLE, *IN_PIECES)
_ALIGNMENT = 16
SETTINGS = "SHARDCHECK_BENCH"
"""The variable in which the command gives the ranks its options."""


def pieces(collective: str, ranks: int) -> int:
    return ranks if collective in IN_PIECES else 1


def elements(collective: str, length: int, ranks: int, itemsize: int) -> int:
    """Returns the number of elements in one rank's piece of a buffer of about `length` bytes.

    A piece is a multiple of 16 bytes.
    """
    unit = _ALIGNMENT if collective in IN_PIECES else itemsize
    return max(length // pieces(collective, ranks) // unit, 1) * unit // itemsize


def bus_factor(collective: str, ranks: int) -> float:
    if collective == "all_reduce":
        return 2 * (ranks - 1) / ranks
    return (ranks - 1) / ranks if collective in IN_PIECES else 1.0
