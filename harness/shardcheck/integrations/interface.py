"""What a library may add to a script's rank. By default it adds nothing."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import torch

    from shardcheck.compat.fsdp1 import Span
    from shardcheck.translation import Devices


class Master(NamedTuple):
    """The float32 copy of a parameter that an optimizer steps in its place."""

    tensor: "torch.Tensor | None"
    """The copy that the optimizer steps. None if this rank steps no element of the parameter."""
    span: "Span"
    working: "torch.Tensor"
    """What forward computes with: the parameter, or under ZeRO-3 this rank's part."""
    ranks: list[int]
    """The data-parallel ranks."""


class Integration:
    """A library that trains. Its hooks wait for the script to import it."""

    requirement: str
    """The releases that CI tries, as pyproject.toml's extra `integrations` names them."""
    argument_parser = ""
    """The name of a module whose every error means that the script rejected its arguments."""

    def translate(self, devices: "Devices") -> None:
        """Adapt code that checks a device's type against "cuda", which no translation sees."""

    def convert_device_count(self, convert: Callable[[Any], Any]) -> None:
        """Pass the number of devices that the script names for itself through `convert`."""

    def skip_updates(self, is_skipping: Callable[[], bool], stepped: Callable[[Any], Any]) -> None:
        """Leaves the library's backward and update out of a skipped step, and calls `stepped`."""

    def report_clipping(self, clipped: Callable[[Any, float], object]) -> None:
        """Calls `clipped` with the norm and the limit, when the library clips by its own code."""

    def masters(self, parameters: Sequence[Any]) -> Iterator[tuple["torch.Tensor", Master]]:
        """Yields each parameter in whose place the library's optimizer steps a copy."""
        return iter(())
