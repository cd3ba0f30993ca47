"""Orders of calls that gloo gets through, and that hang or give wrong values on NCCL."""

import pytest

SCRIPT = """
    import sys, torch, torch.distributed as dist
    dist.init_process_group("nccl")
    rank, total, count = dist.get_rank(), torch.ones(1).cuda(), torch.ones(1).cuda()
    if "receives" in sys.argv:
        for work in [dist.irecv(total, 1 - rank), dist.isend(count, 1 - rank)]:
            work.wait()
    elif rank == 0:
        dist.all_reduce(total)
        dist.all_reduce(count)
    else:
        dist.all_reduce(count)
        dist.all_reduce(total)
    """
CROSSED = "opposite orders\n.*rank 0: first at train.py:8, then at train.py:9"
CYCLE = "deadlock.*\nrank 0: send.* cannot start until recv.* at train.py:5"


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("watch --backend=cpu train.py", CROSSED),
        ("dry-run train.py", CROSSED),
        ("watch --backend=sim train.py receives", CYCLE),
        ("dry-run train.py receives", CYCLE),
    ],
)
def test_it_fails_with_its_lines(project, command, said):
    project.write("train.py", SCRIPT)

    project.command(*command.split()).assert_says(1, said)
