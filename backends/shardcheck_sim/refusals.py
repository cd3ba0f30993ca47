"""Errors that sim raises because CUDA does. They are the program's faults, and no gaps of ours."""

from typing import NoReturn

from shardcheck_sim.module import library


def refuse(message: str) -> NoReturn:
    library.sim_refuse(message.encode())
    raise RuntimeError(message)


def is_refusal(error: BaseException) -> bool:
    last = library.sim_last_refusal().decode()
    return bool(last) and last in str(error)
