import ast

import pytest

from shardcheck.dry_run.exchange import doubles_of
from shardcheck.dry_run.roles import Roles, needs_for

USUAL = {0, 1, 504, 511}


def ranks_for(source="", size=512, most=64):
    return set(Roles(size, min(size, 8), [ast.parse(source)], most).reasons)


def test_both_ends_of_the_first_and_last_node_run():
    assert ranks_for() == USUAL
    assert (ranks_for(size=1), ranks_for(size=4)) == ({0}, {0, 1, 2, 3})


@pytest.mark.parametrize(
    ("condition", "more"),
    [
        ("rank == 37", {37}),
        ("dist.get_rank() == dist.get_world_size() // 2", {256}),
        ("args.local_rank in (3, 5)", {3}),
        ("int(os.environ['RANK']) % 16 == 5", {5}),
        ("int(os.getenv('GROUP_RANK', 0)) == 2", {16}),
        ("rank == 0", set()),
        ("rank == 9999", set()),
        ("rank // 0 == 1", set()),
        ("step == 37", set()),
        ("rank == 9**9**9", set()),
    ],
)
def test_a_condition_on_the_rank_gets_a_rank_on_each_side(condition, more):
    assert ranks_for(f"if {condition}: pass") == USUAL | more


def test_a_send_asks_for_its_whole_pipeline_but_not_for_a_long_ring():
    assert needs_for("send", 1, 129, list(range(512))).ranks == [1, 129, 257, 385]
    assert needs_for("recv", 511, 510, list(range(512))).ranks == [510]
    assert needs_for("broadcast", 7, 4, [4, 5, 6, 7]).ranks == [4]


def test_lesser_roles_give_way_to_the_stages_of_the_first_and_last_rank():
    roles = Roles(512, 8, [], 64)
    chains = {r: list(range(r % 64, 512, 64)) for r in roles.reasons}
    needs = {
        r: needs_for("send", r, chain[1 if r < 64 else -2], chain) for r, chain in chains.items()
    }

    assert roles.extend(needs)
    assert set(roles.reasons) == {*chains[0], *chains[511]}


def test_no_more_ranks_run_than_fit():
    assert ranks_for("rank == 37", most=2) == {0, 511}


def test_an_absent_rank_acts_as_the_nearest_one_that_is_not_the_first():
    assert doubles_of(6, [0, 3, 5]) == [0, 3, 3, 3, 3, 5]
    assert doubles_of(3, [0]) == [0, 0, 0]
