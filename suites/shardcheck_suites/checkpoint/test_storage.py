"""Tensors and objects, saved in one layout and loaded in another."""

import os
import threading
from itertools import product

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import format_utils

from shardcheck import assert_matches, record_collectives
from shardcheck_suites.support.placements import named, placed
from shardcheck_suites.support.releases import option

pytestmark = pytest.mark.world(size=4)
SHAPES = [(4, 8), (5, 3), (1, 7), (3, 2, 2)]
LAYOUTS = ["R,R", "S0,R", "S0,S0", "S0,S1", "S1,S0"]


def spread(wholes, mesh, layout):
    return {f"t{n}": placed(whole, mesh, named(layout)) for n, whole in enumerate(wholes)}


def assert_loads(folder, wholes, mesh, layout):
    __tracebackhide__ = True
    state = spread(map(torch.zeros_like, wholes), mesh, layout)
    dcp.load(state, checkpoint_id=folder)
    for (name, tensor), whole in zip(state.items(), wholes, strict=True):
        assert_matches(tensor, whole, f"{name} as {layout}", exact=True)


@pytest.fixture
def mesh(world):
    return world.mesh(a=2, b=2)


@pytest.fixture
def wholes():
    return [torch.randn(shape) for shape in SHAPES]


@pytest.mark.parametrize(
    "saved", [pytest.param(n, marks=[pytest.mark.smoke] if n == "S0,S1" else []) for n in LAYOUTS]
)
def test_any_layout_loads_as_any_other(world_tmp_path, mesh, wholes, saved):
    dcp.save(spread(wholes, mesh, saved), checkpoint_id=world_tmp_path)
    for layout in LAYOUTS:
        assert_loads(world_tmp_path, wholes, mesh, layout)


@pytest.mark.parametrize(("savers", "loaders"), [(4, 3), (3, 4), (1, 4), (2, 1)])
def test_another_number_of_ranks_can_load(world, world_tmp_path, wholes, savers, loaders):
    with world.narrowed(savers) as some:
        if some:
            dcp.save(spread(wholes, some.mesh(), "S0"), checkpoint_id=world_tmp_path)
    with world.narrowed(loaders) as some:
        if some:
            assert_loads(world_tmp_path, wholes, some.mesh(), "S1")


@pytest.mark.parametrize(("is_one_file", "threads"), list(product([True, False], [1, 3])))
def test_each_element_is_written_once_and_by_all_ranks(
    world, world_tmp_path, mesh, is_one_file, threads
):
    wholes = [torch.randn(64, 64) for _ in range(8)]
    writer = dcp.FileSystemWriter(
        world_tmp_path, single_file_per_rank=is_one_file, thread_count=threads
    )
    dcp.save(spread(wholes, mesh, "R,R"), storage_writer=writer)

    files = list(world_tmp_path.glob("*.distcp"))
    assert len(files) == (4 * threads if is_one_file else 8)
    sizes = [sum(f.stat().st_size for f in files if f.name.startswith(f"__{r}_")) for r in range(4)]
    assert all(2 * 4 * 64**2 < size < 2.5 * 4 * 64**2 for size in sizes)
    assert_loads(world_tmp_path, wholes, mesh, "S0,S1")


@pytest.mark.parametrize("ahead", [0, 10**7], ids=["one_by_one", "overlapped"])
def test_a_view_is_written_without_the_rest_of_its_storage(world, world_tmp_path, ahead):
    views = {str(on): torch.ones(10**5, device=on)[:4] for on in ("cpu", world.device.type)}
    dcp.save(
        views, storage_writer=dcp.FileSystemWriter(world_tmp_path, per_thread_copy_ahead=ahead)
    )
    assert sum(file.stat().st_size for file in world_tmp_path.glob("*.distcp")) < 10**4


def test_the_metadata_describes_every_chunk(world_tmp_path, mesh):
    state = {"outer": {"w": placed(torch.ones(5, 3).half(), mesh, named("S0,S1"))}, "step": 3}
    returned = dcp.save(state, checkpoint_id=world_tmp_path)
    entries = dcp.FileSystemReader(world_tmp_path).read_metadata().state_dict_metadata
    assert entries == returned.state_dict_metadata and [*entries] == ["outer.w", "step"]
    assert returned.planner_data == {"outer.w": ("outer", "w"), "step": ("step",)}
    assert (entries["outer.w"].size, entries["outer.w"].properties.dtype) == ((5, 3), torch.half)
    chunks = sorted((*chunk.offsets, *chunk.sizes) for chunk in entries["outer.w"].chunks)
    assert chunks == [(0, 0, 3, 2), (0, 2, 3, 1), (3, 0, 2, 2), (3, 2, 2, 1)]


class Counter:
    """A `Stateful`."""

    def __init__(self, count):
        self.count = count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def test_objects_nests_and_each_ranks_own_entries_come_back(world, world_tmp_path):
    def state(n):
        values = torch.arange(12.0, device=world.device).view(3, 4) * n
        return {
            "nest": {"list": [values[1].clone(), {"number": n}], "text": str(n), "plain": [n, n]},
            "scalar": values.sum(),
            "view": values.T[1:3],
            f"rank{world.rank}": values.long() * world.rank,
            "counter": Counter(n),
        }

    dcp.save(expected := state(7), checkpoint_id=world_tmp_path)
    loaded = state(0)
    counter, view = loaded["counter"], loaded["view"]
    dcp.load(loaded, checkpoint_id=world_tmp_path)

    assert (loaded.pop("counter") is counter, counter.count, loaded["view"] is view) == (
        True,
        7,
        True,
    )
    del expected["counter"]
    assert repr(loaded) == repr(expected)


def test_a_tensor_is_converted_to_the_dtype_that_it_is_loaded_into(world_tmp_path, mesh, wholes):
    dcp.save(spread(wholes, mesh, "S0,S1"), checkpoint_id=world_tmp_path)
    assert_loads(world_tmp_path, [whole.half() for whole in wholes], mesh, "S1,R")


def test_what_does_not_fit_is_refused_on_every_rank(world, world_tmp_path, mesh, wholes):
    dcp.save(spread(wholes, mesh, "S0,R"), checkpoint_id=world_tmp_path)
    other = torch.zeros(2, device=world.device)
    for state, message in (({"t0": other}, "Size mismatch"), ({"absent": other}, "Missing key")):
        with pytest.raises(dcp.CheckpointException, match=message):
            dcp.load(state, checkpoint_id=world_tmp_path)
    with pytest.raises(dcp.CheckpointException, match=r"FileNotFoundError|metadata"):
        dcp.load({"t0": other}, checkpoint_id=world_tmp_path / "nowhere")

    state = {"absent": other, "t1": torch.zeros(5, 3, device=world.device)}
    dcp.load(
        state, checkpoint_id=world_tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True)
    )
    assert state["t1"].cpu().equal(wholes[1]) and not other.any()


def test_tensors_on_the_meta_device_are_made_as_they_are_loaded(
    world, world_tmp_path, mesh, wholes
):
    dcp.save(saved := spread(wholes, mesh, "S0,S1"), checkpoint_id=world_tmp_path)
    state = {name: torch.empty_like(tensor, device="meta") for name, tensor in saved.items()}
    dcp.load(state, checkpoint_id=world_tmp_path)
    for tensor, whole in zip(state.values(), wholes, strict=True):
        assert_matches(tensor, whole, exact=True)


def test_parts_that_overlap_are_refused(world, world_tmp_path):
    rows = placed(torch.ones(8, 4), world.mesh(), named("S0" if world.rank else "R"))
    with pytest.raises(dcp.CheckpointException, match="global plan"):
        dcp.save({"rows": rows}, checkpoint_id=world_tmp_path)


def test_one_rank_can_save_and_load_by_itself(world, world_tmp_path):
    state, folder = (
        {"x": torch.arange(3, device=world.device) + world.rank},
        world_tmp_path / str(world.rank),
    )
    with record_collectives() as trace:
        dcp.save(state, checkpoint_id=folder, no_dist=True)
        dcp.load(loaded := {"x": state["x"] * 0}, checkpoint_id=folder, no_dist=True)
    assert (loaded["x"].tolist(), trace) == (state["x"].tolist(), [])


@option(dcp.save, "use_collectives")
def test_each_rank_can_keep_its_own_metadata(world_tmp_path, mesh, wholes):
    dcp.save(spread(wholes, mesh, "S0,S1"), checkpoint_id=world_tmp_path, use_collectives=False)
    assert {f.name for f in world_tmp_path.glob("*metadata")} == {
        f"__{r}.metadata" for r in range(4)
    }
    assert_loads(world_tmp_path, wholes, mesh, "S0,S1")


def test_replicas_can_be_left_to_the_first_rank(world_tmp_path, mesh, wholes):
    planner = dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True)
    dcp.save(spread(wholes, mesh, "R,R"), checkpoint_id=world_tmp_path, planner=planner)
    written = [file.name for file in world_tmp_path.glob("*.distcp") if file.stat().st_size]
    assert written == ["__0_0.distcp"]
    assert_loads(world_tmp_path, wholes, mesh, "S0,S1")


def test_a_checkpoint_is_overwritten_only_if_that_is_allowed(world_tmp_path, mesh, wholes):
    dcp.save(spread(map(torch.ones_like, wholes), mesh, "R,R"), checkpoint_id=world_tmp_path)
    dcp.save(spread(wholes, mesh, "S0,R"), checkpoint_id=world_tmp_path)
    with pytest.raises(dcp.CheckpointException, match="already exists"):
        dcp.save({"step": 1}, storage_writer=dcp.FileSystemWriter(world_tmp_path, overwrite=False))
    assert_loads(world_tmp_path, wholes, mesh, "S1,S0")


def test_one_process_can_convert_it_to_and_from_torch_save(world, world_tmp_path, mesh, wholes):
    dcp.save(spread(wholes, mesh, "S0,S1"), checkpoint_id=world_tmp_path / "first")
    if world.rank == 0:
        format_utils.dcp_to_torch_save(
            world_tmp_path / "first", file := world_tmp_path / "whole.pt"
        )
        assert all(torch.load(file)[f"t{n}"].equal(whole) for n, whole in enumerate(wholes))
        format_utils.torch_save_to_dcp(file, world_tmp_path / "second")
    world.exchange(None)
    assert_loads(world_tmp_path / "second", wholes, mesh, "S1,S0")


class Gated(dcp.FileSystemWriter):
    """Calls `before` as it is about to write."""

    def __init__(self, folder, before):
        super().__init__(folder)
        self._before = before

    def write_data(self, plan, planner):
        self._before()
        return super().write_data(plan, planner)


def host_group():
    """An asynchronous save needs a group of its own, with a library for the host."""
    return dist.new_group(backend="gloo")


@pytest.mark.smoke
def test_an_asynchronous_save_keeps_the_values_that_it_was_given(
    world, world_tmp_path, mesh, wholes
):
    state, may_write = spread(wholes, mesh, "S0,S1"), threading.Event()
    writer = Gated(world_tmp_path, may_write.wait)
    saving = dcp.async_save(state, storage_writer=writer, process_group=host_group())
    for tensor in state.values():
        tensor.to_local().zero_()
    dist.all_reduce(torch.ones(1, device=world.device))
    is_done_early = saving.done()
    may_write.set()
    saving.result()

    assert not is_done_early
    assert_loads(world_tmp_path, wholes, mesh, "S1,R")


@pytest.mark.parametrize("failing", [0, 3])
@pytest.mark.parametrize("is_async", [False, True], ids=["blocking", "asynchronous"])
def test_an_interrupted_save_fails_everywhere_and_leaves_no_checkpoint(
    world, world_tmp_path, mesh, wholes, failing, is_async
):
    def fill_the_disk():
        if world.rank == failing:
            raise OSError(28, os.strerror(28))

    state, earlier, later = (
        spread(wholes, mesh, "S0,S1"),
        world_tmp_path / "1",
        world_tmp_path / "2",
    )
    dcp.save(state, checkpoint_id=earlier)
    options = {"storage_writer": Gated(later, fill_the_disk), "process_group": host_group()}
    with pytest.raises(dcp.CheckpointException, match="No space left") as raised:
        dcp.async_save(state, **options).result() if is_async else dcp.save(state, **options)

    assert [*raised.value.failures] == [failing]
    with pytest.raises(dcp.CheckpointException):
        dcp.load(state, checkpoint_id=later)
    assert_loads(earlier, wholes, mesh, "R,S0")
    dcp.save(state, checkpoint_id=later)
    assert_loads(later, wholes, mesh, "R,S0")


def test_a_file_that_was_cut_short_is_refused(world, world_tmp_path, mesh, wholes):
    dcp.save(state := spread(wholes, mesh, "S0,S1"), checkpoint_id=world_tmp_path)
    if world.rank == 0:
        os.truncate(world_tmp_path / "__2_0.distcp", 100)
    world.exchange(None)
    with pytest.raises(dcp.CheckpointException):
        dcp.load(state, checkpoint_id=world_tmp_path)
