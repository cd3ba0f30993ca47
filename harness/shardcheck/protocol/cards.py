"""The CUDA cards that another device can stand in for, when code asks what it runs on."""

import re
from typing import NamedTuple

from shardcheck.protocol.wording import unknown

CUDA, NCCL, CUDNN = "12.8", (2, 27, 5), 91002


class Card(NamedTuple):
    """What CUDA reports of a GPU. Its memory is less than its name says."""

    capability: tuple[int, int]
    multiprocessors: int
    gibibytes: float

    @property
    def memory(self) -> int:
        return round(self.gibibytes * 2**30)


# The H100's and H200's memory was read from a card. The others' is the "total capacity" of torch's
# out-of-memory errors in public reports, which varies by a few tenths of a percent with the driver.
CARDS = {
    "V100": Card((7, 0), 80, 31.73),
    "V100-16GB": Card((7, 0), 80, 15.77),
    "T4": Card((7, 5), 40, 14.56),
    "A100": Card((8, 0), 108, 79.14),
    "A100-40GB": Card((8, 0), 108, 39.38),
    "A10": Card((8, 6), 72, 21.98),
    "A40": Card((8, 6), 84, 44.34),
    "A6000": Card((8, 6), 84, 47.40),
    "RTX3090": Card((8, 6), 82, 23.56),
    "L4": Card((8, 9), 58, 21.95),
    "L40S": Card((8, 9), 142, 44.32),
    "RTX4090": Card((8, 9), 128, 23.52),
    "H100": Card((9, 0), 132, 85_017_493_504 / 2**30),
    "H200": Card((9, 0), 132, 150_109_880_320 / 2**30),
    "B200": Card((10, 0), 148, 178.35),
    "RTX5090": Card((12, 0), 170, 31.36),
}


def parse(text: str) -> str:
    """Returns the name of a known card. Spellings such as "a100 80gb" or "RTX 4090" count too."""
    name = re.sub(r"^NVIDIA|[\s_-]", "", text.strip().upper())
    for known, card in CARDS.items():
        plain = known.replace("-", "")
        if name == plain or name in (
            f"{plain}{n}GB" for n in range(1, 200) if _is_sold_as(n, card)
        ):
            return known
    raise ValueError(unknown("card", text, CARDS))


def _is_sold_as(gigabytes: int, card: Card) -> bool:
    return card.gibibytes < gigabytes < 1.12 * card.gibibytes
