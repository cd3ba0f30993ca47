"""Runs on a rank, and checks each operator and collective on the device's own inputs."""

import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from shardcheck.backend.interface import Backend
from shardcheck.compat import dispatch, patches
from shardcheck.compat.patches import Reason
from shardcheck.compat.tensors import tree_leaves
from shardcheck.oracle.tolerance import coarsest
from shardcheck.protocol.messages import Message
from shardcheck.protocol.triage import Checked, Finding, Triage
from shardcheck.triage import collective_check, contracts, reproduction
from shardcheck.triage.calls import OperatorCall, dtype_name, end_of, results_of
from shardcheck.triage.collective_cases import CollectiveCase
from shardcheck.triage.host_comparison import CannotCompare, HostResult, Mismatch, raised
from shardcheck.triage.shrinking import Shrinker, replay
from shardcheck.verdict.asserts import is_device_assert
from shardcheck.world import signatures
from shardcheck.world.journal import caller

_REPEATS, _TRIES, _MOST_ELEMENTS = 300, 1000, 2**27
_Run = Callable[[], Any]


class WrongOperator(Exception):
    """Ends the run, once the controller has the finding."""


class Operators(dispatch.Mode):
    """Tells `on_wrong` of each operator on the device that does not do what the host does."""

    def __init__(
        self, device_type: str, on_wrong: Callable[[OperatorCall, Mismatch], None]
    ) -> None:
        super().__init__()
        self.device_type, self.on_wrong, self.checked = device_type, on_wrong, Checked()

    def on_operator(self, op: dispatch.Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        __tracebackhide__ = True
        run, device = partial(op, *args, **kwargs), self._device_of([args, kwargs])
        if device is None or not contracts.has_values(op):
            return run()
        if op.namespace == "c10d":
            return self.on_collective(op, dispatch.by_name(op, args, kwargs), device, run)
        if op.namespace != "aten":  # It may communicate, so it must run only once.
            return self._run_custom(op, device, args, kwargs)
        if not self.wants(name := dispatch.name_of(op)):
            return run()
        arguments = dispatch.by_name(op, args, kwargs)
        if why := _why_not_copied(arguments):
            self.checked.unchecked[name] = why
            return run()
        return self.check(OperatorCall.capture(op, arguments, len(args), device), arguments, run)

    def wants(self, name: str) -> bool:
        return True

    def on_collective(
        self, op: dispatch.Operator, arguments: dict[str, Any], device: torch.device, run: _Run
    ) -> Any:
        return run()

    def _device_of(self, arguments: Any) -> torch.device | None:
        """Returns the one device of ours that a call is on.

        With two, the program may be at fault.
        """
        places = (getattr(each, "device", each) for each in tree_leaves(arguments))
        ours = {p for p in places if isinstance(p, torch.device) and p.type == self.device_type}
        return (
            next(iter(ours))
            if len({place.index for place in ours} - {None}) <= 1 and ours
            else None
        )

    def _run_custom(
        self, op: dispatch.Operator, device: torch.device, args: Any, kwargs: Any
    ) -> Any:
        before = self.checked.operators + self.checked.collectives
        result = self.look_inside(op, device, *args, **kwargs)
        is_unseen = before == self.checked.operators + self.checked.collectives
        if is_unseen and not op.namespace.startswith(("_c10d", "prim", "fsdp")):
            self.checked.unchecked[dispatch.name_of(op)] = "the host cannot run it"
        return result

    def check(self, call: OperatorCall, arguments: dict[str, Any], run: _Run) -> Any:
        __tracebackhide__ = True
        try:
            output = run()
        except Exception as error:
            if not is_device_assert(str(error)) and _is_the_devices_fault(call, error):
                self.on_wrong(call, raised(error))
            raise
        try:
            mismatch = HostResult(call).mismatch(results_of(output, arguments))
        except CannotCompare as why:
            self.checked.unchecked[call.name] = str(why)
            return output
        self.checked.operators += 1
        if mismatch:
            self.on_wrong(call, mismatch)
        return output


def _why_not_copied(arguments: dict[str, Any]) -> str:
    for tensor in (each for each in tree_leaves(arguments) if isinstance(each, torch.Tensor)):
        is_odd = tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg()
        if is_odd or tensor.is_meta or tensor.layout != torch.strided:
            return "it takes a tensor that is not dense"
        if end_of(tensor) * tensor.itemsize > tensor.untyped_storage().nbytes():
            return "it takes a tensor whose memory was freed"
        if end_of(tensor) - tensor.storage_offset() > _MOST_ELEMENTS:
            return "it is too large"
    return ""


def _is_the_devices_fault(call: OperatorCall, error: Exception) -> bool:
    """Whether an operator's error is the device's, and not the program's.

    On the host, tensors that the program left on the wrong device would all be in one place.
    """
    is_mixed = any(each.tensor.ndim and not each.is_on_device for each in call.operands)
    if isinstance(error, torch.OutOfMemoryError) or (
        is_mixed and call.name not in contracts.COPIES
    ):
        return False
    if "same device" in str(error):
        return False
    try:
        contracts.on_host(call)
    except Exception:
        return False
    return True


class Checker(Operators):
    """Sends the first finding, with its reproduction, and then raises `WrongOperator`."""

    def __init__(self, backend: Backend, request: Triage, send: Callable[[Message], None]) -> None:
        super().__init__(backend.device_type, self._found_operator)
        self._backend, self._request, self._sender = backend, request, send
        self._repeated: set[object] = set()
        self._receiving: dict[Any, Callable[[], tuple[str, CollectiveCase]]] = {}
        self._has_ended, self._sending = False, threading.Lock()

    def start(self) -> None:
        """Starts checking, for the rest of the process's life."""
        self.__enter__()
        patches.wrap(Reason.TRIAGE, threading.Thread, "start", self._start_thread)
        patches.wrap(Reason.TRIAGE, dist.Work, "wait", self._wait)

    def _start_thread(self, start: Callable[..., None], thread: threading.Thread) -> None:
        def run_checked() -> None:
            self.__enter__()
            run()

        run, thread.run = thread.run, run_checked  # type: ignore[method-assign]
        start(thread)

    def _send(self, message: Message) -> None:
        with self._sending:
            self._sender(message)

    def report(self) -> None:
        self._send(self.checked)

    def wants(self, name: str) -> bool:
        only = self._request.only
        return not self._has_ended and (not only or name in only)

    def _announced(self, finding: Callable[[], Finding], run: _Run) -> _Run:
        def announced() -> Any:
            self._send(replace(finding(), fault="never returns"))
            try:
                return run()
            finally:
                self._backend.current_stream().synchronize()
                self._send(Finding())

        return announced if self._request.announces else run

    def _is_due_for_repeats(self, *kind: object) -> bool:
        is_due = self._request.repeats and kind not in self._repeated
        self._repeated.add(kind)
        return is_due

    def check(self, call: OperatorCall, arguments: dict[str, Any], run: _Run) -> Any:
        __tracebackhide__ = True
        try:
            output = super().check(call, arguments, self._announced(partial(_finding, call), run))
            self._backend.current_stream().synchronize()
        except Exception as error:
            if is_device_assert(str(error)):  # The device is lost, so nothing can be tried again.
                self._has_ended = True
                self._send(_asserting(call, error))
            raise
        is_due = self._is_due_for_repeats(call.op, _dtype_of(call))
        if is_due and (mismatch := replay(call, _REPEATS, seconds=0.5)):
            self._found_operator(call, mismatch)
        return output

    def _found_operator(self, call: OperatorCall, mismatch: Mismatch) -> None:
        __tracebackhide__ = True
        is_steady = all(replay(call) for _ in range(5)) or not mismatch.label
        if not (is_steady or replay(call, _TRIES)):  # A race in the program may have done it.
            self.checked.unrepeated.append(f"`{call.name}`, at {caller()}")
            return
        call, mismatch = _innermost(call, mismatch)
        finding = replace(_finding(call), error=mismatch.text, is_intermittent=not is_steady)
        finding.fault = "is wrong" if mismatch.label else "raises"
        shrinker = Shrinker(call, mismatch, 1 if is_steady else _TRIES // 2)

        def send() -> None:
            tries = 1 if is_steady else 2 * _TRIES
            finding.reproduction = reproduction.of_operator(
                finding.cause, self._backend, shrinker.call, shrinker.mismatch, tries
            )
            self._send(finding)

        if finding.cause in self._request.known:
            self._send(finding)
        else:
            send()  # Inputs that do not fit each other might crash the rank.
            shrinker.shrink()
            finding.shrunk = str(shrinker.call)
            send()
        if mismatch.label:  # The program may expect an error, and go on.
            self._end(finding)

    def _end(self, finding: Finding) -> NoReturn:
        __tracebackhide__ = True
        self._has_ended = True
        raise WrongOperator(finding.cause)

    def on_collective(
        self, op: dispatch.Operator, arguments: dict[str, Any], device: torch.device, run: _Run
    ) -> Any:
        __tracebackhide__ = True
        own = dispatch.name_of(op).removeprefix("c10d.")
        public, source, _ = signatures.OPS.get(own, ("", "", ""))
        name = f"c10d.{'send' if public == 'recv' else public}"
        if not (source and self.wants(name)):
            return run()
        try:
            if public in ("send", "recv"):
                check = collective_check.message(own, arguments)
                result = run()
                self._receiving |= {signatures.work_of(result): check} if check else {}
                return result
            collective = collective_check.Collective(own, arguments, device)
        except CannotCompare as why:
            self.checked.unchecked[name] = str(why)
            return run()
        case = collective.case
        finding = Finding(name, "is wrong", dtype_name(case.dtype), caller(), collective.text)
        try:
            result = self._announced(lambda: finding, run)()
            error = collective.error(result)
        except Exception as failure:
            self._found_collective(replace(finding, fault="raises"), raised(failure).text, case)
            raise
        self.checked.collectives += 1
        is_due = self._is_due_for_repeats(own, case.dtype, collective.group)
        again, is_seldom = collective.replay(_TRIES if error else _REPEATS if is_due else 0)
        if again:
            finding.is_intermittent = is_seldom or not error
            self._found_collective(finding, error or again, case)
            self._end(finding)
        if error:
            self.checked.unrepeated.append(f"`{name}`, at {caller()}")
        return result

    def _wait(self, wait: Callable[..., Any], work: Any, *args: Any, **options: Any) -> Any:
        __tracebackhide__ = True
        result = wait(work, *args, **options)
        if check := self._receiving.pop(work, None):
            self.checked.collectives += 1
            error, case = check()
            if error:
                what = f"recv of {case.unit} elements"
                finding = Finding("c10d.send", "is wrong", dtype_name(case.dtype), caller(), what)
                self._found_collective(finding, error, case)
                self._end(finding)
        return result

    def _found_collective(self, finding: Finding, error: str, case: CollectiveCase) -> None:
        finding.error = error
        finding.reproduction = reproduction.of_collective(finding.cause, self._backend, case)
        self._send(finding)


def _innermost(call: OperatorCall, mismatch: Mismatch) -> tuple[OperatorCall, Mismatch]:
    """A kernel may be made of other operators, of which one is the cause."""
    found: list[tuple[OperatorCall, Mismatch]] = []
    inside = Operators(call.device.type, lambda *wrong: found.append(wrong))
    try:
        call.invoke(partial(inside.look_inside, call.op, call.device), call.placed(call.device))
    except Exception:
        found = found[-1:]
    is_another = found and found[0][0].name.rstrip("_") != call.name.rstrip("_")
    return _innermost(*found[0]) if is_another else (call, mismatch)


def _dtype_of(call: OperatorCall) -> str:
    dtypes = [each for each in call.arguments.values() if isinstance(each, torch.dtype)]
    dtypes = [*(tensor.dtype for tensor in call.tensors), *dtypes]
    return coarsest(*dtypes) if dtypes else ""


def _asserting(call: OperatorCall, error: Exception) -> Finding:
    try:
        contracts.on_host(call)
        on_host = "the host takes these arguments"
    except Exception as refusal:
        on_host = f"the host refuses these arguments too: {raised(refusal).text}"
    arguments = f"{call}; {on_host}"
    return replace(_finding(call), fault="raises", arguments=arguments, error=raised(error).text)


def _finding(call: OperatorCall) -> Finding:
    return Finding(call.name, dtype=_dtype_of(call), where=caller(), arguments=str(call))
