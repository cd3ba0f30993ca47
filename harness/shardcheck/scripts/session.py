"""What a script's rank sets up once the script has imported torch: its device, and our hooks."""

import random
import warnings
from collections.abc import Callable
from typing import Any

import numpy
import psutil
import torch

from shardcheck.backend.registry import create
from shardcheck.compat import builtins, patches
from shardcheck.compat.patches import Reason
from shardcheck.compat.tensors import print_freed_tensors_safely
from shardcheck.protocol.channel import Endpoints
from shardcheck.protocol.journal import Call
from shardcheck.protocol.messages import RankSpec, Report
from shardcheck.protocol.scripts import KeptToHost, MeansToTrain, Paused, RunScript
from shardcheck.rank.hints import hints_for
from shardcheck.scripts.hand_written import means_to_train
from shardcheck.scripts.hooks import Listener, TrainingHooks
from shardcheck.scripts.loaders import LoaderTap
from shardcheck.scripts.reductions import SumReductions
from shardcheck.scripts.reporter import Reporter
from shardcheck.scripts.whole_job.skipping import Skipper
from shardcheck.scripts.world_size import keep_to_our_ranks
from shardcheck.translation import Devices, translate
from shardcheck.world.journal import SILENT_THREADS, journal
from shardcheck.world.recorder import CollectiveRecorder


class Session:
    """Sets up the device, the translation and the listeners. Each command has a subclass."""

    stops_at_once = True
    """Whether a rank ends right after its last step. Otherwise it pauses at the next forward."""
    replays_dropout = False

    def __init__(
        self, endpoints: Endpoints, spec: RankSpec, request: RunScript, reporter: Reporter
    ) -> None:
        self.spec, self.request, self.reporter = spec, request, reporter
        self._backend = backend = create(spec.backend)
        backend.missing = lambda: request.lacks  # type: ignore[method-assign]
        index = backend.select(spec.devices, spec.local_rank)
        backend.load()
        count = max(request.devices, spec.local_size)
        card = "A100" if backend.has("bf16") else "V100"
        self.devices = Devices(backend, backend.unbound(index), count, card)
        self.devices.memory = psutil.virtual_memory().total
        self.devices.stands_for_a_gpu |= request.casts_as_cuda
        self.set_up_compiler()
        if self.replays_dropout or not backend.has("codegen"):
            builtins.run_scripted_functions_as_python(
                lambda: reporter.changed("functions from torch.jit.script ran as plain Python")
            )
        warnings.filterwarnings("ignore", "Using `torch.compile.*global hooks")
        self.set_up_devices()
        keep_to_our_ranks(spec, request, reporter, endpoints.folder)
        print_freed_tensors_safely()
        self._seed()

        self.loaders = LoaderTap()
        job = request.whole_job
        self.skipper = Skipper(job, spec, reporter, self.loaders, self._stop) if job else None
        listeners = [*self.listeners(), *filter(None, [self.skipper])]
        last_step = None if job else request.steps
        self._training = TrainingHooks(listeners, last_step, self._stop, self.stops_at_once)
        if self.skipper:
            self.skipper.hooks = self._training
        self._recorder = CollectiveRecorder(endpoints.journal, backend)
        self._recorder.on_call, journal.patience = self._on_collective, SILENT_THREADS
        reporter.before_the_end += [each.closed for each in listeners]
        if request.triage:
            from shardcheck.triage.checker import Checker

            (checker := Checker(backend, request.triage, reporter.send)).start()
            reporter.before_the_end.append(checker.report)

    def set_up_devices(self) -> None:
        translate(self.devices, is_script=True)

    def listeners(self) -> list[Listener]:
        return [SumReductions(self._backend, self.reporter)]

    def set_up_compiler(self) -> None:
        def without_compiling(
            original: Callable[..., Any], model: Any = None, **options: Any
        ) -> Any:
            """A module still gets its wrapper, since scripts reach through it by `_orig_mod`."""
            if options.get("disable"):
                return original(model, **options)
            if self.request.compiles:
                self.reporter.changed(f"torch.compile was off, as {self._backend} has no compiler")
            torch.compiler.set_stance("force_eager")
            return original(model, backend="eager")

        if not (self.request.compiles and self._backend.has("codegen")):
            patches.wrap(Reason.COMPILE, torch, "compile", without_compiling)

    def _seed(self) -> None:
        """Forked ranks would start with the same generators, and torchrun's do not."""
        seed = self.request.seed
        seed = random.SystemRandom().getrandbits(32) if seed is None else seed
        random.seed(seed)
        numpy.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        self._backend.seed(seed)

    def _on_collective(self, call: Call) -> None:
        self.check_device()
        self.devices.refuse_what_is_lacking(call)
        self._training.note_collective(call)

    def check_device(self, waits: bool = False) -> None:
        try:
            self._backend.finish_phase() if waits else self._backend.raise_faults()
        except Exception as error:
            self.on_device_fault(f"{type(error).__name__}: {error}")

    def on_device_fault(self, text: str) -> None:
        self.reporter.abort(Report("failed", text, traceback=text.partition("\n")[2]))

    def finish(self) -> None:
        devices = self.devices
        self._training.close()
        self.check_device(waits=devices.touched)
        if not self._training.has_stepped and means_to_train():
            self.reporter.send(MeansToTrain())
        if not (devices.is_host or devices.touched or self.request.spawned):
            self.reporter.send(KeptToHost())
            self.reporter.note(f"anything on {self._backend}, as the script kept to the host")
        for change in self.translations():
            self.reporter.changed(change)

    def translations(self) -> list[str]:
        return list(self.devices.changes)

    def _stop(self) -> None:
        self.finish()
        if self.stops_at_once or self.skipper:
            self.reporter.abort(Report("passed"))
        else:
            self.reporter.pause(Paused())

    def unsupported_reason(self, error: BaseException, text: str) -> str:
        """Why the error is no fault of the script's, if it is none."""
        return self.devices.lack_behind(text)

    def may_be_ours(self, error: BaseException) -> bool:
        return self.devices.has_stood_in() and not self._backend.is_as_on_cuda(error)

    def hints(self, error: BaseException, message: str) -> list[str]:
        return hints_for(error, message, {})
