import os
from collections.abc import Sequence
from pathlib import Path

import torch

from shardcheck import Accelerator


class Gaudi(Accelerator):
    """Intel Gaudi. Each process owns one card."""

    device_type = "hpu"
    collectives = "hccl"
    imports = ("habana_frameworks.torch",)
    environment = {"PT_HPU_LAZY_MODE": "0"}  # Read at import; FSDP needs eager mode.
    visible_devices = "HABANA_VISIBLE_MODULES"
    compiler = "hpu_backend"
    owns_one_device = True
    lacks = {
        "float64": "the bridge computes it in float32",
        "reduce_avg": "HCCL has no AVG",
        "reduce_premul_sum": "HCCL has no PREMUL_SUM",
    }
    expectations = Path(__file__).with_name("hpu.toml")
    hint = "it needs a Gaudi card and the Gaudi PyTorch bridge that matches this torch"

    def device_count(self) -> int:
        found = super().device_count()  # It is not known to obey the variable.
        return min(found, len(self.visible()) or found)

    def device_name(self) -> str:
        return "Gaudi"  # Asking the bridge would acquire a card, which a rank may hold.

    def sizes(self) -> Sequence[int]:
        return sorted({1, 2, 4, self.device_count()})

    def shares_devices(self) -> bool:
        return False

    def select(self, devices: Sequence[int], local_rank: int) -> int:
        # The import derives the card from LOCAL_RANK, unless this is set or there is one rank.
        os.environ.pop("HLS_MODULE_ID", None)
        index = super().select(devices, local_rank)
        if len(devices) == 1 and self.visible():
            os.environ["HLS_MODULE_ID"] = self.visible()[index]
        return index

    def bind(self, index: int) -> torch.device:
        return torch.device("hpu", 0)  # The import chose the card.
