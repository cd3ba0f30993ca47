"""What a script's rank sets up once the script has imported torch: its device, and our hooks."""

import random
import warnings
from importlib import import_module

import numpy
import psutil
import torch

from shardcheck.backend.registry import create
from shardcheck.compat import patches
from shardcheck.compat.patches import Reason
from shardcheck.compat.tensors import print_freed_tensors_safely
from shardcheck.protocol.channel import Endpoints
from shardcheck.protocol.journal import Call
from shardcheck.protocol.messages import RankSpec, Report
from shardcheck.protocol.scripts import WATCH_MODULE, RunScript
from shardcheck.rank.hints import hints_for
from shardcheck.scripts.hooks import Listener, TrainingHooks
from shardcheck.scripts.reductions import SumReductions
from shardcheck.scripts.reporter import Reporter
from shardcheck.scripts.world_size import keep_to_our_ranks
from shardcheck.translation import Devices, translate
from shardcheck.translation.tensors import answer_to_cuda
from shardcheck.world.journal import SILENT_THREADS, journal
from shardcheck.world.recorder import CollectiveRecorder


class Session:
    """Sets up the device, the translation and the listeners, for the life of the process."""

    def __init__(
        self, endpoints: Endpoints, spec: RankSpec, request: RunScript, reporter: Reporter
    ) -> None:
        self._request, self._reporter = request, reporter
        self._backend = backend = create(spec.backend)
        backend.missing = lambda: request.lacks  # type: ignore[method-assign]
        index = backend.select(spec.devices, spec.local_rank)
        backend.load()
        count = max(request.devices, spec.local_size)
        card = "H100" if request.is_dry else "A100" if backend.has("bf16") else "V100"
        self._devices = devices = Devices(backend, backend.unbound(index), count, card)
        devices.memory = request.memory if request.is_dry else psutil.virtual_memory().total
        self._compile_only_where_it_can()
        translate(devices, is_script=True)
        if request.is_dry:  # The job will run on CUDA. A library would go on to its own kernels.
            answer_to_cuda(devices, in_libraries=False)
        keep_to_our_ranks(spec, request, reporter, endpoints.folder)
        print_freed_tensors_safely()
        self._seed()

        listeners = self._listeners(spec)
        self._training = TrainingHooks(listeners, request.steps, self._stop)
        self._training.stops_at_once = not request.is_dry
        self._recorder = CollectiveRecorder(endpoints.journal, backend)
        self._recorder.on_call, journal.patience = self._on_collective, SILENT_THREADS
        reporter.before_the_end += [each.closed for each in listeners]
        if request.triage:
            from shardcheck.triage.checker import Checker

            (checker := Checker(backend, request.triage, reporter.send)).start()
            reporter.before_the_end.append(checker.report)

    def _listeners(self, spec: RankSpec) -> list[Listener]:
        """Each command's come from its own package, which lies above this one."""
        request, reporter = self._request, self._reporter
        listeners: list[Listener] = [SumReductions(self._backend, reporter)]
        # It is made first, so that its patches are innermost, and told last, as it changes values.
        observers: list[Listener] = []
        if request.observes:
            make = import_module(request.observer).listener
            observers.append(make(spec, reporter, **request.observes))
        if not request.is_dry:
            checks = reporter, self._devices, request.ignored, self._raise_device_faults
            listeners += import_module(WATCH_MODULE).listeners(*checks, request.steps is None)
        return [*listeners, *observers]

    def _compile_only_where_it_can(self) -> None:
        def noted(disable: bool) -> bool:
            if not disable and self._request.compiles:
                self._reporter.changed(f"torch.compile was off, as {self._backend} has no compiler")
            return True

        if not (self._request.compiles and self._backend.has("codegen")):
            patches.convert(Reason.COMPILE, torch, "compile", disable=noted)
        warnings.filterwarnings("ignore", "Using `torch.compile.*global hooks")

    def _seed(self) -> None:
        """Forked ranks would start with the same generators, and torchrun's do not."""
        seed = self._request.seed
        seed = random.SystemRandom().getrandbits(32) if seed is None else seed
        random.seed(seed)
        numpy.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        self._backend.seed(seed)

    def _on_collective(self, call: Call) -> None:
        self._raise_device_faults()
        self._devices.refuse_what_is_lacking(call)
        self._training.note_collective(call)

    def _raise_device_faults(self, waits: bool = False) -> None:
        try:
            self._backend.finish_phase() if waits else self._backend.raise_faults()
        except Exception as error:
            text = f"{type(error).__name__}: {error}"
            if self._request.is_dry:  # A race changes neither memory nor collectives.
                return self._reporter.warn(text.partition("\n\n")[0])
            self._reporter.abort(Report("failed", text, traceback=text.partition("\n")[2]))

    def finish(self) -> None:
        devices = self._devices
        self._training.end_step()
        self._raise_device_faults(waits=devices.touched)
        if not (devices.is_host or devices.touched or self._request.spawned):
            self._reporter.note(f"anything on {self._backend}, as the script kept to the host")
        for change in list(devices.changes):
            self._reporter.changed(change)

    def _stop(self) -> None:
        self.finish()
        if self._training.stops_at_once:
            self._reporter.abort(Report("passed"))
        else:
            self._reporter.wait_at_limit()

    def unsupported_reason(self, error: BaseException, text: str) -> str:
        """Why the error is no fault of the script's, if it is none."""
        if isinstance(error, NotImplementedError) and str(error).startswith("a dry run cannot"):
            return str(error).partition("\n")[0]
        return self._devices.lack_behind(text)

    def hints(self, error: BaseException, message: str) -> list[str]:
        return hints_for(error, message, {})
