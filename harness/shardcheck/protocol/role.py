"""Which kind of process this is."""

_on_rank = False


def on_rank() -> bool:
    """Whether this process is one of shardcheck's ranks, not the pytest that started them."""
    return _on_rank


def become_rank() -> None:
    global _on_rank
    _on_rank = True
