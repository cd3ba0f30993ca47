"""Which kind of process this is."""

_on_rank = _adopts = False


def on_rank() -> bool:
    """Whether this process is one of shardcheck's ranks, not the pytest that started them."""
    return _on_rank


def become_rank() -> None:
    global _on_rank
    _on_rank = True


def on_adopting_rank() -> bool:
    """Whether this rank runs other harnesses' tests, and none of ours."""
    return _adopts


def become_adopting_rank() -> None:
    global _adopts
    _adopts = True
