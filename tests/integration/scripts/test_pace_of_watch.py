"""Where steps are short, `watch` checks less, says so, and still finds a fault within a few."""

import re

SCRIPT = """
    import sys, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.ParameterList(torch.randn(2) for _ in range(1000))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for parameter in model:
        parameter.grad = torch.ones(2)
    for step in range(1, 41):
        if step == 27 and dist.get_rank():
            for parameter in {"none": [], "one": [model[500]], "all": model}[sys.argv[1]]:
                parameter.data += 1
        optimizer.step()
        dist.barrier()
    """


def watch(project, wrong):
    project.write("train.py", SCRIPT)
    return project.command("watch", "--backend=cpu", "--ignore=optimizer", "train.py", wrong)


def test_a_pass_names_the_steps_that_were_checked_whole(project):
    run = watch(project, "none")

    run.assert_says(0, r"not checked: all but one parameter in \d+ of 40 steps.*: at 1, 2, .*, 40")


def test_a_fault_in_one_parameter_is_found_within_eight_steps(project):
    run = watch(project, "one")

    run.assert_says(1, "the replicas disagree on")
    assert 27 <= int(re.search(r"step (\d+)", run.output)[1]) <= 32


def test_a_fault_in_all_of_them_is_found_at_once(project):
    watch(project, "all").assert_says(1, "step 27, at train.py")
