"""The running test's tolerance factor, and the worst error that it has met."""

factor = 1.0
_errors: list[float] = []
_tolerance_used: list[float] = []


def begin(tolerance: float) -> None:
    global factor
    factor = tolerance
    _errors.clear()
    _tolerance_used.clear()


def record(error: float, tolerance_used: float) -> None:
    _errors[:] = [max([error, *_errors])]
    _tolerance_used[:] = [max([tolerance_used, *_tolerance_used])]


def worst() -> tuple[float | None, float | None]:
    return max(_errors, default=None), max(_tolerance_used, default=None)
