"""The options of CUDA's caching allocator that change what it reserves."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

GRAIN, MIB = 512, 2**20
_VARIABLES = "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"
_OPTION = re.compile(r"(\w+):(\[.*?\]|[^,]*)")


def round_up(size: int, grain: int) -> int:
    return -(-size // grain) * grain


def settings_in(environment: Mapping[str, str]) -> str:
    return next((environment[name] for name in _VARIABLES if name in environment), "")


@dataclass
class AllocatorOptions:
    """Sizes are in bytes."""

    expandable_segments: bool = False
    max_split_size: float = math.inf
    max_non_split_rounding: int = 20 * MIB
    large_segment: int = 20 * MIB
    garbage_collection_threshold: float = 0.0
    divisions: list[tuple[float, int]] = field(default_factory=list)
    """For sizes below each bound, the number of steps between two powers of two."""

    @classmethod
    def parse(cls, settings: str) -> "AllocatorOptions":
        """Raises `ValueError` for a value that torch would refuse too."""
        options = cls()
        for name, value in _OPTION.findall(re.sub(r"\s", "", settings)):
            match name:
                case "expandable_segments":
                    options.expandable_segments = bool(["False", "True"].index(value))
                case "backend":  # The driver's pools also map pages, and so do not fragment.
                    options.expandable_segments |= value == "cudaMallocAsync"
                case "max_split_size_mb":
                    options.max_split_size = int(value) * MIB
                case "max_non_split_rounding_mb":
                    options.max_non_split_rounding = int(value) * MIB
                case "large_segment_size_mb":
                    options.large_segment = int(value) * MIB
                case "garbage_collection_threshold":
                    options.garbage_collection_threshold = float(value)
                case "roundup_power2_divisions":
                    pairs = re.findall(r"(\d+|>):(\d+)", value) or [(">", value)]
                    options.divisions = [
                        (math.inf if size == ">" else 2 * int(size) * MIB, int(steps))
                        for size, steps in pairs
                    ]
        return options

    def rounded(self, size: int) -> int:
        steps = next((steps for bound, steps in self.divisions if size < bound), 0)
        if steps > 1 and size > GRAIN * steps:
            return round_up(size, 2 ** (size.bit_length() - 1) // steps)
        return round_up(size, GRAIN)
