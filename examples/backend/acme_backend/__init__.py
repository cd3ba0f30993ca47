from datetime import timedelta
from pathlib import Path

from shardcheck import Accelerator


class Acme(Accelerator):
    """The simulated device stands in for yours, so that this runs anywhere."""

    device_type = "sim"
    collectives = "gloo"
    imports = ("shardcheck_sim.registration",)
    environment = {"ACME_EAGER_MODE": "1"}
    visible_devices = "ACME_VISIBLE_DEVICES"
    lacks = {"reduce_avg": "not in this release", "codegen": "there is no compiler yet"}
    expectations = Path(__file__).with_name("expectations.toml")

    def group_options(self) -> dict[str, object]:
        return {"timeout": timedelta(minutes=30)}
