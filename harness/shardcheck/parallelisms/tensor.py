"""Tensor and sequence parallelism, by DTensor or by hand."""

from torch.distributed.tensor import DTensor

from shardcheck.compat import fsdp
from shardcheck.oracle.kinds import Fact
from shardcheck.parallelisms.parallelism import Facts, Parallelism, ShardedModel


class TensorParallel(Parallelism):
    """Parameters that stay split while they are used."""

    def __init__(self, subject: ShardedModel) -> None:
        super().__init__(subject)
        units = fsdp.units(subject.roots[0], subject.modules())
        gathered = {name: unit.mesh_dimensions for unit in units for name in unit.parameters}
        self._split_along: dict[str, str] = {}
        for parameter, name in subject.parameters().items():
            if isinstance(parameter, DTensor):
                dimensions = parameter.device_mesh.mesh_dim_names or ()
                for dimension in dimensions[gathered.get(name, 0) :]:
                    self._split_along.setdefault(dimension, name)

    def __bool__(self) -> bool:
        return bool(self._split_along)

    def facts(self, step: int) -> Facts:
        topology = self.subject.topology
        for dimension, name in self._split_along.items():
            if dimension in topology.data_parallel and topology.sizes[dimension] > 1:
                others = tuple(each for each in topology.data_parallel if each != dimension)
                yield (
                    Fact.SPLIT_ALONG_BATCHES,
                    {"name": name, "dimension": dimension, "others": repr(others)},
                )
