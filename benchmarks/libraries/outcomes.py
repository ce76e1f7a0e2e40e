"""What structeq makes of one pair of files. Each runs in a worker, since libraries ask for the device on import.

This is `structeq.compare_files`, but it looks at the capture as soon as there is one. A report does not say whether a
program that is not proved was captured in every way of calling it.
"""

import importlib
import signal
import traceback
from functools import partial
from typing import NamedTuple, NoReturn

from structeq.errors import Fault, ProgramError, StructeqError
from structeq.gpu import libraries
from structeq.options import Options
from structeq.pipeline.capturing import Capture, capture_pair
from structeq.programs.loading import FilePair
from structeq.report import Report
from structeq.runtime.patching import patched
from structeq.workers import Allowance, Stopped, Worker, run_in_worker

PROVED, CAPTURED, NOT_CAPTURED, DIFFERENT = KINDS = "proved", "captured", "not captured", "different"

_pipeline = importlib.import_module("structeq.pipeline.compare")


class Outcome(NamedTuple):
    kind: str
    reason: str = ""
    details: str = ""


class _Known(BaseException):
    """The outcome is known, so the comparison need not go on."""


def outcome_of(pair: FilePair, options: Options, memory: float, proof_seconds: float) -> Outcome:
    """What follows capture is interrupted after `proof_seconds` of CPU time. With none, it does not begin."""
    job = partial(_compare, pair, options, proof_seconds)
    try:
        return run_in_worker(job, Allowance(options.timeout, memory), is_quiet=True)
    except Stopped as stop:
        return _failed(stop.error)._replace(kind=CAPTURED if stop.interim else NOT_CAPTURED)


def _compare(pair: FilePair, options: Options, proof_seconds: float, worker: Worker) -> Outcome:
    captures: list[Capture] = []

    def capture_and_look(*arguments: object) -> Capture:
        capture = capture_pair(*arguments)
        if not captures:
            if (failure := _failure_of(capture)) or not proof_seconds:
                raise _Known(failure or Outcome(CAPTURED, f"{len(capture.traces[1].kernels.read)} kernels"))
            worker.offer(CAPTURED)
            signal.setitimer(signal.ITIMER_VIRTUAL, proof_seconds)
        captures.append(capture)
        return capture

    libraries.process.is_a_worker = libraries.process.starts_on_a_gpu = True
    signal.signal(signal.SIGVTALRM, _interrupt)
    try:
        with patched(_pipeline, capture_pair=capture_and_look):
            result = _pipeline.compare_pair(pair, options, worker.listen)
    except _Known as known:
        return known.args[0]
    except StructeqError as error:
        return _failed(error)._replace(kind=CAPTURED if captures else NOT_CAPTURED)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    text = str(Report(result))
    if result.verdict == "equivalent":
        return Outcome(PROVED, f"{len(result.kernels)} kernels", text)
    if result.verdict == "different":
        return Outcome(DIFFERENT, result.divergences[0].problem, text)
    reason = "; ".join(filter(None, [result.obstacles[0].reason, result.samples]))
    return Outcome(CAPTURED if captures else NOT_CAPTURED, reason, text)


def _interrupt(*details: object) -> NoReturn:
    raise KeyboardInterrupt


def _failure_of(capture: Capture) -> Outcome | None:
    if capture.failure is not None:
        return _failed(capture.failure, "in the reference, " if capture.failed_role == "reference" else "")
    for way, error in capture.traces[1].failing_ways.items():
        if not (way.is_optional or way.question or (way.may_raise and isinstance(error, ProgramError))):
            return _failed(error, f"when {way.description}, ")
    return None


def _failed(error: StructeqError, circumstances: str = "") -> Outcome:
    kind = DIFFERENT if isinstance(error, Fault) else NOT_CAPTURED
    return Outcome(kind, circumstances + error.cause, "".join(traceback.format_exception(error)))
