import pickle

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

pytestmark = pytest.mark.world(size=4)
NAMES = ("a", "b", "c")


def members(world, group):
    """By a real collective, in the group's order."""
    parts = [torch.zeros(1, device=world.device) for _ in range(group.size())]
    dist.all_gather(parts, torch.full((1,), float(world.rank), device=world.device), group=group)
    return [int(part) for part in parts]


def line_through(ranks, rank, dims):
    place = (ranks == rank).nonzero()[0].tolist()
    return ranks[tuple(slice(None) if dim in dims else at for dim, at in enumerate(place))]


@pytest.mark.parametrize(
    "shape", [pytest.param((2, 2), marks=pytest.mark.smoke), (4,), (1, 4), (2, 1, 2)], ids=str
)
def test_each_dimension_has_the_group_of_its_line(world, shape):
    names, ranks = NAMES[: len(shape)], torch.arange(4).view(shape)
    mesh = init_device_mesh(world.device.type, shape, mesh_dim_names=names)

    assert (mesh.shape, mesh.ndim, mesh.size(), mesh.get_rank()) == (
        shape,
        len(shape),
        4,
        world.rank,
    )
    assert (mesh.mesh.tolist(), mesh.device_type) == (ranks.tolist(), world.device.type)
    assert list(mesh.get_coordinate()) == (ranks == world.rank).nonzero()[0].tolist()
    for dim, name in enumerate(names):
        line = line_through(ranks, world.rank, [dim]).tolist()
        assert members(world, mesh.get_group(name)) == line == mesh[name].mesh.tolist()
        assert mesh.get_group(dim) is mesh.get_all_groups()[dim] is mesh[name].get_group()
        assert mesh.get_local_rank(name) == mesh[name].get_local_rank() == line.index(world.rank)
        assert mesh.size(dim) == len(line)


@pytest.mark.world(size=8)
def test_a_slice_of_several_dimensions_and_a_slice_of_that(world):
    mesh, ranks = world.mesh(a=2, b=2, c=2), torch.arange(8).view(2, 2, 2)
    for dims in ([0, 1], [0, 2], [1, 2]):
        names = tuple(NAMES[dim] for dim in dims)
        assert mesh[names].mesh.tolist() == line_through(ranks, world.rank, dims).tolist()
        assert mesh[names].mesh_dim_names == names
        assert (
            members(world, mesh[names].get_group(1))
            == line_through(ranks, world.rank, dims[1:]).tolist()
        )
    assert mesh["a", "b", "c"] == mesh


def test_ranks_can_be_laid_out_in_any_order(world):
    mesh = DeviceMesh(world.device.type, ranks := torch.tensor([[0, 2], [1, 3]]))
    for dim in range(2):
        assert (
            members(world, mesh.get_group(dim)) == line_through(ranks, world.rank, [dim]).tolist()
        )


def test_a_rank_outside_a_mesh_holds_nothing(world):
    mesh, whole = DeviceMesh(world.device.type, [1, 3]), torch.arange(6.0)
    local = distribute_tensor(whole.to(world.device), mesh, [Shard(0)]).to_local()
    assert (mesh.get_coordinate() is None) == (world.rank % 2 == 0)
    assert local.tolist() == [[], [0, 1, 2], [], [3, 4, 5]][world.rank]


def test_a_mesh_can_be_made_of_existing_groups(world):
    mesh = world.mesh(a=2, b=2)
    line = DeviceMesh.from_group(mesh.get_group("a"), world.device.type)
    assert (line.mesh.tolist(), line.get_group()) == (mesh["a"].mesh.tolist(), mesh.get_group("a"))
    again = DeviceMesh.from_group(
        mesh.get_all_groups(), world.device.type, mesh.mesh, mesh_dim_names=("x", "y")
    )
    assert members(world, again["y"].get_group()) == mesh["b"].mesh.tolist()
    with pytest.raises(ValueError, match="Invalid mesh"):
        DeviceMesh.from_group(mesh.get_group("a"), world.device.type, [0, 1, 2])
    with pytest.raises(ValueError, match="Must pass mesh"):
        DeviceMesh.from_group(mesh.get_all_groups(), world.device.type)


def test_meshes_are_equal_by_ranks_and_names(world):
    mesh, same = world.mesh(a=2, b=2), world.mesh(a=2, b=2)
    assert mesh == same and hash(mesh) == hash(same) and mesh["a"] == same["a"]
    assert mesh not in (world.mesh(a=2, c=2), world.mesh(a=4, b=1), mesh["a"], "a mesh")
    assert mesh["a"] != mesh["b"]


def test_a_mesh_survives_pickling(world):
    mesh = world.mesh(a=2, b=2)
    again = pickle.loads(pickle.dumps(mesh))
    assert again == mesh and members(world, again.get_group("a")) == mesh["a"].mesh.tolist()


def test_a_mesh_is_the_default_inside_its_context(world):
    outer, inner, x = world.mesh(a=4), world.mesh(b=4), torch.ones(4, device=world.device)
    with outer:
        with inner:
            assert distribute_tensor(x).device_mesh is inner
        assert distribute_tensor(x).device_mesh is outer
    with pytest.raises(RuntimeError, match="No device mesh"):
        distribute_tensor(x)


def test_misuse_is_refused(world):
    kind, mesh = world.device.type, world.mesh(a=2, b=2)
    for misuse, error in [
        (lambda: init_device_mesh(kind, (2, 2), mesh_dim_names=("a", "a")), RuntimeError),
        (lambda: init_device_mesh(kind, (2, 2), mesh_dim_names=("a",)), RuntimeError),
        (lambda: init_device_mesh(f"{kind}:0", (4,)), RuntimeError),
        (lambda: init_device_mesh(kind, (8,)), RuntimeError),
        (lambda: init_device_mesh(kind, (4,))["a"], RuntimeError),
        (lambda: mesh["c"], KeyError),
        (lambda: mesh["b", "a"], KeyError),
        (mesh.get_group, RuntimeError),
        (mesh.get_local_rank, RuntimeError),
    ]:
        with pytest.raises(error):
            misuse()
