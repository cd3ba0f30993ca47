"""Which kind of process this is."""

AUTOLOAD = "TORCH_DEVICE_BACKEND_AUTOLOAD"
"""Set to 0, it keeps `import torch` from loading every vendor. A backend loads its own."""

_on_rank = _adopts = _is_child = False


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


def in_child() -> bool:
    """Whether an adopted test has started this process, which is therefore translated already."""
    return _is_child


def become_child() -> None:
    global _is_child
    _is_child = True
