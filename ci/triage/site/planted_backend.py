from shardcheck_sim import Sim


class Planted(Sim):
    """`sim`, with the fault that the variable PLANTED names."""

    imports = ("planted",)
