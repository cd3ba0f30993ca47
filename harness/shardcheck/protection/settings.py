"""What a protected process knows of its protection. Its children inherit it in a variable."""

import json
import os
from dataclasses import asdict, dataclass

VARIABLE = "SHARDCHECK_PROTECTION"


@dataclass
class Settings:
    """The controller fills in the first part, and each rank the rest as it enters."""

    refusals: str
    """The file that lists them."""
    allows_writes: bool
    view: tuple[int, str] | None
    """The process that holds it, and where it is mounted there."""
    guard: tuple[str, str] | None
    """The name of its method, and its address."""
    rank: int = 0
    pid: int = 0
    parent: int = 0
    store_port: int = 0

    def encode(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def decode(cls, text: str) -> "Settings":
        return cls(**json.loads(text))

    @classmethod
    def inherited(cls) -> "Settings | None":
        return cls.decode(os.environ[VARIABLE]) if VARIABLE in os.environ else None
