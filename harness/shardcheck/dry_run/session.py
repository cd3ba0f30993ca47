"""A rank of a dry run. Large tensors have no values, so no check may read them."""

from shardcheck.dry_run.rank import UsageRecorder
from shardcheck.dry_run.waste import RepeatedReductions
from shardcheck.protocol.dry_run import RecordUsage
from shardcheck.scripts.hooks import Listener
from shardcheck.scripts.session import Session

_REFUSAL = "a dry run cannot"
"""How the errors of the device's C++ begin. They reach Python with no class of their own."""


class DrySession(Session):
    """Stands for a rank on a card of CUDA's."""

    stops_at_once = False

    def set_up_devices(self) -> None:
        order = self.request.observes
        assert isinstance(order, RecordUsage)
        self._order, self.devices.card, self.devices.memory = order, order.card, order.capacity
        self.devices.takes_triton_kernels = True  # It skips them, and counts their tensors.
        super().set_up_devices()

    def listeners(self) -> list[Listener]:
        self._usage = UsageRecorder(self, self._order)
        return [*super().listeners(), self._usage, RepeatedReductions(self.reporter)]

    def set_up_compiler(self) -> None:
        """The recorder has put its planner in Inductor's place."""

    def on_device_fault(self, text: str) -> None:
        """A race changes neither memory nor collectives."""
        self.reporter.warn(text.partition("\n\n")[0])

    def unsupported_reason(self, error: BaseException, text: str) -> str:
        if isinstance(error, NotImplementedError) and str(error).startswith(_REFUSAL):
            return str(error).partition("\n")[0]
        return super().unsupported_reason(error, text)
