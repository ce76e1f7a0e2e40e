"""What structeq makes of one pair of files. Each runs in a worker, since libraries ask for the device on import."""

import time
import traceback
from functools import partial
from typing import NamedTuple

from structeq.commands import jobs
from structeq.errors import Fault, ProgramError, StructeqError
from structeq.gpu import libraries
from structeq.options import Options
from structeq.pipeline.capturing import capture_pair, on_a_suitable_device
from structeq.programs.loading import FilePair
from structeq.runtime.progress import limited
from structeq.workers import Allowance, Stopped, Worker, run_in_worker

PROVED, CAPTURED, NOT_CAPTURED, DIFFERENT = KINDS = "proved", "captured", "not captured", "different"

_AFTER_CAPTURE = ("normalising", "lowering", "proving")


class Outcome(NamedTuple):
    kind: str
    reason: str = ""
    details: str = ""


def captured(pair: FilePair, options: Options, memory: float) -> Outcome:
    """Traces both programs, in every way of calling them that a proof needs, and goes no further."""
    try:
        return run_in_worker(partial(_capture, pair, options), Allowance(options.timeout, memory), is_quiet=True)
    except Stopped as stop:
        return Outcome(NOT_CAPTURED, stop.error.cause, "".join(traceback.format_exception(stop.error)))


def _capture(pair: FilePair, options: Options, worker: Worker) -> Outcome:
    libraries.process.is_a_worker = libraries.process.starts_on_a_gpu = True
    try:
        with limited(options.timeout, worker.listen):
            capture = on_a_suitable_device(pair, lambda gpu: capture_pair(pair, options))
    except StructeqError as error:
        return _failed(error, "")
    if capture.failure is not None:
        return _failed(capture.failure, "in the reference, " if capture.failed_role == "reference" else "")
    for way, error in capture.traces[1].failing_ways.items():
        if not (way.is_optional or way.question or (way.may_raise and isinstance(error, ProgramError))):
            return _failed(error, f"when {way.description}, ")
    return Outcome(CAPTURED, f"{len(capture.traces[1].kernels.read)} kernels")


def _failed(error: StructeqError, circumstances: str) -> Outcome:
    kind = DIFFERENT if isinstance(error, Fault) else NOT_CAPTURED
    return Outcome(kind, circumstances + error.cause, "".join(traceback.format_exception(error)))


def compared(pair: FilePair, options: Options, memory: float, proof_seconds: float) -> Outcome:
    """As `structeq compare`, interrupted `proof_seconds` after capture has ended."""
    captured_at, is_interrupted = None, False

    def listen(stage: str, share: float | None) -> None:
        nonlocal captured_at, is_interrupted
        if captured_at is None and stage.startswith(_AFTER_CAPTURE):
            captured_at = time.monotonic()
        if captured_at and not is_interrupted and time.monotonic() > captured_at + proof_seconds:
            is_interrupted = True
            raise KeyboardInterrupt

    try:
        report = jobs.compare(pair, options, memory, listen, is_quiet=True)
    except StructeqError as error:
        return _failed(error, "")._replace(kind=CAPTURED if captured_at else NOT_CAPTURED)
    found = report.to_dict()
    if report.verdict == "equivalent":
        return Outcome(PROVED, f"{len(found['checked']['kernels'])} kernels", str(report))
    if report.verdict == "different":
        return Outcome(DIFFERENT, found["divergences"][0]["problem"], str(report))
    kind = CAPTURED if captured_at or found["compared"] else NOT_CAPTURED
    return Outcome(kind, found["obstacles"][0]["reason"], str(report))
