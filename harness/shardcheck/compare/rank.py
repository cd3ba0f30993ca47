"""A rank of a comparison runs the script as `watch` does, with one more listener."""

from functools import partial

from shardcheck.compare.judged import JudgedRun
from shardcheck.compare.recording import ReferenceRun
from shardcheck.compare.request import Observe
from shardcheck.scripts import main as script
from shardcheck.scripts.hooks import Listener
from shardcheck.scripts.reporter import Reporter
from shardcheck.world import World


def _observer(world: World, reporter: Reporter, request: Observe) -> Listener:
    return (ReferenceRun if request.is_reference else JudgedRun)(world, reporter, request)


main = partial(script.main, observer=_observer)
