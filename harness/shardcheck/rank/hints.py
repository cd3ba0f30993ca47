"""What to do about errors of torch whose cause its own message does not give."""

import re
from collections.abc import Iterator, Mapping

_UNKNOWN_GROUP = re.compile(
    r"[Gg]roup .*is not registered|[Ii]nvalid process group|not resolve the process group"
    r"|process group .*not (found|initiali[sz]ed)|ProcessGroup .*not found"
)


def hints_for(
    message: str, destroyed_by: Mapping[str, str], still_held: list[str]
) -> Iterator[str]:
    """`destroyed_by` has the test that made each destroyed group, by the group's name."""
    if "PREMUL_SUM" in message and "gloo" in message.lower():
        yield (
            "hint: gloo has no PREMUL_SUM, which FSDP2 uses for a custom divide factor. Call "
            "set_force_sum_reduction_for_comms(True), or mark the test "
            'world(needs="reduce_premul_sum").'
        )
    if "No backend type associated with device type cpu" in message:
        yield (
            "hint: NCCL refuses host tensors, and so does sim. Move the tensor to world.device, or "
            'use a group made by dist.new_group(backend="gloo").'
        )
    named = [name for name in re.findall(r"\w+", message) if name in destroyed_by]
    if (names := named or still_held) and _UNKNOWN_GROUP.search(message):
        yield (
            f"hint: shardcheck destroyed the groups that {destroyed_by[names[-1]]} made when that "
            "test ended, and something, such as a module's global, still holds one. Make the group "
            "or mesh in a module- or session-scoped fixture, or anew in each test."
        )
