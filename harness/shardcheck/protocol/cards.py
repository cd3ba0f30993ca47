"""The CUDA cards that another device can stand in for, when code asks what it runs on."""

from typing import NamedTuple

from shardcheck.protocol.wording import unknown

CUDA, NCCL, CUDNN = "12.8", (2, 27, 5), 91002


class Card(NamedTuple):
    """What CUDA reports of a GPU, from NVIDIA's data sheets."""

    capability: tuple[int, int]
    gibibytes: int
    multiprocessors: int


CARDS = {
    "V100": Card((7, 0), 32, 80),
    "T4": Card((7, 5), 16, 40),
    "A100": Card((8, 0), 80, 108),
    "A10": Card((8, 6), 24, 72),
    "L4": Card((8, 9), 24, 58),
    "H100": Card((9, 0), 80, 132),
    "B200": Card((10, 0), 180, 148),
}


def parse(text: str) -> str:
    if (name := text.strip().upper()) not in CARDS:
        raise ValueError(unknown("card", text, CARDS))
    return name
